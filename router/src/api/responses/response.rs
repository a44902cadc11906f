//! A response and its items.

use serde::Serialize;
use utoipa::ToSchema;

use super::request::ResponseSettings;
use crate::api::blocks::{Block, BlockKind, Blocks};
use crate::api::{unique_id, unix_time};
use crate::{Error, Finish, Model, Usage};

const ID_PREFIX: &str = "resp_";

/// What is the same each time a stream repeats its response.
#[derive(Serialize, ToSchema)]
#[schema(as = ResponseHead)]
pub(super) struct Head {
    id: String,
    object: &'static str,
    created_at: u64,
    model: String,
    store: bool,
    #[serde(flatten)]
    settings: ResponseSettings,
}

#[derive(Serialize, ToSchema)]
pub(super) struct ResponseObject<'a> {
    #[serde(flatten)]
    head: &'a Head,
    pub(super) status: ResponseStatus,
    output: Vec<OutputItem<'a>>,
    usage: Option<ResponseUsage>,
    incomplete_details: Option<IncompleteDetails>,
    error: Option<ResponseError>,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum ResponseStatus {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

impl ResponseStatus {
    fn of(blocks: &Blocks) -> Self {
        match blocks.end.finish {
            Finish::Length => Self::Incomplete,
            _ => Self::Completed,
        }
    }
}

#[derive(Serialize, ToSchema)]
struct IncompleteDetails {
    reason: &'static str,
}

#[derive(Serialize, ToSchema)]
pub(super) struct ResponseError {
    code: &'static str,
    message: String,
}

impl From<&Error> for ResponseError {
    fn from(error: &Error) -> Self {
        Self {
            code: "server_error",
            message: error.to_string(),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum OutputItem<'a> {
    Message {
        id: String,
        status: ResponseStatus,
        role: &'static str,
        content: Vec<OutputPart<'a>>,
    },
    Reasoning {
        id: String,
        status: ResponseStatus,
        summary: Vec<String>,
        content: Vec<OutputPart<'a>>,
    },
    FunctionCall {
        id: String,
        status: ResponseStatus,
        call_id: &'a str,
        name: &'a str,
        arguments: &'a str,
    },
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum OutputPart<'a> {
    OutputText {
        text: &'a str,
        annotations: Vec<String>,
        logprobs: Vec<String>,
    },
    ReasoningText {
        text: &'a str,
    },
}

impl<'a> OutputPart<'a> {
    /// A call has no parts.
    pub(super) fn of(Block { kind, text }: &'a Block) -> Option<Self> {
        match kind {
            BlockKind::Text => Some(Self::OutputText {
                text,
                annotations: Vec::new(),
                logprobs: Vec::new(),
            }),
            BlockKind::Reasoning => Some(Self::ReasoningText { text }),
            BlockKind::Call { .. } => None,
        }
    }
}

#[derive(Serialize, ToSchema)]
struct ResponseUsage {
    input_tokens: u32,
    input_tokens_details: InputTokensDetails,
    output_tokens: u32,
    output_tokens_details: OutputTokensDetails,
    total_tokens: u32,
}

#[derive(Serialize, ToSchema)]
struct InputTokensDetails {
    cached_tokens: u32,
    /// 0, as caching costs nothing extra.
    cache_write_tokens: u32,
}

#[derive(Serialize, ToSchema)]
struct OutputTokensDetails {
    reasoning_tokens: u32,
}

impl From<Usage> for ResponseUsage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens,
            input_tokens_details: InputTokensDetails {
                cached_tokens: usage.cached_tokens,
                cache_write_tokens: 0,
            },
            output_tokens: usage.generated_tokens,
            output_tokens_details: OutputTokensDetails {
                reasoning_tokens: usage.reasoning_tokens,
            },
            total_tokens: usage.prompt_tokens + usage.generated_tokens,
        }
    }
}

impl Head {
    pub(super) fn new(model: &Model, settings: ResponseSettings) -> Self {
        Self {
            id: unique_id(ID_PREFIX),
            object: "response",
            created_at: unix_time(),
            model: model.name().into(),
            store: false,
            settings,
        }
    }

    pub(super) fn started(&self) -> ResponseObject<'_> {
        ResponseObject {
            head: self,
            status: ResponseStatus::InProgress,
            output: Vec::new(),
            usage: None,
            incomplete_details: None,
            error: None,
        }
    }

    pub(super) fn failed(&self, error: &Error) -> ResponseObject<'_> {
        ResponseObject {
            status: ResponseStatus::Failed,
            error: Some(error.into()),
            ..self.started()
        }
    }

    pub(super) fn ended<'a>(&'a self, blocks: &'a Blocks, usage: Usage) -> ResponseObject<'a> {
        let status = ResponseStatus::of(blocks);
        let item = |(index, block)| match index + 1 == blocks.list.len() {
            true => self.item(index, block, status),
            false => self.item(index, block, ResponseStatus::Completed),
        };
        let cut_short = IncompleteDetails {
            reason: "max_output_tokens",
        };
        ResponseObject {
            status,
            output: blocks.list.iter().enumerate().map(item).collect(),
            usage: Some(usage.into()),
            incomplete_details: (status == ResponseStatus::Incomplete).then_some(cut_short),
            ..self.started()
        }
    }

    pub(super) fn item<'a>(
        &self,
        index: usize,
        block: &'a Block,
        status: ResponseStatus,
    ) -> OutputItem<'a> {
        let id = self.item_id(index, block);
        // A stream adds an item's part in an event of its own.
        let part = OutputPart::of(block).filter(|_| status != ResponseStatus::InProgress);
        let content = part.into_iter().collect();
        match &block.kind {
            BlockKind::Text => OutputItem::Message {
                id,
                status,
                role: "assistant",
                content,
            },
            BlockKind::Reasoning => OutputItem::Reasoning {
                id,
                status,
                summary: Vec::new(),
                content,
            },
            BlockKind::Call { id: call_id, name } => OutputItem::FunctionCall {
                id,
                status,
                call_id,
                name,
                arguments: &block.text,
            },
        }
    }

    pub(super) fn item_id(&self, index: usize, block: &Block) -> String {
        let prefix = match block.kind {
            BlockKind::Text => "msg",
            BlockKind::Reasoning => "rs",
            BlockKind::Call { .. } => "fc",
        };
        format!("{prefix}_{}{index:x}", &self.id[ID_PREFIX.len()..])
    }
}
