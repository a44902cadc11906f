//! Reports a request that was refused.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::reason::{label, reason};
use super::{Observer, Origin, Telemetry};
use crate::{Error, ErrorKind};

impl Telemetry {
    /// For an error response, unless the generator has reported it. A request that asked for an
    /// answer is `generating`, and counts as one wherever it was stopped.
    pub(crate) fn report_refusal(&self, origin: &Arc<Origin>, error: &Error, generating: bool) {
        if origin.observed.load(Relaxed) {
            return;
        }
        if generating {
            Observer::of(self.clone(), origin.clone()).refused(error);
        } else if error.kind() != ErrorKind::Unavailable {
            // Clients poll while the model loads, which is not worth a line each time.
            tracing::info!(
                target: "request",
                request_id = origin.id(),
                route = origin.route(),
                outcome = label(error.kind()),
                reason = reason(error),
                "Request"
            );
        }
    }
}
