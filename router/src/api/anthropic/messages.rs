//! Anthropic's messages and their blocks, as chat messages.

use serde::Deserialize;
use serde_json::Value;
use tgi_trtllm_chat::{Content, ToolCall};
use utoipa::ToSchema;

use crate::Error;
use crate::api::turns::{TEXT_PARTS, Turns, unknown_kind};

/// Claude Code's first system block. It changes with each request, which defeats the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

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
pub(super) enum TextOrBlocks {
    Text(String),
    Blocks(Vec<InputBlock>),
}

#[derive(Deserialize, ToSchema)]
pub(super) struct InputBlock {
    /// PDF documents are refused.
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
    thinking: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Value>,
    tool_use_id: Option<String>,
    /// Text or blocks. The result of a server tool has a shape of its own.
    content: Option<Value>,
    is_error: Option<bool>,
    /// An image's or a document's data, or where a search result is from.
    source: Option<Value>,
    title: Option<String>,
    context: Option<String>,
    tool_name: Option<String>,
}

impl TextOrBlocks {
    pub(super) fn into_system_prompt(self) -> Result<String, Error> {
        let Content::Text(text) = self.join("\n\n", &|| "system".into())? else {
            return Err(Error::invalid(
                "system",
                "cannot hold an image; put it in a message",
            ));
        };
        let Some(header) = text.strip_prefix(BILLING_HEADER) else {
            return Ok(text);
        };
        let (_, rest) = header.split_once('\n').unwrap_or_default();
        Ok(rest.strip_prefix('\n').unwrap_or(rest).into())
    }

    /// `field` names this value in errors.
    fn join(self, separator: &str, field: &dyn Fn() -> String) -> Result<Content, Error> {
        match self {
            Self::Text(text) => Ok(text.into()),
            Self::Blocks(blocks) => {
                let contents = blocks.into_iter().map(|block| block.into_content(field));
                Ok(Content::join(
                    contents.collect::<Result<Vec<_>, _>>()?,
                    separator,
                ))
            }
        }
    }
}

fn read_content(content: Option<Value>, field: &dyn Fn() -> String) -> Result<Content, Error> {
    let Some(content) = content else {
        return Ok(Content::default());
    };
    let content: TextOrBlocks = serde_json::from_value(content)
        .map_err(|cause| Error::invalid(field(), format!("has invalid `content`: {cause}")))?;
    content.join("\n", field)
}

/// Removes what only Anthropic's own models can read.
fn strip_encrypted(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(strip_encrypted),
        Value::Object(object) => {
            object.retain(|key, _| !key.starts_with("encrypted_"));
            object.values_mut().for_each(strip_encrypted);
        }
        _ => {}
    }
}

impl InputBlock {
    fn into_content(self, field: &dyn Fn() -> String) -> Result<Content, Error> {
        let missing = |name| Error::invalid(format!("{}.{name}", field()), "is required");
        let mut source = self.source.unwrap_or_default();
        let mut take = |key| source.get_mut(key).map(Value::take);
        let (origin, body) = match self.r#type.as_str() {
            kind if TEXT_PARTS.contains(&kind) => {
                let text = self.text.or(self.refusal);
                return text.map(Content::Text).ok_or_else(|| missing("text"));
            }
            "image" => {
                return match (take("data"), take("url")) {
                    // The file's own first bytes tell its format, whatever `media_type` says.
                    (Some(Value::String(data)), _) => {
                        Ok(Content::image(format!("data:;base64,{data}")))
                    }
                    (_, Some(Value::String(url))) => Ok(Content::image(url)),
                    _ => {
                        let problem = "holds an `image` whose `source` has no `data` or `url`; \
                                       this server stores no files";
                        Err(Error::invalid(field(), problem))
                    }
                };
            }
            "tool_reference" => {
                let name = self.tool_name.ok_or_else(|| missing("tool_name"))?;
                return Ok(format!("The tool {name} is available.").into());
            }
            "document" => match take("type").as_ref().and_then(Value::as_str) {
                Some("text") => (self.context, take("data")),
                Some("content") => (self.context, take("content")),
                _ => {
                    let problem = "holds a `document` that is not text; send its text in a \
                                   `source` of type `text`";
                    return Err(Error::invalid(field(), problem));
                }
            },
            "search_result" => (source.as_str().map(String::from), self.content),
            kind => return Err(unknown_kind(field(), kind)),
        };
        let headings = [self.title, origin]
            .into_iter()
            .flatten()
            .map(Content::Text);
        Ok(Content::join(
            headings.chain([read_content(body, field)?]),
            "\n",
        ))
    }
}

impl InputMessage {
    /// For its results, the id of the call and the names in `tool_reference` blocks.
    pub(super) fn loaded_tools(&self) -> impl Iterator<Item = (String, Vec<String>)> {
        let blocks = match &self.content {
            TextOrBlocks::Blocks(blocks) => blocks.as_slice(),
            TextOrBlocks::Text(_) => &[],
        };
        blocks.iter().filter_map(|block| {
            let parts = block.content.as_ref()?.as_array()?.iter();
            let names = parts.filter_map(|part| part["tool_name"].as_str());
            Some((
                block.tool_use_id.clone()?,
                names.map(String::from).collect(),
            ))
        })
    }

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
                    let text = block.into_content(&field)?;
                    turns.say(role, std::mem::take(&mut separator), text);
                }
                "thinking" => turns.reason(&block.thinking.unwrap_or_default()),
                // Only Anthropic's own models can read it.
                "redacted_thinking" => {}
                "tool_use" | "server_tool_use" | "mcp_tool_use" => {
                    turns.of("assistant").tool_calls.push(ToolCall {
                        id: block.id,
                        name: block.name.ok_or_else(|| missing("name"))?,
                        arguments: block.input.unwrap_or_default(),
                    });
                }
                "tool_result" | "mcp_tool_result" => {
                    let mut content = read_content(block.content, &field)?;
                    if block.is_error == Some(true) {
                        content = Content::join(["Error: ".into(), content], "");
                    }
                    turns.result(block.tool_use_id, content);
                }
                kind if kind.ends_with("_tool_result") => {
                    let mut content = block.content.unwrap_or_default();
                    strip_encrypted(&mut content);
                    turns.result(block.tool_use_id, content.to_string());
                }
                _ => {
                    separator = "\n\n";
                    turns.say(role, separator, block.into_content(&field)?);
                }
            }
        }
        Ok(())
    }
}
