//! The HTTP server's life: bind, serve, and end by a signal or by the backend's death.

use std::net::SocketAddr;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::exit::{exit_within, first_signal};
use super::http::{AppState, Middleware, Phase, listen};
use super::{Loading, ServerConfig, SetupError, watchdog};
use crate::telemetry::{Telemetry, Traces};
use crate::{FetchAdapter, Generator, api};

/// One thread streams several GPUs' worth of tokens; the rest are for parsing bursts of requests.
const MOST_THREADS: usize = 8;
const MOST_THREADS_FOR_LARGE_REQUESTS: usize = 2;
/// How long the process may take to leave once there is nothing more to serve.
const EXIT_TIME: Duration = Duration::from_secs(6);
/// How long the errors of requests that were cut short get to reach their clients.
const ERROR_DELIVERY_TIME: Duration = Duration::from_secs(1);

/// Listens from the start, so that a taken port fails before a model is fetched, and liveness
/// probes are answered while it loads.
pub struct Server {
    app: Arc<AppState>,
    middleware: Arc<Middleware>,
    address: SocketAddr,
    config: ServerConfig,
    runtime: Runtime,
    _large_requests: Runtime,
}

/// Why the server had to stop.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Failure(String);

impl Server {
    pub fn bind(config: ServerConfig) -> Result<Self, SetupError> {
        let runtime = start_threads("router", MOST_THREADS)?;
        let large_requests = start_threads("large-requests", MOST_THREADS_FOR_LARGE_REQUESTS)?;
        let entered = runtime.enter();
        let traces = config.otlp_endpoint.as_deref();
        let traces = traces.map(|endpoint| Traces::export_to(endpoint, &config.otlp_service_name));
        let telemetry = Telemetry::new(traces.transpose().map_err(SetupError)?);
        let app = AppState::new(telemetry);
        let middleware = Middleware::new(&config, app.clone(), large_requests.handle().clone())?;
        let address = listen(&app, &middleware, &config)?;
        drop(entered);
        Ok(Self {
            app,
            middleware,
            address,
            config,
            runtime,
            _large_requests: large_requests,
        })
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }

    /// Serves until a signal has drained the server or the backend dies. Either way the backend
    /// has been told to stop, and the process is ended by force if it does not leave by itself.
    ///
    /// With `fetch_adapter`, clients may load and unload adapters.
    pub fn serve(
        &self,
        router: Loading,
        fetch_adapter: Option<FetchAdapter>,
    ) -> Result<(), Failure> {
        let telemetry = self.app.telemetry();
        let generator = router.run(self.runtime.handle(), telemetry.clone());
        let generator = generator.ok_or_else(|| Failure("the backend is not ready".into()))?;
        let result = self.runtime.block_on(self.run(&generator, fetch_adapter));
        generator.client().shut_down();
        if let Some(traces) = telemetry.traces() {
            traces.shut_down();
        }
        result
    }

    async fn run(
        &self,
        generator: &Generator,
        fetch_adapter: Option<FetchAdapter>,
    ) -> Result<(), Failure> {
        let signal = first_signal().map_err(|error| Failure(error.to_string()))?;
        let client = generator.client().clone();
        tokio::spawn(watchdog::watch(client, self.config.watchdog_timeout));
        let routes = api::routes(
            generator.clone(),
            self.config.response_store_size,
            fetch_adapter,
        );
        let routes = self.middleware.wrap(routes);
        self.app.open(generator.clone(), routes);
        let limit = generator.admission().limit();
        tracing::info!(
            "Ready at http://{}, for {limit} requests at once",
            self.address
        );
        let drained = async {
            let _ = signal.await;
            self.drain(generator).await;
        };
        tokio::select! {
            biased;
            reason = generator.client().status().failed() => Err(self.fail(generator, reason).await),
            () = drained => {
                exit_within(EXIT_TIME, 0);
                tracing::info!("Stopped");
                Ok(())
            }
        }
    }

    async fn drain(&self, generator: &Generator) {
        let grace = self.config.graceful_termination_timeout;
        let deadline = Instant::now() + grace;
        generator.admission().close();
        self.app.enter(Phase::Draining);
        tracing::info!(
            "Shutting down: {} running requests have {} s to finish. A second signal ends them now",
            generator.admission().admitted(),
            grace.as_secs_f64(),
        );
        let finished = async {
            while generator.admission().admitted() > 0 {
                sleep(Duration::from_millis(20)).await;
            }
            self.app.close().await;
        };
        if timeout_at(deadline, finished).await.is_err() {
            let cut = generator.admission().admitted();
            if cut > 0 {
                tracing::warn!("--graceful-termination-timeout has passed: ending {cut} requests");
            }
            generator.client().shut_down();
            let _ = timeout(ERROR_DELIVERY_TIME, self.app.close()).await;
        }
    }

    /// The bridge has already ended every request with an error.
    async fn fail(&self, generator: &Generator, reason: &str) -> Failure {
        exit_within(EXIT_TIME, 1);
        generator.admission().close();
        self.app.enter(Phase::Draining);
        tracing::error!("The backend failed, so the server is exiting: {reason}");
        // Meanwhile probes and new requests are told why, instead of finding a closed port.
        sleep(ERROR_DELIVERY_TIME).await;
        let _ = timeout(ERROR_DELIVERY_TIME, self.app.close()).await;
        Failure(reason.into())
    }
}

fn start_threads(name: &str, most: usize) -> Result<Runtime, SetupError> {
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.min(most))
        .thread_name(name)
        .enable_all()
        .build()
        .map_err(|error| SetupError(format!("Cannot start the server's threads: {error}")))
}
