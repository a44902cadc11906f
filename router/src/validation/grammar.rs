//! Asks the backend whether it can enforce a grammar before any request carries it there.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tgi_trtllm_bridge::{Grammar, GrammarCheck};

use crate::Error;
use crate::workers::Lane;

const MAX_SCHEMA_BYTES: usize = 1 << 20;
const MAX_REGEX_BYTES: usize = 64 << 10;
const REMEMBERED: usize = 64;

pub(super) struct GrammarChecker {
    check: Option<GrammarCheck>,
    lane: Lane,
    /// The latest grammars that passed. An application sends the same few again and again.
    passed: Mutex<VecDeque<Grammar>>,
}

impl GrammarChecker {
    pub(super) fn new(check: Option<GrammarCheck>) -> Self {
        Self {
            check,
            lane: Lane::for_each_core(),
            passed: Mutex::default(),
        }
    }

    pub(super) async fn check(&self, grammar: &Grammar, field: &'static str) -> Result<(), Error> {
        let refuse = move |problem| Error::invalid(field, problem);
        let (kind, size, limit) = match grammar {
            Grammar::JsonSchema(schema) => ("schema", schema.len(), MAX_SCHEMA_BYTES),
            Grammar::Regex(regex) => ("regex", regex.len(), MAX_REGEX_BYTES),
        };
        if size > limit {
            let problem = format!("has a {kind} of {size} bytes, and the limit is {limit}");
            return Err(refuse(problem));
        }
        let Some(check) = self.check.clone() else {
            let problem = "cannot be enforced: this backend has no constrained decoding";
            return Err(refuse(problem.into()));
        };
        if self.passed().contains(grammar) {
            return Ok(());
        }

        let candidate = grammar.clone();
        let explain = move |reason| refuse(format!("cannot be enforced: {reason}"));
        let check = move || check(&candidate).map_err(explain);
        self.lane.run(check).await?;

        let mut passed = self.passed();
        if !passed.contains(grammar) {
            passed.truncate(REMEMBERED - 1);
            passed.push_front(grammar.clone());
        }
        Ok(())
    }

    fn passed(&self) -> MutexGuard<'_, VecDeque<Grammar>> {
        self.passed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
