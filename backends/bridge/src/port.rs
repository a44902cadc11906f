//! The backend's end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use tokio::sync::mpsc::UnboundedSender;

use crate::dispatcher::Event;
use crate::{Command, Ready, Start, Stats, Status, Update};

/// A backend's end while it loads. Dropping it tells the router that the backend did not start.
pub struct Port {
    start: Start,
    // Before `ready`, so that a dropped port has recorded its failure when the router wakes.
    link: Arc<Link>,
    commands: Receiver<Command>,
    ready: Sender<Ready>,
}

/// Closes the bridge when the backend lets go of it, by returning or by a panic.
struct Link {
    events: UnboundedSender<Event>,
    status: Arc<Status>,
    told_to_stop: AtomicBool,
}

impl Drop for Link {
    fn drop(&mut self) {
        if !*self.told_to_stop.get_mut() {
            self.status.fail("the backend stopped unexpectedly");
        }
        let _ = self.events.send(Event::Closed);
    }
}

impl Port {
    pub(crate) fn new(
        start: Start,
        commands: Receiver<Command>,
        events: UnboundedSender<Event>,
        ready: Sender<Ready>,
        status: Arc<Status>,
    ) -> Self {
        let link = Arc::new(Link {
            events,
            status,
            told_to_stop: AtomicBool::new(false),
        });
        Self {
            start,
            link,
            commands,
            ready,
        }
    }

    pub fn start(&self) -> &Start {
        &self.start
    }

    /// Reports why the backend could not start.
    pub fn fail(self, reason: &str) {
        self.link.status.fail(reason);
    }

    /// Declares the backend loaded and warm. The halves may go to different threads.
    pub fn open(self, ready: Ready) -> (Inbox, Outbox) {
        // If the router gave up waiting, the inbox reads as `Shutdown`.
        let _ = self.ready.send(ready);
        let inbox = Inbox {
            commands: self.commands,
            link: self.link.clone(),
        };
        (inbox, Outbox(self.link))
    }
}

/// Commands in the order they were sent. A router that has gone reads as [`Command::Shutdown`].
pub struct Inbox {
    commands: Receiver<Command>,
    link: Arc<Link>,
}

impl Inbox {
    /// Parks the thread until a command comes.
    pub fn receive(&self) -> Command {
        self.note(self.commands.recv().unwrap_or(Command::Shutdown))
    }

    pub fn try_receive(&self) -> Option<Command> {
        match self.commands.try_recv() {
            Ok(command) => Some(self.note(command)),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Disconnected) => Some(self.note(Command::Shutdown)),
        }
    }

    fn note(&self, command: Command) -> Command {
        if matches!(command, Command::Shutdown) {
            self.link.told_to_stop.store(true, Ordering::Relaxed);
        }
        command
    }
}

/// No method here blocks.
#[derive(Clone)]
pub struct Outbox(Arc<Link>);

impl Outbox {
    /// Call once for every step, even one that produced nothing: this is also the heartbeat.
    pub fn send(&self, updates: Vec<Update>) {
        self.0.status.beat();
        if !updates.is_empty() {
            let _ = self.0.events.send(Event::Step(updates));
        }
    }

    pub fn report(&self, stats: &Stats) {
        self.0.status.set_stats(stats);
    }

    /// Declares the backend dead, which ends every request with this reason.
    pub fn fail(&self, reason: &str) {
        self.0.status.fail(reason);
        let _ = self.0.events.send(Event::Closed);
    }
}
