//! Tools that an API's own provider runs, such as web search. Agents declare them by default.

use std::sync::{Mutex, PoisonError};

use crate::Error;

/// Says once in the log that tools of this kind are left out. A request that demands one is refused.
pub(super) fn leave_out(kind: &'static str, is_demanded: bool) -> Result<(), Error> {
    static LOGGED: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    if is_demanded {
        let problem = format!("demands the hosted tool `{kind}`, but this server runs no tools");
        return Err(Error::invalid("tool_choice", problem));
    }
    let mut logged = LOGGED.lock().unwrap_or_else(PoisonError::into_inner);
    if !logged.contains(&kind) {
        logged.push(kind);
        tracing::warn!(
            "The hosted tool `{kind}` is left out of prompts: this server runs no tools"
        );
    }
    Ok(())
}
