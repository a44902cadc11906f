//! Health and metrics. They read atomics, so they answer however busy the backend is.

use std::future::ready;
use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{MatchedPath, Path, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;

use super::AppState;
use crate::api::ModelPath;

const METRICS: &str = "/metrics";

type Question = fn(&AppState) -> bool;

const PROBES: [(&str, Question); 7] = [
    ("/health", AppState::is_ready),
    ("/health/ready", AppState::is_ready),
    ("/health/live", AppState::is_alive),
    ("/ping", AppState::is_ready),
    ("/", AppState::is_ready),
    ("/v2/health/ready", AppState::is_ready),
    ("/v2/health/live", AppState::is_alive),
];
const MODEL_PROBES: [&str; 2] = [
    "/v2/models/{name}/ready",
    "/v2/models/{name}/versions/{version}/ready",
];

pub(super) fn routes() -> Router<Arc<AppState>> {
    let mut routes = metrics_route();
    for (path, question) in PROBES {
        // Triton's probes say no with 400.
        let refusal = match path.starts_with("/v2/") {
            true => StatusCode::BAD_REQUEST,
            false => StatusCode::SERVICE_UNAVAILABLE,
        };
        let probe = move |State(app): State<Arc<AppState>>| ready(answer(question(&app), refusal));
        routes = routes.route(path, get(probe));
    }
    for path in MODEL_PROBES {
        routes = routes.route(path, get(model_is_ready));
    }
    routes
}

async fn model_is_ready(
    State(app): State<Arc<AppState>>,
    path: Result<Path<ModelPath>, PathRejection>,
) -> Response {
    let is_served = (app.generator().zip(path.ok()))
        .is_some_and(|(generator, path)| generator.adapters().serves(&path.model()));
    answer(is_served && app.is_ready(), StatusCode::BAD_REQUEST)
}

pub(super) fn metrics_route() -> Router<Arc<AppState>> {
    Router::new().route(METRICS, get(metrics))
}

pub(super) fn is_probe(request: &Request) -> bool {
    let route = request.extensions().get().map(MatchedPath::as_str);
    let paths = PROBES.iter().map(|(path, _)| *path);
    let mut paths = paths.chain(MODEL_PROBES).chain([METRICS]);
    route.is_some_and(|route| paths.any(|path| path == route))
}

/// TGI's bodies.
fn answer(healthy: bool, refusal: StatusCode) -> Response {
    if healthy {
        return StatusCode::OK.into_response();
    }
    let body = json!({"error": "unhealthy", "error_type": "healthcheck"});
    (refusal, Json(body)).into_response()
}

async fn metrics(State(app): State<Arc<AppState>>) -> impl IntoResponse {
    let backend = app.generator().map(|generator| {
        let stats = generator.client().status().stats();
        (stats, generator.admission(), generator.adapters().in_use())
    });
    let text = app.telemetry().metrics().render(app.is_ready(), backend);
    (
        [(
            header::CONTENT_TYPE,
            "text/plain; version=0.0.4; charset=utf-8",
        )],
        text,
    )
}
