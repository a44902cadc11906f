//! One sequence on the backend, as a stream of steps.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::Stream;
use tgi_trtllm_bridge::{self as bridge, Client, Request, TokenId, Update, Updates};
use tgi_trtllm_chat::Delta;

use super::budget::Budget;
use super::retry::Retry;
use super::text::TextReader;
use super::{End, Finish, Prefill, Step, Token};
use crate::admission::Permit;
use crate::telemetry::{Observer, SequenceObserver};
use crate::{Error, ErrorKind};

/// Empty once it has ended, so that its slot is free and the backend told before the client reads.
pub(super) struct Sequence(Option<Box<Running>>);

/// The reasons for which a sequence may be submitted again.
pub(super) struct Resubmissions {
    pub(super) budget: Option<Box<Budget>>,
    pub(super) retry: Option<Box<Retry>>,
}

struct Running {
    choice: usize,
    seed: Option<u64>,
    updates: Updates,
    /// What is left of the latest update, its tokens last first.
    update: Update,
    /// The prompt, if its tokens are to be reported.
    scored_prompt: Option<Arc<[TokenId]>>,
    started: bool,
    text: TextReader,
    budget: Option<Box<Budget>>,
    retry: Option<Box<Retry>>,
    observer: SequenceObserver,
    _slot: Permit,
}

impl Sequence {
    pub(super) fn submit(
        client: &Client,
        request: Request,
        choice: usize,
        mut text: TextReader,
        Resubmissions { budget, retry }: Resubmissions,
        slot: Permit,
        observer: &Observer,
    ) -> Self {
        let sampling = request.sampling;
        text.awaits_grammar = budget.as_deref().is_some_and(Budget::holds_grammar);
        Self(Some(Box::new(Running {
            choice,
            seed: (!sampling.is_greedy()).then_some(sampling.seed),
            update: Update::default(),
            scored_prompt: request.prompt_logprobs.then(|| request.prompt.clone()),
            started: false,
            text,
            budget,
            retry,
            observer: observer.sequence(&request),
            updates: client.submit(request),
            _slot: slot,
        })))
    }
}

impl Stream for Sequence {
    type Item = Result<Step, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(running) = &mut self.0 else {
            return Poll::Ready(None);
        };
        ready!(running.poll_update(context));
        let step = running.step();
        if !step.as_ref().is_ok_and(|step| step.end.is_none()) {
            self.0 = None;
        }
        Poll::Ready(Some(step))
    }
}

impl Running {
    /// Waits until there is a token or an end.
    fn poll_update(&mut self, context: &mut Context<'_>) -> Poll<()> {
        while self.update.tokens.is_empty() && self.update.end.is_none() {
            let Some(mut update) = ready!(self.updates.poll_next(context)) else {
                break;
            };
            self.observer.update(&update);
            update.tokens.reverse();
            update.prefill = update.prefill.or(self.update.prefill.take());
            self.update = update;
        }
        Poll::Ready(())
    }

    fn step(&mut self) -> Result<Step, Error> {
        if let Some(next) = self.update.tokens.last()
            && let Some(budget) = self.budget.take_if(|budget| budget.stops_too_soon(next.id))
        {
            self.end_reasoning(*budget, true);
        }
        let token = self.update.tokens.pop();
        let last = match &self.update.end {
            _ if !self.update.tokens.is_empty() => None,
            Some(bridge::End::StopToken) => Some(Finish::Eos),
            Some(bridge::End::Length) => Some(Finish::Length),
            Some(bridge::End::Failed(reason)) if token.is_none() => {
                let message = format!("Request failed during generation: {reason}");
                return Err(Error::new(ErrorKind::Generation, message));
            }
            Some(bridge::End::BackendGone(reason)) if token.is_none() => {
                let message = format!("The answer is incomplete: {reason}");
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
            _ => None,
        };
        let mut step = Step {
            choice: self.choice,
            prefill: (!self.started).then(|| Box::new(self.prefill())),
            ..Step::default()
        };
        self.started = true;
        let finish = match token {
            _ if self.text.rules.score_only => Some(Finish::Length),
            Some(token) => {
                self.observer.token();
                let token = step.token.insert(token.into());
                self.text.push(token, last, &mut step.deltas)
            }
            None => Some(self.text.finish(last.unwrap_or_default(), &mut step.deltas)),
        };
        let finish = match self.retry {
            Some(_) => self.retry_if_rejected(step.token.as_ref(), finish),
            None => finish,
        };
        if self.text.rules.hide_reasoning {
            (step.deltas).retain(|delta| !matches!(delta, Delta::Reasoning(_)));
        }
        step.end = finish.map(|finish| Box::new(self.end(finish)));
        if let (Some(token), None) = (&step.token, &step.end)
            && let Some(budget) = self.budget.take_if(|budget| budget.spend(token))
        {
            self.end_reasoning(*budget, token.reasoning);
        }
        Ok(step)
    }

    /// Returns how the sequence ends here, if it still does.
    fn retry_if_rejected(
        &mut self,
        token: Option<&Token>,
        finish: Option<Finish>,
    ) -> Option<Finish> {
        let rejected = self.text.has_rejected_call();
        if let (Some(retry), Some(token)) = (&mut self.retry, token) {
            retry.note(token.id, rejected || self.text.is_reading_call());
        }
        let Some(retry) = self.retry.take_if(|_| rejected) else {
            return finish;
        };
        let Some(updates) = retry.submit() else {
            return Some(Finish::Length);
        };
        self.text.expect_constrained_call();
        self.observer.count_drafts();
        (self.updates, self.update, self.budget) = (updates, Update::default(), None);
        None
    }

    fn end_reasoning(&mut self, budget: Budget, still_reasoning: bool) {
        let (mut closing, rest) = budget.close(still_reasoning);
        self.text.start_answer(closing.tokens.len());
        self.observer.count_drafts();
        closing.prefill = self.update.prefill.take();
        self.update = closing;
        self.update.tokens.reverse();
        if let Some(rest) = rest {
            self.updates = rest;
        }
    }

    fn prefill(&mut self) -> Prefill {
        let found = self.update.prefill.take().unwrap_or_default();
        let prompt = self.scored_prompt.take().unwrap_or_default();
        let scores = found.logprobs.into_iter().map(Token::from);
        let mut scores = std::iter::once(Token::default()).chain(scores);
        let token = |(&id, text)| Token {
            id,
            text,
            ..scores.next().unwrap_or_default()
        };
        let texts = self.text.model.tokenizer.texts(&prompt);
        Prefill {
            cached_tokens: found.cached_tokens,
            tokens: prompt.iter().zip(texts).map(token).collect(),
        }
    }

    fn end(&mut self, finish: Finish) -> End {
        self.observer.finish(finish.name());
        End {
            calls_tools: self.text.called_tools(&finish),
            at_limit: self.text.is_full(),
            finish,
            generated_tokens: self.text.generated,
            seed: self.seed,
            timings: self.observer.timings(),
        }
    }
}
