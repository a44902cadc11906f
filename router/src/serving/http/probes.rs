//! Health and metrics. They read atomics, so they answer however busy the backend is.

use std::future::ready;
use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;

use super::Site;

const METRICS: &str = "/metrics";

type Question = fn(&Site) -> bool;

const PROBES: [(&str, Question); 9] = [
    ("/health", Site::is_ready),
    ("/health/ready", Site::is_ready),
    ("/health/live", Site::is_alive),
    ("/ping", Site::is_ready),
    ("/", Site::is_ready),
    ("/v2/health/ready", Site::is_ready),
    ("/v2/health/live", Site::is_alive),
    ("/v2/models/{name}/ready", Site::is_ready),
    ("/v2/models/{name}/versions/{version}/ready", Site::is_ready),
];

pub(super) fn routes() -> Router<Arc<Site>> {
    let mut routes = metrics_route();
    for (path, question) in PROBES {
        // Triton's probes say no with 400.
        let refusal = match path.starts_with("/v2/") {
            true => StatusCode::BAD_REQUEST,
            false => StatusCode::SERVICE_UNAVAILABLE,
        };
        let probe = move |State(site): State<Arc<Site>>| ready(answer(question(&site), refusal));
        routes = routes.route(path, get(probe));
    }
    routes
}

pub(super) fn metrics_route() -> Router<Arc<Site>> {
    Router::new().route(METRICS, get(metrics))
}

pub(super) fn is_probe(request: &Request) -> bool {
    let route = request.extensions().get().map(MatchedPath::as_str);
    route.is_some_and(|route| route == METRICS || PROBES.iter().any(|(path, _)| *path == route))
}

/// TGI's bodies.
fn answer(healthy: bool, refusal: StatusCode) -> Response {
    if healthy {
        return StatusCode::OK.into_response();
    }
    let body = json!({"error": "unhealthy", "error_type": "healthcheck"});
    (refusal, Json(body)).into_response()
}

async fn metrics(State(site): State<Arc<Site>>) -> impl IntoResponse {
    let generator = site.generator();
    let backend = generator.map(|generator| {
        (
            generator.client().status().stats(),
            &generator.operations().admission,
        )
    });
    let text = site.telemetry().metrics().render(site.is_ready(), backend);
    (
        [(
            header::CONTENT_TYPE,
            "text/plain; version=0.0.4; charset=utf-8",
        )],
        text,
    )
}
