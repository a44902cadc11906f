//! Keeps the server up and truthful: admission, health, shutdown, and what operators can see.

mod admission;
mod config;
mod exit;
mod http;
mod in_process;
mod loading;
mod server;
mod telemetry;
mod watchdog;

pub(crate) use admission::{Admission, Permit, Refusal};
pub use config::{ServerConfig, SetupError};
pub use in_process::{Event, InProcess, Request, Task};
pub use loading::Loading;
pub use server::{Failure, Server};
pub(crate) use telemetry::{Observer, SequenceObserver, Telemetry, Timings};
pub use telemetry::{init_logging, log};

/// What every generating request passes through, over HTTP or in process.
#[derive(Clone)]
pub(crate) struct Operations {
    pub(crate) admission: Admission,
    pub(crate) telemetry: Telemetry,
}
