//! The router's end.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::dispatcher::{Event, backend_gone};
use crate::{Command, Dispatcher, Ready, Request, RequestId, Status, Update};

/// The router's end while the backend loads.
pub struct Connecting {
    pub(crate) commands: Sender<Command>,
    pub(crate) events: UnboundedSender<Event>,
    pub(crate) ready: Receiver<Ready>,
    pub(crate) status: Arc<Status>,
    pub(crate) dispatcher: Dispatcher,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StartError(String);

impl Connecting {
    /// Blocks until the backend is ready, or `None` if it is still loading after `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<Option<Ready>, StartError> {
        match self.ready.recv_timeout(timeout) {
            Ok(ready) => Ok(Some(ready)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                let reason = self.status.fatal().unwrap_or("the backend did not start");
                Err(StartError(reason.into()))
            }
        }
    }

    /// Takes what [`Self::wait`] returned. No update flows until the dispatcher runs.
    pub fn finish(self, backend: Ready) -> (Client, Dispatcher) {
        let shared = Shared {
            commands: self.commands,
            events: self.events,
            status: self.status,
            backend,
            last_id: AtomicU64::new(0),
        };
        (Client(Arc::new(shared)), self.dispatcher)
    }
}

struct Shared {
    commands: Sender<Command>,
    events: UnboundedSender<Event>,
    status: Arc<Status>,
    backend: Ready,
    last_id: AtomicU64,
}

/// Submits requests from any thread. Cheap to clone.
///
/// A send fails only once the backend is gone, which every request learns from its [`Updates`].
#[derive(Clone)]
pub struct Client(Arc<Shared>);

impl Client {
    pub fn backend(&self) -> &Ready {
        &self.0.backend
    }

    pub fn status(&self) -> &Status {
        &self.0.status
    }

    pub fn submit(&self, request: Request) -> Updates {
        let id = self.0.last_id.fetch_add(1, Relaxed) + 1;
        let (listener, queue) = unbounded_channel();
        let _ = self.0.events.send(Event::Listen(id, listener));
        let _ = self.0.commands.send(Command::Submit(id, Box::new(request)));
        Updates {
            id,
            queue,
            client: self.clone(),
            ended: false,
        }
    }

    /// Tells the backend to drop its work and return, and ends every request now.
    pub fn shut_down(&self) {
        let _ = self.0.commands.send(Command::Shutdown);
        let _ = self.0.events.send(Event::Closed);
    }

    /// Declares dead a backend that cannot say so itself, and ends every request now.
    pub fn abandon(&self, reason: &str) {
        self.0.status.fail(reason);
        self.shut_down();
    }
}

/// One request's updates. The last one, and only that, has an `end`, whatever befalls the backend.
/// Dropping this earlier cancels the request.
pub struct Updates {
    id: RequestId,
    queue: UnboundedReceiver<Update>,
    client: Client,
    ended: bool,
}

impl Updates {
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Update>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let update = ready!(self.queue.poll_recv(context))
            .unwrap_or_else(|| backend_gone(self.id, self.client.status()));
        self.ended = update.end.is_some();
        Poll::Ready(Some(update))
    }

    pub async fn next(&mut self) -> Option<Update> {
        std::future::poll_fn(|context| self.poll_next(context)).await
    }
}

impl Drop for Updates {
    fn drop(&mut self) {
        if !self.ended {
            let _ = self.client.0.commands.send(Command::Cancel(self.id));
            let _ = self.client.0.events.send(Event::Forget(self.id));
        }
    }
}
