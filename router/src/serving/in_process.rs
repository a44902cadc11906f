//! The router for callers in this process: no socket and no signal.

use std::num::NonZero;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::http;
use serde::Serialize;
use tokio::runtime::Runtime;
use tokio::task::AbortHandle;
use tower::ServiceExt;

use super::{Loading, SetupError, watchdog};
pub use crate::api::library::Request;
use crate::api::library::{Chunk, Whole};
use crate::telemetry::Telemetry;
use crate::{Error, ErrorKind, Generator, api};

const MOST_THREADS: usize = 4;

pub enum Task {
    Answer(Request),
    Stream(Request),
    /// A line of an OpenAI batch, which the handler of its route answers.
    Route {
        path: String,
        body: String,
    },
}

/// A task brings any number of chunks, and then exactly one of the others. Python reads each into
/// its class in `_offline/events.py`.
#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Event {
    Chunk(Chunk),
    Streamed,
    Answer(Whole),
    Response {
        status: u16,
        body: String,
    },
    /// The request is at fault.
    Refused {
        message: String,
    },
    /// The backend failed this request and goes on.
    Failed {
        message: String,
    },
    /// The backend is dead or closed.
    Gone {
        message: String,
    },
}

/// Dropping it stops the backend and ends every task.
pub struct InProcess {
    generator: Generator,
    routes: axum::Router,
    runtime: Option<Runtime>,
}

impl InProcess {
    pub fn new(router: Loading, watchdog_timeout: Duration) -> Result<Self, SetupError> {
        let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads.min(MOST_THREADS))
            .thread_name("router")
            .enable_time()
            .build()
            .map_err(|error| SetupError(format!("Cannot start the router's threads: {error}")))?;
        let generator = router.run(runtime.handle(), Telemetry::default());
        let generator = generator.ok_or_else(|| SetupError("The backend is not ready.".into()))?;
        let client = generator.client().clone();
        runtime.spawn(watchdog::watch(client, watchdog_timeout));
        Ok(Self {
            routes: api::routes(generator.clone(), 0, None),
            generator,
            runtime: Some(runtime),
        })
    }

    pub fn has_failed(&self) -> bool {
        self.generator.client().status().fatal().is_some()
    }

    /// `send` is called on the router's threads. Aborting cancels the request.
    pub fn start(
        &self,
        task: Task,
        send: impl Fn(Event) + Send + Sync + 'static,
    ) -> Option<AbortHandle> {
        let (generator, routes) = (self.generator.clone(), self.routes.clone());
        let mut reply = Reply { send, last: None };
        let work = async move {
            let last = run(task, &generator, routes, &reply.send).await;
            reply.end(last.unwrap_or_else(Event::from));
        };
        Some(self.runtime.as_ref()?.spawn(work).abort_handle())
    }
}

impl Drop for InProcess {
    fn drop(&mut self) {
        self.generator.client().shut_down();
        // Waiting could deadlock: a grammar check may need a lock that the caller holds.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// Sends the last event when it is dropped, so that no caller waits for a task that has vanished.
struct Reply<F: Fn(Event)> {
    send: F,
    last: Option<Event>,
}

impl<F: Fn(Event)> Reply<F> {
    fn end(&mut self, event: Event) {
        self.last = Some(event);
    }
}

impl<F: Fn(Event)> Drop for Reply<F> {
    fn drop(&mut self) {
        (self.send)(self.last.take().unwrap_or_else(|| Event::Gone {
            message: "The answer is incomplete: the backend was shut down".into(),
        }));
    }
}

async fn run(
    task: Task,
    generator: &Generator,
    routes: axum::Router,
    send: &impl Fn(Event),
) -> Result<Event, Error> {
    Ok(match task {
        Task::Answer(request) => Event::Answer(request.answer(generator).await?),
        Task::Stream(request) => {
            let send = |chunk| send(Event::Chunk(chunk));
            request.stream(generator, send).await?;
            Event::Streamed
        }
        Task::Route { path, body } => call_route(routes, &path, body).await?,
    })
}

async fn call_route(routes: axum::Router, path: &str, body: String) -> Result<Event, Error> {
    let request = http::Request::post(path).body(Body::from(body));
    let request = request.map_err(|_| Error::invalid("url", "is not a path"))?;
    let Ok(response) = routes.oneshot(request).await;
    let status = response.status();
    let body = to_bytes(response.into_body(), usize::MAX).await;
    let body = body.map_err(|cause| Error::new(ErrorKind::Internal, cause.to_string()))?;
    let body = String::from_utf8_lossy(&body).into_owned();
    if status == http::StatusCode::SERVICE_UNAVAILABLE {
        let error: serde_json::Value = serde_json::from_str(&body).unwrap_or_default();
        let message = error["error"]["message"].as_str().unwrap_or(&body);
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    let status = status.as_u16();
    Ok(Event::Response { status, body })
}

impl From<Error> for Event {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error.kind() {
            ErrorKind::Unavailable => Self::Gone { message },
            ErrorKind::Generation | ErrorKind::Internal => Self::Failed { message },
            _ => Self::Refused { message },
        }
    }
}
