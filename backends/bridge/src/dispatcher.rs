//! Hands each update of a step to the request that waits for it.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use crate::{End, RequestId, Status, Update};

/// Listeners come and go through the queue that brings the updates, so the table needs no lock,
/// and a listener is always in it before the backend can have seen its request.
pub(crate) enum Event {
    Listen(RequestId, UnboundedSender<Update>),
    Forget(RequestId),
    Step(Vec<Update>),
    Closed,
}

pub struct Dispatcher {
    events: UnboundedReceiver<Event>,
    status: Arc<Status>,
    listeners: FxHashMap<RequestId, UnboundedSender<Update>>,
}

impl Dispatcher {
    pub(crate) fn new(events: UnboundedReceiver<Event>, status: Arc<Status>) -> Self {
        Self {
            events,
            status,
            listeners: FxHashMap::default(),
        }
    }

    /// Runs until the backend is gone. Spawn it on the runtime that reads the updates, so that
    /// a step costs one wake-up across threads however many requests it serves.
    pub async fn run(mut self) {
        while let Some(event) = self.events.recv().await {
            match event {
                Event::Listen(id, listener) => drop(self.listeners.insert(id, listener)),
                Event::Forget(id) => drop(self.listeners.remove(&id)),
                Event::Step(updates) => updates.into_iter().for_each(|update| self.deliver(update)),
                Event::Closed => break,
            }
            self.status.set_in_flight(self.listeners.len());
        }
        // Dropping the listeners ends each request with `End::BackendGone`.
        self.status.set_in_flight(0);
    }

    fn deliver(&mut self, update: Update) {
        // A send fails only if the reader has gone, and then its `Forget` is on the way.
        if update.end.is_some() {
            if let Some(listener) = self.listeners.remove(&update.id) {
                let _ = listener.send(update);
            }
        } else if let Some(listener) = self.listeners.get(&update.id) {
            let _ = listener.send(update);
        }
    }
}

/// The update that ends a request whose backend is no longer there.
pub(crate) fn backend_gone(id: RequestId, status: &Status) -> Update {
    let reason = status.fatal().unwrap_or("the backend was shut down");
    Update {
        id,
        end: Some(End::BackendGone(reason.into())),
        ..Update::default()
    }
}
