//! The operator's options for the HTTP server, named as their flags.

use std::time::Duration;

use crate::flags::flags;

const NETWORK: &str = "Network";
const TIMEOUTS: &str = "Time-outs, in seconds";
const TELEMETRY: &str = "Telemetry";

flags! {
    /// Not `Debug`, since it holds the API key.
    #[derive(Clone)]
    pub struct ServerConfig {
        /// The address to listen on; `0.0.0.0`, the image's default, is every interface.
        /// `HOSTNAME` counts only when it is an IP address.
        #[flag(section = NETWORK, metavar = "ADDRESS", aliases = ["--host"], reads_variable = false)]
        pub hostname: String = "127.0.0.1".into(),
        /// 0 takes any free port.
        #[flag(section = NETWORK, aliases = ["-p"], minimum = 0, maximum = u16::MAX)]
        pub port: u16 = 3000,
        /// The bearer token that clients must send.
        #[flag(
            section = NETWORK,
            metavar = "KEY",
            aliases = ["--auth-token"],
            other_variables = ["AUTH_TOKEN", "VLLM_API_KEY"],
        )]
        pub api_key: Option<String> = None,
        /// An origin, or `*`. Repeat the flag, or separate origins with commas.
        #[flag(section = NETWORK, metavar = "ORIGIN")]
        pub cors_allow_origin: Vec<String> = Vec::new(),

        /// The largest request body, in bytes.
        #[flag(section = "Limits", metavar = "BYTES")]
        pub payload_limit: usize = 16 << 20,
        /// Memory for what `/v1/responses` stores, in bytes. 0 stores nothing.
        #[flag(section = "Limits", metavar = "BYTES", minimum = 0)]
        pub response_store_size: usize = 256 << 20,

        /// For running requests after SIGTERM.
        #[flag(section = TIMEOUTS, aliases = ["-g"], minimum = 0)]
        pub graceful_termination_timeout: Duration = Duration::from_secs(90),
        // Load balancers keep idle connections for 60 s, and must be the ones to close them.
        /// For a client that stays idle, or stops sending or reading.
        #[flag(section = TIMEOUTS)]
        pub client_timeout: Duration = Duration::from_secs(75),
        /// For a backend that has work and finishes no step. 0 is off.
        #[flag(section = TIMEOUTS, minimum = 0)]
        pub watchdog_timeout: Duration = Duration::from_secs(60),

        /// Serve `/metrics` on this port too.
        #[flag(section = TELEMETRY, minimum = 0, maximum = u16::MAX)]
        pub prometheus_port: Option<u16> = None,
        /// Send traces to this collector.
        #[flag(section = TELEMETRY, metavar = "URL")]
        pub otlp_endpoint: Option<String> = None,
        /// The service's name in traces.
        #[flag(section = TELEMETRY, metavar = "NAME", other_variables = ["OTEL_SERVICE_NAME"])]
        pub otlp_service_name: String = "text-generation-inference.router".into(),
    }
}

/// A mistake in the options or the machine. The message names the cause and how to fix it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SetupError(pub(super) String);

impl SetupError {
    pub(super) fn of(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }
}
