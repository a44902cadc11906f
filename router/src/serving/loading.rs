//! From a config to a running [`Generator`]. No socket or signal is involved, so the HTTP server
//! and in-process callers share it.

use std::num::NonZeroU32;
use std::time::Duration;

use tgi_trtllm_bridge::{self as bridge, Connecting, Limits, Port, Ready};
use tokio::runtime::Handle;

use super::SetupError;
use crate::adapters::Adapters;
use crate::admission::Admission;
use crate::telemetry::Telemetry;
use crate::{Config, Generator, Model};

/// A router that has its tokenizer and templates, and whose backend may still be loading.
pub struct Loading {
    model: Model,
    connecting: Connecting,
    backend: Option<(Ready, Adapters)>,
    max_concurrent_requests: Option<NonZeroU32>,
}

impl Loading {
    /// The [`Port`] goes to the thread that runs the backend.
    pub fn new(
        config: Config,
        max_concurrent_requests: Option<NonZeroU32>,
    ) -> Result<(Self, Port), SetupError> {
        let start = bridge::Start {
            tokenizer_json: config.tokenizer_json.clone(),
            eos_token_ids: config.eos_token_ids.clone(),
            image_limits: config.images.limits(),
        };
        let model = Model::load(config).map_err(SetupError::of)?;
        let (connecting, port) = bridge::connect(start);
        let loading = Self {
            model,
            connecting,
            backend: None,
            max_concurrent_requests,
        };
        Ok((loading, port))
    }

    /// The backend's limits, or `None` if it is still loading after `timeout`. The call that finds
    /// it ready has it load the adapters, however long that takes.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Limits>, SetupError> {
        if self.backend.is_none()
            && let Some(ready) = self.connecting.wait(timeout).map_err(SetupError::of)?
        {
            // On Python's main thread, Ctrl-C would come out of a loader as the adapter's fault.
            let load = || Adapters::new(&self.model.config, &ready).map_err(SetupError::of);
            let adapters = std::thread::scope(|scope| scope.spawn(load).join());
            let adapters =
                adapters.map_err(|_| SetupError::of("loading the adapters failed"))??;
            self.backend = Some((ready, adapters));
        }
        Ok(self.backend.as_ref().map(|(ready, _)| ready.limits))
    }

    /// `None` unless [`Self::wait`] has seen the backend ready.
    pub(super) fn run(self, runtime: &Handle, telemetry: Telemetry) -> Option<Generator> {
        let (backend, adapters) = self.backend?;
        let limit = self.max_concurrent_requests.map(NonZeroU32::get);
        let limit = limit.unwrap_or_else(|| Admission::default_limit(&backend.limits));
        let admission = Admission::new(limit);
        let (client, dispatcher) = self.connecting.finish(backend);
        runtime.spawn(dispatcher.run());
        Some(Generator::new(
            self.model, adapters, client, admission, telemetry,
        ))
    }
}
