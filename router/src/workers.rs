//! Keeps long computations off the threads that serve streams.

use std::num::NonZero;
use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::{Error, ErrorKind};

/// Runs work on Tokio's blocking threads, with a limit on how much runs at once.
pub(crate) struct BlockingPool(Arc<Semaphore>);

impl BlockingPool {
    fn new(limit: usize) -> Self {
        Self(Arc::new(Semaphore::new(limit.max(1))))
    }

    pub(crate) fn for_each_core() -> Self {
        Self::new(std::thread::available_parallelism().map_or(1, NonZero::get))
    }

    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        // The thread holds the permit, because it keeps running even if the client leaves.
        let permit = self.0.clone().acquire_owned().await;
        let thread = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        let crashed = |_| Error::new(ErrorKind::Internal, "The server failed on this request");
        thread.await.map_err(crashed)?
    }
}

/// Small work is done in place. Large work has a pool of its own, which bounds its memory and
/// keeps ordinary work from waiting behind it.
pub(crate) struct Workers {
    /// The largest sizes that are small, and ordinary.
    small: usize,
    ordinary: usize,
    ordinary_pool: BlockingPool,
    large_pool: BlockingPool,
}

impl Workers {
    pub(crate) fn new(small: usize, ordinary: usize, large_at_once: usize) -> Self {
        Self {
            small,
            ordinary,
            ordinary_pool: BlockingPool::for_each_core(),
            large_pool: BlockingPool::new(large_at_once),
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
            self.ordinary_pool.run(work).await
        } else {
            self.large_pool.run(work).await
        }
    }
}
