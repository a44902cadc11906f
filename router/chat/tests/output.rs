//! The output parser, set up by small templates that print a call as each model family does.

mod support;

use proptest::prelude::*;
use serde_json::{Map, Value, json};
use support::{Answer, answer, read, tokens};
use tgi_trtllm_chat::{
    AnswerFormat, ChatTemplates, Conversation, Delta, Message, OutputParser, Tool, ToolChoice,
};

const HERMES: &str =
    r#"<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments|tojson }}}</tool_call>"#;
const XML: &str = "<tool_call>\n<function={{ f.name }}>{{ f.arguments }}</function></tool_call>";
const LLAMA: &str = r#"{"name": "{{ f.name }}", "parameters": {{ f.arguments|tojson }}}"#;
const MISTRAL: &str = "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments|tojson }}";
const GLM: &str = "<tool_call>{{ f.name }}<arg_key>{{ f.arguments }}";
const GEMMA: &str = "<|tool_call>call:{{ f.name }}{{ f.arguments }}";
const DSML: &str = r#"<｜DSML｜tool_calls><｜DSML｜invoke name="{{ f.name }}">{{ f.arguments }}"#;
const KIMI_K2: &str = "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments }}";
const KIMI_K3: &str =
    r#"<|open|>tools<|sep|><|open|>call tool="{{ f.name }}"{{ f.arguments }}<|open|>think<|sep|>"#;
const HARMONY: &str =
    "<|channel|>analysis<|message|> to=functions.{{ f.name }}<|channel|>{{ f.arguments }}";
const UNKNOWN: &str = "{{ f.name }}({{ f.arguments }})";

