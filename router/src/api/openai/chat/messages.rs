//! OpenAI's messages, as the chat templates take them.

use serde::Deserialize;
use serde_json::Value;
use tgi_trtllm_chat::{Content, Message, ToolCall};
use utoipa::ToSchema;

use crate::Error;

#[derive(Deserialize, ToSchema)]
pub(super) struct ChatMessage {
    /// `system`, `developer`, `user`, `assistant` or `tool`.
    role: String,
    content: Option<MessageContent>,
    name: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    refusal: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    tool_call_id: Option<String>,
    /// Refused; use `tool_calls`.
    function_call: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a string, or a list of parts that each have a `type`"
)]
enum MessageContent {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize, ToSchema)]
struct ContentPart {
    /// `text`. Images, audio and files are refused.
    #[serde(rename = "type")]
    kind: String,
    text: Option<String>,
    refusal: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct PastCall {
    id: Option<String>,
    function: PastFunction,
}

#[derive(Deserialize, ToSchema)]
struct PastFunction {
    name: String,
    /// JSON text, or an object.
    arguments: Option<Value>,
}

impl ChatMessage {
    pub(super) fn characters(&self) -> usize {
        let count = |text: &String| text.chars().count();
        match &self.content {
            Some(MessageContent::Text(text)) => count(text),
            Some(MessageContent::Parts(parts)) => {
                parts.iter().flat_map(|part| &part.text).map(count).sum()
            }
            None => 0,
        }
    }

    /// `index` is its place in `messages`, for errors.
    pub(super) fn into_message(self, index: usize) -> Result<Message, Error> {
        if self.function_call.is_some() {
            let field = format!("messages[{index}].function_call");
            return Err(Error::invalid(field, "is not supported; use `tool_calls`"));
        }
        let refuse = |problem| Error::invalid(format!("messages[{index}].content"), problem);
        let text = |part: ContentPart| match (part.kind.as_str(), part.text.or(part.refusal)) {
            ("text" | "input_text" | "output_text" | "refusal", text) => {
                text.ok_or_else(|| refuse("has a text part with no `text`".into()))
            }
            (kind, _) => Err(refuse(format!(
                "has a part of type `{kind:.40}`, but this server takes only text"
            ))),
        };
        let content = match self.content {
            Some(MessageContent::Text(text)) => Some(Content::Text(text)),
            Some(MessageContent::Parts(parts)) => {
                let texts = parts.into_iter().map(text).collect::<Result<_, _>>()?;
                Some(Content::Parts(texts))
            }
            None if self.role == "assistant" => self.refusal.map(Content::Text),
            None if self.role == "tool" => None,
            None => return Err(refuse("is required".into())),
        };
        let call = |PastCall { id, function }| ToolCall {
            id,
            name: function.name,
            arguments: function.arguments.unwrap_or(Value::Object(<_>::default())),
        };
        Ok(Message {
            role: self.role,
            content,
            name: self.name,
            reasoning: self.reasoning.or(self.reasoning_content),
            tool_calls: self.tool_calls.into_iter().flatten().map(call).collect(),
            tool_call_id: self.tool_call_id,
        })
    }
}
