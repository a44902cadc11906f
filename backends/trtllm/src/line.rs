//! The requests that the Executor has not been given yet, by priority and then arrival.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tgi_trtllm_bridge::RequestId;

use crate::sequence::Sequence;

#[derive(Default)]
pub(crate) struct Line {
    waiting: BTreeMap<(i64, RequestId), Sequence>,
    /// Those that are not 0.
    priorities: FxHashMap<RequestId, i64>,
}

impl Line {
    pub(crate) fn join(&mut self, id: RequestId, priority: i64, sequence: Sequence) {
        if priority != 0 {
            self.priorities.insert(id, priority);
        }
        self.waiting.insert((priority, id), sequence);
    }

    pub(crate) fn leave(&mut self, id: RequestId) -> Option<Sequence> {
        let priority = self.priorities.remove(&id).unwrap_or(0);
        self.waiting.remove(&(priority, id))
    }

    /// Nothing passes a first request that must wait, or that one could wait for ever.
    pub(crate) fn next_if(
        &mut self,
        fits: impl Fn(&Sequence) -> bool,
    ) -> Option<(RequestId, Sequence)> {
        let (&(_, id), _) = self
            .waiting
            .first_key_value()
            .filter(|(_, first)| fits(first))?;
        Some((id, self.leave(id)?))
    }

    pub(crate) fn len(&self) -> usize {
        self.waiting.len()
    }
}
