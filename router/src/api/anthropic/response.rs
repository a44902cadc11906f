//! A whole message.

use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::api::blocks::{Block, BlockKind, Blocks};
use crate::{End, Finish, Usage};

#[derive(Serialize, ToSchema)]
pub(super) struct MessagesResponse<'a> {
    id: &'a str,
    r#type: &'static str,
    role: &'static str,
    model: &'a str,
    content: Vec<OutputBlock<'a>>,
    #[serde(flatten)]
    stop: MessageStop<'a>,
    usage: MessageUsage,
}

impl<'a> MessagesResponse<'a> {
    /// With no blocks, the message that starts a stream.
    pub(super) fn new(
        id: &'a str,
        model: &'a str,
        blocks: Option<&'a Blocks>,
        usage: Usage,
    ) -> Self {
        let list = blocks.into_iter().flat_map(|blocks| &blocks.list);
        Self {
            id,
            r#type: "message",
            role: "assistant",
            model,
            content: list.map(OutputBlock::from).collect(),
            stop: blocks
                .map(|blocks| (&blocks.end).into())
                .unwrap_or_default(),
            usage: usage.into(),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum OutputBlock<'a> {
    Text {
        text: &'a str,
    },
    Thinking {
        thinking: &'a str,
        signature: &'static str,
    },
    ToolUse {
        id: &'a str,
        name: &'a str,
        /// Empty if the call was cut short.
        #[schema(value_type = Object)]
        input: Map<String, Value>,
    },
}

impl<'a> From<&'a Block> for OutputBlock<'a> {
    fn from(Block { kind, text }: &'a Block) -> Self {
        match kind {
            BlockKind::Text => Self::Text { text },
            BlockKind::Reasoning => Self::Thinking {
                thinking: text,
                signature: "",
            },
            BlockKind::Call { id, name } => Self::ToolUse {
                id,
                name,
                input: serde_json::from_str(text).unwrap_or_default(),
            },
        }
    }
}

#[derive(Default, Serialize, ToSchema)]
pub(super) struct MessageStop<'a> {
    /// `end_turn`, `max_tokens`, `stop_sequence` or `tool_use`.
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
}

impl<'a> From<&'a End> for MessageStop<'a> {
    fn from(end: &'a End) -> Self {
        let (reason, stop_sequence) = match &end.finish {
            Finish::Length => ("max_tokens", None),
            _ if end.calls_tools => ("tool_use", None),
            Finish::StopString(string) => ("stop_sequence", Some(string.as_str())),
            Finish::Eos | Finish::StopToken(_) => ("end_turn", None),
        };
        Self {
            stop_reason: Some(reason),
            stop_sequence,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct MessageUsage {
    /// The part of the prompt that was not read from the cache.
    input_tokens: u32,
    cache_read_input_tokens: u32,
    /// Always 0: every prompt is cached, at no cost.
    cache_creation_input_tokens: u32,
    output_tokens: u32,
}

impl From<Usage> for MessageUsage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens.saturating_sub(usage.cached_tokens),
            cache_read_input_tokens: usage.cached_tokens,
            cache_creation_input_tokens: 0,
            output_tokens: usage.generated_tokens,
        }
    }
}
