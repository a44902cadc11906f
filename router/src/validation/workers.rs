//! Keeps long computations off the threads that serve streams.

use std::num::NonZero;
use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::{Error, ErrorKind};

/// Tokenizing this many bytes costs little more than handing them to another thread.
const INLINE_BYTES: usize = 512;
/// Larger inputs have a lane of their own, so that ordinary ones never wait behind them.
const ORDINARY_BYTES: usize = 64 << 10;

/// Blocking threads, so many at a time.
pub(super) struct Lane(Arc<Semaphore>);

impl Lane {
    pub(super) fn new(width: usize) -> Self {
        Self(Arc::new(Semaphore::new(width.max(1))))
    }

    pub(super) fn for_each_core() -> Self {
        Self::new(std::thread::available_parallelism().map_or(1, NonZero::get))
    }

    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        // The thread holds the turn, because it works on even if the client leaves.
        let turn = self.0.clone().acquire_owned().await;
        let thread = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        let crashed = |_| Error::new(ErrorKind::Internal, "preparing the request failed");
        thread.await.map_err(crashed)?
    }
}

pub(super) struct Workers {
    ordinary: Lane,
    large: Lane,
}

impl Workers {
    pub(super) fn new(large_at_once: u32) -> Self {
        Self {
            ordinary: Lane::for_each_core(),
            large: Lane::new(large_at_once as usize),
        }
    }

    /// Runs work whose cost grows with `size`, in bytes of input.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        size: usize,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        if size <= INLINE_BYTES {
            work()
        } else if size <= ORDINARY_BYTES {
            self.ordinary.run(work).await
        } else {
            self.large.run(work).await
        }
    }
}