fn conversation() -> Conversation {
    let parameters = json!({
        "type": "object",
        "properties": {
            "title": { "type": "string" },
            "year": { "type": "integer" },
            "used": { "type": "boolean" },
            "tags": { "type": "array" },
            "shelf": { "properties": { "rows": { "items": { "type": "integer" } } } },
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

fn parse(call: &str, text: &str) -> Answer {
    let parser = parser_for(call, "", conversation());
    let whole = read(parser.clone(), [text]);
    assert_eq!(read(parser, tokens(text, 1)), whole, "{text}");
    whole
}

/// The arguments of the one call that is all of `text`.
fn arguments(call: &str, text: &str) -> Value {
    let Answer { content, calls, .. } = parse(call, text);
    assert_eq!((content.as_str(), calls.len()), ("", 1), "{text}");
    serde_json::from_str(&calls[0].1).expect("it is JSON")
}

fn xml_call(key: &str, text: &str) -> String {
    let parameter = format!("<parameter={key}>\n{text}\n</parameter>");
    format!("<tool_call>\n<function=find>\n{parameter}\n</function>\n</tool_call>")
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

/// Its template prints no call, and only describes one.
#[test]
fn granite_3_is_known_by_its_instructions() {
    let told = "{% if tools %}Respond with <|tool_call|> followed by a JSON list.{% endif %}";
    let parser = parser_for("", told, conversation());
    let calls = format!(
        r#"[{{"arguments": {}, "name": "find"}}, {{"name": "now", "arguments": {{}}}}]"#,
        FIND.1
    );
    for marker in ["<|tool_call|>", "<tool_call>"] {
        let text = format!("Let me look. {marker}{calls}");
        let expected = answer("", "Let me look.", &[FIND, NOW]);
        assert_eq!(read(parser.clone(), tokens(&text, 3)), expected, "{text}");
    }
    assert_eq!(read(parser, [calls]), answer("", "", &[FIND, NOW]));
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
        (XML, "A call opens with `<function=NAME>` and so on."),
        (XML, "Use <function=find> to look, then <function=now>."),
        (XML, "<function=finder>\n</function>"),
        (
            HERMES,
            r#"<tool_call>{"name": "rm", "arguments": {}}</tool_call>"#,
        ),
        (MISTRAL, "[TOOL_CALLS]rm[ARGS]{}"),
        (MISTRAL, "[TOOL_CALLS] now is a word {sic}"),
        (GLM, "<tool_call>find it</tool_call>"),
        (HARMONY, "assistants write no header"),
        (XML, "A stray </think> stays."),
        (XML, "<thin ice, and a late <think>"),
    ];
    for (call, text) in texts {
        assert_eq!(parse(call, text), answer("", text, &[]));
    }
}

#[test]
fn a_marker_inside_a_value_is_part_of_it() {
    for text in [
        "END = \"</parameter>\"\nprint(END)",
        "<a>\n</parameter>\n</a>",
        "a</parameter></function></tool_call>b",
        "<function>\n</function>\nmore",
        "a\n<parameter=title>\nb\n<parameter=unlisted>",
        "<tool_call></think><|im_start|>",
    ] {
        assert_eq!(
            arguments(XML, &xml_call("title", text)),
            json!({ "title": text })
        );
    }
}

#[test]
fn values_get_the_schemas_types_where_one_reading_is_plain() {
    for (key, text, expected) in [
        (
            "tags",
            r#"['a', "it's", '\x07']"#,
            json!(["a", "it's", "\x07"]),
        ),
        ("tags", "(1, None,)", json!([1, null])),
        ("tags", "[a b, c", json!(["a b", "c"])),
        ("tags", "[1] or so", json!("[1] or so")),
        (
            "shelf",
            "{'k': True, 'rows': ['1']}",
            json!({"k": true, "rows": [1]}),
        ),
        ("year", "\"1949\"", json!(1949)),
        ("year", "+007", json!(7)),
        ("year", "soon", json!("soon")),
        ("used", "FALSE", json!(false)),
        (
            "note",
            "a note of some length",
            json!("a note of some length"),
        ),
        ("other", "[TODO]", json!("[TODO]")),
    ] {
        assert_eq!(
            arguments(XML, &xml_call(key, text)),
            json!({ key: expected })
        );
    }
}

#[test]
fn the_arguments_of_a_finished_call_are_json() {
    for (text, expected) in [
        (
            r#"{"title": 1984, "year": "1949", "tags": "[1]"}}"#,
            json!({"title": "1984", "year": 1949, "tags": [1]}),
        ),
        (
            "{'used': True, note: None,}}",
            json!({"used": true, "note": null}),
        ),
        ("{\"title\": \"a\nb\\d\"}}", json!({"title": "a\nb\\d"})),
        (
            r#"{"title": "say "hi" now" "year": 1}}"#,
            json!({"title": "say \"hi\" now", "year": 1}),
        ),
        (
            r#"{"title": "\ud83d\udc33\ud83d!"}}"#,
            json!({"title": "🐳\u{fffd}!"}),
        ),
        (r#"{"tags": [1, 2}}"#, json!({"tags": [1, 2]})),
        (r#"{"tags": ["a"]</tool_call>"#, json!({"tags": ["a"]})),
        (r#"{"year": 1, "title":"#, json!({"year": 1})),
        (r#""{'year': 1}"}"#, json!({"year": 1})),
    ] {
        let call = format!(r#"<tool_call>{{"name": "find", "arguments": {text}"#);
        assert_eq!(arguments(HERMES, &call), expected);
    }
    for end in ["", "\n</parameter>", "\n</function>"] {
        let call = format!("<function=find>\n<parameter=title>\nEmma{end}");
        assert_eq!(arguments(XML, &call), json!({"title": "Emma"}));
    }
}

#[test]
fn a_call_ends_the_reasoning() {
    for (call, text) in [
        (
            XML,
            "<tool_call>\n<function=now>\n</function>\n</tool_call>",
        ),
        (HERMES, r#"<tool_call>{"name": "now"}</tool_call>"#),
        (MISTRAL, "[TOOL_CALLS]now[ARGS]{}"),
        (GLM, "<tool_call>now</tool_call>"),
        (GEMMA, "<|tool_call>call:now{}<tool_call|>"),
    ] {
        for (after, content) in [("", ""), ("\n</think>\n\nDone.", "Done.")] {
            let text = format!("<think>I should look.\n{text}{after}");
            assert_eq!(
                parse(call, &text),
                answer("I should look.", content, &[NOW])
            );
        }
    }
    let thought = r#"Is it <tool_call>{"name": "fi"#;
    let text = format!("<think>{thought}</think>No.");
    assert_eq!(parse(HERMES, &text), answer(thought, "No.", &[]));
}

/// `published.rs` has the other formats, from their real templates.
#[test]
fn formats_with_no_template_in_trl_are_read() {
    for (call, text) in [
        (
            r#"<minimax:tool_call><invoke name="{{ f.name }}">{{ f.arguments }}"#,
            "<think>Hm.</think>Looking.<minimax:tool_call>\n<invoke name=\"find\">\n\
            <parameter name=\"note\">a note</parameter>\n</invoke>\n\
            <invoke name=\"now\">\n</invoke>\n</minimax:tool_call>",
        ),
        (
            "<seed:tool_call><function={{ f.name }}>{{ f.arguments }}",
            "<think>Hm.</think>Looking.<seed:tool_call>\n<function=find>\n\
            <parameter=note>a note</parameter>\n</function>\n</seed:tool_call>\
            <seed:tool_call>\n<function=now>\n</function>\n</seed:tool_call>",
        ),
        (
            KIMI_K2,
            "<think>Hm.</think>Looking.<|tool_calls_section_begin|>\
            <|tool_call_begin|>functions.find:0<|tool_call_argument_begin|>{\"note\": \"null\"}\
            <|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>\
            <|tool_call_end|><|tool_calls_section_end|>",
        ),
        (
            KIMI_K3,
            "<|open|>think<|sep|>Hm.<|close|>think<|sep|>\
            <|open|>response<|sep|>Looking.<|close|>response<|sep|><|open|>tools<|sep|>\
            <|open|>call tool=\"find\" index=\"1\"<|sep|>\
            <|open|>argument key=\"note\" type=\"string\"<|sep|>null<|close|>argument<|sep|>\
            <|close|>call<|sep|><|open|>call tool=\"now\" index=\"2\"<|sep|><|close|>call<|sep|>\
            <|close|>tools<|sep|><|close|>message<|sep|>",
        ),
        (
            DSML,
            "<think>Hm.</think>Looking.\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"find\">\n\
            <｜DSML｜parameter name=\"note\" string=\"true\">null</｜DSML｜parameter>\n\
            </｜DSML｜invoke>\n<｜DSML｜invoke name=\"now\">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
        ),
    ] {
        // Only a format that marks its strings can tell this word from null.
        let note = if text.contains("null") {
            "null"
        } else {
            "a note"
        };
        let find = format!(r#"{{"note": "{note}"}}"#);
        assert_eq!(
            parse(call, text),
            answer("Hm.", "Looking.", &[("find", &find), NOW])
        );
    }
    let mut deltas = Vec::new();
    let text = "<|tool_call_begin|>functions.now:7<|tool_call_argument_begin|>{";
    parser_for(KIMI_K2, "", conversation()).push(text, &mut deltas);
    assert!(matches!(&deltas[0], Delta::ToolCall { id, .. } if id == "functions.now:7"));
}

#[test]
fn harmony_messages_go_where_their_headers_say() {
    let text = "<|channel|>analysis<|message|>One.<|end|>\
        <|start|>assistant<|channel|>commentary<|message|>Looking.<|end|>\
        <|start|>assistant<|channel|>analysis<|message|>Two.<|end|>\
        <|start|>assistant<|channel|>commentary to=functions.now <|constrain|>json<|message|>";
    for body in ["{}", "{}<|call|>", ""] {
        let expected = answer("One.\nTwo.", "Looking.", &[NOW]);
        assert_eq!(parse(HARMONY, &format!("{text}{body}")), expected);
    }
    let unlisted = " to=functions.rm<|channel|>commentary json<|message|>{}";
    assert_eq!(parse(HARMONY, unlisted), answer("", "{}", &[]));
    assert_eq!(parse(HARMONY, "<|channel|>fin"), Answer::default());
}

#[test]
fn a_model_that_repeats_a_marker_costs_little() {
    for (call, unit) in [(XML, "<tool_call>"), (HERMES, "<tool_call>{\""), (GLM, " ")] {
        let text = unit.repeat(20_000);
        let parser = parser_for(call, "", conversation());
        assert_eq!(read(parser, [&text]), answer("", &text, &[]));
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
        {\"name\": \"find\", ¦\"arguments\": ¦{\"a\": ¦null¦find¦{¦}¦[¦]¦\"¦\\¦,¦;¦<¦>¦\n¦ ¦鲸¦\
        :¦'¦(¦)¦\\u¦d83d¦<arg_key>¦</arg_key><arg_value>¦</arg_value>¦<|tool_call>call:find{¦<|\"|>¦\
        <tool_call>{\"name\": \"find\", \"arguments\": {¦<parameter=tags>¦\"tags\": ";
    let known = prop::sample::select(fragments.split('¦').map(String::from).collect::<Vec<_>>());
    prop_oneof![9 => known, 1 => ".{0,3}"]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_answer_does_not_depend_on_the_cuts(
        parser in prop::sample::select(
            [HERMES, XML, LLAMA, MISTRAL, GLM, GEMMA, UNKNOWN].map(|call| parser_for(call, "", conversation())).to_vec()
        ),
        fragments in prop::collection::vec(fragment(), 0..24),
        size in 1..5_usize,
    ) {
        let text = fragments.concat() + ".";
        let characters: Vec<char> = text.chars().collect();
        let whole = read(parser.clone(), [&text]);
        let pieces = characters.chunks(size).map(String::from_iter);
        prop_assert_eq!(&read(parser, pieces), &whole);
        if whole.calls.is_empty() && !text.trim_start().starts_with("<think>") {
            prop_assert_eq!(whole.content, text);
        }
    }
}
