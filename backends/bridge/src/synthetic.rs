//! A backend with no model, for measuring and testing everything in front of one.
//!
//! It answers with the prompt's own tokens, over and over, one for each sequence in each step.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use smallvec::smallvec;

use crate::{
    Adapter, AdapterId, AdapterLoader, Capabilities, Command, End, ImageLoader, Limits, Port,
    Prefill, Ready, Request, RequestId, Stats, Token, TokenId, Update,
};

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Options {
    pub limits: Limits,
    /// How long a step takes, as on a GPU. At 0, steps follow each other at once.
    pub step_seconds: f64,
}

/// Serves the port on this thread until the router shuts it down.
pub fn run(port: Port, options: Options, image_loader: Option<Arc<dyn ImageLoader>>) {
    let Ok(step_time) = Duration::try_from_secs_f64(options.step_seconds) else {
        return port.fail("the synthetic backend's step time must be 0 or more");
    };
    let (inbox, outbox) = port.open(Ready {
        limits: options.limits,
        capabilities: Capabilities::all(),
        grammar_check: Some(Arc::new(|grammar| Ok(grammar.clone()))),
        adapter_loader: Some(Arc::new(AnyAdapter)),
        image_loader,
    });
    let mut batch = Batch::new(options.limits);
    let mut step_end = Instant::now();
    loop {
        let mut command = inbox.try_receive();
        if command.is_none() && batch.sequences.is_empty() {
            outbox.report(&batch.stats());
            command = Some(inbox.receive());
            step_end = Instant::now();
        }
        while let Some(current) = command {
            match current {
                Command::Submit(id, request) => batch.add(id, request),
                Command::Cancel(id) => batch.cancel(id),
                Command::Shutdown => return,
            }
            command = inbox.try_receive();
        }
        step_end = (step_end + step_time).max(Instant::now());
        std::thread::sleep(step_end.saturating_duration_since(Instant::now()));
        outbox.send(batch.step());
        outbox.report(&batch.stats());
    }
}

/// There are no weights for an adapter to change.
struct AnyAdapter;

impl AdapterLoader for AnyAdapter {
    fn load(&self, _: &Adapter) -> Result<(), String> {
        Ok(())
    }

    fn unload(&self, _: AdapterId) -> Result<(), String> {
        Ok(())
    }
}

/// Sequences by priority and then arrival; the first `max_batch_size` of them run.
struct Batch {
    limits: Limits,
    sequences: VecDeque<Sequence>,
    steps: u64,
}

impl Batch {
    fn new(limits: Limits) -> Self {
        Self {
            limits,
            sequences: VecDeque::new(),
            steps: 0,
        }
    }

    fn add(&mut self, id: RequestId, request: Box<Request>) {
        let is_ahead = |other: &Sequence| other.request.priority <= request.priority;
        let place = self.sequences.partition_point(is_ahead);
        let sequence = Sequence {
            id,
            request,
            generated: 0,
        };
        self.sequences.insert(place, sequence);
    }

    fn cancel(&mut self, id: RequestId) {
        if let Some(index) = self.sequences.iter().position(|sequence| sequence.id == id) {
            self.sequences.remove(index);
        }
    }

    fn running(&self) -> usize {
        let room = self.limits.max_batch_size as usize;
        self.sequences.len().min(room)
    }

    fn step(&mut self) -> Vec<Update> {
        let running = self.running();
        let mut updates = Vec::with_capacity(running);
        self.steps += 1;
        self.sequences.retain_mut(|sequence| {
            if updates.len() == running {
                return true;
            }
            let update = sequence.step();
            let goes_on = update.end.is_none();
            updates.push(update);
            goes_on
        });
        updates
    }

    fn stats(&self) -> Stats {
        Stats {
            running: self.running() as u64,
            waiting: (self.sequences.len() - self.running()) as u64,
            decode_steps: self.steps,
            ..Stats::default()
        }
    }
}

struct Sequence {
    id: RequestId,
    request: Box<Request>,
    generated: u32,
}

impl Sequence {
    fn step(&mut self) -> Update {
        let prompt = &self.request.prompt;
        let id = prompt[self.generated as usize % prompt.len()];
        let prefill = (self.generated == 0).then(|| Box::new(self.prefill()));
        self.generated += 1;
        let may_stop = self.generated > self.request.min_new_tokens;
        let end = if may_stop && self.request.stop_token_ids.contains(&id) {
            Some(End::StopToken)
        } else {
            (self.generated >= self.request.max_new_tokens).then_some(End::Length)
        };
        Update {
            id: self.id,
            tokens: smallvec![self.certain(id)],
            prefill,
            end,
            ..Update::default()
        }
    }

    fn prefill(&self) -> Prefill {
        let mut prefill = Prefill::default();
        if self.request.prompt_logprobs {
            let scored = self.request.prompt.iter().skip(1);
            prefill.logprobs = scored.map(|&id| self.certain(id)).collect();
        }
        prefill
    }

    /// The output is fixed, so each token has probability 1 and no rival.
    fn certain(&self, id: TokenId) -> Token {
        let mut token = Token::new(id, Some(0.0));
        if self.request.top_n > 0 {
            token.top.push((id, 0.0));
        }
        token
    }
}
