//! What an operator sees of the server: metrics, logs and traces.

mod logging;
mod metrics;
mod observer;
mod origin;
mod reason;
mod refusal;
mod summary;
mod traces;

use std::sync::Arc;

pub use logging::{init_logging, log};
pub(crate) use metrics::Metrics;
pub(crate) use observer::{Observer, SequenceObserver};
pub(crate) use origin::Origin;
pub(crate) use summary::Timings;
pub(crate) use traces::Traces;

/// Where requests are reported. Cheap to clone.
#[derive(Clone, Default)]
pub(crate) struct Telemetry(Arc<Sinks>);

#[derive(Default)]
struct Sinks {
    metrics: Metrics,
    traces: Option<Traces>,
}

impl Telemetry {
    pub(crate) fn new(traces: Option<Traces>) -> Self {
        let metrics = Metrics::default();
        Self(Arc::new(Sinks { metrics, traces }))
    }

    pub(crate) fn metrics(&self) -> &Metrics {
        &self.0.metrics
    }

    pub(crate) fn traces(&self) -> Option<&Traces> {
        self.0.traces.as_ref()
    }
}
