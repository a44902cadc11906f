//! The log that Rust and Python share.

use pyo3::prelude::*;
use tgi_trtllm_router as router;

use crate::errors::user_error;

#[pyfunction]
pub(crate) fn init_logging(json: bool, level: Option<&str>) -> PyResult<()> {
    router::init_logging(json, level).map_err(user_error)
}

#[pyfunction]
pub(crate) fn log(level: u32, logger: &str, message: &Bound<'_, pyo3::types::PyString>) {
    // A path that is not UTF-8 reaches Python with lone surrogates.
    router::log(level, logger, &message.to_string_lossy());
}
