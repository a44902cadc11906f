//! What chat and completion responses have in common, whole and streamed.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::report::{Extra, PromptLogprobs};
use crate::api::sse::Events;
use crate::api::{unique_id, unix_time};
use crate::{End, Finish, Usage};

#[derive(Serialize, ToSchema)]
pub(super) struct Envelope {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    system_fingerprint: &'static str,
}

impl Envelope {
    pub(super) fn new(id_prefix: &str, object: &'static str, model: String) -> Self {
        Self {
            id: unique_id(id_prefix),
            object,
            created: unix_time(),
            model,
            system_fingerprint: concat!("tgi-trtllm-", env!("CARGO_PKG_VERSION")),
        }
    }

    pub(super) fn respond(
        self,
        choices: Vec<impl Serialize>,
        usage: Usage,
        prompt: PromptReport<'_>,
    ) -> Response {
        let completion = Completion {
            envelope: self,
            choices,
            usage: Some(usage.into()),
            prompt,
        };
        Json(completion).into_response()
    }
}

/// A whole response. A stream's chunks have the same shape.
#[derive(Serialize, ToSchema)]
pub(super) struct Completion<'a, Choice> {
    #[serde(flatten)]
    envelope: Envelope,
    choices: Vec<Choice>,
    /// In a stream, only where `stream_options` asks for it.
    usage: Option<TokenUsage>,
    #[serde(flatten)]
    prompt: PromptReport<'a>,
}

/// A chat has one prompt, so what is reported of it stands beside the choices.
#[derive(Default, Serialize, ToSchema)]
pub(super) struct PromptReport<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<u32>>)]
    pub(super) prompt_token_ids: Extra<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<PromptLogprobs>)]
    pub(super) prompt_logprobs: Extra<PromptLogprobs<'a>>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct TokenUsage {
    prompt_tokens: u32,
    completion_tokens: u32,
    total_tokens: u32,
    prompt_tokens_details: PromptTokensDetails,
    completion_tokens_details: CompletionTokensDetails,
}

#[derive(Serialize, ToSchema)]
struct PromptTokensDetails {
    cached_tokens: u32,
}

#[derive(Serialize, ToSchema)]
struct CompletionTokensDetails {
    reasoning_tokens: u32,
}

impl From<Usage> for TokenUsage {
    fn from(usage: Usage) -> Self {
        Self {
            prompt_tokens: usage.prompt_tokens,
            completion_tokens: usage.generated_tokens,
            total_tokens: usage.prompt_tokens + usage.generated_tokens,
            prompt_tokens_details: PromptTokensDetails {
                cached_tokens: usage.cached_tokens,
            },
            completion_tokens_details: CompletionTokensDetails {
                reasoning_tokens: usage.reasoning_tokens,
            },
        }
    }
}

pub(in crate::api) fn finish_reason(end: &End) -> &'static str {
    match end.finish {
        Finish::Length => "length",
        _ if end.calls_tools => "tool_calls",
        _ => "stop",
    }
}

/// The stop string or stop token that ended a choice.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub(super) enum StopReason<'a> {
    String(&'a str),
    Token(u32),
}

impl<'a> StopReason<'a> {
    pub(super) fn of(end: &'a End) -> Option<Self> {
        match &end.finish {
            Finish::StopString(string) => Some(Self::String(string)),
            Finish::StopToken(id) => Some(Self::Token(*id)),
            Finish::Length | Finish::Eos => None,
        }
    }
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
pub(super) struct StreamOptions {
    /// Adds a last chunk with the counts and no choices.
    include_usage: Option<bool>,
    /// Puts the counts so far in every chunk.
    continuous_usage_stats: Option<bool>,
}

/// Writes a stream's chunks. All that they share is rendered once.
pub(super) struct Chunks {
    /// From `data: ` up to the first choice.
    head: Vec<u8>,
    options: StreamOptions,
}

impl Chunks {
    pub(super) fn new(envelope: &Envelope, options: Option<StreamOptions>) -> Self {
        let mut event = Events::default();
        event.raw("data: ").json(envelope);
        let mut head = event.into_bytes();
        head.pop();
        head.extend_from_slice(br#","choices":["#);
        Self {
            head,
            options: options.unwrap_or_default(),
        }
    }

    pub(super) fn write(&self, choice: &impl Serialize, usage: Usage, events: &mut Events) {
        events.raw(&self.head).json(choice);
        match self.options.continuous_usage_stats {
            Some(true) => close_with_usage(usage, events),
            _ => _ = events.raw("]}\n\n"),
        }
    }

    /// As `write`, with the prompt's ids beside the choices.
    pub(super) fn write_with_prompt(
        &self,
        choice: &impl Serialize,
        prompt: &[u32],
        usage: Usage,
        events: &mut Events,
    ) {
        events.raw(&self.head).json(choice);
        events.raw(r#"],"prompt_token_ids":"#).json(&prompt);
        if self.options.continuous_usage_stats == Some(true) {
            events.raw(r#","usage":"#).json(&TokenUsage::from(usage));
        }
        events.raw("}\n\n");
    }

    pub(super) fn end(&self, usage: Usage, events: &mut Events) {
        if self.options.include_usage == Some(true) {
            close_with_usage(usage, events.raw(&self.head));
        }
        events.raw("data: [DONE]\n\n");
    }
}

fn close_with_usage(usage: Usage, events: &mut Events) {
    let usage = TokenUsage::from(usage);
    events.raw(r#"],"usage":"#).json(&usage).raw("}\n\n");
}
