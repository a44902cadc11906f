//! What a response repeats of its request, with the defaults filled in.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tgi_trtllm_bridge::Grammar;
use utoipa::ToSchema;

use super::tool_choice::ResponseToolChoice;
use super::tools::OfferedTool;
use crate::Error;
use crate::api::structured::Format;

pub(super) const FORMAT_FIELD: &str = "text.format";

#[derive(Serialize, ToSchema)]
pub(super) struct ResponseSettings {
    pub(super) previous_response_id: Option<String>,
    pub(super) instructions: Option<String>,
    pub(super) max_output_tokens: Option<u32>,
    pub(super) temperature: f32,
    pub(super) top_p: f32,
    pub(super) presence_penalty: f32,
    pub(super) frequency_penalty: f32,
    pub(super) tools: Vec<OfferedTool>,
    pub(super) tool_choice: ResponseToolChoice,
    pub(super) parallel_tool_calls: bool,
    pub(super) text: TextConfig,
    pub(super) reasoning: Option<ReasoningConfig>,
    pub(super) metadata: Option<Value>,
    pub(super) store: bool,
    pub(super) safety_identifier: Option<String>,
    pub(super) prompt_cache_key: Option<String>,
    #[serde(flatten)]
    pub(super) fixed: FixedSettings,
}

/// Those that have only one value here, and that strict clients require all the same.
#[derive(Serialize, ToSchema)]
pub(super) struct FixedSettings {
    background: bool,
    max_tool_calls: Option<u32>,
    service_tier: &'static str,
    top_logprobs: u32,
    truncation: &'static str,
}

pub(super) const FIXED: FixedSettings = FixedSettings {
    background: false,
    max_tool_calls: None,
    service_tier: "default",
    top_logprobs: 0,
    truncation: "disabled",
};

#[derive(Default, Deserialize, Serialize, ToSchema)]
pub(super) struct TextConfig {
    #[schema(value_type = Option<Format>)]
    format: Option<Value>,
}

#[derive(Deserialize, Serialize, ToSchema)]
pub(super) struct ReasoningConfig {
    /// The template's `reasoning_effort`.
    pub(super) effort: Option<String>,
    /// Answered as null: reasoning comes in full.
    #[serde(skip_deserializing)]
    summary: Option<String>,
}

impl TextConfig {
    /// Plain text, unless it says otherwise.
    pub(super) fn resolve(asked: Option<Self>) -> Result<(Self, Option<Grammar>), Error> {
        let format = asked.unwrap_or_default().format;
        let format = format.unwrap_or_else(|| json!({ "type": "text" }));
        let wrong = |cause: serde_json::Error| {
            Error::invalid(
                FORMAT_FIELD,
                format!("is wrong: {:.300}", cause.to_string()),
            )
        };
        let grammar = Format::deserialize(&format)
            .map_err(wrong)?
            .grammar(FORMAT_FIELD)?;
        Ok((
            Self {
                format: Some(format),
            },
            grammar,
        ))
    }
}
