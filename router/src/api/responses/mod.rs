//! OpenAI's Responses API.

mod custom_input;
mod ids;
mod input;
mod item;
mod output;
mod request;
mod response;
mod settings;
mod store;
mod stream;
mod tool_choice;
mod tools;
mod toolset;

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, RawQuery, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use bytes::Bytes;
use serde::Serialize;
use utoipa::{OpenApi, ToSchema};

use self::request::ResponsesRequest;
use self::response::ResponseObject;
use self::store::Store;
use self::stream::{ResponseEvent, ResponseEvents};
use super::blocks::Blocks;
use super::openai::{OpenAi, OpenAiError};
use super::{JsonBody, Reply, sse};
use crate::{Error, ErrorKind, Generator};

#[derive(OpenApi)]
#[openapi(paths(create_response, get_response, delete_response))]
pub(super) struct ApiDoc;

pub(super) fn routes(store_bytes: usize) -> Router<Generator> {
    let stored = get(get_response).delete(delete_response);
    Router::new()
        .route("/v1/responses", post(create_response))
        .route("/v1/responses/{response_id}", stored)
        .route("/v1/responses/compact", post(refuse_compaction))
        .layer(Extension(Store::new(store_bytes)))
}

/// Answer a conversation
#[utoipa::path(post, path = "/v1/responses", tag = "OpenAI", request_body = ResponsesRequest, responses(
    (status = 200, description = "The response, or events named as their `type`", content(
        (ResponseObject = "application/json"),
        (ResponseEvent = "text/event-stream"))),
    (status = "default", description = "An error", body = OpenAiError),
))]
async fn create_response(
    State(generator): State<Generator>,
    Extension(store): Extension<Arc<Store>>,
    JsonBody(request, _): JsonBody<ResponsesRequest, OpenAi>,
) -> Reply<OpenAi> {
    let streamed = request.stream == Some(true);
    let (prompt, head, draft) = request.into_prompt(&generator, &store)?;
    let mut generation = generator.stream(prompt).await?;
    if streamed {
        return Ok(sse::respond(generation, ResponseEvents::new(head, draft)).await);
    }
    let blocks = Blocks::collect(&mut generation).await?;
    let body = head.ended(&blocks, generation.usage()).to_json();
    if let Some(draft) = draft {
        draft.save(head.id(), &body, &blocks);
    }
    Ok(json_text(body.into()))
}

/// Read a stored response
#[utoipa::path(get, path = "/v1/responses/{response_id}", tag = "OpenAI", params(("response_id" = String, Path)), responses(
    (status = 200, description = "The response", body = ResponseObject),
    (status = "default", description = "An error", body = OpenAiError),
))]
async fn get_response(
    Extension(store): Extension<Arc<Store>>,
    id: Result<Path<String>, PathRejection>,
    RawQuery(query): RawQuery,
) -> Reply<OpenAi> {
    if query.is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(Error::unsupported("stream").into());
    }
    Ok(json_text(store.body(&readable(id))?))
}

#[derive(Serialize, ToSchema)]
struct DeletedResponse {
    id: String,
    object: &'static str,
    deleted: bool,
}

/// Delete a stored response
#[utoipa::path(delete, path = "/v1/responses/{response_id}", tag = "OpenAI", params(("response_id" = String, Path)), responses(
    (status = 200, description = "It is gone", body = DeletedResponse),
    (status = "default", description = "An error", body = OpenAiError),
))]
async fn delete_response(
    Extension(store): Extension<Arc<Store>>,
    id: Result<Path<String>, PathRejection>,
) -> Reply<OpenAi> {
    let id = readable(id);
    store.delete(&id)?;
    Ok(Json(DeletedResponse {
        id,
        object: "response",
        deleted: true,
    })
    .into_response())
}

async fn refuse_compaction() -> Reply<OpenAi> {
    let message = "Compaction is not supported. Ask `/v1/responses` for a summary instead";
    Err(Error::new(ErrorKind::Invalid, message).into())
}

/// An id that is not UTF-8 is one more that the store does not have.
fn readable(id: Result<Path<String>, PathRejection>) -> String {
    id.map(|Path(id)| id).unwrap_or_default()
}

fn json_text(body: Bytes) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}
