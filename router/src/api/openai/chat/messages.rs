//! OpenAI's messages, as the chat templates take them.

use serde::Deserialize;
use serde_json::Value;
use tgi_trtllm_chat::{Content, Message, Part, ToolCall};
use utoipa::ToSchema;

use crate::Error;
use crate::api::turns::{ImageUrl, TEXT_PARTS, TextOrParts};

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
    /// `text`, `image_url`, or `thinking` from the assistant. Audio and files are refused.
    #[serde(rename = "type")]
    kind: String,
    text: Option<String>,
    refusal: Option<String>,
    image_url: Option<ImageUrl>,
    /// transformers' names for `image_url`, in a part of type `image`.
    image: Option<ImageUrl>,
    url: Option<ImageUrl>,
    /// A string, or text parts as in Mistral's API.
    thinking: Option<TextOrParts>,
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
        let field = || format!("messages[{index}].content");
        let refuse = |problem: String| Error::invalid(field(), problem);
        let mut thoughts = None::<String>;
        let is_blank = |content: &MessageContent| match content {
            MessageContent::Text(text) => text.is_empty(),
            MessageContent::Parts(parts) => parts.is_empty(),
        };
        let refuses = self.role == "assistant" && self.refusal.is_some();
        let content = match (self.content).filter(|content| !(refuses && is_blank(content))) {
            Some(MessageContent::Text(text)) => Some(Content::Text(text)),
            Some(MessageContent::Parts(parts)) => {
                let mut said = Vec::with_capacity(parts.len());
                for part in parts {
                    let text = part.text.or(part.refusal);
                    match part.kind.as_str() {
                        kind if TEXT_PARTS.contains(&kind) => {
                            let missing = || refuse("has a text part with no `text`".into());
                            said.push(Part::Text(text.ok_or_else(missing)?));
                        }
                        "image_url" | "input_image" | "image" => {
                            let url = part.image_url.or(part.image).or(part.url);
                            said.push(ImageUrl::into_part(url, field)?);
                        }
                        "thinking" | "reasoning" => {
                            let thought = part.thinking.map(|text| text.into_reasoning(field));
                            let thought = thought.transpose()?.or(text).unwrap_or_default();
                            match self.role.as_str() {
                                "assistant" => thoughts.get_or_insert_default().push_str(&thought),
                                _ => said.push(Part::Text(thought)),
                            }
                        }
                        // Only Anthropic's own models can read it.
                        "redacted_thinking" => {}
                        kind => {
                            return Err(refuse(format!(
                                "has a part of type `{kind:.40}`, but this server takes only text \
                                 and images"
                            )));
                        }
                    }
                }
                Some(match said.is_empty() {
                    true => Content::Text(String::new()),
                    false => Content::Parts(said),
                })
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
            reasoning: self.reasoning.or(self.reasoning_content).or(thoughts),
            tool_calls: self.tool_calls.into_iter().flatten().map(call).collect(),
            tool_call_id: self.tool_call_id,
        })
    }
}
