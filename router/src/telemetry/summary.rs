//! What metrics, logs and traces report of a finished request.

use std::time::{Duration, Instant};

/// The outcome of a request whose client left before its end.
pub(super) const CANCELLED: &str = "cancelled";

/// A request's sequences taken together. Each moment is the earliest among them.
#[derive(Default)]
pub(super) struct Summary {
    pub(super) failure: Option<&'static str>,
    /// Why the request was refused, without any of its text.
    pub(super) reason: Option<String>,
    pub(super) backend_error: Option<Box<str>>,
    pub(super) finish_reason: Option<&'static str>,
    pub(super) sequences: u32,
    pub(super) prompt_tokens: u64,
    pub(super) cached_tokens: u64,
    pub(super) generated_tokens: u64,
    pub(super) submitted: Option<Instant>,
    pub(super) started: Option<Instant>,
    pub(super) first_token: Option<Instant>,
}

impl Summary {
    /// A kind of failure, a finish reason, or [`CANCELLED`].
    pub(super) fn outcome(&self) -> &'static str {
        self.failure.or(self.finish_reason).unwrap_or(CANCELLED)
    }
}

/// TGI's split of a request's time.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timings {
    pub(crate) total: Duration,
    pub(crate) validation: Duration,
    pub(crate) queue: Duration,
    pub(crate) inference: Duration,
}

impl Timings {
    pub(super) fn until_now(
        arrived: Instant,
        submitted: Option<Instant>,
        started: Option<Instant>,
    ) -> Self {
        let now = Instant::now();
        let (submitted, started) = (submitted.unwrap_or(now), started.unwrap_or(now));
        Self {
            total: now - arrived,
            validation: submitted - arrived,
            queue: started - submitted,
            inference: now - started,
        }
    }
}
