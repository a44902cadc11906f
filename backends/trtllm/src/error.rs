//! Why the backend could not start, or died.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The adapter, or a library that it needs, is missing or does not fit.
    #[error("{0}")]
    Load(String),
    #[error("{0}")]
    Executor(String),
}
