//! What a published template writes for a call is read back as that call. The templates are those
//! of the `trl` wheel, in the Python environment that `make` sets up.

mod support;

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use serde_json::{Map, Value, json};
use support::{answer, read, tokens};
use tgi_trtllm_chat::{
    AnswerFormat, ChatTemplates, Content, Conversation, Message, OutputParser, Tool, ToolCall,
};

/// One of each family must be among those whose calls are read.
const FAMILIES: [&str; 16] = [
    "deepseekv3",
    "deepseekv3_v5",
    "deepseekv4_1_flash",
    "gemma4_v10",
    "glm4moe",
    "glm5_3",
    "gptoss",
    "inkling",
    "lfm2_2_5_v4",
    "llama3_1",
    "mistral_medium_3_5",
    "muse_glimmer",
    "nemotron_3_nano",
    "olmo3_instruct",
    "qwen3",
    "qwen3_8",
];
/// LFM2's put a string between quotes with no escapes, and Muse Spark's alter a `<|` in it.
const LOSSY: &str = "lfm2_2_5 lfm2_2_5_v2 lfm2_2_5_vl_v2 muse_spark muse_spark_v2 muse_spark_v3";
/// The tokens that end generation, which the parser never sees.
const EOS: &str = "</s> <|im_end|> <|eot_id|> <｜end▁of▁sentence｜> <|call|> <|return|> <|eot|> \
    <|tool_response> <turn|> </assistant> <|content_model_end_sampling|>";
/// Pieces of strings. No format escapes its markers, so each is followed by something that could
/// not come next in a call.
const FRAGMENTS: &str = "a¦鲸🐳¦ ¦\n¦\t¦\"¦'¦\\¦\\n¦{¦}¦[¦]¦(¦)¦,¦:¦=¦<b>¦&¦12¦true¦```¦\
    </parameter>.¦\n</parameter>\n.¦\n</function>.¦<parameter=other>.¦<tool_call>.¦</tool_call>.¦\
    </arg_value>.¦</atem:parameter>.¦</｜DSML｜ parameter>.¦.<|\"|>.¦<tool_call|>.¦<|fim_pad|>¦\
    <|end|>.¦</think>.¦[TOOL_CALLS].";

fn published() -> Vec<(String, ChatTemplates)> {
    let python = env::var("PYO3_PYTHON").unwrap_or("python3".into());
    let find = "import importlib.util as u; print(u.find_spec('trl').origin, end='')";
    let found = Command::new(python).args(["-c", find]).output();
    let Some(found) = found.ok().filter(|found| found.status.success()) else {
        eprintln!("skipped: uv pip install --no-deps --group templates");
        return Vec::new();
    };
    let package = PathBuf::from(String::from_utf8_lossy(&found.stdout).as_ref());
    let files = fs::read_dir(package.with_file_name("chat_templates")).expect("trl has templates");
    let load = |file: fs::DirEntry| {
        let name = file
            .file_name()
            .to_str()?
            .strip_suffix(".jinja")?
            .to_owned();
        let source = fs::read_to_string(file.path()).ok()?;
        let special = [("bos_token", "<s>"), ("eos_token", "</s>")];
        let special = Map::from_iter(special.map(|(name, text)| (name.into(), text.into())));
        let compile = || ChatTemplates::new([("default".into(), source)], special).expect(&name);
        (!name.ends_with("_training"))
            .then(compile)
            .map(|templates| (name, templates))
    };
    let mut all: Vec<_> = files.flatten().filter_map(load).collect();
    all.sort_by(|(one, _), (other, _)| one.cmp(other));
    all
}

fn question(schema: Value) -> Conversation {
    let variables = ["enable_thinking", "thinking"].map(|name| (name.into(), true.into()));
    Conversation {
        messages: vec![Message::new("user", "Hi")],
        tools: vec![Tool {
            name: "get-book_2".into(),
            description: Some("Finds a book.".into()),
            parameters: Some(schema),
            ..Tool::default()
        }],
        variables: Map::from_iter(variables),
        ..Conversation::default()
    }
}

