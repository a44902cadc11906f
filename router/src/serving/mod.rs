//! Runs the router, as an HTTP server or in process: start-up, health and shutdown.

mod config;
mod exit;
mod http;
mod in_process;
mod loading;
mod server;
mod watchdog;

pub use config::{ServerConfig, SetupError};
pub use in_process::{Event, InProcess, Request, Task};
pub use loading::Loading;
pub use server::{Failure, Server};
