//! The grammars of tools whose input is plain text.

#[expect(dead_code, reason = "these tests need only a part of it")]
mod support;

use serde_json::{Map, Value, json};
use support::read;
use tgi_trtllm_chat::InputGrammar::{Lark, Regex};
use tgi_trtllm_chat::{
    ChatError, ChatPrompt, ChatTemplates, Conversation, InputGrammar, Message, Tool, ToolChoice,
};

const LIST: &str = r#"
// One item a line.
start: "begin" LF item+ [FOOTER] -> list
?item: ("-" | "+ ") /(.+)/ LF  # Any text.
     | COUNT ~ 2..3 _END
COUNT.2: "0".."3" | "x"i
_END: /;\/?/
FOOTER: "end" "!"{1,2}
%import common.LF
"#;
const SUM: &str = r#"
start: term ("+" term)*
term: NUMBER | NAME
NAME: LETTER LETTER
%import common (NUMBER, LETTER)
%import common.WS_INLINE -> SPACE
%ignore SPACE
%ignore "_"
"#;

fn render(grammar: InputGrammar, tool_choice: ToolChoice) -> Result<ChatPrompt, ChatError> {
    let source = "{{ tools|tojson }}<tool_call>".to_owned();
    let tool = Tool {
        name: "say".into(),
        parameters: Some(json!({"properties": {"input": {}}, "required": ["input"]})),
        strict: true,
        grammar: Some(grammar),
        ..Tool::default()
    };
    ChatTemplates::new([("default".into(), source)], Map::new())?.render(Conversation {
        messages: vec![Message::new("user", "Hi")],
        tools: vec![tool],
        tool_choice,
        ..Conversation::default()
    })
}

#[test]
fn a_call_is_given_out_only_if_its_input_matches() {
    let cases: [(_, &[&str], &[&str]); 5] = [
        (
            Lark(LIST.into()),
            &["begin\n-a \"鲸\"\\\n", "begin\n+ b\n0X;3x1;/end!!"],
            &[
                "begin\n",
                "begin\n-\n",
                "begin\n-a\nb\n",
                "begin\n0;",
                "begin\n04;",
                "begin\n-a\nend",
            ],
        ),
        (
            Lark(SUM.into()),
            &["1+ab", " 1.5e3 _+\tab+.5 "],
            &["1 2", "a b", "1+", "1\n"],
        ),
        (
            Regex(r"^\d{2}$|^no".into()),
            &["42", "٤٢", "no"],
            &["421", "no\n", "a42"],
        ),
        (Regex("(?is)a.+?".into()), &["A\n\n"], &["a", "ba"]),
        (
            Regex(r"[a-c&&[^b]][\]^-]\$".into()),
            &["a]$", "c-$"],
            &["b]$", "a]"],
        ),
    ];
    for (grammar, matching, others) in cases {
        let prompt = render(grammar, ToolChoice::Auto).unwrap();
        assert!(!prompt.text.contains("pattern"));
        for input in matching.iter().chain(others) {
            let call = json!({"name": "say", "arguments": {"input": input}});
            let text = format!("<tool_call>{call}</tool_call>");
            let calls = read(prompt.parser.clone().unwrap(), [text]).calls;
            assert_eq!(calls.len() == 1, matching.contains(input), "{input:?}");
        }
    }
}

#[test]
fn a_forced_call_and_a_second_try_have_the_grammar_as_a_pattern() {
    let grammar = || Regex("a.[ b]?".into());
    let forced = render(grammar(), ToolChoice::Required).unwrap().schema;
    let again = render(grammar(), ToolChoice::Auto).unwrap().strict_schema;
    for schema in [forced, again] {
        let schema: Value = serde_json::from_str(&schema.unwrap()).unwrap();
        assert_eq!(
            schema["$defs"]["tool0"]["properties"]["input"]["pattern"],
            "^(?:a[\\x00-\\x09\\x0b-\u{10ffff}](?:[\\x20b])?)$"
        );
    }
}

#[test]
fn a_grammar_that_cannot_be_enforced_is_refused_with_the_reason() {
    let chain = |length, uses| {
        let rule = |n| format!("r{n}: {}\n", format!("r{} ", n + 1).repeat(uses));
        let rules: String = (0..length).map(rule).collect();
        Lark(format!("start: r0\n{rules}r{length}: \"a\""))
    };
    let lark = |source: &str| Lark(source.into());
    for (grammar, reason) in [
        (
            lark("start: \"(\" inner \")\"\ninner: start?"),
            "`start` is recursive",
        ),
        (lark("start: other"), "does not define `other`"),
        (lark(""), "does not define `start`"),
        (lark("start: \"a\"\n%declare X"), "`%declare X`"),
        (lark("start: (\"a\"]"), "`start: (\"a\"]`"),
        (lark("start: \"a\"+?"), "`start: \"a\"+?`"),
        (lark("start: \"é"), "`\"é`"),
        (lark("start: /a(?=b)/"), "look-around"),
        (Regex(r"\bx".into()), "word boundary"),
        (Regex("[a&&b]".into()), "no members"),
        (chain(40, 2), "bytes"),
        (chain(5000, 1), "nested"),
    ] {
        let error = render(grammar, ToolChoice::Auto).err().unwrap().to_string();
        assert!(
            error.contains("tool \"say\"") && error.contains(reason),
            "{error}"
        );
    }
}
