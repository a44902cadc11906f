//! `/v1/models`. The one model, and its adapters.

use std::iter::once;
use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use super::{OpenAi, OpenAiError};
use crate::adapters::Adapter;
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
    /// An adapter's model.
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<&'a str>,
    max_model_len: u32,
}

/// One for each of the model's names, and then one for each adapter.
fn cards<'a>(
    generator: &'a Generator,
    adapters: &'a [Arc<Adapter>],
) -> impl Iterator<Item = ModelCard<'a>> {
    let model = generator.model();
    let aliases = model.config.served_model_aliases.iter().map(String::as_str);
    let names = once(model.name()).chain(aliases);
    let own = names.map(|name| (name, model.config.model_id.as_str(), None));
    let adapters = adapters.iter();
    let adapters = adapters.map(|adapter| (&*adapter.name, &*adapter.source, Some(model.name())));
    own.chain(adapters).map(|(id, root, parent)| ModelCard {
        id,
        object: "model",
        created: *FIRST_LISTED,
        owned_by: "tgi-trtllm",
        root,
        parent,
        max_model_len: generator.client().backend().limits.max_total_tokens,
    })
}

/// List the served model and its adapters
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", operation_id = "list_models", responses(
    (status = 200, description = "The model, under each of its names, and its adapters", body = ModelList),
    (status = "default", description = "An error", body = OpenAiError),
))]
pub(super) async fn list(State(generator): State<Generator>) -> Response {
    let adapters = generator.adapters().list();
    let list = ModelList {
        object: "list",
        data: cards(&generator, &adapters).collect(),
    };
    Json(list).into_response()
}

/// Describe the served model or an adapter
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
    let adapters = generator.adapters().list();
    let Some(card) = cards(&generator, &adapters).find(is_named) else {
        let others = if adapters.is_empty() {
            ""
        } else {
            " and the adapters that `/v1/models` lists"
        };
        let message = format!(
            "this server has only the model {}{others}",
            generator.model().name()
        );
        return Err(Error::new(ErrorKind::NotFound, message).into());
    };
    Ok(Json(card).into_response())
}
