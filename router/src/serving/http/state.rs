//! The state that all connections share: the server's phase, and the model once it is loaded.

use std::sync::{Arc, OnceLock};

use axum::Router;
use tokio::sync::watch;

use crate::admission::Refusal;
use crate::telemetry::Telemetry;
use crate::{Error, ErrorKind, Generator};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Open,
    /// New work is refused; probes are still answered.
    Draining,
    /// No connection is accepted, and each closes after its current response.
    Closing,
}

pub(crate) struct AppState {
    /// Every listener and connection holds a receiver, which is how their end is awaited.
    phase: watch::Sender<Phase>,
    loaded: OnceLock<(Generator, Router)>,
    telemetry: Telemetry,
}

impl AppState {
    pub(crate) fn new(telemetry: Telemetry) -> Arc<Self> {
        Arc::new(Self {
            phase: watch::Sender::new(Phase::Open),
            loaded: OnceLock::new(),
            telemetry,
        })
    }

    pub(crate) fn telemetry(&self) -> &Telemetry {
        &self.telemetry
    }

    pub(crate) fn open(&self, generator: Generator, routes: Router) {
        let _ = self.loaded.set((generator, routes));
    }

    pub(crate) fn enter(&self, phase: Phase) {
        self.phase.send_modify(|now| *now = phase.max(*now));
    }

    /// Stops listening, and waits until every connection has closed.
    pub(crate) async fn close(&self) {
        self.enter(Phase::Closing);
        self.phase.closed().await;
    }

    pub(super) fn watch(&self) -> watch::Receiver<Phase> {
        self.phase.subscribe()
    }

    pub(super) fn generator(&self) -> Option<&Generator> {
        self.loaded.get().map(|(generator, _)| generator)
    }

    /// `None` while the model loads.
    pub(super) fn routes(&self) -> Option<&Router> {
        self.loaded.get().map(|(_, routes)| routes)
    }

    pub(super) fn is_alive(&self) -> bool {
        let fatal = |generator: &Generator| generator.client().status().fatal().is_some();
        !self.generator().is_some_and(fatal)
    }

    pub(super) fn is_ready(&self) -> bool {
        self.readiness().is_ok()
    }

    /// Why new work is refused, if it is.
    pub(super) fn readiness(&self) -> Result<(), Error> {
        let reason = if self.generator().is_none() {
            "The model is still loading".into()
        } else if !self.is_alive() {
            "The backend has failed, and the server is exiting".into()
        } else if self.is_draining() {
            Refusal::Draining.to_string()
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Unavailable, reason))
    }

    pub(super) fn is_draining(&self) -> bool {
        *self.phase.borrow() != Phase::Open
    }
}

pub(super) async fn closing(phase: &mut watch::Receiver<Phase>) {
    let _ = phase.wait_for(|&phase| phase == Phase::Closing).await;
}
