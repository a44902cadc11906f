//! Triton's generate extension, with the fields of TensorRT-LLM's `ensemble` model.

mod error;
mod request;
mod response;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::StreamExt;
use serde_json::{Map, Value};
use utoipa::OpenApi;

pub(super) use self::error::Triton;
use self::error::TritonError;
pub(crate) use self::request::ModelPath;
use self::request::TritonRequest;
use self::response::{Outputs, TritonResponse};
use super::{JsonBody, Reply, sse};
use crate::{Error, ErrorKind, Generator, Prompt};

#[derive(OpenApi)]
#[openapi(paths(triton_generate, triton_generate_stream))]
pub(super) struct ApiDoc;

/// `/v2/models/{name}/ready` is among the server's probes.
pub(super) fn routes() -> Router<Generator> {
    let model = Router::new()
        .route("/generate", post(triton_generate))
        .route("/generate_stream", post(triton_generate_stream));
    Router::new()
        .route("/v2", get(server_metadata))
        .nest("/v2/models/{name}", model.clone())
        .nest("/v2/models/{name}/versions/{version}", model)
}

type RawPath = Result<Path<ModelPath>, PathRejection>;
type Fields = JsonBody<Map<String, Value>, Triton>;

fn read(
    path: RawPath,
    fields: Map<String, Value>,
    may_stream: bool,
) -> Result<(Prompt, Outputs), Error> {
    let request = TritonRequest::from_fields(fields)?;
    let unreadable = |_| Error::new(ErrorKind::NotFound, "the model's name is not UTF-8");
    let Path(path) = path.map_err(unreadable)?;
    let model = path.model();
    let outputs = Outputs::new(path, &request, may_stream && request.stream != Some(false));
    Ok((request.into_prompt(model)?, outputs))
}

/// Continue a text
#[utoipa::path(post, path = "/v2/models/{name}/generate", tag = "Triton", params(ModelPath), request_body = TritonRequest, responses(
    (status = 200, description = "The continuation", body = TritonResponse),
    (status = "default", description = "An error", body = TritonError),
))]
async fn triton_generate(
    State(generator): State<Generator>,
    path: RawPath,
    JsonBody(fields, _): Fields,
) -> Reply<Triton> {
    let (prompt, mut outputs) = read(path, fields, false)?;
    if prompt.options.n.is_some_and(|count| count > 1) {
        let problem = "can be more than 1 only on `generate_stream`";
        return Err(Error::invalid("num_return_sequences", problem).into());
    }
    let mut generation = generator.stream(prompt).await?;
    while let Some(step) = generation.next().await {
        if let Some(response) = outputs.add(step?, &generation) {
            return Ok(Json(response).into_response());
        }
    }
    Err(Error::new(ErrorKind::Internal, "the answer has no end").into())
}

/// Continue a text, an event for each token
#[utoipa::path(post, path = "/v2/models/{name}/generate_stream", tag = "Triton", params(ModelPath), request_body = TritonRequest, responses(
    (status = 200, description = "Events; the last has `finish_reason`", body = TritonResponse, content_type = "text/event-stream"),
    (status = "default", description = "An error", body = TritonError),
))]
async fn triton_generate_stream(
    State(generator): State<Generator>,
    path: RawPath,
    JsonBody(fields, _): Fields,
) -> Reply<Triton> {
    let (prompt, outputs) = read(path, fields, true)?;
    let generation = generator.stream(prompt).await?;
    Ok(sse::respond(generation, outputs).await)
}

async fn server_metadata() -> Json<Value> {
    let version = env!("CARGO_PKG_VERSION");
    Json(serde_json::json!({"name": "tgi-trtllm", "version": version, "extensions": ["generate"]}))
}