/// What the model would write to give this reply, and the parser for it.
fn written(
    templates: &ChatTemplates,
    mut chat: Conversation,
    reply: Message,
) -> Option<(String, OutputParser)> {
    let prompt = templates.render(chat.clone()).ok()?;
    let parser = prompt.parser?;
    chat.messages.push(reply);
    chat.add_generation_prompt = Some(false);
    let whole = templates.render(chat).ok()?.text;
    let text = match whole.strip_prefix(&prompt.text) {
        Some(text) => text.to_owned(),
        // Some templates leave out of a finished turn the reasoning that their prompt opens.
        None => {
            let before = prompt.text.trim_end().strip_suffix("<think>")?;
            let rest = whole.strip_prefix(before)?;
            format!("</think>{}", rest.trim_start_matches("</think>"))
        }
    };
    let mut text = text.trim_end();
    while let Some(rest) = EOS.split(' ').find_map(|end| text.strip_suffix(end)) {
        text = rest.trim_end();
    }
    Some((text.into(), parser))
}

fn calling(arguments: &[&Value]) -> Message {
    let call = |arguments: &&Value| ToolCall {
        id: Some("abcdefghi".into()),
        name: "get-book_2".into(),
        arguments: (*arguments).clone(),
    };
    Message {
        role: "assistant".into(),
        reasoning: Some("I should look.".into()),
        tool_calls: arguments.iter().map(call).collect(),
        ..Message::default()
    }
}

fn object(fields: Vec<(Value, Value)>) -> (Value, Value) {
    let keys = || {
        ["path", "old_text", "line-2", "größe"]
            .map(String::from)
            .into_iter()
    };
    let (schemas, values): (Vec<_>, Vec<_>) = fields.into_iter().unzip();
    let properties = Map::from_iter(keys().zip(schemas));
    let schema = json!({ "type": "object", "properties": properties });
    (schema, Map::from_iter(keys().zip(values)).into())
}

/// A schema, and arguments that fit it.
fn arguments(fragments: &'static str) -> impl Strategy<Value = (Value, Value)> {
    let typed = |kind: &str, value: Value| (json!({ "type": kind }), value);
    let fragment = prop::sample::select(fragments.split('¦').collect::<Vec<_>>());
    let text = prop::collection::vec(fragment, 0..6).prop_map(|pieces| pieces.concat());
    let scalar = prop_oneof![
        4 => text.clone().prop_map(move |text| typed("string", text.into())),
        1 => any::<i64>().prop_map(move |number| typed("integer", number.into())),
        1 => (-1e6..1e6).prop_map(move |number: f64| typed("number", number.into())),
        1 => any::<bool>().prop_map(move |flag| typed("boolean", flag.into())),
        1 => prop::option::of(text).prop_map(|text| {
            (json!({ "anyOf": [{ "type": "string" }, { "type": "null" }] }), text.into())
        }),
    ];
    let value = scalar.prop_recursive(3, 12, 3, |inner| {
        let list = |items: Vec<(Value, Value)>| {
            let (schemas, values): (Vec<_>, Vec<_>) = items.into_iter().unzip();
            (
                json!({ "type": "array", "prefixItems": schemas }),
                values.into(),
            )
        };
        let items = prop::collection::vec(inner, 0..3);
        prop_oneof![items.clone().prop_map(list), items.prop_map(object)]
    });
    prop::collection::vec(value, 0..5).prop_map(object)
}

