//! `strict` tools, when the model is free not to call them.

use serde_json::{Value, json};

use super::harness::{CHAT, Harness, body, joined, merged, updates};
use super::vocabularies::{EOS, Kind, bytes};

const TEMPLATE: &str = "{{ tools[0].function.name if tools }}<tool_call><function=";
const PROMPT: &str = "pay<tool_call><function=";
const CONSTRAINED: &str = r#"{"name": "pay", "arguments": {"sum": 5}}"#;

fn schema() -> Value {
    let sum = json!({"type": "integer", "maximum": 9});
    let more = json!({"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"enum": ["a"]}]}});
    let code = json!({"type": "string", "pattern": "^a$"});
    json!({"type": "object", "properties": {"sum": sum, "more": more, "code": code}, "required": ["sum"]})
}

fn call(arguments: &[(&str, &str)]) -> String {
    let tag = |(key, value): &(&str, &str)| format!("<parameter={key}>{value}</parameter>");
    let tags: String = arguments.iter().map(tag).collect();
    format!("<tool_call>\n<function=pay>{tags}</function></tool_call>")
}

/// The model writes `free` with no grammar.
fn caller(free: String) -> Harness {
    let harness = Harness::with(Kind::ByteLevel, |config, ready| {
        config.chat_templates = [("default".into(), TEMPLATE.into())].into();
        (ready.limits.max_input_tokens, ready.limits.max_total_tokens) = (2000, 2000);
    });
    harness.script(move |request| {
        let text = request.grammar.as_ref().map_or(&*free, |_| CONSTRAINED);
        updates(request, &[bytes(text), vec![EOS]].concat(), &[4])
    });
    harness
}

fn request(strict: bool) -> Value {
    let function = json!({"name": "pay", "parameters": schema(), "strict": strict});
    body(
        CHAT,
        json!({"tools": [{"type": "function", "function": function}]}),
    )
}

fn arguments(answer: &Value) -> Vec<&str> {
    let calls = answer["choices"][0]["message"]["tool_calls"].as_array();
    let calls = calls.into_iter().flatten();
    calls
        .filter_map(|call| call["function"]["arguments"].as_str())
        .collect()
}

#[test]
fn a_call_that_fits_or_is_not_strict_is_left_alone() {
    let more = ("more", r#"["a", {"sum": 2}]"#);
    for (strict, sum) in [(true, "9"), (false, "10")] {
        let harness = caller(call(&[("sum", sum), more]).repeat(2));
        let expected = format!(r#"{{"sum": {sum}, "more": {}}}"#, more.1);
        let answer = harness.whole(CHAT, &request(strict));
        assert_eq!(arguments(&answer), [&expected, &expected]);
        assert_eq!(harness.submitted().len(), 1);
    }
}

#[test]
fn a_call_that_does_not_fit_is_written_again_under_a_grammar() {
    let sum = ("sum", "1");
    let before = format!("Paying.{}", call(&[sum]));
    for wrong in [
        call(&[]),
        call(&[("sum", "10")]),
        call(&[("sum", "1.5")]),
        call(&[sum, ("tip", "1")]),
        call(&[sum, ("more", r#"[{"sum": "x"}]"#)]),
        call(&[sum, ("code", "b")]),
        "<tool_call>\n<function=pay><parameter=sum>ten".into(),
    ] {
        let harness = caller(format!("{before}{wrong}"));
        let answer = harness.whole(CHAT, &request(true));
        assert_eq!(
            arguments(&answer),
            [r#"{"sum": 1}"#, r#"{"sum": 5}"#],
            "{wrong}"
        );
        assert_eq!(answer["choices"][0]["message"]["content"], "Paying.");
        assert_eq!(answer["choices"][0]["finish_reason"], "tool_calls");
        let [first, second] = <[_; 2]>::try_from(harness.submitted()).unwrap();
        assert!(first.grammar.is_none() && second.grammar.is_some());
        assert_eq!(
            *second.prompt,
            bytes(&format!("{PROMPT}{before}<tool_call>\n"))
        );

        let events = harness.events(CHAT, &request(true));
        let streamed = joined(&events, "/choices/0/delta/tool_calls/0/function/arguments");
        assert_eq!(streamed, r#"{"sum": 1}{"sum": 5}"#);
    }
}

#[test]
fn every_api_has_strict_tools() {
    let harness = caller(call(&[]));
    let tool = json!({"name": "pay", "input_schema": schema(), "strict": true});
    let message = harness.whole("/v1/messages", &body(CHAT, json!({"tools": [tool]})));
    assert_eq!(message["content"][0]["input"], json!({"sum": 5}));
    let tool = json!({"type": "function", "name": "pay", "parameters": schema(), "strict": true});
    let response = harness.whole("/v1/responses", &json!({"input": "go", "tools": [tool]}));
    assert_eq!(response["output"][0]["arguments"], r#"{"sum": 5}"#);
}

#[test]
fn with_no_room_to_write_it_again_the_call_is_withheld() {
    let wrong = call(&[]);
    let limit = json!({"max_tokens": wrong.len() - "</tool_call>".len()});
    let answer = caller(wrong).whole(CHAT, &merged(&request(true), limit));
    assert!(arguments(&answer).is_empty());
    assert_eq!(answer["choices"][0]["finish_reason"], "length");
}

#[test]
fn a_custom_tools_input_that_strays_from_its_grammar_is_written_again() {
    let format = json!({"type": "grammar", "syntax": "lark", "definition": "start: \"a\"+"});
    let tool = json!({"type": "custom", "name": "pay", "format": format});
    for (first, given, tries) in [("aaa", "aaa", 1), ("aba", "a", 2)] {
        let (harness, free) = (caller(String::new()), call(&[("input", first)]));
        harness.script(move |request| {
            let again = r#"{"name": "pay", "arguments": {"input": "a"}}"#;
            let text = request.grammar.as_ref().map_or(&*free, |_| again);
            updates(request, &[bytes(text), vec![EOS]].concat(), &[4])
        });
        let response = harness.whole("/v1/responses", &json!({"input": "go", "tools": [tool]}));
        assert_eq!(response["output"].as_array().map(Vec::len), Some(1));
        assert_eq!(response["output"][0]["input"], given);
        assert_eq!(harness.submitted().len(), tries);
    }
}
