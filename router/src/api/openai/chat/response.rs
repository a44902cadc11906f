//! A chat's whole answer.

use std::borrow::Cow;

use serde::Serialize;
use utoipa::ToSchema;

use crate::api::openai::envelope::{StopReason, finish_reason};
use crate::api::openai::report::Report;
use crate::generation::LEAST_LOGPROB;
use crate::{Call, Choice, Token, Tokenizer};

#[derive(Serialize, ToSchema)]
pub(super) struct ChatChoice<'a> {
    index: usize,
    message: AssistantMessage<'a>,
    logprobs: Option<ChatLogprobs<'a>>,
    /// `stop`, `length` or `tool_calls`.
    finish_reason: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<StopReason<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize, ToSchema)]
struct AssistantMessage<'a> {
    role: &'static str,
    /// Null if there are tool calls and no text.
    content: Option<&'a str>,
    /// Always null.
    refusal: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<&'a str>,
    /// The same as `reasoning`; clients read one or the other.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    tool_calls: Vec<ChatCall<'a>>,
}

#[derive(Serialize, ToSchema)]
struct ChatCall<'a> {
    id: &'a str,
    #[serde(rename = "type")]
    kind: &'static str,
    function: CalledFunction<'a>,
}

#[derive(Serialize, ToSchema)]
struct CalledFunction<'a> {
    name: &'a str,
    /// JSON text.
    arguments: &'a str,
}

impl<'a> ChatChoice<'a> {
    pub(super) fn new(
        index: usize,
        choice: &'a Choice,
        report: Report,
        tokenizer: &'a Tokenizer,
    ) -> Self {
        let call = |call: &'a Call| ChatCall {
            id: &call.id,
            kind: "function",
            function: CalledFunction {
                name: &call.name,
                arguments: &call.arguments,
            },
        };
        let only_calls = choice.text.is_empty() && !choice.tool_calls.is_empty();
        let reasoning = Some(choice.reasoning.as_str()).filter(|text| !text.is_empty());
        let logprobs = |_| ChatLogprobs::new(&choice.tokens, report, tokenizer);
        let token_ids = || choice.tokens.iter().map(|token| token.id).collect();
        Self {
            index,
            message: AssistantMessage {
                role: "assistant",
                content: (!only_calls).then_some(&choice.text),
                refusal: None,
                reasoning,
                reasoning_content: reasoning,
                tool_calls: choice.tool_calls.iter().map(call).collect(),
            },
            logprobs: report.logprobs.map(logprobs),
            finish_reason: finish_reason(&choice.end),
            stop_reason: StopReason::of(&choice.end),
            prompt_token_ids: report.token_ids.then_some(&choice.prompt),
            token_ids: report.token_ids.then(token_ids),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct ChatLogprobs<'a> {
    /// One for each generated token, EOS included.
    content: Vec<ChosenLogprob<'a>>,
    /// Always null.
    refusal: Option<Vec<ChosenLogprob<'a>>>,
}

#[derive(Serialize, ToSchema)]
struct ChosenLogprob<'a> {
    #[serde(flatten)]
    chosen: TokenLogprob<'a>,
    top_logprobs: Vec<TokenLogprob<'a>>,
}

#[derive(Serialize, ToSchema)]
struct TokenLogprob<'a> {
    #[schema(value_type = String)]
    token: Cow<'a, str>,
    logprob: f32,
    /// The token's UTF-8, which may be part of a character.
    #[schema(value_type = Vec<u32>)]
    bytes: &'a [u8],
}

impl<'a> ChatLogprobs<'a> {
    pub(super) fn new(tokens: &[Token], report: Report, tokenizer: &'a Tokenizer) -> Self {
        let entry = |(id, logprob)| TokenLogprob {
            token: report.name(id, || tokenizer.text(id)),
            logprob,
            bytes: tokenizer.bytes(id),
        };
        let chosen = |token: &Token| ChosenLogprob {
            chosen: entry((token.id, token.logprob.unwrap_or(LEAST_LOGPROB))),
            top_logprobs: report.likeliest(token).iter().copied().map(entry).collect(),
        };
        Self {
            content: tokens.iter().map(chosen).collect(),
            refusal: None,
        }
    }
}