#[test]
fn any_call_is_read_back_however_the_stream_is_cut() {
    let (all, mut tested) = (published(), Vec::new());
    for (name, templates) in &all {
        // Calls in a format that we ask for ourselves are no template's.
        let asks = templates
            .summary()
            .is_some_and(|line| line.contains("described in the"));
        if asks && !name.starts_with("deepseekv3") {
            continue;
        }
        let (schema, example) = object(vec![(json!({ "type": "string" }), "Emma".into())]);
        let write = |schema, calls: &[&Value]| written(templates, question(schema), calling(calls));
        if !write(schema.clone(), &[&example]).is_some_and(|(text, _)| text.contains("Emma")) {
            continue;
        }
        let takes_two = write(schema, &[&example, &example]).is_some_and(|(text, _)| {
            text.matches("Emma").count() == 2 && !EOS.split(' ').any(|end| text.contains(end))
        });
        let is_lossy = LOSSY.split(' ').any(|lossy| lossy == name);
        let fragments = if is_lossy { "a¦ ¦\n¦12" } else { FRAGMENTS };
        let cases = (
            arguments(fragments),
            1..=1 + usize::from(takes_two),
            1..9_usize,
        );
        let mut runner = TestRunner::new(ProptestConfig {
            cases: ProptestConfig::default().cases / 4,
            failure_persistence: None,
            ..ProptestConfig::default()
        });
        let outcome = runner.run(&cases, |((schema, arguments), count, size)| {
            let (text, parser) = write(schema, &vec![&arguments; count]).expect("it renders");
            let whole = read(parser.clone(), [&text]);
            prop_assert_eq!(&read(parser, tokens(&text, size)), &whole, "{}", text);
            let thought = "I should look.";
            let reasoning = if text.contains(thought) { thought } else { "" };
            prop_assert_eq!(
                (&*whole.reasoning, &*whole.content),
                (reasoning, ""),
                "{}",
                text
            );
            let parsed = whole
                .calls
                .iter()
                .map(|(_, json)| serde_json::from_str(json).ok());
            let parsed: Vec<Option<Value>> = parsed.collect();
            prop_assert_eq!(parsed, vec![Some(arguments); count], "{}", text);
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{name}: {failure}"));
        tested.push(name.as_str());
    }
    for family in FAMILIES {
        assert!(all.is_empty() || tested.contains(&family), "{family}");
    }
}

#[test]
fn reasoning_and_an_answer_are_read_back_with_or_without_tools() {
    for (name, templates) in published() {
        for tools in [0, 1] {
            let mut chat = question(object(Vec::new()).0);
            chat.tools.truncate(tools);
            let reply = Message {
                content: Some(Content::Text("Four.".into())),
                ..calling(&[])
            };
            let reply = written(&templates, chat, reply);
            if let Some((text, parser)) = reply.filter(|(text, _)| text.contains("I should")) {
                let expected = answer("I should look.", "Four.", &[]);
                assert_eq!(read(parser, tokens(&text, 2)), expected, "{name}: {text}");
            }
        }
    }
}

/// The text before a grammar's answer is what the template itself writes before an answer.
#[test]
fn a_grammar_starts_where_the_template_starts_an_answer() {
    let reasoners = "deepseekv4_1_flash gemma4_v10 glm5_3 gptoss inkling mistral_medium_3_5 \
        muse_glimmer muse_spark qwen3 qwen3_8";
    let is_reasoner = |name: &str| reasoners.split(' ').any(|known| known == name);
    for (name, templates) in published().iter().filter(|(name, _)| is_reasoner(name)) {
        let chat = |thinks: bool, reply: Option<Message>| Conversation {
            add_generation_prompt: Some(reply.is_none()),
            answer_format: reply
                .as_ref()
                .map_or(AnswerFormat::Regex, |_| AnswerFormat::Free),
            messages: [Message::new("user", "Hi")]
                .into_iter()
                .chain(reply)
                .collect(),
            variables: Map::from_iter([("enable_thinking".into(), thinks.into())]),
            ..Conversation::default()
        };
        let squeezed = |text: &str| text.split_whitespace().collect::<String>();
        for thinks in [true, false] {
            let prompt = templates.render(chat(thinks, None)).expect(name);
            assert_eq!(prompt.defers_grammar, thinks, "{name}");
            let mut ours = prompt.text;
            if let Some(end) = prompt.parser.and_then(|parser| parser.end_of_reasoning()) {
                ours.extend(["Hm.", &end.closing]);
            }
            let reply = Message {
                reasoning: thinks.then(|| "Hm.".into()),
                ..Message::new("assistant", "Four.")
            };
            let own = templates
                .render(chat(thinks, Some(reply)))
                .expect(name)
                .text;
            // Gemma 4's prompt has an empty thought that its finished turns lack.
            let ours = squeezed(&ours).replace("<|channel>thought<channel|>", "") + "Four.";
            assert!(squeezed(&own).starts_with(&ours), "{name}: {ours}\n{own}");
        }
    }
}
