//! A generation, collected.

use std::sync::Arc;

use futures_util::StreamExt;
use tgi_trtllm_bridge::TokenId;
use tgi_trtllm_chat::Delta;

use super::{End, Generation, Prefill, Step, Token, Usage};
use crate::Error;
use crate::telemetry::Timings;

#[derive(Clone, Debug)]
pub struct Answer {
    /// `n` for each prompt, in the order of the prompts. Never empty.
    pub choices: Vec<Choice>,
    /// The samples that lost under `best_of`, likeliest first.
    pub runners_up: Vec<Choice>,
    /// Counts the runners-up too.
    pub usage: Usage,
    /// Those of the sequence that ended last.
    pub(crate) timings: Timings,
}

#[derive(Clone, Debug, Default)]
pub struct Choice {
    pub prompt: Arc<[TokenId]>,
    pub prefill: Prefill,
    pub text: String,
    pub reasoning: String,
    pub tool_calls: Vec<Call>,
    pub tokens: Vec<Token>,
    pub end: End,
}

/// A call of a tool by the model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// JSON text, unfinished if the answer was cut short.
    pub arguments: String,
}

impl Answer {
    pub(crate) async fn collect(mut generation: Generation) -> Result<Self, Error> {
        let empty = |choice| Choice {
            prompt: generation.prompt(choice).clone(),
            ..Choice::default()
        };
        let mut samples: Vec<_> = (0..generation.choices()).map(empty).collect();
        let mut timings = Timings::default();
        while let Some(step) = generation.next().await {
            let step = step?;
            timings = step.end.as_ref().map_or(timings, |end| end.timings);
            samples[step.choice].add(step);
        }

        let fanout = generation.fanout;
        let (mut choices, mut runners_up) = (Vec::new(), Vec::new());
        for rivals in samples.chunks_mut(fanout.samples as usize) {
            if fanout.is_best_of() {
                rivals.sort_by(|a, b| b.mean_logprob().total_cmp(&a.mean_logprob()));
            }
            let mut rivals = rivals.iter_mut().map(std::mem::take);
            choices.extend(rivals.by_ref().take(fanout.kept as usize));
            runners_up.extend(rivals);
        }
        Ok(Self {
            choices,
            runners_up,
            usage: generation.usage(),
            timings,
        })
    }
}

impl Choice {
    fn add(&mut self, step: Step) {
        if let Some(prefill) = step.prefill {
            self.prefill = *prefill;
        }
        self.tokens.extend(step.token);
        for delta in step.deltas {
            match delta {
                Delta::Content(text) => self.text.push_str(&text),
                Delta::Reasoning(text) => self.reasoning.push_str(&text),
                Delta::ToolCall { id, name, .. } => self.tool_calls.push(Call {
                    id,
                    name,
                    arguments: String::new(),
                }),
                Delta::Arguments { index, text } => {
                    if let Some(call) = self.tool_calls.get_mut(index) {
                        call.arguments.push_str(&text);
                    }
                }
            }
        }
        if let Some(end) = step.end {
            self.end = *end;
        }
    }

    fn mean_logprob(&self) -> f32 {
        let logprobs = || self.tokens.iter().filter_map(|token| token.logprob);
        logprobs().sum::<f32>() / logprobs().count().max(1) as f32
    }
}
