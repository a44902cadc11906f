//! The output parser, set up by small templates that print a call as each model family does.

use proptest::prelude::*;
use serde_json::{Map, Value, json};
use tgi_trtllm_chat::{
    AnswerFormat, ChatTemplates, Conversation, Delta, Message, OutputParser, Tool, ToolChoice,
};

const HERMES: &str =
    r#"<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments|tojson }}}</tool_call>"#;
const XML: &str = "<tool_call>\n<function={{ f.name }}>{{ f.arguments }}</function></tool_call>";
const LLAMA: &str = r#"{"name": "{{ f.name }}", "parameters": {{ f.arguments|tojson }}}"#;
const MISTRAL: &str = "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments|tojson }}";
const UNKNOWN: &str = "{{ f.name }}({{ f.arguments }})";

fn conversation() -> Conversation {
    let parameters = json!({
        "type": "object",
        "properties": {
            "title": { "type": "string" },
            "year": { "type": "integer" },
            "used": { "type": "boolean" },
            "tags": { "type": "array" },
            "note": { "anyOf": [{ "$ref": "#/$defs/text" }, { "type": "null" }] },
        },
        "$defs": { "text": { "type": "string" } },
    });
    let tool = |name: &str, parameters| Tool {
        name: name.into(),
        parameters,
        ..Tool::default()
    };
    Conversation {
        messages: vec![Message::new("user", "Hi")],
        tools: vec![tool("find", Some(parameters)), tool("now", None)],
        ..Conversation::default()
    }
}

fn parser_for(call: &str, header: &str, conversation: Conversation) -> OutputParser {
    let source = [
        "{# <think> #}{{ tools|tojson }}{% for m in messages %}{{ m.content }}",
        "{% for c in m.tool_calls %}{% set f = c.function %}",
        call,
        "{% endfor %}{% endfor %}",
        header,
    ];
    let templates = ChatTemplates::new([("default".into(), source.concat())], Map::new());
    let prompt = templates.and_then(|templates| templates.render(conversation));
    prompt.expect("it renders").parser.expect("it has a parser")
}

#[derive(Debug, Default, PartialEq)]
struct Answer {
    reasoning: String,
    content: String,
    calls: Vec<(String, String)>,
}

fn answer(reasoning: &str, content: &str, calls: &[(&str, &str)]) -> Answer {
    Answer {
        reasoning: reasoning.into(),
        content: content.into(),
        calls: calls
            .iter()
            .map(|&(name, text)| (name.into(), text.into()))
            .collect(),
    }
}

/// Joins the deltas as a client does, checking the promises that APIs rely on.
fn read<S: AsRef<str>>(mut parser: OutputParser, pieces: impl IntoIterator<Item = S>) -> Answer {
    let mut deltas = Vec::new();
    for piece in pieces {
        parser.push(piece.as_ref(), &mut deltas);
    }
    parser.finish(&mut deltas);
    let mut answer = Answer::default();
    let mut in_call = false;
    for delta in &deltas {
        let (joined, text) = match delta {
            Delta::Content(text) => (&mut answer.content, text),
            Delta::Reasoning(text) => (&mut answer.reasoning, text),
            Delta::Arguments { index, text } => {
                assert!(in_call && index + 1 == answer.calls.len());
                (&mut answer.calls[*index].1, text)
            }
            Delta::ToolCall { index, name, .. } => {
                assert_eq!(*index, answer.calls.len());
                answer.calls.push((String::new(), String::new()));
                (&mut answer.calls[*index].0, name)
            }
        };
        assert!(!text.is_empty());
        joined.push_str(text);
        in_call = matches!(delta, Delta::ToolCall { .. } | Delta::Arguments { .. });
    }
    assert_eq!(parser.tool_calls(), answer.calls.len());
    answer
}

fn parse(call: &str, text: &str) -> Answer {
    read(parser_for(call, "", conversation()), [text])
}

