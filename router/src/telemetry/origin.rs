//! Where a request came from: its id, its route and the trace that it continues.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use axum::extract::{MatchedPath, Request};
use axum::http::{HeaderName, HeaderValue};
use opentelemetry::Context;

const LONGEST_ID: usize = 128;

tokio::task_local! {
    static CURRENT: Arc<Origin>;
}

pub(crate) struct Origin {
    id: String,
    route: Option<MatchedPath>,
    pub(super) arrived: Instant,
    pub(super) trace: Context,
    /// Set once an observer has taken on reporting the request.
    pub(super) observed: AtomicBool,
}

impl Origin {
    pub(crate) const ID_HEADER: HeaderName = HeaderName::from_static("x-request-id");

    pub(crate) fn of(request: &Request, trace: Context) -> Arc<Self> {
        let given_id = request.headers().get(Self::ID_HEADER).and_then(plain_id);
        Arc::new(Self {
            id: given_id.map_or_else(fresh_id, str::to_owned),
            route: request.extensions().get().cloned(),
            arrived: Instant::now(),
            trace,
            observed: false.into(),
        })
    }

    /// Makes this the origin of what `handler` observes, so that no API has to pass it along.
    pub(crate) async fn scope<F: Future>(self: Arc<Self>, handler: F) -> F::Output {
        CURRENT.scope(self, handler).await
    }

    /// A request made in process has no route.
    pub(crate) fn current() -> Arc<Self> {
        CURRENT.try_with(Arc::clone).unwrap_or_else(|_| {
            Arc::new(Self {
                id: fresh_id(),
                route: None,
                arrived: Instant::now(),
                trace: Context::new(),
                observed: false.into(),
            })
        })
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    /// The route's pattern, never the client's own text, so that it is safe as a metric label.
    pub(crate) fn route(&self) -> &str {
        self.route.as_ref().map_or("none", MatchedPath::as_str)
    }
}

fn fresh_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

/// A client's id is kept only if it cannot be mistaken for anything else in a log line.
fn plain_id(value: &HeaderValue) -> Option<&str> {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:/+=@".contains(&byte);
    let id = value.to_str().ok()?;
    ((1..=LONGEST_ID).contains(&id.len()) && id.bytes().all(plain)).then_some(id)
}
