/// Why a conversation has no prompt. The request or the model's files are at fault.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChatError {
    /// The request contradicts itself. `field` is the field's name in OpenAI's API.
    #[error("`{field}` is invalid: {message}")]
    Invalid {
        field: &'static str,
        message: String,
    },
    /// The template is missing, does not compile, refused the conversation or ran out of fuel.
    #[error("{0}")]
    Template(String),
}

impl ChatError {
    pub(crate) fn invalid(field: &'static str, message: impl Into<String>) -> Self {
        Self::Invalid {
            field,
            message: message.into(),
        }
    }
}
