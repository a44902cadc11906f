//! A generate response. A stream's events have the same shape.

use std::mem::take;

use serde::Serialize;
use utoipa::ToSchema;

use super::Triton;
use super::request::{ModelPath, TritonRequest};
use crate::api::sse::{Encoder, Events};
use crate::{Finish, Generation, Step};

#[derive(Serialize, ToSchema)]
pub(super) struct TritonResponse<'a> {
    model_name: &'a str,
    model_version: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    sequence_index: usize,
    /// The text since the previous event.
    text_output: String,
    /// One for each token since the previous event; null where the backend has none.
    output_log_probs: Vec<Option<f32>>,
    /// The sum over all tokens so far.
    cum_log_probs: Option<f32>,
    num_input_tokens: u32,
    /// All tokens so far.
    num_output_tokens: u32,
    /// `length` or `stop` on a sequence's last event, and null before it.
    finish_reason: Option<&'static str>,
}

/// Turns steps into responses: one for each token, or one for each sequence.
pub(super) struct Outputs {
    path: ModelPath,
    id: Option<String>,
    each_token: bool,
    /// What comes before each sequence's text.
    echo: String,
    sequences: Vec<Sequence>,
}

#[derive(Default)]
struct Sequence {
    text: String,
    logprobs: Vec<Option<f32>>,
    logprob_sum: Option<f32>,
    tokens: u32,
}

impl Outputs {
    pub(super) fn new(path: ModelPath, request: &TritonRequest, each_token: bool) -> Self {
        let echoes = request.exclude_input_in_output == Some(false) && !each_token;
        Self {
            path,
            id: request.id.clone(),
            each_token,
            echo: if echoes {
                request.text_input.clone()
            } else {
                String::new()
            },
            sequences: Vec::new(),
        }
    }

    pub(super) fn add(
        &mut self,
        step: Step,
        generation: &Generation,
    ) -> Option<TritonResponse<'_>> {
        self.sequences
            .resize_with(generation.choices(), || Sequence {
                text: self.echo.clone(),
                ..Sequence::default()
            });
        let sequence = &mut self.sequences[step.choice];
        sequence.text.push_str(&step.content());
        if let Some(token) = &step.token {
            sequence.tokens += 1;
            sequence.logprobs.push(token.logprob);
            let sum = sequence.logprob_sum.unwrap_or(0.0);
            sequence.logprob_sum = token.logprob.map(|logprob| sum + logprob);
        }
        (self.each_token || step.end.is_some()).then(|| TritonResponse {
            model_name: &self.path.name,
            model_version: self.path.version.as_deref().unwrap_or("1"),
            id: self.id.as_deref(),
            sequence_index: step.choice,
            text_output: take(&mut sequence.text),
            output_log_probs: take(&mut sequence.logprobs),
            cum_log_probs: sequence.logprob_sum,
            num_input_tokens: generation.usage().prompt_tokens,
            num_output_tokens: sequence.tokens,
            finish_reason: step.end.map(|end| match end.finish {
                Finish::Length => "length",
                _ => "stop",
            }),
        })
    }
}

impl Encoder for Outputs {
    type Api = Triton;

    fn step(&mut self, step: Step, generation: &Generation, events: &mut Events) {
        if let Some(response) = self.add(step, generation) {
            events.data(&response);
        }
    }
}
