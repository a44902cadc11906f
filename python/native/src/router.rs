//! A router as Python holds it, whether a server or an in-process caller will run it.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use pythonize::{depythonize, pythonize};
use serde::de::DeserializeOwned;
use tgi_trtllm_bridge::SamplingOptions;
use tgi_trtllm_router::serving::Loading;

use crate::errors::{runtime_error, user_error};
use crate::port::Port;

/// How long Ctrl-C may go unnoticed while the backend loads.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);
const GONE: &str = "this router is closed or already being served";

#[pyclass(frozen, module = "tgi_trtllm._native")]
pub(crate) struct Router {
    #[pyo3(get)]
    port: Py<Port>,
    /// Locked only without the GIL.
    loading: Mutex<Option<Loading>>,
}

#[pymethods]
impl Router {
    #[new]
    fn new(config: &Bound<'_, PyDict>) -> PyResult<Self> {
        const LIMIT: &str = "max_concurrent_requests";
        let (py, config) = (config.py(), config.copy()?);
        let limit = config.call_method1("pop", (LIMIT, py.None()))?;
        let limit = depythonize(&limit)
            .map_err(|_| user_error("--max-concurrent-requests must be from 1 to 4294967295."))?;
        let config = options(&config)?;
        let (loading, port) = py
            .detach(|| Loading::new(config, limit))
            .map_err(user_error)?;
        Ok(Self {
            port: Py::new(py, Port::new(port))?,
            loading: Mutex::new(Some(loading)),
        })
    }

    pub(crate) fn wait<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        loop {
            let waited = py.detach(|| Some(self.lock().as_mut()?.wait(SIGNAL_CHECK)));
            match waited
                .ok_or_else(|| runtime_error(GONE))?
                .map_err(runtime_error)?
            {
                Some(limits) => return Ok(pythonize(py, &limits)?),
                None => py.check_signals()?,
            }
        }
    }

    /// The backend reads a router that has gone as an order to shut down.
    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.lock().take()));
    }
}

impl Router {
    /// Waits for the backend, and gives the router to the one caller that will run it.
    pub(crate) fn take_when_ready(&self, py: Python<'_>) -> PyResult<Loading> {
        self.wait(py)?;
        py.detach(|| self.lock().take())
            .ok_or_else(|| runtime_error(GONE))
    }

    fn lock(&self) -> MutexGuard<'_, Option<Loading>> {
        self.loading.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The keys of `generation_config.json` that a router takes as `sampling_defaults`.
#[pyfunction]
pub(crate) fn sampling_default_names() -> Vec<&'static str> {
    SamplingOptions::model_default_names().collect()
}

/// Reads a dict of options, in which `None` means the default.
pub(crate) fn options<T: DeserializeOwned>(all: &Bound<'_, PyDict>) -> PyResult<T> {
    let given = PyDict::new(all.py());
    for (name, value) in all.iter().filter(|(_, value)| !value.is_none()) {
        given.set_item(name, value)?;
    }
    depythonize(&given).map_err(|error| user_error(format!("Invalid option: {error}")))
}
