//! `/v1/models`. There is one model, and requests may call it anything.

use std::iter::once;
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

/// One for each of the model's names.
fn cards(generator: &Generator) -> impl Iterator<Item = ModelCard<'_>> {
    let model = generator.model();
    let aliases = model.config.served_model_aliases.iter().map(String::as_str);
    once(model.name()).chain(aliases).map(|id| ModelCard {
        id,
        object: "model",
        created: *FIRST_LISTED,
        owned_by: "tgi-trtllm",
        root: &model.config.model_id,
        max_model_len: generator.client().backend().limits.max_total_tokens,
    })
}

/// List the served model
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", operation_id = "list_models", responses(
    (status = 200, description = "The model, under each of its names", body = ModelList),
    (status = "default", description = "An error", body = OpenAiError),
))]
pub(super) async fn list(State(generator): State<Generator>) -> Response {
    let list = ModelList {
        object: "list",
        data: cards(&generator).collect(),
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
    let is_named = |card: &ModelCard<'_>| name.as_ref().is_ok_and(|name| name.0 == card.id);
    let Some(card) = cards(&generator).find(is_named) else {
        let message = format!(
            "this server has only the model {}",
            generator.model().name()
        );
        return Err(Error::new(ErrorKind::NotFound, message).into());
    };
    Ok(Json(card).into_response())
}
