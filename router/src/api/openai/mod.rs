//! OpenAI's chat and completions API, with the extensions that TGI and vLLM made common.

mod chat;
mod completions;
mod envelope;
mod error;
pub(super) mod extensions;
mod models;
mod report;
mod request;

use axum::Router;
use axum::routing::{get, post};
use utoipa::OpenApi;

pub(super) use self::chat::{ChatRequest, chat};
pub(super) use self::completions::complete;
pub(super) use self::envelope::finish_reason;
pub(super) use self::error::{OpenAi, OpenAiError};
use crate::Generator;

#[derive(OpenApi)]
#[openapi(paths(chat::chat, completions::complete, models::list, models::retrieve))]
pub(super) struct ApiDoc;

pub(super) fn routes() -> Router<Generator> {
    Router::new()
        .route("/v1/chat/completions", post(chat))
        .route("/v1/completions", post(complete))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*model}", get(models::retrieve))
}
