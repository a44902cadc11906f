//! The wire formats. Each only translates to a [`crate::Prompt`] and from a generation.

mod anthropic;
mod blocks;
mod body;
mod failure;
mod openai;
mod openapi;
mod responses;
mod sagemaker;
mod sse;
mod structured;
mod tgi;
mod triton;
mod turns;
mod whole;

use axum::Router;
use axum::response::Response;

use self::body::{Count, JsonBody, Seed, Strings};
use self::failure::{Dialect, Failure, Reply};
pub(crate) use self::openai::library;
use crate::{Error, Generator};

/// Every API route and the API's documentation.
pub(crate) fn routes(generator: Generator) -> Router {
    Router::new()
        .merge(tgi::routes())
        .merge(openai::routes())
        .merge(responses::routes())
        .merge(anthropic::routes())
        .merge(triton::routes())
        .merge(sagemaker::routes())
        .merge(openapi::routes())
        .with_state(generator)
}

/// The error as a client of this path expects it.
pub(crate) fn error_response(path: &str, error: &Error) -> Response {
    if path.starts_with("/v1/messages") {
        anthropic::Anthropic::error_response(error)
    } else if path.starts_with("/v2/") {
        triton::Triton::error_response(error)
    } else if path.starts_with("/v1/") {
        openai::OpenAi::error_response(error)
    } else {
        tgi::Tgi::error_response(error)
    }
}

/// A fresh id such as `chatcmpl-` and 32 hexadecimal digits.
fn unique_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", fastrand::u128(..))
}

fn unix_time() -> u64 {
    let since = std::time::UNIX_EPOCH.elapsed();
    since.map_or(0, |duration| duration.as_secs())
}
