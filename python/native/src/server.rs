//! The HTTP server. It is the only part of the extension that touches signals.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use pythonize::pythonize;
use tgi_trtllm_router::{FetchAdapter, RequestLimits, serving};

use crate::errors::{call_python, runtime_error, user_error};
use crate::router::{Router, options};

#[pyclass(frozen, module = "tgi_trtllm._native")]
pub(crate) struct Server(serving::Server);

#[pymethods]
impl Server {
    #[new]
    fn new(config: &Bound<'_, PyDict>) -> PyResult<Self> {
        let py = config.py();
        let config = options(config)?;
        // While loading there is nothing to drain, but Python's clean-up should run. And a
        // container's first process ignores any signal that it has no handler for.
        set_python_handlers(py, "default_int_handler")?;
        let server = py.detach(|| serving::Server::bind(config));
        server.map(Self).map_err(user_error)
    }

    #[getter]
    fn port(&self) -> u16 {
        self.0.port()
    }

    fn serve(
        &self,
        py: Python<'_>,
        router: &Router,
        fetch_adapter: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        let fetch_adapter = fetch_adapter.map(|fetch| -> FetchAdapter {
            Arc::new(move |source| call_python(|py| fetch.call1(py, (source,))?.extract(py)))
        });
        let router = router.take_when_ready(py)?;
        // The server's handlers would call Python's as well, and leave a KeyboardInterrupt pending.
        set_python_handlers(py, "SIG_DFL")?;
        py.detach(|| self.0.serve(router, fetch_adapter))
            .map_err(runtime_error)
    }
}

#[pyfunction]
pub(crate) fn flags(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let flags = PyDict::new(py);
    let server = serving::ServerConfig::flags();
    flags.set_item("ServerConfig", pythonize(py, &server)?)?;
    flags.set_item("RequestLimits", pythonize(py, &RequestLimits::flags())?)?;
    Ok(flags)
}

fn set_python_handlers(py: Python<'_>, handler: &str) -> PyResult<()> {
    let signal = py.import("signal")?;
    for name in ["SIGINT", "SIGTERM"] {
        signal.call_method1("signal", (signal.getattr(name)?, signal.getattr(handler)?))?;
    }
    Ok(())
}
