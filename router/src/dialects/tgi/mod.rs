//! Text Generation Inference's own API.

mod generate;
mod headers;
mod info;
mod request;
mod response;
mod stream;
mod tokenize;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{get, post};
use serde::Serialize;
use utoipa::{OpenApi, ToSchema};

pub(super) use self::generate::root;
pub(super) use self::headers::{stream_headers, timing_headers};
use super::Dialect;
use super::failure::usual_status;
use crate::{Error, ErrorKind, Generator};

#[derive(OpenApi)]
#[openapi(paths(
    generate::generate,
    generate::generate_stream,
    generate::root,
    tokenize::tokenize,
    tokenize::chat_tokenize,
    info::info,
))]
pub(super) struct Api;

pub(super) fn routes() -> Router<Generator> {
    Router::new()
        .route("/", post(generate::root))
        .route("/generate", post(generate::generate))
        .route("/generate_stream", post(generate::generate_stream))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/chat_tokenize", post(tokenize::chat_tokenize))
        .route("/info", get(info::info))
}

pub(super) struct Tgi;

#[derive(Serialize, ToSchema)]
struct TgiError {
    error: String,
    /// `validation`, `template_error`, `overloaded`, `generation`, `unavailable` and so on.
    error_type: &'static str,
}

impl Dialect for Tgi {
    fn status(kind: ErrorKind) -> StatusCode {
        use ErrorKind::*;
        match kind {
            Invalid | ContextLength | Template => StatusCode::UNPROCESSABLE_ENTITY,
            Generation => StatusCode::FAILED_DEPENDENCY,
            _ => usual_status(kind),
        }
    }

    fn error_body(error: &Error) -> impl Serialize {
        let prefix = match error.kind() {
            ErrorKind::Invalid | ErrorKind::ContextLength => "Input validation error: ",
            _ => "",
        };
        TgiError {
            error: format!("{prefix}{error}"),
            error_type: error.kind().name(),
        }
    }
}
