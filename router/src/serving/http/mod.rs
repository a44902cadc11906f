//! What stands between a socket and the APIs' routes.
//!
//! ```text
//! listener -> connection -> request id -> CORS -> probes
//!                                              -> API key -> readiness -> body -> API
//! ```

mod access;
mod body;
mod connection;
mod listener;
mod middleware;
mod probes;
mod state;

pub(super) use listener::listen;
pub(super) use middleware::Middleware;
pub(super) use state::{AppState, Phase};
