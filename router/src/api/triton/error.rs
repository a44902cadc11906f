//! Errors as Triton writes them.

use serde::Serialize;
use utoipa::ToSchema;

use crate::Error;
use crate::api::Api;

pub(in crate::api) struct Triton;

#[derive(Serialize, ToSchema)]
pub(in crate::api) struct TritonError {
    error: String,
}

impl Api for Triton {
    fn error_body(error: &Error) -> impl Serialize {
        TritonError {
            error: error.to_string(),
        }
    }
}
