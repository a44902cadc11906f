//! Keeps long computations off the threads that serve streams.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::oneshot;

use crate::{Error, ErrorKind};

/// Runs work on Tokio's blocking threads, with a limit on how much runs at once. The rest waits,
/// by priority and then arrival, which Tokio's semaphore cannot do.
pub(crate) struct BlockingPool(Arc<Mutex<Queue>>);

struct Queue {
    free: usize,
    arrivals: u64,
    waiting: BTreeMap<(i64, u64), oneshot::Sender<Turn>>,
}

/// The right to run. Dropping it passes it on.
struct Turn(Option<Arc<Mutex<Queue>>>);

impl Drop for Turn {
    fn drop(&mut self) {
        while let Some(shared) = self.0.take() {
            let mut queue = lock(&shared);
            let Some((_, next)) = queue.waiting.pop_first() else {
                queue.free += 1;
                return;
            };
            drop(queue);
            if let Err(mut unwanted) = next.send(Self(Some(shared))) {
                self.0 = unwanted.0.take();
            }
        }
    }
}

fn lock(queue: &Mutex<Queue>) -> MutexGuard<'_, Queue> {
    queue.lock().unwrap_or_else(PoisonError::into_inner)
}

impl BlockingPool {
    pub(crate) fn new(limit: usize) -> Self {
        Self(Arc::new(Mutex::new(Queue {
            free: limit.max(1),
            arrivals: 0,
            waiting: BTreeMap::new(),
        })))
    }

    fn join(&self, priority: i64) -> oneshot::Receiver<Turn> {
        let (give, turn) = oneshot::channel();
        let mut queue = lock(&self.0);
        if queue.free > 0 {
            queue.free -= 1;
            drop(queue);
            drop(give.send(Turn(Some(self.0.clone()))));
        } else {
            queue.arrivals += 1;
            let place = (priority, queue.arrivals);
            queue.waiting.insert(place, give);
        }
        turn
    }

    pub(crate) fn for_each_core() -> Self {
        Self::new(std::thread::available_parallelism().map_or(1, NonZero::get))
    }

    pub(crate) async fn run<T: Send + 'static>(
        &self,
        priority: i64,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        // The thread holds the turn, because it keeps running even if the client leaves.
        let turn = self.join(priority).await;
        let thread = tokio::task::spawn_blocking(move || {
            let _turn = turn;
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
        self.run_at(0, size, work).await
    }

    /// As `run`, for a request that has a priority.
    pub(crate) async fn run_at<T: Send + 'static>(
        &self,
        priority: i64,
        size: usize,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        if size <= self.small {
            work()
        } else if size <= self.ordinary {
            self.ordinary_pool.run(priority, work).await
        } else {
            self.large_pool.run(priority, work).await
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_go_by_priority_and_then_arrival_past_those_who_left() {
        let pool = BlockingPool::new(1);
        let mut held = pool.join(0).try_recv().unwrap();
        let mut waiting = [5, 0, -1, 0].map(|priority| pool.join(priority));
        drop(pool.join(-7));
        for next in [2, 1, 3, 0] {
            assert!(waiting[next].try_recv().is_err());
            drop(held);
            held = waiting[next].try_recv().unwrap();
        }
        // This one is given its turn, and leaves without taking it.
        let unread = pool.join(0);
        drop((held, unread));
        assert_eq!(lock(&pool.0).free, 1);
    }
}
