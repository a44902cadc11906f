//! `/info`: the model, the limits, and what the backend can do.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tgi_trtllm_bridge::{Capabilities, Ready};
use utoipa::ToSchema;

use crate::Generator;

#[derive(Serialize, ToSchema)]
struct Info<'a> {
    model_id: &'a str,
    model_sha: Option<&'a str>,
    model_pipeline_tag: &'static str,
    max_concurrent_requests: u32,
    max_best_of: u32,
    max_stop_sequences: u32,
    max_input_tokens: u32,
    max_total_tokens: u32,
    validation_workers: u32,
    max_client_batch_size: u32,
    router: &'static str,
    version: &'static str,
    sha: Option<&'static str>,
    docker_label: Option<&'static str>,

    served_model_name: &'a str,
    backend: &'a str,
    /// `native` or `transformers` on the embedded engine, and null on other backends.
    model_implementation: Option<&'a str>,
    max_top_n_tokens: u32,
    /// Sequences that run at once.
    max_batch_size: u32,
    vocab_size: u32,
    /// The options that the backend honours.
    #[schema(value_type = Object)]
    capabilities: CapabilityInfo,
}

#[derive(Serialize)]
struct CapabilityInfo {
    /// Every name, and whether the backend lists it.
    #[serde(flatten)]
    options: BTreeMap<&'static str, bool>,
    max_top_k: Option<u32>,
    max_top_n: u32,
    grammar: bool,
}

impl CapabilityInfo {
    fn of(backend: &Ready) -> Self {
        let can = &backend.capabilities;
        let names = Capabilities::names().into_iter();
        let has = |name| can.has(name) && (name != "images" || backend.image_loader.is_some());
        Self {
            options: names.map(|name| (name, has(name))).collect(),
            max_top_k: can.max_top_k,
            max_top_n: can.max_top_n,
            grammar: backend.grammar_check.is_some(),
        }
    }
}

/// Describe the model and the limits
#[utoipa::path(get, path = "/info", tag = "TGI", responses(
    (status = 200, description = "The description", body = Info),
))]
pub(super) async fn info(State(generator): State<Generator>) -> Response {
    let (model, backend) = (generator.model(), generator.client().backend());
    let (config, limits) = (&model.config, model.config.limits);
    let info = Info {
        model_id: &config.model_id,
        model_sha: config.model_sha.as_deref(),
        model_pipeline_tag: "text-generation",
        max_concurrent_requests: generator.admission().limit(),
        max_best_of: limits.max_best_of,
        max_stop_sequences: limits.max_stop_sequences,
        max_input_tokens: backend.limits.max_input_tokens,
        max_total_tokens: backend.limits.max_total_tokens,
        validation_workers: limits.validation_workers,
        max_client_batch_size: limits.max_client_batch_size,
        router: "tgi-trtllm",
        version: env!("CARGO_PKG_VERSION"),
        sha: None,
        docker_label: None,
        served_model_name: model.name(),
        backend: &config.backend,
        model_implementation: backend.capabilities.model_implementation.as_deref(),
        max_top_n_tokens: limits.max_top_n_tokens.min(backend.capabilities.max_top_n),
        max_batch_size: backend.limits.max_batch_size,
        vocab_size: backend.limits.vocab_size,
        capabilities: CapabilityInfo::of(backend),
    };
    Json(info).into_response()
}
