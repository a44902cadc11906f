//! OpenAI's Responses API, without stored state: each request brings its whole conversation.

mod input;
mod request;
mod response;
mod stream;

use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::post;
use axum::{Json, Router};
use utoipa::OpenApi;

use self::request::ResponsesRequest;
use self::response::{Head, ResponseObject};
use self::stream::{ResponseEvent, ResponseEvents};
use super::blocks::Blocks;
use super::openai::{OpenAi, OpenAiError};
use super::{JsonBody, Reply, sse};
use crate::Generator;

#[derive(OpenApi)]
#[openapi(paths(create_response))]
pub(super) struct ApiDoc;

pub(super) fn routes() -> Router<Generator> {
    Router::new().route("/v1/responses", post(create_response))
}

/// Answer a conversation, storing nothing
#[utoipa::path(post, path = "/v1/responses", tag = "OpenAI", request_body = ResponsesRequest, responses(
    (status = 200, description = "The response, or events named as their `type`", content(
        (ResponseObject = "application/json"),
        (ResponseEvent = "text/event-stream"))),
    (status = "default", description = "An error", body = OpenAiError),
))]
async fn create_response(
    State(generator): State<Generator>,
    JsonBody(request, _): JsonBody<ResponsesRequest, OpenAi>,
) -> Reply<OpenAi> {
    let streamed = request.stream == Some(true);
    let (prompt, settings) = request.into_prompt()?;
    let head = Head::new(generator.model(), settings);
    let mut generation = generator.stream(prompt).await?;
    if streamed {
        return Ok(sse::respond(generation, ResponseEvents::new(head)));
    }
    let blocks = Blocks::collect(&mut generation).await?;
    Ok(Json(head.ended(&blocks, generation.usage())).into_response())
}
