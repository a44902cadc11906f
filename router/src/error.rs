//! Why a request failed, in no dialect's words.

use std::borrow::Cow;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The body is not JSON.
    Malformed,
    /// A field has a wrong value, is past a limit, or asks what the backend cannot do.
    Invalid,
    /// The prompt does not fit the model's context.
    ContextLength,
    /// The chat template is missing or refused the messages.
    Template,
    Unauthorized,
    NotFound,
    MethodNotAllowed,
    /// The client was too slow in sending its request.
    Timeout,
    /// The body is over the size limit.
    TooLarge,
    Overloaded,
    /// The backend failed this request and goes on.
    Generation,
    /// The backend is gone, or the server is shutting down.
    Unavailable,
    Internal,
}

/// Pairs of a field's name in [`crate::Prompt`] and its name on the wire.
pub type FieldNames = &'static [(&'static str, &'static str)];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    field: Option<Cow<'static, str>>,
    /// With a field, the rest of a sentence that starts with its name.
    message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            field: None,
            message: message.into(),
        }
    }

    /// `Error::invalid("top_p", "must be at most 1")` reads "`top_p` must be at most 1".
    pub fn invalid(field: impl Into<Cow<'static, str>>, problem: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, problem).about(field)
    }

    pub(crate) fn about(mut self, field: impl Into<Cow<'static, str>>) -> Self {
        self.field = Some(field.into());
        self
    }

    /// Calls the field what the client called it.
    pub(crate) fn renamed(self, names: FieldNames) -> Self {
        match names.iter().find(|(ours, _)| self.field() == Some(ours)) {
            Some((_, theirs)) => self.about(*theirs),
            None => self,
        }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn field(&self) -> Option<&str> {
        self.field.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(field) = &self.field {
            write!(formatter, "`{field}` ")?;
        }
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
