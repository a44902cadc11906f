//! Everything between a client and a backend's token ids.
//!
//! ```text
//! dialect -> Prompt -> validation -> bridge -> backend
//! dialect <- Generation (text, stops, finish reason) <- bridge <- token ids
//! ```

mod config;
mod dialects;
mod error;
mod generation;
mod generator;
mod model;
mod prompt;
pub mod serving;
#[cfg(test)]
mod tests;
mod tokenizer;
mod validation;
mod workers;

pub use config::{Config, RequestLimits, SamplingDefaults};
pub use error::{Error, ErrorKind, FieldNames};
pub use generation::{Answer, Call, Choice, End, Finish, Generation, Prefill, Step, Token, Usage};
pub use generator::Generator;
pub use model::Model;
pub use prompt::{Input, Logprobs, Options, Prompt, SamplingOptions, Source};
pub use tokenizer::Tokenizer;
