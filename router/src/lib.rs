//! Everything between a client and a backend's token ids.
//!
//! ```text
//! dialect -> Prompt -> validation -> bridge -> backend
//! dialect <- Generation (text, stops, finish reason) <- bridge <- token ids
//! ```

mod config;
mod error;

pub use config::{Config, RequestLimits, SamplingDefaults};
pub use error::{Error, ErrorKind, FieldNames};
