//! The checks that every request goes through on its way to a handler.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tower_http::cors::CorsLayer;

use super::access::{ApiKey, cors};
use super::body::{BodyReader, Share};
use super::probes;
use super::state::{AppState, closing};
use crate::admission::Refusal;
use crate::api::{error_response, generates};
use crate::serving::{ServerConfig, SetupError};
use crate::telemetry::Origin;
use crate::{Error, ErrorKind};

pub(crate) struct Middleware {
    app: Arc<AppState>,
    api_key: Option<ApiKey>,
    cors: Option<CorsLayer>,
    bodies: BodyReader,
    /// Runs the handlers of large bodies. Merely copying or freeing one can take a second.
    large_requests: Handle,
}

impl Middleware {
    pub(crate) fn new(
        config: &ServerConfig,
        app: Arc<AppState>,
        large_requests: Handle,
    ) -> Result<Arc<Self>, SetupError> {
        Ok(Arc::new(Self {
            app,
            api_key: config.api_key.as_deref().map(ApiKey::new).transpose()?,
            cors: cors(&config.cors_allow_origin)?,
            bodies: BodyReader::new(config),
            large_requests,
        }))
    }

    /// Adds the probes to `api`, and puts the checks in front of it.
    pub(crate) fn wrap(self: &Arc<Self>, api: Router) -> Router {
        let mut routes = api
            .merge(probes::routes().with_state(self.app.clone()))
            .fallback(no_route)
            .method_not_allowed_fallback(wrong_method)
            .layer(DefaultBodyLimit::disable())
            .layer(from_fn_with_state(self.clone(), guard));
        if let Some(cors) = &self.cors {
            routes = routes.layer(cors.clone());
        }
        routes.layer(from_fn_with_state(self.app.clone(), identify))
    }

    async fn check(&self, request: Request) -> Result<(Request, Share), Error> {
        if let Some(api_key) = &self.api_key {
            api_key.check(&request)?;
        }
        if matches!(*request.method(), Method::GET | Method::HEAD) {
            if self.app.generator().is_none() && !probes::is_probe(&request) {
                self.app.readiness()?;
            }
            return Ok((request, None));
        }
        self.app.readiness()?;
        let mut phase = self.app.watch();
        tokio::select! {
            biased;
            request = self.bodies.read(request) => request,
            () = closing(&mut phase) => {
                Err(Error::new(ErrorKind::Unavailable, Refusal::Draining.to_string()))
            }
        }
    }

    /// `None` if the handler panicked. Dropping the future drops the handler, wherever it runs.
    async fn handle(&self, request: Request, share: Share, next: Next) -> Option<Response> {
        let handler = next.run(request);
        if share.is_none() {
            return AssertUnwindSafe(handler).catch_unwind().await.ok();
        }
        let handler = Origin::current().scope(async move {
            let _share = share;
            handler.await
        });
        let mut task = JoinSet::new();
        task.spawn_on(handler, &self.large_requests);
        task.join_next().await?.ok()
    }
}

async fn guard(
    State(middleware): State<Arc<Middleware>>,
    request: Request,
    next: Next,
) -> Response {
    let uri = request.uri().clone();
    let result = match middleware.check(request).await {
        // A bug in a handler costs its own request a 500, rather than a silent close.
        Ok((request, share)) => (middleware.handle(request, share, next).await)
            .ok_or_else(|| Error::new(ErrorKind::Internal, "The server failed on this request")),
        Err(refusal) => Err(refusal),
    };
    result.unwrap_or_else(|error| error_response(uri.path(), &error))
}

/// Gives the request its id, and reports its response.
async fn identify(State(app): State<Arc<AppState>>, request: Request, next: Next) -> Response {
    let traces = app.telemetry().traces();
    let trace = traces.map(|traces| traces.parent(request.headers()));
    let origin = Origin::of(&request, trace.unwrap_or_default());
    let is_post = request.method() == Method::POST;
    let mut response = origin.clone().scope(next.run(request)).await;
    let status = response.status();
    let (request_id, route) = (origin.id(), origin.route());
    if let Some(error) = response.extensions().get() {
        let generating = is_post && generates(route) && app.generator().is_some();
        app.telemetry().report_refusal(&origin, error, generating);
    }
    app.telemetry()
        .metrics()
        .count_response(route, status.as_str());
    tracing::debug!(target: "request", request_id, route, status = status.as_u16(), "Response");
    let headers = response.headers_mut();
    if let Ok(id) = HeaderValue::from_str(request_id) {
        headers.insert(Origin::ID_HEADER, id);
    }
    if status == StatusCode::UNAUTHORIZED {
        headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    if matches!(status.as_u16(), 429 | 503) {
        headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
    }
    // The body may be unread, or the server leaving: the client's next request needs a new socket.
    if matches!(status.as_u16(), 401 | 408 | 413 | 503) || app.is_draining() {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn no_route(uri: Uri) -> Response {
    error_response(uri.path(), &crate::api::no_route(uri.path()))
}

async fn wrong_method(method: Method, uri: Uri, headers: HeaderMap) -> Response {
    let message = match headers.contains_key(header::SEC_WEBSOCKET_KEY) {
        true => "WebSocket is not supported. Send a POST with `stream` set".into(),
        false => format!("This route does not take {method}"),
    };
    error_response(
        uri.path(),
        &Error::new(ErrorKind::MethodNotAllowed, message),
    )
}
