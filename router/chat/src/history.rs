//! Messages in the shape that a template can read.

use std::collections::HashMap;
use std::sync::Arc;

use minijinja::value::Serde;
use serde_json::{Map, Value, json};

use crate::arguments::parsed;
use crate::jinja::dumps;
use crate::output::format::{CallFormat, HERMES};
use crate::profile::{CallShape, ContentShape, Profile};
use crate::{Content, Message, Part, ToolCall};

/// Every result repeats its tool's name, so an unbounded name would make the prompt quadratic.
const NAME_CHARS: usize = 128;

impl Message {
    pub(crate) fn has_text(&self) -> bool {
        self.content.as_ref().is_some_and(|text| !text.is_empty())
    }

    /// Its content, with each run of text in one piece.
    pub(crate) fn take_content(&mut self) -> Content {
        Content::join(self.content.take(), "")
    }

    /// Adds a paragraph at the end.
    pub(crate) fn append(&mut self, more: impl Into<Content>) {
        let (mut content, more) = (self.take_content(), more.into());
        let is_first_or_last = content.is_empty() || more.is_empty();
        content.push(if is_first_or_last { "" } else { "\n\n" }, more);
        self.content = Some(content);
    }
}

/// The URLs of the images, in order. Where the template would drop or refuse one, as many do in a
/// tool's result, `marker` takes its place in the text.
pub(crate) fn mark_images(
    messages: &mut [Message],
    profile: &Profile,
    marker: &str,
) -> Vec<Arc<str>> {
    let mut urls = Vec::new();
    for message in messages {
        let earlier = urls.len();
        urls.extend(message.images().cloned());
        if urls.len() > earlier && !profile.prints_images_of(&message.role) {
            message.content = Some(message.take_content().to_text(marker).into());
        }
    }
    urls
}

/// Rewrites what the template would drop or refuse into what it prints.
pub(crate) fn adapt(mut messages: Vec<Message>, profile: &Profile) -> Vec<Message> {
    for message in &mut messages {
        if message.role == "developer" && !profile.knows_developer {
            message.role = "system".into();
        }
    }
    if profile.one_call_a_turn {
        messages = split_calls(messages);
    }
    if !profile.prints_results {
        messages = results_as_user_turns(messages);
    }
    if profile.calls.is_none() {
        messages
            .iter_mut()
            .for_each(|message| calls_as_text(message, profile.format));
    }
    messages
}

/// Puts `text` in the system prompt, or before the first message if the template has none.
pub(crate) fn instruct(messages: &mut Vec<Message>, text: String, profile: &Profile) {
    match messages.first_mut() {
        Some(first) if matches!(first.role.as_str(), "system" | "developer") => first.append(text),
        Some(first) if !profile.prints_system => {
            let own = first.take_content();
            first.content = Some(Content::Text(text));
            first.append(own);
        }
        _ => messages.insert(0, Message::new("system", text)),
    }
}

/// Gives each call a turn of its own, followed by the next result.
fn split_calls(messages: Vec<Message>) -> Vec<Message> {
    let mut split = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.role != "assistant" || message.tool_calls.len() < 2 {
            split.push(message);
            continue;
        }
        let mut results: Vec<_> =
            std::iter::from_fn(|| messages.next_if(|next| next.role == "tool")).collect();
        let calls = std::mem::take(&mut message.tool_calls);
        let order: HashMap<_, _> = calls.iter().map(|call| &call.id).zip(0..).collect();
        results.sort_by_key(|result| order.get(&result.tool_call_id).unwrap_or(&usize::MAX));
        let mut results = results.into_iter();
        for call in calls {
            let next = Message {
                role: message.role.clone(),
                ..Message::default()
            };
            message.tool_calls = vec![call];
            split.push(std::mem::replace(&mut message, next));
            split.extend(results.next());
        }
        split.extend(results);
    }
    split
}

