//! Rust's errors as Python's.

use std::fmt::Display;

use pyo3::exceptions::PyRuntimeError;
use pyo3::{PyErr, PyResult, Python};

pyo3::import_exception!(tgi_trtllm._errors, UserError);

pub(crate) fn user_error(error: impl Display) -> PyErr {
    UserError::new_err(error.to_string())
}

pub(crate) fn runtime_error(error: impl Display) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}

/// Calls into Python from one of the router's threads. The error is text for the client.
pub(crate) fn call_python<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, String> {
    let result = Python::try_attach(|py| {
        call(py).map_err(|error| match error.is_instance_of::<UserError>(py) {
            true => error.value(py).to_string(),
            false => error.to_string(),
        })
    });
    result.ok_or("the server is shutting down")?
}
