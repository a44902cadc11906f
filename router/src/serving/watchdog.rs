//! Notices a backend that has work and finishes no step.

use std::time::Duration;

use tgi_trtllm_bridge::Client;

const TICK: Duration = Duration::from_millis(250);

/// Declares the backend dead once it has stalled for `limit`. A limit of zero never does.
pub(super) async fn watch(client: Client, limit: Duration) {
    if limit.is_zero() {
        return;
    }
    let status = client.status();
    let mut stall = Stall::default();
    while stall.tick(status.heartbeat(), status.in_flight() > 0) < limit {
        tokio::time::sleep(TICK).await;
    }
    client.abandon(&format!(
        "the backend has work and finished no step in {} s (--watchdog-timeout)",
        limit.as_secs_f64()
    ));
}

/// Counts ticks, not wall time, so that a paused container or a suspended machine is not a stall.
#[derive(Default)]
struct Stall {
    heartbeat: u64,
    length: Duration,
}

impl Stall {
    /// Only a step clears the count. Clients that give up and come back do not hide a hang.
    fn tick(&mut self, heartbeat: u64, has_work: bool) -> Duration {
        if heartbeat != self.heartbeat {
            self.heartbeat = heartbeat;
            self.length = Duration::ZERO;
        } else if has_work {
            self.length += TICK;
        }
        self.length
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_neither_counts_nor_clears() {
        let mut stall = Stall::default();
        assert_eq!(stall.tick(0, false), Duration::ZERO);
        assert_eq!(stall.tick(0, true), TICK);
        assert_eq!(stall.tick(0, false), TICK);
        assert_eq!(stall.tick(0, true), 2 * TICK);
        assert_eq!(stall.tick(1, true), Duration::ZERO);
    }
}
