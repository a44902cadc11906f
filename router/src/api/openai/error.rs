//! Errors as OpenAI writes them.

use serde::Serialize;
use utoipa::ToSchema;

use crate::api::Api;
use crate::{Error, ErrorKind};

pub(in crate::api) struct OpenAi;

#[derive(Serialize, ToSchema)]
pub(in crate::api) struct OpenAiError<'a> {
    error: ErrorDetails<'a>,
    /// TGI's name for the error, by which its clients choose an exception.
    error_type: &'static str,
}

#[derive(Serialize, ToSchema)]
struct ErrorDetails<'a> {
    message: String,
    #[serde(rename = "type")]
    kind: &'static str,
    param: Option<&'a str>,
    code: Option<&'static str>,
}

impl Api for OpenAi {
    fn error_body(error: &Error) -> impl Serialize {
        use ErrorKind::*;
        let (kind, code) = match error.kind() {
            ContextLength => ("invalid_request_error", Some("context_length_exceeded")),
            Invalid if error.field() == Some("previous_response_id") => {
                ("invalid_request_error", Some("previous_response_not_found"))
            }
            NotFound if matches!(error.field(), Some("model" | "adapter_id")) => {
                ("invalid_request_error", Some("model_not_found"))
            }
            Unauthorized => ("invalid_request_error", Some("invalid_api_key")),
            Overloaded => ("rate_limit_error", Some("rate_limit_exceeded")),
            Generation | Unavailable | Internal => ("server_error", None),
            _ => ("invalid_request_error", None),
        };
        OpenAiError {
            error: ErrorDetails {
                message: error.to_string(),
                kind,
                param: error.field(),
                code,
            },
            error_type: error.kind().name(),
        }
    }
}
