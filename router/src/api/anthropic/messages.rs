//! Anthropic's messages and their blocks, as chat messages.

use serde::Deserialize;
use serde_json::Value;
use tgi_trtllm_chat::ToolCall;
use utoipa::ToSchema;

use crate::Error;
use crate::api::turns::{TextOrParts, Turns, only_text};

#[derive(Deserialize, ToSchema)]
pub(super) struct InputMessage {
    role: MessageRole,
    content: TextOrBlocks,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum MessageRole {
    User,
    Assistant,
    System,
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a string, or a list of blocks that each have a `type`"
)]
enum TextOrBlocks {
    Text(String),
    Blocks(Vec<InputBlock>),
}

#[derive(Deserialize, ToSchema)]
struct InputBlock {
    /// `text`, `thinking`, `tool_use` or `tool_result`. Images and documents are refused.
    r#type: String,
    text: Option<String>,
    thinking: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Value>,
    tool_use_id: Option<String>,
    content: Option<TextOrParts>,
    is_error: Option<bool>,
}

impl InputMessage {
    /// Neighbours of one role become one turn. `index` is its place in `messages`, for errors.
    pub(super) fn add_to(self, turns: &mut Turns, index: usize) -> Result<(), Error> {
        let role = match self.role {
            MessageRole::User => "user",
            MessageRole::Assistant => "assistant",
            MessageRole::System => "system",
        };
        let mut separator = "\n\n";
        let blocks = match self.content {
            TextOrBlocks::Blocks(blocks) => blocks,
            TextOrBlocks::Text(text) => {
                turns.say(role, separator, text);
                return Ok(());
            }
        };
        for (position, block) in blocks.into_iter().enumerate() {
            let field = || format!("messages[{index}].content[{position}]");
            let missing = |name| Error::invalid(format!("{}.{name}", field()), "is required");
            match block.r#type.as_str() {
                "text" => {
                    let text = block.text.ok_or_else(|| missing("text"))?;
                    turns.say(role, std::mem::take(&mut separator), text);
                }
                "thinking" => turns.reason(&block.thinking.unwrap_or_default()),
                // Only Anthropic's own models can read it.
                "redacted_thinking" => {}
                "tool_use" => turns.of("assistant").tool_calls.push(ToolCall {
                    id: block.id,
                    name: block.name.ok_or_else(|| missing("name"))?,
                    arguments: block.input.unwrap_or_default(),
                }),
                "tool_result" => {
                    let text = block.content.map(|content| content.join("\n", field));
                    let mut text = text.transpose()?.unwrap_or_default();
                    if block.is_error == Some(true) {
                        text.insert_str(0, "Error: ");
                    }
                    turns.result(block.tool_use_id, text);
                }
                kind => return Err(only_text(field(), kind)),
            }
        }
        Ok(())
    }
}
