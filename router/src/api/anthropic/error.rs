//! Errors as Anthropic writes them.

use serde::Serialize;
use utoipa::ToSchema;

use crate::api::Api;
use crate::{Error, ErrorKind};

pub(in crate::api) struct Anthropic;

#[derive(Serialize, ToSchema)]
pub(in crate::api) struct AnthropicError {
    /// `error`.
    r#type: &'static str,
    error: AnthropicErrorDetails,
}

#[derive(Serialize, ToSchema)]
struct AnthropicErrorDetails {
    r#type: &'static str,
    message: String,
}

impl Api for Anthropic {
    const ERROR_EVENT: Option<&'static str> = Some("error");

    fn error_body(error: &Error) -> impl Serialize {
        use ErrorKind::*;
        let r#type = match error.kind() {
            Unauthorized => "authentication_error",
            NotFound => "not_found_error",
            TooLarge => "request_too_large",
            Overloaded => "rate_limit_error",
            Unavailable => "overloaded_error",
            Generation | Internal => "api_error",
            _ => "invalid_request_error",
        };
        let message = match error.kind() {
            // Clients look for these words, and shorten the conversation.
            ContextLength => format!("prompt is too long: {error}"),
            _ => error.to_string(),
        };
        AnthropicError {
            r#type: "error",
            error: AnthropicErrorDetails { r#type, message },
        }
    }
}