const FIND: (&str, &str) = ("find", r#"{"title": "a } </tool_call> \" b"}"#);
const NOW: (&str, &str) = ("now", "{}");

#[test]
fn every_json_spelling_gives_the_same_calls() {
    let spellings = [
        (
            HERMES,
            r#"<tool_call> {"name": "find", "arguments": @} </tool_call> <tool_call>{"name": "now"}</tool_call> "#,
        ),
        (
            HERMES,
            r#"<tool_call>{"id": 7, "arguments": @, "name": "find"}}<tool_call>{"name": "now", "arguments": "{}"}"#,
        ),
        (
            HERMES,
            r#"<tool_call>{"name": "find", "arguments": @</tool_call><tool_call>{"name": "now", "arguments": null}"#,
        ),
        (
            LLAMA,
            r#" {"name": "find", "parameters": @}; {"name": "now", "arguments": {}}"#,
        ),
        (
            LLAMA,
            r#"<|python_tag|>{"type": "function", "name": "find", "parameters": @};{"name": "now"}"#,
        ),
        (
            MISTRAL,
            r#"[TOOL_CALLS] [{"name": "find", "arguments": @, "id": "abc"}, {"name": "now", "arguments": {}}]"#,
        ),
        (MISTRAL, "[TOOL_CALLS]find[ARGS]@[TOOL_CALLS]now{}"),
        (
            MISTRAL,
            "[TOOL_CALLS]find[CALL_ID]abcdefghi[ARGS]@[TOOL_CALLS]now[ARGS]{}",
        ),
        (
            UNKNOWN,
            r#"[{"name": "find", "arguments": @}, {"name": "now", "arguments": {}}]"#,
        ),
    ];
    for (call, text) in spellings {
        let text = text.replace('@', FIND.1);
        assert_eq!(parse(call, &text), answer("", "", &[FIND, NOW]), "{text}");
    }
}

#[test]
fn xml_values_are_typed_by_the_schema() {
    let values = [
        ("title", "1984\n  \"x\" <b>\n"),
        ("year", "1949"),
        ("used", "True"),
        ("tags", "[\"a\"]"),
        ("note", "12"),
        ("other", "free text"),
    ];
    let parameters = values.map(|(key, text)| format!("<parameter={key}>\n{text}\n</parameter>\n"));
    let call = format!("<function=find>\n{}</function>", parameters.concat());
    let expected = json!({
        "title": "1984\n  \"x\" <b>\n", "year": 1949, "used": true, "tags": ["a"], "note": "12",
        "other": "free text",
    });
    for text in [
        format!("Sure.\n\n<tool_call>\n{call}\n</tool_call>"),
        format!("Sure. {call}"),
    ] {
        let Answer { content, calls, .. } = parse(XML, &text);
        assert_eq!(
            (content.as_str(), calls.len(), calls[0].0.as_str()),
            ("Sure.", 1, "find")
        );
        assert_eq!(
            serde_json::from_str::<Value>(&calls[0].1).unwrap(),
            expected
        );
    }
    let unclosed = "<function=find>\n<parameter=note>\nNone\n<parameter=year>\n5\n</function>";
    assert_eq!(
        parse(XML, unclosed).calls[0].1,
        r#"{"note": null, "year": 5}"#
    );
}

#[test]
fn what_only_resembles_a_call_is_content() {
    let texts = [
        (
            HERMES,
            " Write <tool_call> and </tool_call> around it. <tool_c",
        ),
        (HERMES, r#"<tool_call>{"nam"#),
        (LLAMA, r#"{"name": "Ada", "parameters": {}}"#),
        (LLAMA, r#"{"name": "find", "born": 1815}"#),
        (LLAMA, "[1] A footnote.\n"),
        (MISTRAL, "[TOOL_CALLS] is a token {sic}"),
        (XML, "<tool_call>\n<b>bold</b>"),
        (XML, "<thin ice, and a late <think>"),
    ];
    for (call, text) in texts {
        assert_eq!(parse(call, text), answer("", text, &[]));
    }
}

#[test]
fn reasoning_content_and_calls_are_split() {
    let text = "\n<think>\nA <tool_call>?\n</think>\n\nFirst.\n<tool_call>{\"name\": \"now\"}</tool_call>Then.";
    assert_eq!(
        parse(HERMES, text),
        answer("A <tool_call>?", "First.\nThen.", &[NOW])
    );
    assert_eq!(
        parse(HERMES, "<think>cut </thi"),
        answer("cut </thi", "", &[])
    );
    let opened = parser_for(HERMES, "<think>\n\n", conversation());
    assert!(opened.is_reasoning());
    assert_eq!(
        read(opened, ["Hm.</think> Yes."]),
        answer("Hm.", "Yes.", &[])
    );
}

#[test]
fn arguments_stream_before_the_call_ends() {
    let starts = [
        (
            HERMES,
            r#"<tool_call>{"name": "find", "arguments": {"title": "Mob"#,
        ),
        (MISTRAL, r#"[TOOL_CALLS]find[ARGS]{"title": "Mob"#),
        (
            XML,
            "<tool_call>\n<function=find>\n<parameter=title>\nMob\n</par",
        ),
    ];
    for (call, text) in starts {
        let mut deltas = Vec::new();
        parser_for(call, "", conversation()).push(text, &mut deltas);
        let text = r#"{"title": "Mob"#.into();
        assert_eq!(deltas[1..], [Delta::Arguments { index: 0, text }]);
    }
}

#[test]
fn without_parallel_calls_only_the_first_counts() {
    let single = Conversation {
        single_tool_call: true,
        ..conversation()
    };
    let text = r#"[TOOL_CALLS]now{}[TOOL_CALLS]find{"year": 1}"#;
    assert_eq!(
        read(parser_for(MISTRAL, "", single), [text]),
        answer("", "", &[NOW])
    );
}

#[test]
fn under_a_grammar_markers_are_text() {
    let forced = Conversation {
        tool_choice: ToolChoice::Required,
        ..conversation()
    };
    let text = format!(r#"[{{"name": "find", "arguments": {}}}]"#, FIND.1);
    assert_eq!(
        read(parser_for(XML, "<think>", forced), [text]),
        answer("", "", &[FIND])
    );

    let answer_format = AnswerFormat::JsonSchema("{}".into());
    let either = parser_for(
        HERMES,
        "",
        Conversation {
            answer_format,
            ..conversation()
        },
    );
    let text = r#"{"name": "<tool_call>{}"}"#;
    assert_eq!(read(either.clone(), [text]), answer("", text, &[]));
    assert_eq!(
        read(either, [r#"{"name":"now","arguments":{}}"#]),
        answer("", "", &[NOW])
    );
}

#[test]
fn only_its_own_special_tokens_are_markers() {
    let parser = parser_for(MISTRAL, "", conversation());
    let tokens = ["[TOOL_CALLS]", "[ARGS]", "</think>", "</s>", "<tool_call>"];
    assert_eq!(
        tokens.map(|token| parser.is_marker(token)),
        [true, true, true, false, false]
    );
}

fn fragment() -> impl Strategy<Value = String> {
    let fragments = "<think>¦</think>¦<tool_call>¦</tool_call>¦<|python_tag|>¦[TOOL_CALLS]¦[ARGS]¦\
        <function=¦<function=find>¦</function>¦<parameter=title>¦<parameter=note>¦</parameter>¦\
        {\"name\": \"find\", ¦\"arguments\": ¦{\"a\": ¦null¦find¦{¦}¦[¦]¦\"¦\\¦,¦;¦<¦>¦\n¦ ¦鲸";
    let known = prop::sample::select(fragments.split('¦').map(String::from).collect::<Vec<_>>());
    prop_oneof![9 => known, 1 => ".{0,3}"]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_answer_does_not_depend_on_the_cuts(
        parser in prop::sample::select(
            [HERMES, XML, LLAMA, MISTRAL, UNKNOWN].map(|call| parser_for(call, "", conversation())).to_vec()
        ),
        fragments in prop::collection::vec(fragment(), 0..24),
        size in 1..9_usize,
    ) {
        let text = fragments.concat();
        let characters: Vec<char> = text.chars().collect();
        let whole = read(parser.clone(), [&text]);
        let pieces = characters.chunks(size).map(String::from_iter);
        prop_assert_eq!(&read(parser.clone(), pieces), &whole);
        prop_assert_eq!(&read(parser, &fragments), &whole);
        if whole.calls.is_empty() && !text.trim_start().starts_with("<think>") {
            prop_assert_eq!(whole.content, text);
        }
    }
}
