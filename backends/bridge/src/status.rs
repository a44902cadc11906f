//! What the router can see of a backend without asking it: atomics that the backend overwrites.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::Deserialize;
use tokio::sync::Notify;

macro_rules! stats {
    ($($(#[$doc:meta])* $field:ident),* $(,)?) => {
        /// A backend's latest figures. Those it does not know stay 0.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Stats { $($(#[$doc])* pub $field: u64),* }

        #[derive(Default)]
        struct AtomicStats { $($field: AtomicU64),* }

        impl AtomicStats {
            fn store(&self, stats: &Stats) { $(self.$field.store(stats.$field, Relaxed);)* }
            fn load(&self) -> Stats { Stats { $($field: self.$field.load(Relaxed)),* } }
        }
    };
}

stats! {
    waiting,
    running,
    /// Cache space held by running sequences, in tokens. Reusable prefixes count as free.
    kv_tokens_used,
    kv_tokens_total,
    /// Tokens in a page of the cache.
    kv_block_size,
    /// The prefix cache's tier in host memory, in tokens.
    host_tokens_used,
    host_tokens_total,
    /// Copied back from that tier, since start-up.
    host_tokens_restored,
    /// Since start-up.
    preemptions,
    /// Steps that prefilled at least one prompt, since start-up.
    prefill_steps,
    /// Steps that only decoded, since start-up.
    decode_steps,
}

#[derive(Default)]
pub struct Status {
    heartbeat: AtomicU64,
    in_flight: AtomicU64,
    stats: AtomicStats,
    fatal: OnceLock<Box<str>>,
    failed: Notify,
}

impl Status {
    /// Grows with every step. If it stands still while requests are in flight, the backend hangs.
    pub fn heartbeat(&self) -> u64 {
        self.heartbeat.load(Relaxed)
    }

    /// Requests that were submitted and have neither ended nor been cancelled.
    pub fn in_flight(&self) -> u64 {
        self.in_flight.load(Relaxed)
    }

    pub fn stats(&self) -> Stats {
        self.stats.load()
    }

    /// Why the backend died, if it has. A shutdown that the router asked for is not a death.
    pub fn fatal(&self) -> Option<&str> {
        self.fatal.get().map(AsRef::as_ref)
    }

    /// Waits until the backend dies.
    pub async fn failed(&self) -> &str {
        loop {
            let notified = self.failed.notified();
            if let Some(reason) = self.fatal() {
                return reason;
            }
            notified.await;
        }
    }

    /// The first reason stands: later ones are its consequences.
    pub(crate) fn fail(&self, reason: &str) {
        self.fatal.get_or_init(|| reason.into());
        self.failed.notify_waiters();
    }

    pub(crate) fn beat(&self) {
        self.heartbeat.fetch_add(1, Relaxed);
    }

    pub(crate) fn set_in_flight(&self, count: usize) {
        self.in_flight.store(count as u64, Relaxed);
    }

    pub(crate) fn set_stats(&self, stats: &Stats) {
        self.stats.store(stats);
    }
}
