//! Asks the backend whether it can enforce a grammar before any request carries it there.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use tgi_trtllm_bridge::{Grammar, GrammarCheck};

use super::schema_shape;
use crate::workers::BlockingPool;
use crate::{Error, ErrorKind};

const MAX_SCHEMA_BYTES: usize = 1 << 20;
const MAX_REGEX_BYTES: usize = 64 << 10;
const REMEMBERED: usize = 64;
/// Compilers recurse, and an overflow would end the process. This is far more than the limits of
/// `schema_shape` let them use, and only the part in use takes memory.
const STACK_BYTES: usize = 256 << 20;

/// A grammar as it was sent, and as the backend takes it.
type Passed = (Grammar, Grammar);

pub(super) struct GrammarChecker {
    check: Option<GrammarCheck>,
    pool: BlockingPool,
    /// The latest grammars that passed. An application sends the same few again and again.
    passed: Mutex<VecDeque<Passed>>,
}

impl GrammarChecker {
    pub(super) fn new(check: Option<GrammarCheck>) -> Self {
        Self {
            check,
            pool: BlockingPool::for_each_core(),
            passed: Mutex::default(),
        }
    }

    /// Gives the grammar to submit.
    pub(super) async fn check(
        &self,
        grammar: &Grammar,
        field: &'static str,
        priority: i64,
    ) -> Result<Grammar, Error> {
        let refuse = move |problem| Error::invalid(field, problem);
        let (kind, size, limit) = match grammar {
            Grammar::JsonSchema(schema) => ("schema", schema.len(), MAX_SCHEMA_BYTES),
            Grammar::Regex(regex) | Grammar::Ebnf(regex) => ("regex", regex.len(), MAX_REGEX_BYTES),
        };
        if size > limit {
            let problem = format!("has a {kind} of {size} bytes, and the limit is {limit}");
            return Err(refuse(problem));
        }
        let Some(check) = self.check.clone() else {
            let problem = "cannot be enforced: this backend has no constrained decoding";
            return Err(refuse(problem.into()));
        };
        if let Some((_, prepared)) = self.passed().iter().find(|(sent, _)| sent == grammar) {
            return Ok(prepared.clone());
        }

        let candidate = grammar.clone();
        let check = move || {
            if let Grammar::JsonSchema(schema) = &candidate {
                schema_shape::check(schema).map_err(refuse)?;
            }
            check(&candidate).map_err(|reason| refuse(format!("cannot be enforced: {reason}")))
        };
        let prepared = self.pool.run(priority, || on_a_deep_stack(check)).await?;

        let mut passed = self.passed();
        if passed.iter().all(|(sent, _)| sent != grammar) {
            passed.truncate(REMEMBERED - 1);
            passed.push_front((grammar.clone(), prepared.clone()));
        }
        Ok(prepared)
    }

    fn passed(&self) -> MutexGuard<'_, VecDeque<Passed>> {
        self.passed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn on_a_deep_stack(
    work: impl FnOnce() -> Result<Grammar, Error> + Send + 'static,
) -> Result<Grammar, Error> {
    let builder = thread::Builder::new().name("grammar".into());
    let thread = builder.stack_size(STACK_BYTES).spawn(work).ok();
    let result = thread.and_then(|thread| thread.join().ok());
    result.ok_or_else(|| Error::new(ErrorKind::Internal, "The grammar could not be checked"))?
}