/// Results and a user's message after them become one turn, since many templates insist that
/// user and assistant alternate.
fn results_as_user_turns(messages: Vec<Message>) -> Vec<Message> {
    let mut names = HashMap::new();
    let mut turns: Vec<Message> = Vec::with_capacity(messages.len());
    let mut after_result = false;
    for mut message in messages {
        let calls = message.tool_calls.iter();
        names.extend(calls.map(|call| (call.id.clone(), format!("{:.NAME_CHARS$}", call.name))));
        let is_result = message.role == "tool";
        if is_result {
            let name = names.get(&message.tool_call_id).cloned();
            message = result_as_user_turn(message, name);
        }
        match turns.last_mut() {
            Some(last) if after_result && message.role == "user" => {
                last.append(message.take_content())
            }
            _ => turns.push(message),
        }
        after_result = is_result;
    }
    turns
}

pub(crate) fn result_as_user_turn(mut result: Message, tool: Option<String>) -> Message {
    let tool = tool.or(result.name.take()).unwrap_or("the tool".into());
    let heading = format!("Result of {tool}: ").into();
    Message::new("user", Content::join([heading, result.take_content()], ""))
}

pub(crate) fn calls_as_text(message: &mut Message, format: CallFormat) {
    let tags = match format {
        CallFormat::TaggedJson(tags) => tags,
        _ => HERMES,
    };
    for call in std::mem::take(&mut message.tool_calls) {
        let call = dumps(Serde(
            json!({ "name": call.name, "arguments": parsed(&call.arguments) }),
        ));
        message.append(format!("{}{call}{}", tags.open, tags.close));
    }
}

/// The template's `messages`. As in transformers, a field with no value has no key.
pub(crate) fn to_json(messages: &[Message], profile: &Profile) -> Value {
    let each = messages
        .iter()
        .map(|message| message_json(message, profile));
    each.collect()
}

fn message_json(message: &Message, profile: &Profile) -> Value {
    let shape = profile.calls.unwrap_or_default();
    let content = match &message.content {
        Some(content) => Some(content_json(content, profile.content_shape(&message.role))),
        None if message.tool_calls.is_empty() => Some("".into()),
        None => shape.no_content.to_json(),
    };
    let calls = message
        .tool_calls
        .iter()
        .map(|call| call_json(call, shape, profile));
    let text = |field: &Option<String>| field.as_deref().map(Value::from);
    let fields = [
        ("role", Some(message.role.as_str().into())),
        ("content", content),
        ("name", text(&message.name)),
        ("reasoning_content", text(&message.reasoning)),
        ("reasoning", text(&message.reasoning)),
        ("thinking", text(&message.reasoning)),
        ("tool_calls", (calls.len() > 0).then(|| calls.collect())),
        (
            "tool_call_id",
            message
                .tool_call_id
                .as_deref()
                .map(|id| call_id(id, profile)),
        ),
    ];
    let present = fields
        .into_iter()
        .filter_map(|(key, value)| Some((key.to_owned(), value?)));
    present.collect::<Map<_, _>>().into()
}

fn content_json(content: &Content, shape: ContentShape) -> Value {
    let text_part = |text: &str| json!({ "type": "text", "text": text });
    let part = |part: &Part| (part.text()).map_or_else(|| json!({ "type": "image" }), text_part);
    match (content, shape) {
        (Content::Text(text), ContentShape::Parts) => json!([text_part(text)]),
        (Content::Text(text), _) => text.as_str().into(),
        (_, ContentShape::Text) => content.to_text("").into(),
        (Content::Parts(parts), _) => parts.iter().map(part).collect(),
    }
}

fn call_json(call: &ToolCall, shape: CallShape, profile: &Profile) -> Value {
    let arguments = match &call.arguments {
        Value::String(_) if shape.arguments_as_text => call.arguments.clone(),
        other if shape.arguments_as_text => dumps(Serde(other)).into(),
        other => parsed(other),
    };
    let mut fields = Map::new();
    fields.extend(
        call.id
            .as_deref()
            .map(|id| ("id".into(), call_id(id, profile))),
    );
    fields.insert("type".into(), "function".into());
    fields.insert(
        "function".into(),
        json!({ "name": call.name, "arguments": arguments }),
    );
    fields.into()
}

/// Mistral's templates take only nine letters and digits. Any other id is hashed to such (with
/// FNV-1a), so that a call and its result still match and the prompt is the same on every turn.
fn call_id(id: &str, profile: &Profile) -> Value {
    let fits = id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    if fits || profile.format != CallFormat::Mistral {
        return id.into();
    }
    let hash = id.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    });
    format!("{:09x}", (hash ^ (hash >> 36)) & 0xf_ffff_ffff).into()
}
