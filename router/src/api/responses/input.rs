//! A request's `input`, as chat messages.

use serde::Deserialize;
use serde_json::Value;
use tgi_trtllm_chat::{Message, ToolCall};
use utoipa::ToSchema;

use crate::Error;
use crate::api::turns::{TextOrParts, Turns, only_text};

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a string, or a list of messages, calls and their outputs"
)]
pub(super) enum ResponsesInput {
    Text(String),
    Items(Vec<InputItem>),
}

#[derive(Deserialize, ToSchema)]
pub(super) struct InputItem {
    /// `message` (the default), `function_call`, `function_call_output` or `reasoning`.
    r#type: Option<String>,
    role: Option<String>,
    content: Option<TextOrParts>,
    call_id: Option<String>,
    name: Option<String>,
    arguments: Option<Value>,
    output: Option<TextOrParts>,
}

impl ResponsesInput {
    pub(super) fn into_messages(self, instructions: Option<&str>) -> Result<Vec<Message>, Error> {
        let mut turns = Turns::default();
        let instructions = instructions.filter(|text| !text.is_empty());
        turns
            .0
            .extend(instructions.map(|text| Message::new("system", text)));
        match self {
            Self::Text(text) => turns.say("user", "", text),
            Self::Items(items) => {
                for (index, item) in items.into_iter().enumerate() {
                    item.add_to(&mut turns, index)?;
                }
            }
        }
        Ok(turns.0)
    }
}

impl InputItem {
    fn add_to(self, turns: &mut Turns, index: usize) -> Result<(), Error> {
        let field = || format!("input[{index}]");
        let missing = |name| Error::invalid(format!("{}.{name}", field()), "is required");
        let text =
            |value: Option<TextOrParts>| value.map(|value| value.join("", field)).transpose();
        match self.r#type.as_deref().unwrap_or("message") {
            "message" => {
                let role = self.role.ok_or_else(|| missing("role"))?;
                let text = text(self.content)?.ok_or_else(|| missing("content"))?;
                let after_system = matches!(&turns.0[..], [only] if only.role == "system");
                match role.as_str() {
                    // Many templates take one system message and no more.
                    "system" | "developer" if after_system => turns.say("system", "\n\n", text),
                    // Its reasoning, text and calls are separate items, but one turn.
                    "assistant" => turns.say("assistant", "\n", text),
                    _ => turns.0.push(Message::new(role, text)),
                }
            }
            "reasoning" => turns.reason(&text(self.content)?.unwrap_or_default()),
            "function_call" => turns.of("assistant").tool_calls.push(ToolCall {
                id: self.call_id,
                name: self.name.ok_or_else(|| missing("name"))?,
                arguments: self.arguments.unwrap_or_default(),
            }),
            "function_call_output" => {
                turns.result(self.call_id, text(self.output)?.unwrap_or_default());
            }
            kind => return Err(only_text(field(), kind)),
        }
        Ok(())
    }
}
