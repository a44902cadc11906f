//! `/v1/models`. There is one model, and requests may call it anything.

use std::sync::LazyLock;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use super::{OpenAi, OpenAiError};
use crate::api::{Reply, unix_time};
use crate::{Error, ErrorKind, Generator};

static FIRST_LISTED: LazyLock<u64> = LazyLock::new(unix_time);

#[derive(Serialize, ToSchema)]
struct ModelList<'a> {
    object: &'static str,
    data: Vec<ModelCard<'a>>,
}

#[derive(Serialize, ToSchema)]
struct ModelCard<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    /// Where the model came from; benchmark tools load its tokenizer from there.
    root: &'a str,
    max_model_len: u32,
}

fn card(generator: &Generator) -> ModelCard<'_> {
    ModelCard {
        id: generator.model().name(),
        object: "model",
        created: *FIRST_LISTED,
        owned_by: "tgi-trtllm",
        root: &generator.model().config.model_id,
        max_model_len: generator.client().backend().limits.max_total_tokens,
    }
}

/// List the served model
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", operation_id = "list_models", responses(
    (status = 200, description = "A list of one", body = ModelList),
    (status = "default", description = "An error", body = OpenAiError),
))]
pub(super) async fn list(State(generator): State<Generator>) -> Response {
    let list = ModelList {
        object: "list",
        data: vec![card(&generator)],
    };
    Json(list).into_response()
}

/// Describe the served model
#[utoipa::path(get, path = "/v1/models/{model}", tag = "OpenAI", operation_id = "retrieve_model",
    params(("model" = String, Path)),
    responses(
        (status = 200, description = "The model", body = ModelCard),
        (status = "default", description = "An error", body = OpenAiError),
    ),
)]
pub(super) async fn retrieve(
    State(generator): State<Generator>,
    name: Result<Path<String>, PathRejection>,
) -> Reply<OpenAi> {
    let card = card(&generator);
    if !name.is_ok_and(|Path(name)| name == card.id) {
        let message = format!("this server has only the model {}", card.id);
        return Err(Error::new(ErrorKind::NotFound, message).into());
    }
    Ok(Json(card).into_response())
}
