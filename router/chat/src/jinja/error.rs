//! The ways in which rendering fails, and their messages.

use minijinja::{Error, ErrorKind, Value};

/// The work limit of one rendering. One unit is an instruction, or 64 bytes of data.
pub(super) const FUEL: u64 = 20_000_000;

/// Marks an error as the template's own refusal.
#[derive(Debug, thiserror::Error)]
#[error("raised by the template")]
struct Raised;

pub(super) fn explain(error: &Error) -> String {
    let raised = std::error::Error::source(error).is_some_and(|source| source.is::<Raised>());
    match error.detail() {
        Some(reason) if raised => format!("the chat template refused the conversation: {reason}"),
        _ if error.kind() == ErrorKind::OutOfFuel => format!(
            "the chat template passed its work limit of {FUEL} steps; send fewer messages or tools"
        ),
        _ => format!("the chat template failed on this conversation: {error}"),
    }
}

pub(super) fn raise_exception(message: &Value) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message.to_string()).with_source(Raised))
}

pub(super) fn invalid(detail: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, detail.into())
}
