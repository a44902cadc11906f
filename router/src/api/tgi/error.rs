//! Errors as TGI writes them.

use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::Api;
use crate::api::failure::usual_status;
use crate::{Error, ErrorKind};

pub(in crate::api) struct Tgi;

#[derive(Serialize, ToSchema)]
pub(in crate::api) struct TgiError {
    error: String,
    /// `validation`, `template_error`, `overloaded`, `generation`, `unavailable` and so on.
    error_type: &'static str,
}

impl Api for Tgi {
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
