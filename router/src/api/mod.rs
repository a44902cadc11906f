//! The HTTP APIs. Each only translates to a [`crate::Prompt`] and from a generation.

mod adapters;
mod anthropic;
mod blocks;
mod body;
mod failure;
mod headers;
mod hosted;
mod implied;
pub(crate) mod library;
mod openai;
mod openapi;
mod responses;
mod sagemaker;
mod sampling;
mod sse;
mod stamps;
mod structured;
mod tgi;
mod tokenize;
mod tool_choice;
mod transcript;
mod triton;
mod turns;
mod unserved;
mod whole;

use axum::Router;
use axum::response::Response;

use self::body::{Count, JsonBody, Seed, Strings};
use self::failure::{Api, Failure, Reply};
use self::stamps::{unique_id, unix_time};
pub(crate) use self::triton::ModelPath;
pub(crate) use self::unserved::no_route;
use crate::{Error, FetchAdapter, Generator};

/// Every API route and the API's documentation. Those that change the adapters need `fetch_adapter`.
pub(crate) fn routes(
    generator: Generator,
    response_store_bytes: usize,
    fetch_adapter: Option<FetchAdapter>,
) -> Router {
    Router::new()
        .merge(openapi::routes(fetch_adapter.is_some()))
        .merge(fetch_adapter.map(adapters::routes).unwrap_or_default())
        .merge(tgi::routes())
        .merge(tokenize::routes())
        .merge(openai::routes())
        .merge(responses::routes(response_store_bytes))
        .merge(anthropic::routes())
        .merge(triton::routes())
        .merge(sagemaker::routes())
        .with_state(generator)
}

/// Whether a POST to this route asks the model for an answer.
pub(crate) fn generates(route: &str) -> bool {
    let last = route.rsplit('/').next().unwrap_or_default();
    matches!(
        last,
        "" | "generate"
            | "generate_stream"
            | "invocations"
            | "completions"
            | "responses"
            | "messages"
    )
}

/// The error as a client of this path expects it.
pub(crate) fn error_response(path: &str, error: &Error) -> Response {
    if path.starts_with("/v1/messages") {
        anthropic::Anthropic::error_response(error)
    } else if path.starts_with("/v2/") {
        triton::Triton::error_response(error)
    } else if path.starts_with("/v1/") || path == "/detokenize" {
        openai::OpenAi::error_response(error)
    } else {
        tgi::Tgi::error_response(error)
    }
}
