//! The token contract between the router and a backend, and the queues that carry it.
//!
//! ```text
//! router:  Client --submit, cancel--> Port :backend thread
//!          Updates <-- Dispatcher <--one batch per step--
//! ```
//!
//! Both queues are lock-free and park their reader when empty. A backend never waits on a client:
//! what a slow client has not read stays in its own [`Updates`], which its token limit bounds.

mod capabilities;
mod client;
mod contract;
mod dispatcher;
mod port;
mod sampling;
mod status;
pub mod synthetic;

use std::sync::Arc;

pub use capabilities::Capabilities;
pub use client::{Client, Connecting, StartError, Updates};
pub use contract::*;
pub use dispatcher::Dispatcher;
pub use port::{Inbox, Outbox, Port};
pub use sampling::{PARAMETERS, Parameter, ParameterKind, Sampling, SamplingOptions};
pub use status::{Stats, Status};

/// Makes both ends of a bridge. The [`Port`] goes to the thread that runs the backend.
pub fn connect(start: Start) -> (Connecting, Port) {
    let (commands, inbox) = crossbeam_channel::unbounded();
    let (events, event_queue) = tokio::sync::mpsc::unbounded_channel();
    let (ready, await_ready) = crossbeam_channel::bounded(1);
    let status = Arc::new(Status::default());
    let dispatcher = Dispatcher::new(event_queue, status.clone());
    let connecting = Connecting {
        commands,
        events: events.clone(),
        ready: await_ready,
        status: status.clone(),
        dispatcher,
    };
    (connecting, Port::new(start, inbox, events, ready, status))
}
