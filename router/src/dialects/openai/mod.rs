//! OpenAI's chat and completions API, with the extensions that TGI and vLLM made common.

mod chat;
mod completions;
mod envelope;
mod extensions;
pub(crate) mod library;
mod models;
mod request;

use axum::Router;
use axum::routing::{get, post};
use serde::Serialize;
use utoipa::{OpenApi, ToSchema};

pub(super) use self::chat::{ChatRequest, chat};
pub(super) use self::completions::complete;
use super::Dialect;
use crate::{Error, ErrorKind, Generator};

#[derive(OpenApi)]
#[openapi(paths(chat::chat, completions::complete, models::list, models::retrieve))]
pub(super) struct Api;

pub(super) fn routes() -> Router<Generator> {
    Router::new()
        .route("/v1/chat/completions", post(chat))
        .route("/v1/completions", post(complete))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*model}", get(models::retrieve))
}

pub(super) struct OpenAi;

#[derive(Serialize, ToSchema)]
pub(super) struct OpenAiError<'a> {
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

impl Dialect for OpenAi {
    fn error_body(error: &Error) -> impl Serialize {
        use ErrorKind::*;
        let (kind, code) = match error.kind() {
            ContextLength => ("invalid_request_error", Some("context_length_exceeded")),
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
