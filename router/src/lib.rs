//! Everything between a client and a backend's token ids.
//!
//! ```text
//! API -> Prompt -> validation -> bridge -> backend
//! API <- Generation (text, stops, finish reason) <- bridge <- token ids
//! ```

mod adapters;
mod admission;
mod api;
mod config;
mod error;
mod fetch;
mod flags;
mod generation;
mod generator;
mod images;
mod json_values;
mod model;
mod prompt;
mod request;
pub mod serving;
mod stop_strings;
mod telemetry;
#[cfg(test)]
mod tests;
mod tls;
mod tokenizer;
mod validation;
mod workers;

pub use adapters::FetchAdapter;
pub use config::{AdapterConfig, AdapterSource, Config, ImageConfig, RequestLimits};
pub use error::{Error, ErrorKind, FieldNames};
pub use generation::{Answer, Call, Choice, End, Finish, Generation, Prefill, Step, Token, Usage};
pub use generator::Generator;
pub use model::Model;
pub use prompt::{Input, Logprobs, Options, Prompt, RawPrompt, Side};
pub use telemetry::{init_logging, log};
pub use tokenizer::Tokenizer;
