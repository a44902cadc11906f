//! Owns every request. One thread runs it on events from the others, so nothing here is locked.

use crossbeam_channel::{Receiver, Sender};
use rustc_hash::FxHashMap;
use tgi_trtllm_bridge::{Command, End, Outbox, Request, RequestId, Stats, Update};

use crate::abi::Finish;
use crate::adapter::{ExecutorId, Output, Requests, Step};
use crate::line::Line;
use crate::sequence::Sequence;
use crate::window::Window;
use crate::{Config, Error};

/// The bridge's ids count from 1.
const PROBE: RequestId = 0;
/// More than one, since a probe may share its pass with the request that breaks it.
const FATAL_PROBES: u32 = 3;

pub(crate) enum Event {
    Command(Command),
    Step(Step),
    Fatal(String),
}

/// Enqueues a request of our own that only a broken Executor fails: one prefill, one decode.
pub(crate) fn enqueue_probe(executor: &mut Requests, config: &Config) -> Result<(), Error> {
    let probe = Sequence::new(PROBE, Box::new(Request::greedy([0], 2)), config);
    let mut probe = probe.map_err(|reason| Error::Executor(reason.into()))?;
    executor.enqueue(&probe.start_segment()).map(drop)
}

/// A sequence that the Executor holds.
struct Admitted {
    sequence: Sequence,
    segment: ExecutorId,
    has_output: bool,
    /// It keeps its place in the window until the Executor lets go of it.
    cancelled: bool,
}

pub(crate) struct Pump {
    config: Config,
    executor: Requests,
    enqueued: Sender<()>,
    outbox: Outbox,
    window: Window,
    line: Line,
    admitted: FxHashMap<RequestId, Admitted>,
    /// After a failed forward pass, and until a probe succeeds: how many probes have failed.
    probing: Option<u32>,
    stats: Stats,
}

impl Pump {
    pub(crate) fn new(
        config: Config,
        executor: Requests,
        enqueued: Sender<()>,
        outbox: Outbox,
        cache: Stats,
    ) -> Self {
        Self {
            window: Window::new(&config),
            config,
            executor,
            enqueued,
            outbox,
            line: Line::default(),
            admitted: FxHashMap::default(),
            probing: None,
            stats: cache,
        }
    }

    /// Serves until the router says stop or the Executor dies, and then cancels all that it holds.
    pub(crate) fn run(mut self, events: &Receiver<Event>) -> Result<(), Error> {
        let result = self.serve(events);
        if let Err(error) = &result {
            self.outbox.fail(&error.to_string());
        }
        let mut held = self.admitted.values();
        result.and(held.try_for_each(|admitted| self.executor.cancel(admitted.segment)))
    }

    fn serve(&mut self, events: &Receiver<Event>) -> Result<(), Error> {
        loop {
            self.report();
            match events.recv() {
                Ok(Event::Command(Command::Submit(id, request))) => self.submit(id, request),
                Ok(Event::Command(Command::Cancel(id))) => self.cancel(id)?,
                Ok(Event::Command(Command::Shutdown)) | Err(_) => return Ok(()),
                Ok(Event::Step(step)) => self.step(step)?,
                Ok(Event::Fatal(reason)) => return Err(Error::Executor(reason)),
            }
            self.admit();
        }
    }

    fn submit(&mut self, id: RequestId, request: Box<Request>) {
        let priority = request.priority;
        match Sequence::new(id, request, &self.config) {
            Ok(sequence) => self.line.join(id, priority, sequence),
            Err(reason) => self.outbox.send(vec![failed(id, reason)]),
        }
    }

    fn cancel(&mut self, id: RequestId) -> Result<(), Error> {
        if let Some(admitted) = self.admitted.get_mut(&id) {
            admitted.cancelled = true;
            return self.executor.cancel(admitted.segment);
        }
        self.line.leave(id);
        Ok(())
    }

