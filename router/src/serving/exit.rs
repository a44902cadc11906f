//! Signals and the forced exit. Both run on threads of their own, so they work whatever holds the
//! GIL or blocks the runtime.

use std::time::Duration;
use std::{io, thread};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::exit;
use tokio::sync::oneshot;

/// Resolves at the first SIGTERM or SIGINT. The second ends the process at once.
pub(super) fn first_signal() -> io::Result<oneshot::Receiver<()>> {
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    let (sender, receiver) = oneshot::channel();
    thread::Builder::new()
        .name("signals".into())
        .spawn(move || {
            let mut signals = signals.forever();
            signals.next();
            let _ = sender.send(());
            if let Some(second) = signals.next() {
                exit(128 + second);
            }
        })?;
    Ok(receiver)
}

/// Ends the process with `code` if it is still there after `delay`. It runs no exit handler and
/// writes no log line, since either could be what hangs.
pub(super) fn exit_within(delay: Duration, code: i32) {
    let spawned = thread::Builder::new().name("exit".into()).spawn(move || {
        thread::sleep(delay);
        exit(code);
    });
    if spawned.is_err() {
        exit(code);
    }
}
