//! What parsing a chat's answer costs for each token: `cargo bench -p tgi-trtllm-chat`.

use std::hint::black_box;
use std::time::Instant;

use serde_json::{Map, Value, json};
use tgi_trtllm_chat::{ChatError, ChatTemplates, Conversation, Message, OutputParser, Tool};

const JSON: &str =
    r#"<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments|tojson }}}</tool_call>"#;
const XML: &str = "<tool_call>\n<function={{ f.name }}>{{ f.arguments }}</function></tool_call>";
const TOKEN_BYTES: usize = 4;
/// The quickest counts, since the others met a busy machine.
const ROUNDS: usize = 300;

fn schema() -> Value {
    let object = |properties| json!({"type": "object", "properties": properties});
    let list = |items| json!({"type": "array", "items": items});
    let [string, integer, boolean] = ["string", "integer", "boolean"].map(|t| json!({"type": t}));
    let owner = object(json!({"name": string, "active": boolean}));
    let task =
        object(json!({"id": integer, "title": string, "tags": list(&string), "owner": owner}));
    object(json!({"text": string, "tasks": list(&task)}))
}

fn parser(call: &str) -> Result<Option<OutputParser>, ChatError> {
    let source = [
        "{# <think> #}{{ tools|tojson }}{% for m in messages %}{{ m.content }}",
        "{% for c in m.tool_calls %}{% set f = c.function %}",
        call,
        "{% endfor %}{% endfor %}",
    ];
    let templates = ChatTemplates::new([("default".into(), source.concat())], Map::new())?;
    let tool = Tool {
        name: "save".into(),
        parameters: Some(schema()),
        ..Tool::default()
    };
    let chat = Conversation {
        messages: vec![Message::new("user", "Hi")],
        tools: vec![tool],
        ..Conversation::default()
    };
    Ok(templates.render(chat)?.parser)
}

fn nanoseconds_a_token(parser: &OutputParser, text: &str) -> f64 {
    let starts = (0..text.len()).step_by(TOKEN_BYTES);
    let token = |start| &text[start..text.len().min(start + TOKEN_BYTES)];
    let tokens: Vec<_> = starts.map(token).collect();
    let round = |_| {
        let (mut parser, mut deltas, start) = (parser.clone(), Vec::new(), Instant::now());
        for token in &tokens {
            parser.push(token, &mut deltas);
            black_box(&mut deltas).clear();
        }
        parser.finish(&mut deltas);
        start.elapsed().as_nanos() as f64 / tokens.len() as f64
    };
    (0..ROUNDS).map(round).fold(f64::INFINITY, f64::min)
}

fn main() -> Result<(), ChatError> {
    let prose = "The river runs past the mill, and then it turns north. ".repeat(100);
    let code = "def greet(name):\n    print(\"Hello\", name)\n".repeat(100);
    let task = r#"{"id": 1042, "title": "Mend the fence", "tags": ["garden", "soon"], "owner": {"name": "Ada", "active": true}}"#;
    let tasks = format!("[{}]", [task; 50].join(", "));
    let as_json = |key, value: &str| {
        format!(r#"<tool_call>{{"name": "save", "arguments": {{"{key}": {value}}}}}</tool_call>"#)
    };
    let as_xml = |key, value| {
        let argument = format!("<parameter={key}>\n{value}\n</parameter>");
        format!("<tool_call>\n<function=save>\n{argument}\n</function>\n</tool_call>")
    };
    for (name, call, text) in [
        ("prose", JSON, prose),
        (
            "JSON, code",
            JSON,
            as_json("text", &json!(code).to_string()),
        ),
        ("JSON, nested", JSON, as_json("tasks", &tasks)),
        ("XML, code", XML, as_xml("text", &code)),
        ("XML, nested", XML, as_xml("tasks", &tasks)),
    ] {
        if let Some(parser) = parser(call)? {
            let cost = nanoseconds_a_token(&parser, &text);
            println!("{name:14}{cost:5.0} ns a token");
        }
    }
    Ok(())
}
