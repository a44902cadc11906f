//! A response object.

use serde::Serialize;
use utoipa::ToSchema;

use super::ids::ResponseId;
use super::output::{Output, OutputItem, ResponseStatus};
use super::settings::ResponseSettings;
use super::tools::Function;
use crate::api::blocks::Blocks;
use crate::api::sse::Events;
use crate::api::unix_time;
use crate::{Error, Finish, Usage};

/// What is the same each time a stream repeats its response.
#[derive(Serialize, ToSchema)]
#[schema(as = ResponseHead)]
pub(super) struct Head {
    #[schema(value_type = String)]
    id: ResponseId,
    object: &'static str,
    created_at: u64,
    model: String,
    #[serde(flatten)]
    settings: ResponseSettings,
    #[serde(skip)]
    pub(super) output: Output,
}

#[derive(Serialize, ToSchema)]
pub(super) struct ResponseObject<'a> {
    #[serde(flatten)]
    head: &'a Head,
    pub(super) status: ResponseStatus,
    completed_at: Option<u64>,
    output: Vec<OutputItem<'a>>,
    usage: Option<ResponseUsage>,
    incomplete_details: Option<IncompleteDetails>,
    error: Option<ResponseError>,
}

impl ResponseObject<'_> {
    pub(super) fn to_json(&self) -> Vec<u8> {
        let mut json = Events::default();
        json.json(self);
        json.into_bytes()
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
    pub(super) fn new(
        model: String,
        settings: ResponseSettings,
        functions: Vec<Function>,
    ) -> Result<Self, Error> {
        let id = ResponseId::new()?;
        Ok(Self {
            id,
            object: "response",
            created_at: unix_time(),
            model,
            settings,
            output: Output::new(id, functions),
        })
    }

    pub(super) fn id(&self) -> ResponseId {
        self.id
    }

    pub(super) fn started(&self) -> ResponseObject<'_> {
        ResponseObject {
            head: self,
            status: ResponseStatus::InProgress,
            completed_at: None,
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
        let status = match blocks.end.finish {
            Finish::Length => ResponseStatus::Incomplete,
            _ => ResponseStatus::Completed,
        };
        let item = |(index, block)| match index + 1 == blocks.list.len() {
            true => self.output.item(index, block, status),
            false => self.output.item(index, block, ResponseStatus::Completed),
        };
        let cut_short = IncompleteDetails {
            reason: "max_output_tokens",
        };
        ResponseObject {
            status,
            completed_at: (status == ResponseStatus::Completed).then(unix_time),
            output: blocks.list.iter().enumerate().map(item).collect(),
            usage: Some(usage.into()),
            incomplete_details: (status == ResponseStatus::Incomplete).then_some(cut_short),
            ..self.started()
        }
    }
}
