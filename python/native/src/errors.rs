//! Rust's errors as Python's.

use std::fmt::Display;

use pyo3::PyErr;
use pyo3::exceptions::PyRuntimeError;

pyo3::import_exception!(tgi_trtllm._errors, UserError);

pub(crate) fn user_error(error: impl Display) -> PyErr {
    UserError::new_err(error.to_string())
}

pub(crate) fn runtime_error(error: impl Display) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}
