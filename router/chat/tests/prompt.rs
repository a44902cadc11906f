//! How a conversation is fitted to templates with narrow tastes. That rendering itself agrees with
//! transformers is tested against it, in `tests/api/test_templates.py`.

use serde_json::{Map, Value, json};
use tgi_trtllm_chat::{
    AnswerFormat, ChatError, ChatPrompt, ChatTemplates, Conversation, Message, Tool, ToolCall,
    ToolChoice,
};

fn render(source: &str, conversation: Conversation) -> Result<ChatPrompt, ChatError> {
    ChatTemplates::new([("default".into(), source.into())], Map::new())?.render(conversation)
}

/// Two calls, whose results come in the other order.
fn tool_loop() -> Conversation {
    let call = |number| ToolCall {
        id: Some(format!("call_{number}")),
        name: "f".into(),
        arguments: format!(r#"{{"n":{number}}}"#).into(),
    };
    let result = |number| Message {
        tool_call_id: Some(format!("call_{number}")),
        ..Message::new("tool", format!("r{number}"))
    };
    let calling = Message {
        role: "assistant".into(),
        tool_calls: vec![call(1), call(2)],
        ..Message::default()
    };
    Conversation {
        messages: vec![Message::new("user", "Go"), calling, result(2), result(1)],
        tools: vec![Tool {
            name: "f".into(),
            ..Tool::default()
        }],
        ..Conversation::default()
    }
}

#[test]
fn a_template_that_takes_one_call_a_turn() {
    let source = "{{ (tools or [])|map(attribute='function.name')|join }}{% for m in messages %}\
        {% if m.tool_calls|length > 1 %}{{ raise_exception('One call') }}{% endif %}\
        |{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments.n or c }}{% endfor %}{% endfor %}";
    let forced = Conversation {
        tool_choice: ToolChoice::Required,
        ..tool_loop()
    };
    let prompt = render(source, forced).unwrap();
    assert_eq!(prompt.text, "f|Go|1|r1|2|r2");
    let schema: Value = serde_json::from_str(&prompt.schema.unwrap()).unwrap();
    assert_eq!(schema["anyOf"][0]["type"], "object");
}

#[test]
fn mistral_gets_ids_of_nine_characters_that_still_match() {
    let source = "{# #}{% for m in messages %}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function }}#{{ c.id }}#{% endfor %}\
        {% if m.role == 'tool' %}{{ m.content }}#{{ m.tool_call_id }}#{% endif %}{% endfor %}";
    let text = render(source, tool_loop()).unwrap().text;
    let ids: Vec<_> = text.split('#').skip(1).step_by(2).collect();
    assert!(
        ids.iter()
            .all(|id| id.len() == 9 && id.chars().all(|c| c.is_ascii_alphanumeric()))
    );
    assert!(
        ids[0] != ids[1] && ids[0] == ids[3] && ids[1] == ids[2],
        "{ids:?}"
    );
}

#[test]
fn a_template_that_adds_strings_gets_strings() {
    let source = "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}\
        {% for m in messages %}{{ '|' + m.content }}\
        {% for c in m.tool_calls %}{{ ' ' + c.function.arguments }}{% endfor %}{% endfor %}";
    assert_eq!(
        render(source, tool_loop()).unwrap().text,
        r#"f|Go| {"n":1} {"n":2}|r2|r1"#
    );
}

#[test]
fn a_template_of_alternating_turns_still_shows_tools_calls_and_results() {
    let source = "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}\
        {{ raise_exception('Alternate') }}{% endif %}{{ m.content }}|{% endfor %}";
    let text = render(source, tool_loop()).unwrap().text;
    let turns: Vec<_> = text.split('|').collect();
    assert!(turns[0].contains(r#"{"name": "f"}"#) && turns[0].ends_with("\n\nGo"));
    assert!(turns[1].ends_with(r#"<tool_call>{"name": "f", "arguments": {"n": 2}}</tool_call>"#));
    assert!(turns[2].starts_with("Result of f: r2\n\nResult of f: r1\n\nIf this is enough"));
}

#[test]
fn a_template_that_reads_only_parts_gets_parts() {
    let source =
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}";
    let chat = Conversation {
        messages: vec![Message::new("user", "Hi")],
        ..Conversation::default()
    };
    let prompt = render(source, chat).unwrap();
    assert_eq!(
        (prompt.text.as_str(), prompt.parser.is_none()),
        ("Hi", true)
    );
}

#[test]
fn a_grammar_leaves_no_reasoning_open() {
    let constrained = || Conversation {
        messages: vec![Message::new("user", "Hi")],
        answer_format: AnswerFormat::Regex,
        ..Conversation::default()
    };
    let always = render("A:<think>", constrained()).unwrap();
    assert_eq!(
        (always.text.as_str(), always.parser.is_none()),
        ("A:<think>\n</think>\n\n", true)
    );
    let switchable = "A:{{ '<think></think>' if enable_thinking is false }}";
    assert_eq!(
        render(switchable, constrained()).unwrap().text,
        "A:<think></think>"
    );
}

#[test]
fn references_move_with_their_schema_and_data_stays() {
    let mut chat = Conversation {
        tool_choice: ToolChoice::Named("f".into()),
        ..tool_loop()
    };
    chat.tools[0].parameters = Some(json!({
        "properties": { "const": { "$ref": "#" }, "data": { "const": { "$ref": "#" } } },
    }));
    let schema: Value = serde_json::from_str(&render("", chat).unwrap().schema.unwrap()).unwrap();
    let properties = &schema["$defs"]["tool0"]["properties"];
    assert_eq!(properties["const"]["$ref"], "#/$defs/tool0");
    assert_eq!(properties["data"]["const"]["$ref"], "#");
}

#[test]
fn a_missing_or_broken_template_says_so() {
    let none = ChatTemplates::new([], Map::new()).unwrap();
    assert!(
        none.render(tool_loop())
            .err()
            .unwrap()
            .to_string()
            .contains("--chat-template")
    );
    assert!(
        render("{% if %}", tool_loop())
            .err()
            .unwrap()
            .to_string()
            .contains("does not compile")
    );
}
