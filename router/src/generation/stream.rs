//! A request's sequences, merged into one stream of steps.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::stream::{SelectAll, select_all};
use futures_util::{Stream, StreamExt};
use tgi_trtllm_bridge::{Client, TokenId};

use super::budget::Budget;
use super::retry::Retry;
use super::sequence::{Resubmissions, Sequence};
use super::text::TextReader;
use super::{Step, Usage};
use crate::adapters::Lease;
use crate::admission::Permit;
use crate::request::{Fanout, ValidRequest, seed_of_sample};
use crate::telemetry::Observer;
use crate::{Error, Model};

/// The steps of all of a request's choices as they come. It ends after the last choice's last
/// step, or after one error. Dropping it cancels whatever still runs.
pub struct Generation {
    sequences: Sequences,
    /// After `sequences`, so that they are cancelled before their adapter is unloaded.
    adapter: Option<Lease>,
    prompts: Vec<Arc<[TokenId]>>,
    pub(super) fanout: Fanout,
    parsed: bool,
    usage: Usage,
}

enum Sequences {
    /// The common case, which needs no merging of streams.
    One(Sequence),
    Several(SelectAll<Sequence>),
}

impl Generation {
    pub(crate) fn start(
        model: &Arc<Model>,
        client: &Client,
        valid: ValidRequest,
        mut permit: Permit,
        observer: &Observer,
    ) -> Self {
        let mut sequences = Vec::with_capacity(valid.fanout.sequences());
        for first in &valid.requests {
            for sample in 0..valid.fanout.samples {
                let mut request = first.clone();
                request.sampling.seed = seed_of_sample(first.sampling.seed, sample);
                let (model, rules) = (model.clone(), valid.rules.clone());
                let text = TextReader::new(model, &request, rules, valid.parser.clone());
                let choice = sequences.len();
                let slot = permit.split_one();
                let limit = valid.reasoning_limit.as_ref();
                let budget = limit.and_then(|limit| Budget::new(limit, client, &request));
                let eos = &text.model.config.eos_token_ids;
                let retry = |grammar| Box::new(Retry::new(grammar, client, &request, eos));
                let again = Resubmissions {
                    budget: budget.map(Box::new),
                    retry: valid.strict_grammar.as_ref().map(retry),
                };
                let sequence =
                    Sequence::submit(client, request, choice, text, again, slot, observer);
                sequences.push(sequence);
            }
        }
        let prompts = valid.requests.into_iter().map(|request| request.prompt);
        let prompts: Vec<_> = prompts.collect();
        Self {
            sequences: match <[_; 1]>::try_from(sequences) {
                Ok([sequence]) => Sequences::One(sequence),
                Err(sequences) => Sequences::Several(select_all(sequences)),
            },
            usage: Usage {
                prompt_tokens: prompts.iter().map(|prompt| prompt.len() as u32).sum(),
                ..Usage::default()
            },
            adapter: valid.adapter,
            prompts,
            fanout: valid.fanout,
            parsed: valid.parser.is_some(),
        }
    }

    /// The counts so far. The prompt's is known from the start.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// The counts for an event that opens a stream, and so holds no token.
    pub(crate) fn prompt_usage(&self) -> Usage {
        Usage {
            generated_tokens: 0,
            reasoning_tokens: 0,
            ..self.usage
        }
    }

    pub fn choices(&self) -> usize {
        self.fanout.sequences()
    }

    /// The tokens that a choice continues.
    pub fn prompt(&self, choice: usize) -> &Arc<[TokenId]> {
        &self.prompts[choice / self.fanout.samples as usize]
    }

    /// Whether the text is searched for tool calls and reasoning.
    pub(crate) fn is_parsed(&self) -> bool {
        self.parsed
    }

    fn tally(&mut self, step: &Step) {
        if let (Some(adapter), Some(_)) = (&mut self.adapter, &step.prefill) {
            adapter.note_running();
        }
        if let Some(prefill) = &step.prefill
            && step.choice.is_multiple_of(self.fanout.samples as usize)
        {
            self.usage.cached_tokens += prefill.cached_tokens;
        }
        if let Some(token) = &step.token {
            self.usage.generated_tokens += 1;
            self.usage.reasoning_tokens += u32::from(token.reasoning);
        }
    }
}

impl Stream for Generation {
    type Item = Result<Step, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let item = ready!(match &mut self.sequences {
            Sequences::One(sequence) => sequence.poll_next_unpin(context),
            Sequences::Several(sequences) => sequences.poll_next_unpin(context),
        });
        match &item {
            Some(Ok(step)) => self.tally(step),
            Some(Err(_)) => self.sequences = Sequences::Several(SelectAll::new()),
            None => self.adapter = None,
        }
        Poll::Ready(item)
    }
}
