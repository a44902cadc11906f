//! Feeds TensorRT-LLM's C++ Executor from the bridge, through the adapter in `adapter/`.
//!
//! ```text
//! Inbox --forwarder--> |        | --enqueue, cancel--> |          |
//!                      |  pump  |                      | Executor |
//! Outbox <------------ |        | <------reader------- |          |
//! ```
//!
//! The forwarder and the reader each sleep on one source and pass what comes to the pump through one
//! lock-free queue. The pump, on the caller's thread, owns all the state.

#[allow(unsafe_code)]
mod abi;
#[allow(unsafe_code)]
mod adapter;
mod config;
mod error;
mod line;
mod pump;
mod reader;
mod sequence;
mod window;

use std::path::Path;
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Sender, unbounded};
use tgi_trtllm_bridge::{Command, Inbox, Port, Ready, Stats};

use crate::abi::Finish;
pub use crate::adapter::Loras;
use crate::adapter::{Requests, Responses};
pub use crate::config::{Config, GuidedDecoding, LoraLimits};
pub use crate::error::Error;
use crate::pump::{Event, Pump};

/// A loaded engine. On a rank other than the leader, dropping it is all there is to do: that takes
/// part in every forward pass, and returns when the leader has shut down.
pub struct Executor {
    config: Config,
    requests: Requests,
    responses: Responses,
    events: (Sender<Event>, Receiver<Event>),
    /// The sizes of the cache, once the warm-up has found them.
    cache: Stats,
}

/// Declares the Executor dead from another thread.
pub struct Alarm(Sender<Event>);

impl Alarm {
    /// Does nothing once the Executor has shut down.
    pub fn raise(&self, reason: &str) {
        let _ = self.0.send(Event::Fatal(reason.into()));
    }
}

impl Executor {
    /// Blocks until every rank has loaded the engine.
    pub fn load(adapter: &Path, config: Config) -> Result<Self, Error> {
        let (requests, responses) = adapter::load(adapter, &config)?;
        Ok(Self {
            config,
            requests,
            responses,
            events: unbounded(),
            cache: Stats::default(),
        })
    }

    pub fn alarm(&self) -> Alarm {
        Alarm(self.events.0.clone())
    }

    pub fn loras(&self) -> Loras {
        self.requests.loras()
    }

    /// Runs one request. Returns the size of the cache in tokens, which the Executor tells only once
    /// it has worked; 0 if the model has no such cache.
    pub fn warm_up(&mut self) -> Result<u64, Error> {
        pump::enqueue_probe(&mut self.requests, &self.config)?;
        loop {
            let step = self.responses.wait(reader::HEARTBEAT)?;
            // The Executor counts all of its host tier as in use. Now, at most a block else is.
            let has_host_tier = self.config.host_cache_bytes > 0;
            let host = if has_host_tier {
                step.stats.kv_tokens_used
            } else {
                0
            };
            self.cache = Stats {
                kv_tokens_total: step.stats.kv_tokens_total.saturating_sub(host),
                kv_block_size: self.config.tokens_per_block.into(),
                host_tokens_total: host,
                ..Stats::default()
            };
            match step.outputs.last() {
                Some(last) if !last.error.is_empty() => {
                    return Err(Error::Executor(last.error.to_string()));
                }
                Some(last) if last.finish != Finish::NotFinished => {
                    return Ok(self.cache.kv_tokens_total);
                }
                _ => {}
            }
        }
    }

    /// Serves the port on this thread until the router shuts it down, and then stops the Executor.
    /// An error is the backend's death, of which the router has been told.
    pub fn serve(self, port: Port, ready: Ready) -> Result<(), Error> {
        let (to_pump, events) = self.events;
        let (enqueued, to_read) = unbounded();
        let (responses, steps) = (self.responses, to_pump.clone());
        let reader = spawn("trtllm-reader", move || {
            reader::run(responses, &to_read, &steps);
        })?;
        let (inbox, outbox) = port.open(ready);
        spawn("trtllm-forwarder", move || forward(&inbox, &to_pump))?;

        Pump::new(self.config, self.requests, enqueued, outbox, self.cache).run(&events)?;
        // Not after an error: a dead Executor may never end the requests that the reader waits for.
        drop(events);
        let panicked = |_| Error::Executor("the Executor's reader panicked".into());
        reader.join().map_err(panicked)
    }
}

fn forward(inbox: &Inbox, to_pump: &Sender<Event>) {
    loop {
        let command = inbox.receive();
        let last = matches!(command, Command::Shutdown);
        if to_pump.send(Event::Command(command)).is_err() || last {
            return;
        }
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Error> {
    let thread = thread::Builder::new().name(name.into()).spawn(work);
    thread.map_err(|error| Error::Executor(format!("cannot start a thread: {error}")))
}
