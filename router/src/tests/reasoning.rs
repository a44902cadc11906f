//! Reasoning that is ended at its budget, or followed by a grammar.

use serde_json::{Value, json};
use tgi_trtllm_bridge::Request;

use super::harness::{CHAT, CONTEXT, Harness, body, joined, merged, updates};
use super::vocabularies::{EOS, Kind, bytes};

const PROMPT: &str = "go<think>";
const CLOSING: &str = "\n</think>\n\n";

/// The texts of the blocks, the message, and what reached the backend.
fn ask(budget: u32, max_tokens: u32, max_input_tokens: u32) -> (Vec<Value>, Value, Vec<Request>) {
    let harness = Harness::with(Kind::ByteLevel, |config, ready| {
        let template = "{{ messages[0].content }}<think>";
        config.chat_templates = [("default".into(), template.into())].into();
        ready.limits.max_input_tokens = max_input_tokens;
    });
    harness.script(|request| {
        let closed = request.prompt.ends_with(&bytes(CLOSING));
        let text = if closed { "Hm" } else { "123456</think>Yes" };
        updates(request, &[bytes(text), vec![EOS]].concat(), &[4])
    });
    let body = json!({
        "messages": [{"role": "user", "content": "go"}],
        "max_tokens": max_tokens,
        "thinking": {"type": "enabled", "budget_tokens": budget},
    });
    let message = harness.whole("/v1/messages", &body);
    let text = |block: &Value| block[block["type"].as_str().unwrap()].clone();
    let texts = message["content"].as_array().unwrap().iter().map(text);
    (texts.collect(), message, harness.submitted())
}

#[test]
fn the_model_answers_after_what_it_has_thought_so_far() {
    let (texts, message, requests) = ask(3, 50, CONTEXT);
    assert_eq!(texts, ["123", "Hm"]);
    assert_eq!(message["stop_reason"], "end_turn");
    let spent = 3 + CLOSING.len();
    let usage = json!({
        "input_tokens": PROMPT.len(),
        "cache_read_input_tokens": 0,
        "cache_creation_input_tokens": 0,
        "output_tokens": spent + 3,
    });
    assert_eq!(message["usage"], usage);
    assert_eq!(*requests[1].prompt, bytes(&format!("{PROMPT}123{CLOSING}")));
    assert_eq!(requests[1].max_new_tokens as usize, 50 - spent);
}

#[test]
fn reasoning_within_its_budget_is_left_alone() {
    let (texts, _, requests) = ask(15, 50, CONTEXT);
    assert_eq!(texts, ["123456", "Yes"]);
    assert_eq!(requests.len(), 1);
}

#[test]
fn the_limits_on_input_and_output_still_hold() {
    let (texts, ..) = ask(5, 50, (PROMPT.len() + 2 + CLOSING.len()) as u32);
    assert_eq!(texts, ["12", "Hm"]);
    for (max_tokens, max_input_tokens) in [(14, CONTEXT), (50, PROMPT.len() as u32)] {
        let (_, message, requests) = ask(3, max_tokens, max_input_tokens);
        assert_eq!(message["stop_reason"], "max_tokens");
        assert_eq!(requests.len(), 1);
    }
}

/// Opens reasoning in the prompt, as DeepSeek-R1's does.
const OPENS: &str = "{{ messages[0].content }}<think>\n{{ '' }}";
/// Leaves the opening to the model, as Qwen3's does.
const SWITCHES: &str =
    "{{ messages[0].content }}{{ '<think></think>' if enable_thinking is false }}";
const ANSWER: &str = r#"{"a":1}"#;

/// The model writes `free` with no grammar and `constrained` under one, and then EOS.
fn thinker(template: &str, free: &'static str, constrained: &'static str) -> Harness {
    let harness = Harness::with(Kind::ByteLevel, |config, ready| {
        config.chat_templates = [("default".into(), template.into())].into();
        (ready.limits.max_input_tokens, ready.limits.max_total_tokens) = (2000, 2000);
    });
    harness.script(move |request| {
        let text = request.grammar.as_ref().map_or(free, |_| constrained);
        updates(request, &[bytes(text), vec![EOS]].concat(), &[4])
    });
    harness
}

fn structured(thinks: Value) -> Value {
    let options = json!({
        "response_format": {"type": "json_object"},
        "chat_template_kwargs": thinks,
        "stop": ["Hm", "\n\n"],
    });
    body(CHAT, options)
}

