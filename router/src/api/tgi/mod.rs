//! Text Generation Inference's own API.

mod error;
mod generate;
mod info;
mod request;
mod response;
mod stream;

use axum::Router;
use axum::routing::{get, post};
use utoipa::OpenApi;

pub(super) use self::error::{Tgi, TgiError};
pub(super) use self::generate::root;
use crate::Generator;

#[derive(OpenApi)]
#[openapi(paths(
    generate::generate,
    generate::generate_stream,
    generate::root,
    info::info,
))]
pub(super) struct ApiDoc;

pub(super) fn routes() -> Router<Generator> {
    Router::new()
        .route("/", post(generate::root))
        .route("/generate", post(generate::generate))
        .route("/generate_stream", post(generate::generate_stream))
        .route("/info", get(info::info))
}
