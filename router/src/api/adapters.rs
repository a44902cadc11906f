//! vLLM's routes that load and unload an adapter while the server runs.

use std::path::Path;
use std::sync::Arc;

use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::post;
use axum::{Extension, Router};
use serde::Deserialize;
use utoipa::{OpenApi, ToSchema};

use super::openai::{OpenAi, OpenAiError};
use super::{JsonBody, Reply};
use crate::adapters::unloadable;
use crate::workers::BlockingPool;
use crate::{AdapterSource, Error, ErrorKind, FetchAdapter, Generator};

#[derive(OpenApi)]
#[openapi(paths(load_lora_adapter, unload_lora_adapter))]
pub(super) struct ApiDoc;

struct Loads {
    fetch: FetchAdapter,
    /// One at a time, so that a name that was free before a load still is after it.
    pool: BlockingPool,
}

pub(super) fn routes(fetch: FetchAdapter) -> Router<Generator> {
    let pool = BlockingPool::new(1);
    Router::new()
        .route("/v1/load_lora_adapter", post(load_lora_adapter))
        .route("/v1/unload_lora_adapter", post(unload_lora_adapter))
        .layer(Extension(Arc::new(Loads { fetch, pool })))
}

#[derive(Deserialize, ToSchema)]
struct LoadAdapter {
    lora_name: String,
    /// A folder on the server, or a Hub id with an optional `@revision`.
    lora_path: String,
    /// Replaces an adapter of the same name.
    load_inplace: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct UnloadAdapter {
    lora_name: String,
}

/// Load a LoRA adapter
#[utoipa::path(post, path = "/v1/load_lora_adapter", tag = "Operations", request_body = LoadAdapter, responses(
    (status = 200, description = "Requests can name it", body = String, content_type = "text/plain"),
    (status = "default", description = "An error", body = OpenAiError),
))]
async fn load_lora_adapter(
    State(generator): State<Generator>,
    Extension(loads): Extension<Arc<Loads>>,
    JsonBody(request, _): JsonBody<LoadAdapter, OpenAi>,
) -> Reply<OpenAi> {
    let (name, source) = (request.lora_name, request.lora_path);
    if source.trim().is_empty() {
        return Err(Error::invalid("lora_path", "cannot be empty").into());
    }
    let (fetch, may_replace) = (loads.fetch.clone(), request.load_inplace == Some(true));
    let load = move || {
        generator.adapters().check_name(&name, may_replace)?;
        let folder = fetch(&source).map_err(|reason| match Path::new(&source).is_dir() {
            true => unloadable(ErrorKind::Internal, &name, &reason),
            false => unloadable(ErrorKind::NotFound, &name, &reason),
        })?;
        let success = format!("Success: LoRA adapter '{name}' added successfully.");
        generator.adapters().load(AdapterSource {
            name,
            source,
            folder,
        })?;
        Ok(success)
    };
    Ok(loads.pool.run(0, load).await?.into_response())
}

/// Unload a LoRA adapter
#[utoipa::path(post, path = "/v1/unload_lora_adapter", tag = "Operations", request_body = UnloadAdapter, responses(
    (status = 200, description = "No new request can name it", body = String, content_type = "text/plain"),
    (status = "default", description = "An error", body = OpenAiError),
))]
async fn unload_lora_adapter(
    State(generator): State<Generator>,
    JsonBody(UnloadAdapter { lora_name }, _): JsonBody<UnloadAdapter, OpenAi>,
) -> Reply<OpenAi> {
    generator.adapters().unload(&lora_name)?;
    Ok(format!("Success: LoRA adapter '{lora_name}' removed successfully.").into_response())
}
