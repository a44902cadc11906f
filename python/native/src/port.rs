//! The backend's end of the bridge, for backends that Python starts.
//! `tgi_trtllm._backends.link` wraps it in typed messages.

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pythonize::{depythonize, pythonize};
use tgi_trtllm_bridge::{
    self as bridge, Adapter, AdapterId, AdapterLoader, Command, End, GrammarCheck, Inbox, Outbox,
    Prefill, Ready, RequestId, Token, TokenId, Update,
};

use crate::errors::call_python;
use crate::images::{ImageHooks, image_fields};

/// A bridge whose backend is still loading.
#[pyclass(frozen, module = "tgi_trtllm._native")]
pub(crate) struct Port {
    start: bridge::Start,
    unopened: Mutex<Option<bridge::Port>>,
}

impl Port {
    pub(crate) fn new(port: bridge::Port) -> Self {
        Self {
            start: port.start().clone(),
            unopened: Mutex::new(Some(port)),
        }
    }

    /// Gives the bridge to the one backend that will serve it.
    pub(crate) fn take(&self) -> PyResult<bridge::Port> {
        let mut port = self.unopened.lock().unwrap_or_else(PoisonError::into_inner);
        port.take()
            .ok_or_else(|| PyRuntimeError::new_err("this port already has a backend"))
    }
}

#[pymethods]
impl Port {
    #[getter]
    fn tokenizer_json(&self) -> &str {
        &self.start.tokenizer_json
    }

    #[getter]
    fn eos_token_ids(&self) -> Vec<TokenId> {
        self.start.eos_token_ids.clone()
    }

    #[getter]
    fn image_limits<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &self.start.image_limits)?)
    }

    /// Reports why the backend could not start. Does nothing once it has.
    fn fail(&self, reason: &str) {
        if let Ok(port) = self.take() {
            port.fail(reason);
        }
    }

    fn open(
        &self,
        limits: &Bound<'_, PyAny>,
        capabilities: &Bound<'_, PyAny>,
        check_grammar: Option<Py<PyAny>>,
        adapter_hooks: Option<AdapterHooks>,
        image_hooks: Option<ImageHooks>,
    ) -> PyResult<Channel> {
        let ready = Ready {
            limits: depythonize(limits)?,
            capabilities: depythonize(capabilities)?,
            grammar_check: check_grammar.map(grammar_check),
            adapter_loader: adapter_hooks.map(|hooks| Arc::new(hooks) as _),
            image_loader: image_hooks.map(|hooks| Arc::new(hooks) as _),
        };
        let (inbox, outbox) = self.take()?.open(ready);
        Ok(Channel { inbox, outbox })
    }
}

/// Wraps a Python function that takes a grammar as a dict. It returns the grammar's fault, one to
/// submit in its place, or `None`.
pub(crate) fn grammar_check(check: Py<PyAny>) -> GrammarCheck {
    Arc::new(move |grammar| {
        call_python(|py| {
            let verdict = check.bind(py).call1((pythonize(py, grammar)?,))?;
            Ok(match verdict.extract::<Option<String>>() {
                Ok(fault) => fault.map_or_else(|| Ok(grammar.clone()), Err),
                Err(_) => Ok(depythonize(&verdict)?),
            })
        })?
    })
}

/// Two Python functions: one loads an adapter, given as a dict, and the other unloads an id.
#[derive(FromPyObject)]
pub(crate) struct AdapterHooks(Py<PyAny>, Py<PyAny>);

impl AdapterLoader for AdapterHooks {
    fn load(&self, adapter: &Adapter) -> Result<(), String> {
        call_python(|py| self.0.call1(py, (pythonize(py, adapter)?,)).map(drop))
    }

    fn unload(&self, id: AdapterId) -> Result<(), String> {
        call_python(|py| self.1.call1(py, (id,)).map(drop))
    }
}

/// An open bridge.
#[pyclass(frozen, module = "tgi_trtllm._native")]
pub(crate) struct Channel {
    inbox: Inbox,
    outbox: Outbox,
}

/// A request's id and its fields, or `None` in their place for a cancel.
type CommandFields<'py> = (RequestId, Option<Bound<'py, PyAny>>);

