//! Follows one request from arrival to its end, and reports it exactly once, when it is dropped.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tgi_trtllm_bridge::{End, Request, Update};

use super::summary::{CANCELLED, Summary, Timings};
use super::{Origin, Telemetry, reason};
use crate::Error;

#[derive(Clone)]
pub(crate) struct Observer(Arc<Record>);

struct Record {
    telemetry: Telemetry,
    origin: Arc<Origin>,
    /// Taken as a sequence starts and ends, never for a token.
    summary: Mutex<Summary>,
}

impl Observer {
    /// Starts the record of one generating request. Call it in the task that handles the request.
    pub(crate) fn new(telemetry: Telemetry) -> Self {
        Self::of(telemetry, Origin::current())
    }

    pub(super) fn of(telemetry: Telemetry, origin: Arc<Origin>) -> Self {
        telemetry.metrics().requests.count.inc();
        origin.observed.store(true, Relaxed);
        Self(Arc::new(Record {
            telemetry,
            origin,
            summary: Mutex::default(),
        }))
    }

    pub(crate) fn refused(&self, error: &Error) {
        let mut summary = self.summary();
        summary.failure = Some(reason::label(error.kind()));
        summary.reason = Some(reason::reason(error));
    }

    /// Call just before submitting `request`.
    pub(crate) fn sequence(&self, request: &Request) -> SequenceObserver {
        let submitted = Instant::now();
        let metrics = &self.0.telemetry.metrics().sequences;
        metrics.input_length.observe(request.prompt.len() as f64);
        metrics
            .max_new_tokens
            .observe(request.max_new_tokens.into());
        let mut summary = self.summary();
        summary.sequences += 1;
        summary.prompt_tokens += request.prompt.len() as u64;
        summary.submitted.get_or_insert(submitted);
        SequenceObserver {
            request: self.clone(),
            prompt_tokens: request.prompt.len() as u64,
            submitted,
            started: None,
            last_token: None,
            generated_tokens: 0,
            drafts: None,
            finish_reason: None,
        }
    }

    fn summary(&self) -> MutexGuard<'_, Summary> {
        let summary = self.0.summary.lock();
        summary.unwrap_or_else(PoisonError::into_inner)
    }
}

/// Dropping this before [`Self::finish`] counts as a cancellation.
pub(crate) struct SequenceObserver {
    request: Observer,
    prompt_tokens: u64,
    submitted: Instant,
    started: Option<Instant>,
    last_token: Option<Instant>,
    generated_tokens: u64,
    drafts: Option<Drafts>,
    finish_reason: Option<&'static str>,
}

/// The latest update's drafts. They count once it is known whether a stop string cuts them short.
struct Drafts {
    accepted: u64,
    offered_tokens: u64,
    used_tokens: u64,
}

impl SequenceObserver {
    pub(crate) fn update(&mut self, update: &Update) {
        self.count_drafts();
        let now = Instant::now();
        if self.started.is_none() && (update.prefill.is_some() || !update.tokens.is_empty()) {
            self.start(update, now);
        }
        let metrics = &self.request.0.telemetry.metrics().sequences;
        if !update.tokens.is_empty() {
            match self.last_token.replace(now) {
                Some(last) => metrics.inter_token.observe((now - last).as_secs_f64()),
                None => self.first_token(now),
            }
        }
        if update.drafted > 0 {
            metrics.drafted_total.inc_by(update.drafted.into());
            self.drafts = Some(Drafts {
                accepted: update.accepted.into(),
                offered_tokens: update.tokens.len() as u64,
                used_tokens: 0,
            });
        }
        match &update.end {
            Some(End::Failed(error)) => self.fail("generation", error),
            Some(End::BackendGone(error)) => self.fail("incomplete", error),
            _ => {}
        }
    }

    /// Counts a token of the answer. Tokens after a stop string are never counted.
    pub(crate) fn token(&mut self) {
        self.generated_tokens += 1;
        let metrics = &self.request.0.telemetry.metrics().sequences;
        metrics.generated_total.inc();
        if let Some(drafts) = &mut self.drafts {
            drafts.used_tokens += 1;
        }
    }

    /// No more of the latest update's tokens will be used.
    pub(crate) fn count_drafts(&mut self) {
        let Some(drafts) = self.drafts.take() else {
            return;
        };
        let kept = if drafts.used_tokens < drafts.offered_tokens {
            drafts.accepted.min(drafts.used_tokens)
        } else {
            drafts.accepted
        };
        let metrics = &self.request.0.telemetry.metrics().sequences;
        metrics.accepted_total.inc_by(kept);
        metrics.skipped_tokens.observe(kept as f64);
    }

    pub(crate) fn finish(&mut self, reason: &'static str) {
        self.finish_reason = Some(reason);
    }

    pub(crate) fn timings(&self) -> Timings {
        let arrived = self.request.0.origin.arrived;
        Timings::until_now(arrived, Some(self.submitted), self.started)
    }

    fn start(&mut self, update: &Update, now: Instant) {
        let prefill = update.prefill.as_deref();
        let cached_tokens = prefill.map_or(0, |prefill| prefill.cached_tokens.into());
        // As in TGI, the wait lasts until the first token unless the backend says when it ended.
        let started = prefill
            .and_then(|prefill| Duration::try_from_secs_f32(prefill.queued_seconds?).ok())
            .map_or(now, |wait| self.submitted + wait.min(now - self.submitted));
        self.started = Some(started);
        let metrics = &self.request.0.telemetry.metrics().sequences;
        metrics.prompt_total.inc_by(self.prompt_tokens);
        metrics.cached_total.inc_by(cached_tokens);
        let mut summary = self.request.summary();
        summary.cached_tokens += cached_tokens;
        summary.started = Some(summary.started.map_or(started, |other| other.min(started)));
    }

    fn first_token(&self, now: Instant) {
        let record = &self.request.0;
        let metrics = &record.telemetry.metrics().sequences;
        let seconds_since = |moment: Instant| (now - moment).as_secs_f64();
        metrics
            .first_token
            .observe(seconds_since(record.origin.arrived));
        metrics
            .prefill
            .observe(self.started.map_or(0.0, seconds_since));
        self.request.summary().first_token.get_or_insert(now);
    }

    fn fail(&self, kind: &'static str, error: &str) {
        let mut summary = self.request.summary();
        summary.failure.get_or_insert(kind);
        summary.backend_error.get_or_insert_with(|| error.into());
    }
}

impl Drop for SequenceObserver {
    fn drop(&mut self) {
        self.count_drafts();
        let mut summary = self.request.summary();
        summary.generated_tokens += self.generated_tokens;
        let Some(reason) = self.finish_reason else {
            summary.finish_reason = Some(CANCELLED);
            return;
        };
        summary.finish_reason.get_or_insert(reason);
        let metrics = &self.request.0.telemetry.metrics().sequences;
        let generated = self.generated_tokens as f64;
        metrics.generated_tokens.observe(generated);
        let per_token = self.timings().inference.as_secs_f64() / generated.max(1.0);
        metrics.mean_time_per_token.observe(per_token);
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let summary = self.summary.get_mut();
        let summary = &*summary.unwrap_or_else(PoisonError::into_inner);
        let origin = &self.origin;
        let timings = Timings::until_now(origin.arrived, summary.submitted, summary.started);
        self.telemetry.metrics().requests.record(summary, &timings);
        let traces = self.telemetry.traces();
        let trace_id = traces.map(|traces| traces.record(origin, summary));
        super::logging::log_request(origin, summary, &timings, trace_id);
    }
}