    fn admit(&mut self) {
        while self.probing.is_none()
            && self.window.is_open()
            && let Some((id, mut sequence)) =
                self.line.next_if(|next| self.window.takes(next.adapter()))
        {
            match self.executor.enqueue(&sequence.start_segment()) {
                Ok(segment) => {
                    let _ = self.enqueued.send(());
                    self.window
                        .enter(sequence.prompt_length(), sequence.adapter());
                    let admitted = Admitted {
                        sequence,
                        segment,
                        has_output: false,
                        cancelled: false,
                    };
                    self.admitted.insert(id, admitted);
                }
                Err(error) => self.outbox.send(vec![failed(id, &error.to_string())]),
            }
        }
    }

    fn step(&mut self, Step { outputs, stats }: Step) -> Result<(), Error> {
        if outputs.is_empty() && stats.prefill_iterations + stats.decode_iterations == 0 {
            // No heartbeat: if this goes on, the Executor hangs and the router's watchdog says so.
            return Ok(());
        }
        self.stats.prefill_steps += u64::from(stats.prefill_iterations);
        self.stats.decode_steps += u64::from(stats.decode_iterations);
        self.stats.kv_tokens_used = stats
            .kv_tokens_used
            .saturating_sub(self.stats.host_tokens_total);

        let mut updates = Vec::with_capacity(outputs.len());
        let mut forward_failed = false;
        let mut probe_end = None;
        for output in outputs {
            if output.id != PROBE {
                forward_failed |= output.finish == Finish::ForwardFailed;
                updates.extend(self.deliver(output));
            } else if output.finish != Finish::NotFinished {
                probe_end = Some(output);
            }
        }
        // Before the updates, so that the metrics already count an answer that a client has.
        self.report();
        self.outbox.send(updates);
        if let Some(output) = probe_end {
            self.judge_probe(&output)?;
        }
        if forward_failed && self.probing.is_none() {
            self.probe(0)?;
        }
        Ok(())
    }

    fn deliver(&mut self, output: Output) -> Option<Update> {
        let id = output.id;
        let admitted = self.admitted.get_mut(&id)?;
        if !std::mem::replace(&mut admitted.has_output, true) {
            self.window.read(admitted.sequence.prompt_length());
        }
        let segment_ended = output.finish != Finish::NotFinished;
        let mut update = (!admitted.cancelled).then(|| admitted.sequence.advance(output));
        if !segment_ended {
            return update;
        }
        if let Some(Update {
            end: end @ None, ..
        }) = &mut update
        {
            match self.executor.enqueue(&admitted.sequence.start_segment()) {
                Ok(segment) => {
                    let _ = self.enqueued.send(());
                    admitted.segment = segment;
                    return update;
                }
                Err(error) => *end = Some(End::Failed(error.to_string().into())),
            }
        }
        self.window.leave(admitted.sequence.adapter());
        self.admitted.remove(&id);
        update
    }

    /// The Executor answers a failed forward pass by failing its requests, and carries on even if
    /// the GPU is lost for good. A probe finds out which it is, without waiting for more clients.
    fn probe(&mut self, failures: u32) -> Result<(), Error> {
        enqueue_probe(&mut self.executor, &self.config)?;
        let _ = self.enqueued.send(());
        self.probing = Some(failures);
        Ok(())
    }

    fn judge_probe(&mut self, output: &Output) -> Result<(), Error> {
        let failures = self.probing.take().unwrap_or(0) + 1;
        if output.error.is_empty() {
            tracing::warn!("a forward pass failed its requests, and the Executor has recovered");
            Ok(())
        } else if failures < FATAL_PROBES {
            self.probe(failures)
        } else {
            let reason = format!("the forward pass keeps failing: {}", output.error);
            Err(Error::Executor(reason))
        }
    }

    fn report(&mut self) {
        self.stats.waiting = (self.line.len() + self.window.unread()) as u64;
        self.stats.running = (self.admitted.len() - self.window.unread()) as u64;
        if self.admitted.is_empty() {
            // An idle Executor sends no figures.
            self.stats.kv_tokens_used = 0;
        }
        self.outbox.report(&self.stats);
    }
}

fn failed(id: RequestId, reason: &str) -> Update {
    Update {
        id,
        end: Some(End::Failed(reason.into())),
        ..Update::default()
    }
}
