//! Keeps the server up and truthful: admission, health, shutdown, and what operators can see.

mod admission;
mod telemetry;

pub(crate) use admission::{Admission, Permit, Refusal};
pub(crate) use telemetry::{Observer, SequenceObserver, Telemetry, Timings};
pub use telemetry::{init_logging, log};

/// What every generating request passes through, over HTTP or in process.
#[derive(Clone)]
pub(crate) struct Operations {
    pub(crate) admission: Admission,
    pub(crate) telemetry: Telemetry,
}