#[test]
fn a_grammar_starts_where_reasoning_that_was_asked_for_ends() {
    // The model closes its reasoning, or stops inside it, or stops at once.
    for (free, reasoning, read) in [
        ("Hm.</think>Not JSON", json!("Hm."), "Hm.</think>\n\n"),
        ("Hm.", json!("Hm."), "Hm.\n</think>\n\n"),
        ("", Value::Null, CLOSING),
    ] {
        for template in [OPENS, SWITCHES] {
            let harness = thinker(template, free, ANSWER);
            let request = structured(json!({"enable_thinking": true}));
            let choice = &harness.whole(CHAT, &request)["choices"][0];
            assert_eq!(choice["message"]["reasoning"], reasoning, "{choice}");
            assert_eq!(choice["message"]["content"], ANSWER, "{choice}");
            assert_eq!(choice["finish_reason"], "stop");
            let [first, second] = <[_; 2]>::try_from(harness.submitted()).unwrap();
            assert!(first.grammar.is_none() && second.grammar.is_some());
            assert_eq!(*second.prompt, bytes(&format!("{PROMPT}\n{read}")));
            let events = harness.events(CHAT, &request);
            assert_eq!(joined(&events, "/choices/0/delta/content"), ANSWER);
        }
    }
}

#[test]
fn an_effort_or_a_templates_own_switch_asks_for_reasoning_too() {
    let effort = |effort| merged(&structured(json!({})), json!({"reasoning_effort": effort}));
    for (request, reasoning) in [
        (effort("low"), json!("Hm.")),
        (structured(json!({"thinking": true})), json!("Hm.")),
        (effort("none"), Value::Null),
    ] {
        let harness = thinker(SWITCHES, "Hm.</think>Not JSON", ANSWER);
        let message = &harness.whole(CHAT, &request)["choices"][0]["message"];
        assert_eq!(message["reasoning"], reasoning, "{request}");
        assert_eq!(message["content"], ANSWER);
    }
}

const HARMONY: &str = "{# <|channel|>analysis<|message|> reasoning_effort #}<|start|>assistant";

#[test]
fn the_router_writes_the_header_of_a_grammars_answer() {
    let harness = thinker(HARMONY, "Hm.<|end|><|start|>Not JSON", ANSWER);
    let answer = harness.whole(CHAT, &structured(json!({"reasoning_effort": "low"})));
    let message = &answer["choices"][0]["message"];
    assert_eq!(
        [&message["reasoning"], &message["content"]],
        ["Hm.", ANSWER]
    );
    let prompt = "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>\
        <|start|>assistant<|channel|>final<|message|>";
    assert_eq!(*harness.submitted()[1].prompt, bytes(prompt));
}

#[test]
fn stop_strings_apply_only_to_the_answer() {
    let channels = "<|channel|>analysis<|message|>The Question: is easy.<|end|>\
        <|start|>assistant<|channel|>final<|message|>Four.Question: Why?";
    let thought = json!("The Question: is easy.");
    for (template, text, reasoning, content) in [
        (
            OPENS,
            "The Question: is easy.</think>\n\nFour.\nMore",
            &thought,
            "Four.",
        ),
        (
            SWITCHES,
            "\n<think>The Question: is easy.</think>Four.<",
            &thought,
            "Four.",
        ),
        (HARMONY, channels, &thought, "Four."),
        (SWITCHES, " <thin ice", &Value::Null, " "),
    ] {
        let harness = thinker(template, text, "");
        let request = body(CHAT, json!({"stop": ["Question:", "\n", "<"]}));
        let message = &harness.whole(CHAT, &request)["choices"][0]["message"];
        assert_eq!(
            (&message["reasoning"], &message["content"]),
            (reasoning, &json!(content))
        );
        let events = harness.events(CHAT, &request);
        assert_eq!(joined(&events, "/choices/0/delta/content"), content);
    }
}

#[test]
fn a_grammar_applies_at_once_unless_the_request_and_the_template_have_reasoning() {
    let only_mentions = "{{ messages[0].content | replace('<think>', '') }}";
    for (template, thinks) in [
        (OPENS, json!({})),
        (SWITCHES, json!({})),
        (only_mentions, json!({"enable_thinking": true})),
    ] {
        let harness = thinker(template, "Hm.", ANSWER);
        let answer = harness.whole(CHAT, &structured(thinks));
        assert_eq!(answer["choices"][0]["message"]["content"], ANSWER);
        assert_eq!(harness.submitted().len(), 1);
    }
}

#[test]
fn thinking_keeps_its_budget_before_an_output_format_or_a_forced_call() {
    let format = json!({"output_config": {"format": {"type": "json_object"}}});
    let call = json!({"tools": [{"name": "f"}], "tool_choice": {"type": "tool", "name": "f"}});
    for (options, constrained, field, expected) in [
        (format, ANSWER, "text", json!(ANSWER)),
        (
            call,
            r#"{"name":"f","arguments":{"a":1}}"#,
            "input",
            json!({"a": 1}),
        ),
    ] {
        let harness = thinker(SWITCHES, "123456</think>Yes", constrained);
        let thinking = json!({"thinking": {"type": "enabled", "budget_tokens": 3}});
        let message = harness.whole("/v1/messages", &merged(&body(CHAT, options), thinking));
        assert_eq!(message["content"][0]["thinking"], "123", "{message}");
        assert_eq!(message["content"][1][field], expected, "{message}");
    }
}
