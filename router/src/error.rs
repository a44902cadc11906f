//! Why a request failed, independent of any API's error format.

use std::borrow::Cow;
use std::fmt;

use tgi_trtllm_chat::ChatError;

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

impl ErrorKind {
    /// TGI's `error_type`, which is also the label in metrics and logs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Malformed | Self::Invalid | Self::ContextLength | Self::TooLarge => "validation",
            Self::Template => "template_error",
            Self::Unauthorized => "unauthorized",
            Self::NotFound => "not_found",
            Self::MethodNotAllowed => "method_not_allowed",
            Self::Timeout => "timeout",
            Self::Overloaded => "overloaded",
            Self::Generation => "generation",
            Self::Unavailable => "unavailable",
            Self::Internal => "internal",
        }
    }
}

/// Pairs of a field's name in [`crate::Prompt`] and its name on the wire.
pub type FieldNames = Vec<(&'static str, &'static str)>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    field: Option<Cow<'static, str>>,
    /// With a field, the rest of a sentence that starts with its name. Text from the request goes
    /// after a colon or in double quotes, where logs cut the message.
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

    /// For an option that would change the answer if it were ignored.
    pub(crate) fn unsupported(field: impl Into<Cow<'static, str>>) -> Self {
        Self::invalid(field, "is not supported by this server; leave it out")
    }

    pub(crate) fn about(mut self, field: impl Into<Cow<'static, str>>) -> Self {
        self.field = Some(field.into());
        self
    }

    /// Calls the field what the client called it.
    pub(crate) fn renamed(self, names: &FieldNames) -> Self {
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

impl From<ChatError> for Error {
    fn from(error: ChatError) -> Self {
        match error {
            ChatError::Invalid { field, message } => {
                Self::invalid(field, format!("is invalid: {message}"))
            }
            ChatError::Template(message) => Self::new(ErrorKind::Template, message),
        }
    }
}