#[pymethods]
impl Channel {
    /// Every command that has come, in order; with `wait`, at least one. `None` means shut down.
    fn receive<'py>(
        &self,
        py: Python<'py>,
        wait: bool,
    ) -> PyResult<Option<Vec<CommandFields<'py>>>> {
        let first = wait.then(|| py.detach(|| self.inbox.receive()));
        let rest = std::iter::from_fn(|| self.inbox.try_receive());
        let mut commands = Vec::new();
        for command in first.into_iter().chain(rest) {
            commands.push(match command {
                Command::Submit(id, request) => {
                    let fields = pythonize(py, &request)?;
                    if !request.images.is_empty() {
                        fields.set_item("images", image_fields(&request.images))?;
                    }
                    (id, Some(fields))
                }
                Command::Cancel(id) => (id, None),
                Command::Shutdown => return Ok(None),
            });
        }
        Ok(Some(commands))
    }

    /// Sends one step: three columns for the requests that just got one more token, then the
    /// requests that have more to say.
    fn send(
        &self,
        ids: Vec<RequestId>,
        tokens: Vec<TokenId>,
        logprobs: Vec<f32>,
        updates: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let mut step = Vec::with_capacity(ids.len() + updates.len());
        for ((id, token), logprob) in ids.into_iter().zip(tokens).zip(logprobs) {
            step.push(Update {
                id,
                tokens: [Token::new(token, Some(logprob))].into(),
                ..Update::default()
            });
        }
        for update in updates {
            step.push(read_update(&update)?);
        }
        self.outbox.send(step);
        Ok(())
    }

    fn report(&self, stats: &Bound<'_, PyAny>) -> PyResult<()> {
        self.outbox.report(&depythonize(stats)?);
        Ok(())
    }

    fn fail(&self, reason: &str) {
        self.outbox.fail(reason);
    }
}

/// Reads an attribute of one of `tgi_trtllm._contract`'s messages.
macro_rules! field {
    ($message:ident.$name:ident) => {
        $message.getattr(intern!($message.py(), stringify!($name)))?
    };
}

fn read_update(update: &Bound<'_, PyAny>) -> PyResult<Update> {
    let end = match field!(update.end).extract::<Option<String>>()?.as_deref() {
        None => None,
        Some("stop_token") => Some(End::StopToken),
        Some("length") => Some(End::Length),
        Some("failed") => Some(End::Failed(
            field!(update.error).extract::<String>()?.into(),
        )),
        Some(other) => return Err(PyValueError::new_err(format!("unknown end {other:?}"))),
    };
    let prefill = Some(field!(update.prefill)).filter(|prefill| !prefill.is_none());
    Ok(Update {
        id: field!(update.id).extract()?,
        tokens: read_tokens(&field!(update.tokens))?,
        prefill: prefill.as_ref().map(read_prefill).transpose()?,
        drafted: field!(update.drafted).extract()?,
        accepted: field!(update.accepted).extract()?,
        end,
    })
}

fn read_prefill(prefill: &Bound<'_, PyAny>) -> PyResult<Box<Prefill>> {
    Ok(Box::new(Prefill {
        cached_tokens: field!(prefill.cached_tokens).extract()?,
        queued_seconds: field!(prefill.queued_seconds).extract()?,
        logprobs: read_tokens(&field!(prefill.logprobs))?,
    }))
}

fn read_tokens<T: FromIterator<Token>>(tokens: &Bound<'_, PyAny>) -> PyResult<T> {
    let read = |token: PyResult<Bound<'_, PyAny>>| {
        let (id, logprob, top) = token?.extract()?;
        Ok(Token { id, logprob, top })
    };
    tokens.try_iter()?.map(read).collect()
}

/// Serves the port with the synthetic backend, without the GIL, until it is shut down.
#[pyfunction]
#[pyo3(signature = (port, options, image_hooks=None))]
pub(crate) fn run_synthetic(
    port: &Port,
    options: &Bound<'_, PyAny>,
    image_hooks: Option<ImageHooks>,
) -> PyResult<()> {
    let py = options.py();
    let options = depythonize(options)?;
    let port = port.take()?;
    let image_loader = image_hooks.map(|hooks| Arc::new(hooks) as _);
    py.detach(|| bridge::synthetic::run(port, options, image_loader));
    Ok(())
}
