//! Anthropic's Messages API.

mod error;
mod messages;
mod request;
mod response;
mod stream;

use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::post;
use axum::{Json, Router};
use serde::Serialize;
use utoipa::{OpenApi, ToSchema};

pub(super) use self::error::Anthropic;
use self::error::AnthropicError;
use self::request::MessagesRequest;
use self::response::MessagesResponse;
use self::stream::{MessageEvent, MessageEvents};
use super::blocks::Blocks;
use super::{JsonBody, Reply, sse, unique_id};
use crate::{Generator, Model};

#[derive(OpenApi)]
#[openapi(paths(create_message, count_tokens))]
pub(super) struct ApiDoc;

pub(super) fn routes() -> Router<Generator> {
    Router::new()
        .route("/v1/messages", post(create_message))
        .route("/v1/messages/count_tokens", post(count_tokens))
}

/// Answer a chat
#[utoipa::path(post, path = "/v1/messages", tag = "Anthropic", request_body = MessagesRequest, responses(
    (status = 200, description = "The message, or events named as their `type`", content(
        (MessagesResponse = "application/json"),
        (MessageEvent = "text/event-stream"))),
    (status = "default", description = "An error", body = AnthropicError),
))]
async fn create_message(
    State(generator): State<Generator>,
    JsonBody(request, _): JsonBody<MessagesRequest, Anthropic>,
) -> Reply<Anthropic> {
    let streamed = request.stream == Some(true);
    let prompt = request.into_prompt()?;
    let (id, model) = (unique_id("msg_"), generator.name_for(&prompt.options));
    let mut generation = generator.stream(prompt).await?;
    if streamed {
        return Ok(sse::respond(generation, MessageEvents::new(id, model)).await);
    }
    let blocks = Blocks::collect(&mut generation).await?;
    let message = MessagesResponse::new(&id, &model, Some(&blocks), generation.usage());
    Ok(Json(message).into_response())
}

#[derive(Serialize, ToSchema)]
struct TokenCount {
    input_tokens: usize,
}

/// Count the tokens of a chat's prompt
#[utoipa::path(post, path = "/v1/messages/count_tokens", tag = "Anthropic", request_body = MessagesRequest, responses(
    (status = 200, description = "The count", body = TokenCount),
    (status = "default", description = "An error", body = AnthropicError),
))]
async fn count_tokens(
    State(generator): State<Generator>,
    JsonBody(mut request, _): JsonBody<MessagesRequest, Anthropic>,
) -> Reply<Anthropic> {
    let grammar = request.take_grammar()?;
    let text = generator
        .render(request.into_conversation()?, grammar.as_ref())
        .await?;
    let count = |model: &Model, text: String| Ok(model.tokenizer().encode(&text, false)?.len());
    let input_tokens = generator.tokenizing(text, count).await?;
    Ok(Json(TokenCount { input_tokens }).into_response())
}
