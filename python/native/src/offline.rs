//! The router, called from Python with no HTTP in between.
//!
//! The router's threads never take the GIL, which a backend written in Python needs. They leave
//! events in an inbox, and Python takes many at a time.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyString;
use pythonize::pythonize;
use tgi_trtllm_router::RawPrompt;
use tgi_trtllm_router::serving::{Event, InProcess, Request, Task};
use tokio::task::AbortHandle;

use crate::errors::{runtime_error, user_error};
use crate::router::Router;

#[pyclass(frozen, module = "tgi_trtllm._native")]
pub(crate) struct Offline(Mutex<Option<InProcess>>);

/// Python's `Task`: the action or a route, the body, the text or ids, and `prompt_logprobs`.
type Fields<'py> = (String, String, Option<Bound<'py, PyAny>>, bool);

#[pymethods]
impl Offline {
    #[new]
    fn new(py: Python<'_>, router: &Router, watchdog_seconds: f64) -> PyResult<Self> {
        let timeout = Duration::try_from_secs_f64(watchdog_seconds).map_err(user_error)?;
        let router = InProcess::new(router.take_when_ready(py)?, timeout).map_err(runtime_error)?;
        Ok(Self(Mutex::new(Some(router))))
    }

    /// Starts the tasks. Their events reach `inbox` under their keys.
    fn submit(&self, inbox: &Inbox, tasks: Vec<(u64, Fields<'_>)>) -> PyResult<()> {
        let tasks = tasks.into_iter().map(|(key, fields)| (key, task(fields)));
        let tasks: Vec<_> = tasks.collect();
        let router = lock(&self.0);
        let router = router.as_ref();
        let router = router.ok_or_else(|| user_error("This LLM is closed. Make a new one."))?;
        for (key, task) in tasks {
            let shared = inbox.0.clone();
            // Before the task starts, because it may end at once.
            lock(&shared.state).running.insert(key, None);
            match task {
                Ok(task) => {
                    let started = router.start(task, move |event| shared.deliver(key, event));
                    if let Some(handle) = lock(&inbox.0.state).running.get_mut(&key) {
                        *handle = started;
                    }
                }
                Err(message) => shared.deliver(key, Event::Refused { message }),
            }
        }
        Ok(())
    }

    /// Tells the backend to stop, and ends every task. True if the backend had died or hung.
    fn close(&self) -> bool {
        let router = lock(&self.0).take();
        router.is_some_and(|router| router.has_failed())
    }
}

fn task((action, body, prompt, prompt_logprobs): Fields<'_>) -> Result<Task, String> {
    let request = |body| {
        Ok::<_, String>(Request {
            body,
            prompt: prompt.as_ref().map(read_prompt).transpose()?,
            prompt_logprobs,
        })
    };
    Ok(match action.as_str() {
        "answer" => Task::Answer(request(body)?),
        "stream" => Task::Stream(request(body)?),
        _ => Task::Route { path: action, body },
    })
}

fn read_prompt(prompt: &Bound<'_, PyAny>) -> Result<RawPrompt, String> {
    if prompt.is_instance_of::<PyString>() {
        let text = prompt.extract().map(RawPrompt::Text);
        return text.map_err(|_| "`prompt` is not valid Unicode: it has a lone surrogate".into());
    }
    let ids = prompt.extract().map(RawPrompt::Tokens);
    ids.map_err(|_| "`prompt` must be text, or a list of token ids: whole numbers from 0".into())
}

/// Where the events of some tasks gather. One thread reads it.
#[pyclass(frozen, module = "tgi_trtllm._native")]
#[derive(Default)]
pub(crate) struct Inbox(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// Held briefly, and never while waiting for the GIL.
    state: Mutex<State>,
    filled: Condvar,
}

#[derive(Default)]
struct State {
    events: Vec<(u64, Event)>,
    running: HashMap<u64, Option<AbortHandle>>,
    /// How many events are worth waking the reader for.
    awaited: usize,
    /// A self-pipe for event loops: it holds one byte whenever there are events.
    wake_pipe: Option<(UnixStream, UnixStream)>,
}

impl Shared {
    fn deliver(&self, key: u64, event: Event) {
        let mut state = lock(&self.state);
        let wanted = match event {
            Event::Chunk(_) => state.running.contains_key(&key),
            _ => state.running.remove(&key).is_some(),
        };
        if !wanted {
            return;
        }
        state.events.push((key, event));
        let count = state.events.len();
        if let (1, Some((_, writer))) = (count, &mut state.wake_pipe) {
            let _ = writer.write(&[0]);
        }
        if count == state.awaited {
            self.filled.notify_one();
        }
    }
}

#[pymethods]
impl Inbox {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Every event so far, once there are `count` or `seconds` have passed.
    fn take<'py>(
        &self,
        py: Python<'py>,
        count: usize,
        seconds: f64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let timeout = Duration::try_from_secs_f64(seconds).map_err(runtime_error)?;
        if !timeout.is_zero() {
            py.detach(|| {
                let mut state = lock(&self.0.state);
                state.awaited = count;
                let too_few = |state: &mut State| state.events.len() < count;
                drop(self.0.filled.wait_timeout_while(state, timeout, too_few));
            });
        }
        let mut state = lock(&self.0.state);
        if let Some((reader, _)) = &mut state.wake_pipe {
            let _ = reader.read(&mut [0]);
        }
        let events = std::mem::take(&mut state.events);
        drop(state);
        Ok(pythonize(py, &events)?)
    }

    /// For an event loop: readable whenever there are events. Call it before the first task.
    fn fileno(&self) -> PyResult<RawFd> {
        let mut state = lock(&self.0.state);
        let wake_pipe = state.wake_pipe.take().map_or_else(UnixStream::pair, Ok)?;
        let (reader, _) = state.wake_pipe.insert(wake_pipe);
        reader.set_nonblocking(true)?;
        Ok(reader.as_raw_fd())
    }

    /// Cancels those of the tasks that still run.
    fn cancel(&self, keys: Vec<u64>) {
        for key in keys {
            let handle = lock(&self.0.state).running.remove(&key);
            handle.flatten().inspect(AbortHandle::abort);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
