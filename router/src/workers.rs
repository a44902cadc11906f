//! Keeps long computations off the threads that serve streams.

use std::num::NonZero;
use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::{Error, ErrorKind};

/// Blocking threads, so many at a time.
pub(crate) struct Lane(Arc<Semaphore>);

impl Lane {
    fn new(width: usize) -> Self {
        Self(Arc::new(Semaphore::new(width.max(1))))
    }

    pub(crate) fn for_each_core() -> Self {
        Self::new(std::thread::available_parallelism().map_or(1, NonZero::get))
    }

    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        // The thread holds the turn, because it works on even if the client leaves.
        let turn = self.0.clone().acquire_owned().await;
        let thread = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        let crashed = |_| Error::new(ErrorKind::Internal, "The server failed on this request");
        thread.await.map_err(crashed)?
    }
}

/// Small work is done in place. Large work has a lane of its own, which bounds its memory and
/// keeps ordinary work from waiting behind it.
pub(crate) struct Workers {
    /// The largest sizes that are small, and ordinary.
    small: usize,
    ordinary: usize,
    ordinary_lane: Lane,
    large_lane: Lane,
}

impl Workers {
    pub(crate) fn new(small: usize, ordinary: usize, large_at_once: usize) -> Self {
        Self {
            small,
            ordinary,
            ordinary_lane: Lane::for_each_core(),
            large_lane: Lane::new(large_at_once),
        }
    }

    /// Runs work whose cost grows with `size`.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        size: usize,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        if size <= self.small {
            work()
        } else if size <= self.ordinary {
            self.ordinary_lane.run(work).await
        } else {
            self.large_lane.run(work).await
        }
    }
}
