//! TensorRT-LLM's Executor, for `tgi_trtllm._backends.executor`. No method holds the GIL while it
//! waits. A library that cannot be loaded raises `OSError`, and any other failure `RuntimeError`.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::exceptions::{PyOSError, PyRuntimeError};
use pyo3::prelude::*;
use pythonize::depythonize;
use tgi_trtllm_bridge::{AdapterId, Ready};
use tgi_trtllm_executor::{self as trtllm, Alarm, Error, Loras};

use crate::port::{AdapterHooks, Port, grammar_check};

#[pyclass(frozen, module = "tgi_trtllm._native")]
pub(crate) struct Executor {
    /// Until `serve` or `close` takes it.
    loaded: Mutex<Option<trtllm::Executor>>,
    alarm: Alarm,
    loras: Loras,
    /// The size of the cache that the warm-up found.
    #[pyo3(get)]
    kv_tokens: u64,
}

#[pymethods]
impl Executor {
    /// Loads the engine, and on the leader runs a first request.
    #[new]
    fn new(adapter: PathBuf, config: &Bound<'_, PyAny>, leader: bool) -> PyResult<Self> {
        let py = config.py();
        let config = depythonize(config)?;
        py.detach(|| {
            let mut executor = trtllm::Executor::load(&adapter, config)?;
            Ok(Self {
                kv_tokens: if leader { executor.warm_up()? } else { 0 },
                alarm: executor.alarm(),
                loras: executor.loras(),
                loaded: Mutex::new(Some(executor)),
            })
        })
        .map_err(to_python)
    }

    /// Serves the port until the router shuts it down.
    fn serve(
        &self,
        port: &Port,
        limits: &Bound<'_, PyAny>,
        capabilities: &Bound<'_, PyAny>,
        check_grammar: Option<Py<PyAny>>,
        adapter_hooks: Option<AdapterHooks>,
    ) -> PyResult<()> {
        let ready = Ready {
            limits: depythonize(limits)?,
            capabilities: depythonize(capabilities)?,
            grammar_check: check_grammar.map(grammar_check),
            adapter_loader: adapter_hooks.map(|hooks| Arc::new(hooks) as _),
            image_loader: None,
        };
        let port = port.take()?;
        let closed = || PyRuntimeError::new_err("this Executor is closed");
        let executor = self.take().ok_or_else(closed)?;
        let served = limits.py().detach(|| executor.serve(port, ready));
        served.map_err(to_python)
    }

    fn load_lora(
        &self,
        py: Python<'_>,
        id: AdapterId,
        rows: Vec<i32>,
        weights: &[u8],
        bfloat16: bool,
    ) -> PyResult<()> {
        py.detach(|| self.loras.load(id, &rows, weights, bfloat16))
            .map_err(to_python)
    }

    fn unload_lora(&self, py: Python<'_>, id: AdapterId) -> PyResult<()> {
        py.detach(|| self.loras.unload(id)).map_err(to_python)
    }

    /// Makes `serve` fail every request with this reason. For any thread.
    fn fail(&self, reason: &str) {
        self.alarm.raise(reason);
    }

    /// Shuts down an Executor that is not serving. Another rank works in here until the leader ends.
    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.take()));
    }
}

impl Executor {
    fn take(&self) -> Option<trtllm::Executor> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        loaded.take()
    }
}

fn to_python(error: Error) -> PyErr {
    match error {
        Error::Load(reason) => PyOSError::new_err(reason),
        Error::Executor(reason) => PyRuntimeError::new_err(reason),
    }
}
