//! The thread that sleeps in the Executor until it has output.

use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};

use crate::abi::Finish;
use crate::adapter::Responses;
use crate::pump::Event;

/// Output ends the wait at once. This only lets a long prefill, which has none, show a heartbeat.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(1);

/// `enqueued` gets a message for each request that the Executor has accepted. While none is open the
/// thread parks on that, so an idle server never wakes and nothing waits in an Executor that is
/// shutting down. It returns once `enqueued` is closed and every request has ended.
pub(crate) fn run(mut responses: Responses, enqueued: &Receiver<()>, events: &Sender<Event>) {
    // Negative when a request ends before its message on `enqueued` arrives.
    let mut open: isize = 0;
    loop {
        open += enqueued.try_iter().count() as isize;
        while open <= 0 {
            if enqueued.recv().is_err() {
                return;
            }
            open += 1;
        }
        match responses.wait(HEARTBEAT) {
            Ok(step) => {
                let ended = step
                    .outputs
                    .iter()
                    .filter(|output| output.finish != Finish::NotFinished);
                open -= ended.count() as isize;
                // After the pump has exited, outputs are read only to count the requests that end.
                let _ = events.send(Event::Step(step));
            }
            Err(error) => {
                let _ = events.send(Event::Fatal(error.to_string()));
                return;
            }
        }
    }
}
