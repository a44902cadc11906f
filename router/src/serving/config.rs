//! The operator's options for the HTTP server, named as their flags.

use std::time::Duration;

use serde::{Deserialize, Deserializer};

/// Not `Debug`, since it holds the API key.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServerConfig {
    pub hostname: String,
    /// 0 takes a free port.
    pub port: u16,
    /// A second port that serves only `/metrics`.
    pub prometheus_port: Option<u16>,
    pub api_key: Option<String>,
    pub cors_allow_origin: Vec<String>,
    /// The largest request body, in bytes.
    pub payload_limit: usize,
    /// How long running requests may go on after SIGTERM.
    #[serde(deserialize_with = "seconds")]
    pub graceful_termination_timeout: Duration,
    /// How long the backend may have work and finish no step. Zero turns the watchdog off.
    #[serde(deserialize_with = "seconds")]
    pub watchdog_timeout: Duration,
    /// How long a client may stay idle, take over a request, or leave a response unread.
    #[serde(deserialize_with = "seconds")]
    pub client_timeout: Duration,
    pub otlp_endpoint: Option<String>,
    pub otlp_service_name: String,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            hostname: "127.0.0.1".into(),
            port: 3000,
            prometheus_port: None,
            api_key: None,
            cors_allow_origin: Vec::new(),
            payload_limit: 16 << 20,
            graceful_termination_timeout: Duration::from_secs(90),
            watchdog_timeout: Duration::from_secs(60),
            // Load balancers keep idle connections for 60 s, and must be the ones to close them.
            client_timeout: Duration::from_secs(75),
            otlp_endpoint: None,
            otlp_service_name: "text-generation-inference.router".into(),
        }
    }
}

fn seconds<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    // A longer time is as good as for ever, and would overflow a deadline.
    const YEAR: f64 = 365.0 * 86_400.0;
    let seconds = f64::deserialize(deserializer)?;
    Duration::try_from_secs_f64(seconds.min(YEAR))
        .map_err(|_| serde::de::Error::custom("a timeout must be 0 or more seconds"))
}

/// A mistake in the options or the machine. The message names the cause and how to fix it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SetupError(pub(super) String);
