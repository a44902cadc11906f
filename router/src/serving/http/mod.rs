//! What stands between a socket and the dialects' routes.
//!
//! ```text
//! listener -> connection -> request id -> CORS -> probes
//!                                              -> API key -> readiness -> body -> dialect
//! ```

mod access;
mod body;
mod connection;
mod listener;
mod probes;
mod site;

pub(super) use listener::listen;
pub(super) use site::{Phase, Site};
