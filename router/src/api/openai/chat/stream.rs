//! A chat's stream: a chunk that opens each choice, then one for each token.

use std::sync::Arc;

use serde::Serialize;
use tgi_trtllm_chat::Delta;
use utoipa::ToSchema;

use super::response::ChatLogprobs;
use crate::api::openai::OpenAi;
use crate::api::openai::envelope::{Chunks, StopReason, finish_reason};
use crate::api::openai::report::Report;
use crate::api::sse::{Encoder, Events};
use crate::{Generation, Model, Step};

#[derive(Default, Serialize, ToSchema)]
pub(super) struct ChatChunkChoice<'a> {
    index: usize,
    delta: ChatDelta,
    logprobs: Option<ChatLogprobs<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<StopReason<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Default, Serialize, ToSchema)]
struct ChatDelta {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    tool_calls: Vec<CallDelta>,
}

/// A call's first delta has its `id`, `type` and name. Clients join whatever is repeated.
#[derive(Default, Serialize, ToSchema)]
struct CallDelta {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: FunctionDelta,
}

#[derive(Default, Serialize, ToSchema)]
struct FunctionDelta {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

impl ChatDelta {
    fn add(&mut self, delta: Delta) {
        let append = |field: &mut Option<String>, text: String| match field {
            Some(earlier) => earlier.push_str(&text),
            None => *field = Some(text),
        };
        match delta {
            Delta::Content(text) => append(&mut self.content, text),
            Delta::Reasoning(text) => {
                append(&mut self.reasoning, text.clone());
                append(&mut self.reasoning_content, text);
            }
            Delta::ToolCall { index, id, name } => {
                let call = self.call(index);
                (call.id, call.kind) = (Some(id), Some("function"));
                call.function.name = Some(name);
            }
            Delta::Arguments { index, text } => self.call(index).function.arguments.push_str(&text),
        }
    }

    /// OpenAI's client does not join two entries for one call within a chunk.
    fn call(&mut self, index: usize) -> &mut CallDelta {
        let calls = &mut self.tool_calls;
        if calls.last().is_none_or(|call| call.index != index) {
            calls.push(CallDelta {
                index,
                ..CallDelta::default()
            });
        }
        let last = calls.len() - 1;
        &mut calls[last]
    }
}

pub(super) struct ChatEvents {
    model: Arc<Model>,
    chunks: Chunks,
    report: Report,
    opened: bool,
}

impl ChatEvents {
    pub(super) fn new(model: Arc<Model>, chunks: Chunks, report: Report) -> Self {
        Self {
            model,
            chunks,
            report,
            opened: false,
        }
    }

    /// Opens every choice in order, which OpenAI's client relies on. This waits for the first
    /// token, because benchmarks take the first chunk's time for that token's.
    fn open(&self, generation: &Generation, events: &mut Events) {
        let usage = generation.prompt_usage();
        for index in 0..generation.choices() {
            let choice = ChatChunkChoice {
                index,
                delta: ChatDelta {
                    role: Some("assistant"),
                    content: blank_content(generation),
                    ..ChatDelta::default()
                },
                prompt_token_ids: self.report.token_ids.then(|| &**generation.prompt(index)),
                ..ChatChunkChoice::default()
            };
            match choice.prompt_token_ids {
                Some(ids) => self.chunks.write_with_prompt(&choice, ids, usage, events),
                None => self.chunks.write(&choice, usage, events),
            }
        }
    }
}

/// Plain text always has `content`. An answer that may be only tool calls must be able to lack it.
fn blank_content(generation: &Generation) -> Option<String> {
    (!generation.is_parsed()).then(String::new)
}

impl Encoder for ChatEvents {
    type Api = OpenAi;

    fn step(&mut self, step: Step, generation: &Generation, events: &mut Events) {
        if !std::mem::replace(&mut self.opened, true) {
            self.open(generation, events);
        }
        let mut delta = ChatDelta::default();
        step.deltas.into_iter().for_each(|part| delta.add(part));
        delta.content = delta.content.or_else(|| blank_content(generation));
        let (tokens, end) = (step.token.as_slice(), step.end.as_deref());
        let logprobs = |_| ChatLogprobs::new(tokens, self.report, self.model.tokenizer());
        let token_ids = || tokens.iter().map(|token| token.id).collect();
        let choice = ChatChunkChoice {
            index: step.choice,
            delta,
            logprobs: self.report.logprobs.map(logprobs),
            finish_reason: end.map(finish_reason),
            stop_reason: end.and_then(StopReason::of),
            prompt_token_ids: None,
            token_ids: self.report.token_ids.then(token_ids),
        };
        self.chunks.write(&choice, generation.usage(), events);
    }

    fn end(&mut self, generation: &Generation, events: &mut Events) {
        self.chunks.end(generation.usage(), events);
    }
}
