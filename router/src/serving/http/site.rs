//! The routes that the server offers now, and the checks that every request goes through.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tower_http::cors::CorsLayer;

use super::access::{ApiKey, cors};
use super::body::{BodyReader, Share};
use super::probes;
use crate::dialects::{self, error_response};
use crate::serving::telemetry::Origin;
use crate::serving::{Refusal, ServerConfig, SetupError, Telemetry};
use crate::{Error, ErrorKind, Generator};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Open,
    /// New work is refused; probes are still answered.
    Draining,
    /// No connection is accepted, and each closes after its current response.
    Closing,
}

pub(crate) struct Site {
    /// Every listener and connection holds a receiver, which is how their end is awaited.
    phase: watch::Sender<Phase>,
    loaded: OnceLock<(Generator, Router)>,
    telemetry: Telemetry,
    api_key: Option<ApiKey>,
    cors: Option<CorsLayer>,
    bodies: BodyReader,
    /// Runs the handlers of large bodies. Merely copying or freeing one can take a second.
    large_requests: Handle,
}

impl Site {
    pub(crate) fn new(
        config: &ServerConfig,
        telemetry: Telemetry,
        large_requests: Handle,
    ) -> Result<Arc<Self>, SetupError> {
        Ok(Arc::new(Self {
            phase: watch::Sender::new(Phase::Open),
            loaded: OnceLock::new(),
            telemetry,
            api_key: config.api_key.as_deref().map(ApiKey::new).transpose()?,
            cors: cors(&config.cors_allow_origin)?,
            bodies: BodyReader::new(config),
            large_requests,
        }))
    }

    pub(crate) fn telemetry(&self) -> &Telemetry {
        &self.telemetry
    }

    pub(crate) fn open(self: &Arc<Self>, generator: Generator) {
        let routes = self.guarded(dialects::routes(generator.clone()));
        let _ = self.loaded.set((generator, routes));
    }

    pub(crate) fn enter(&self, phase: Phase) {
        self.phase.send_modify(|now| *now = phase.max(*now));
    }

    /// Stops listening, and waits until every connection has closed.
    pub(crate) async fn close(&self) {
        self.enter(Phase::Closing);
        self.phase.closed().await;
    }

    pub(super) fn watch(&self) -> watch::Receiver<Phase> {
        self.phase.subscribe()
    }

    pub(super) fn generator(&self) -> Option<&Generator> {
        self.loaded.get().map(|(generator, _)| generator)
    }

    /// `None` while the model loads.
    pub(super) fn routes(&self) -> Option<&Router> {
        self.loaded.get().map(|(_, routes)| routes)
    }

    pub(super) fn is_alive(&self) -> bool {
        let fatal = |generator: &Generator| generator.client().status().fatal().is_some();
        !self.generator().is_some_and(fatal)
    }

    pub(super) fn is_ready(&self) -> bool {
        self.readiness().is_ok()
    }

    /// Why new work is refused, if it is.
    fn readiness(&self) -> Result<(), Error> {
        let reason = if self.generator().is_none() {
            "The model is still loading".into()
        } else if !self.is_alive() {
            "The backend has failed, and the server is exiting".into()
        } else if self.is_draining() {
            Refusal::Draining.to_string()
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Unavailable, reason))
    }

    fn is_draining(&self) -> bool {
        *self.phase.borrow() != Phase::Open
    }

    /// Adds the probes to `api`, and puts the checks in front of it.
    pub(super) fn guarded(self: &Arc<Self>, api: Router) -> Router {
        let mut routes = api
            .merge(probes::routes().with_state(self.clone()))
            .fallback(no_route)
            .method_not_allowed_fallback(wrong_method)
            .layer(DefaultBodyLimit::disable())
            .layer(from_fn_with_state(self.clone(), guard));
        if let Some(cors) = &self.cors {
            routes = routes.layer(cors.clone());
        }
        routes.layer(from_fn_with_state(self.clone(), identify))
    }

    async fn check(&self, request: Request) -> Result<(Request, Share), Error> {
        if let Some(api_key) = &self.api_key {
            api_key.check(&request)?;
        }
        if matches!(*request.method(), Method::GET | Method::HEAD) {
            if self.generator().is_none() && !probes::is_probe(&request) {
                self.readiness()?;
            }
            return Ok((request, None));
        }
        self.readiness()?;
        let mut phase = self.watch();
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

pub(super) async fn closing(phase: &mut watch::Receiver<Phase>) {
    let _ = phase.wait_for(|&phase| phase == Phase::Closing).await;
}

async fn guard(State(site): State<Arc<Site>>, request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let result = match site.check(request).await {
        // A bug in a handler costs its own request a 500, rather than a silent close.
        Ok((request, share)) => (site.handle(request, share, next).await)
            .ok_or_else(|| Error::new(ErrorKind::Internal, "The server failed on this request")),
        Err(refusal) => Err(refusal),
    };
    result.unwrap_or_else(|error| error_response(uri.path(), &error))
}

/// Gives the request its id, and counts its response.
async fn identify(State(site): State<Arc<Site>>, request: Request, next: Next) -> Response {
    let origin = Origin::of(&request, site.telemetry.traces());
    let mut response = origin.clone().scope(next.run(request)).await;
    let status = response.status();
    let (request_id, route) = (origin.id(), origin.route());
    site.telemetry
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
    if matches!(status.as_u16(), 401 | 408 | 413 | 503) || site.is_draining() {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn no_route(uri: Uri) -> Response {
    let error = Error::new(ErrorKind::NotFound, "No such route. /docs lists them");
    error_response(uri.path(), &error)
}

async fn wrong_method(method: Method, uri: Uri) -> Response {
    let message = format!("This route does not take {method}");
    error_response(
        uri.path(),
        &Error::new(ErrorKind::MethodNotAllowed, message),
    )
}
