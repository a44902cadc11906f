//! Bounds the sequences that are running or waiting. The excess is refused at once, never queued.

use std::sync::Arc;

use tgi_trtllm_bridge::Limits;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, TryAcquireError};

/// Waiting sequences cost little, and a deep queue keeps the batch full through a burst.
const QUEUE_DEPTH_IN_BATCHES: u32 = 8;
const SMALLEST_DEFAULT_LIMIT: u32 = 128;

#[derive(Clone)]
pub(crate) struct Admission {
    slots: Arc<Semaphore>,
    limit: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("Model is overloaded")]
    Overloaded,
    #[error("The server is shutting down")]
    Draining,
    /// Trying again cannot help, so this is the request's fault.
    #[error(
        "the request asks for {sequences} sequences, but `--max-concurrent-requests` is {limit}"
    )]
    TooLarge { sequences: usize, limit: u32 },
}

/// Room for some sequences, given back on drop.
#[derive(Debug)]
pub(crate) struct Permit(Option<OwnedSemaphorePermit>);

impl Permit {
    /// Takes one sequence's share, so that it can be given back before the rest.
    pub(crate) fn split_one(&mut self) -> Self {
        Self(self.0.as_mut().and_then(|slots| slots.split(1)))
    }
}

impl Admission {
    pub(crate) fn new(limit: u32) -> Self {
        Self {
            slots: Arc::new(Semaphore::new(limit as usize)),
            limit,
        }
    }

    pub(crate) fn default_limit(backend: &Limits) -> u32 {
        let limit = backend
            .max_batch_size
            .saturating_mul(QUEUE_DEPTH_IN_BATCHES);
        limit.max(SMALLEST_DEFAULT_LIMIT)
    }

    pub(crate) fn admit(&self, sequences: usize) -> Result<Permit, Refusal> {
        let limit = self.limit;
        let cost = u32::try_from(sequences).ok().filter(|&cost| cost <= limit);
        let cost = cost.ok_or(Refusal::TooLarge { sequences, limit })?;
        match self.slots.clone().try_acquire_many_owned(cost) {
            Ok(slots) => Ok(Permit(Some(slots))),
            Err(TryAcquireError::NoPermits) => Err(Refusal::Overloaded),
            Err(TryAcquireError::Closed) => Err(Refusal::Draining),
        }
    }

    pub(crate) fn limit(&self) -> u32 {
        self.limit
    }

    pub(crate) fn admitted(&self) -> usize {
        self.limit as usize - self.slots.available_permits()
    }

    /// Refuses everything from now on.
    pub(crate) fn close(&self) {
        self.slots.close();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_costs_its_sequences_and_gives_them_back_one_by_one() {
        let admission = Admission::new(4);
        let mut three = admission.admit(3).unwrap();
        assert_eq!(admission.admit(2).unwrap_err(), Refusal::Overloaded);
        drop(three.split_one());
        assert_eq!(admission.admitted(), 2);
        assert!(admission.admit(2).is_ok());
        drop(three);
        assert_eq!(admission.admitted(), 0);
    }

    #[test]
    fn a_request_that_can_never_fit_is_not_told_to_retry() {
        let refusal = Admission::new(4).admit(5).unwrap_err();
        assert!(matches!(refusal, Refusal::TooLarge { limit: 4, .. }));
    }

    #[test]
    fn closing_refuses_new_work_and_keeps_count_of_the_old() {
        let admission = Admission::new(4);
        let running = admission.admit(1).unwrap();
        admission.close();
        assert_eq!(admission.admit(1).unwrap_err(), Refusal::Draining);
        assert_eq!(admission.admitted(), 1);
        drop(running);
        assert_eq!(admission.admitted(), 0);
    }
}
