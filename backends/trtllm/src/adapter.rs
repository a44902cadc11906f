//! Loads the C++ adapter, and puts its rules about threads and lifetimes into types.

use std::ffi::CStr;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use smallvec::SmallVec;
use tgi_trtllm_bridge::{AdapterId, RequestId, Token};

use crate::abi::{self, Finish};
use crate::{Config, Error};

/// The Executor's own name for a request, which only a cancel needs.
pub(crate) type ExecutorId = u64;

/// One response. Each crosses from one core to another, so it is kept small.
#[derive(Default)]
pub(crate) struct Output {
    pub(crate) id: RequestId,
    pub(crate) tokens: SmallVec<[Token; 1]>,
    pub(crate) prompt: Box<[abi::Score]>,
    pub(crate) progress: abi::Progress,
    pub(crate) finish: Finish,
    pub(crate) error: Box<str>,
}

/// All that the Executor has produced since the last one.
pub(crate) struct Step {
    pub(crate) outputs: Vec<Output>,
    pub(crate) stats: abi::Stats,
}

/// The Executor. It shuts down when both halves are dropped, and waits for its requests to end.
struct Shared {
    handle: abi::Handle,
    load_lora: abi::LoadLora,
    unload_lora: abi::UnloadLora,
    enqueue: abi::Enqueue,
    cancel: abi::Cancel,
    wait: abi::Await,
    destroy: abi::Destroy,
}

// SAFETY: the Executor belongs to no thread.
unsafe impl Send for Shared {}
// SAFETY: the two halves may run side by side, and `&mut self` keeps each to one call at a time.
// The adapter locks what `Loras` touches.
unsafe impl Sync for Shared {}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and nothing else can reach it any more.
        if let Err(error) = check(unsafe { (self.destroy)(self.handle) }) {
            tracing::error!("TensorRT-LLM failed to shut down: {error}");
        }
    }
}

pub(crate) struct Requests(Arc<Shared>);
pub(crate) struct Responses(Arc<Shared>);

/// The Executor's LoRA adapters, for any thread. It does not keep the Executor running.
pub struct Loras(Weak<Shared>);

pub(crate) fn load(path: &Path, config: &Config) -> Result<(Requests, Responses), Error> {
    // SAFETY: the library is our adapter, whose initialisers and TensorRT-LLM's ask nothing of us.
    let library =
        unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }.map_err(unloadable)?;
    // Never unloaded: CUDA and MPI leave threads and exit handlers behind.
    let library = std::mem::ManuallyDrop::new(library);
    // SAFETY: every version of the interface has this function, with this type.
    let version = unsafe { symbol::<abi::AbiVersion>(&library, "tgi_abi_version")?() };
    if version != abi::VERSION {
        return Err(Error::Load(format!(
            "{} has version {version} of the adapter's interface, but this server needs version {}",
            path.display(),
            abi::VERSION
        )));
    }
    // SAFETY: at this version the functions have the types in `abi`.
    let (create, enqueue, cancel, wait, destroy) = unsafe {
        (
            symbol(&library, "tgi_create")?,
            symbol(&library, "tgi_enqueue")?,
            symbol(&library, "tgi_cancel")?,
            symbol(&library, "tgi_await")?,
            symbol(&library, "tgi_destroy")?,
        )
    };
    // SAFETY: as above.
    let (load_lora, unload_lora) = unsafe {
        (
            symbol(&library, "tgi_load_lora")?,
            symbol(&library, "tgi_unload_lora")?,
        )
    };
    let shared = Arc::new(Shared {
        handle: start(create, config)?,
        load_lora,
        unload_lora,
        enqueue,
        cancel,
        wait,
        destroy,
    });
    Ok((Requests(shared.clone()), Responses(shared)))
}

/// # Safety
/// `T` must be the type of the function.
unsafe fn symbol<T: Copy>(library: &Library, name: &str) -> Result<T, Error> {
    // SAFETY: the caller vouches for the type, and the library stays loaded.
    Ok(*unsafe { library.get::<T>(name) }.map_err(unloadable)?)
}

fn unloadable(error: libloading::Error) -> Error {
    // The source holds the dynamic linker's own words, which name the missing file or symbol.
    let source = std::error::Error::source(&error);
    Error::Load(source.map_or_else(|| error.to_string(), ToString::to_string))
}

fn start(create: abi::Create, config: &Config) -> Result<abi::Handle, Error> {
    let unguided = Default::default();
    let guided = config.guided_decoding.as_ref().unwrap_or(&unguided);
    let vocabulary: Vec<abi::Text> = guided.vocabulary.iter().map(|s| s[..].into()).collect();
    let lora = config.lora.unwrap_or_default();
    let config = abi::Config {
        engine_folder: config.engine_folder[..].into(),
        vocab_size: config.vocab_size,
        max_batch_size: config.max_batch_size,
        max_num_tokens: config.max_num_tokens,
        kv_max_tokens: config.kv_max_tokens.unwrap_or(0).min(i32::MAX as u32),
        kv_memory_fraction: config.kv_memory_fraction.unwrap_or(0.0),
        chunked_context: config.chunked_context,
        block_reuse: config.block_reuse,
        cuda_graphs: config.cuda_graphs,
        attention_windows: config.attention_windows[..].into(),
        shared_folder: config.shared_folder[..].into(),
        vocabulary: vocabulary[..].into(),
        tokenizer_json: guided.tokenizer_json[..].into(),
        eos_token_ids: guided.eos_token_ids[..].into(),
        host_cache_bytes: config.host_cache_bytes,
        lora: abi::LoraConfig {
            max_loras: lora.max_loras,
            max_rank: lora.max_rank,
            modules: lora.modules,
        },
    };
    let mut handle = std::ptr::null_mut();
    // SAFETY: the adapter copies what it needs before it returns.
    check(unsafe { create(&config, &mut handle) })?;
    Ok(handle)
}

fn check(status: abi::Status) -> Result<(), Error> {
    if status.is_null() {
        return Ok(());
    }
    // SAFETY: a status is a C string until this thread's next call.
    let message = unsafe { CStr::from_ptr(status) };
    Err(Error::Executor(summary(message.to_bytes())))
}

/// TensorRT-LLM follows a message with its stack, which is for the log and not for clients.
fn summary(message: &[u8]) -> String {
    let message = String::from_utf8_lossy(message);
    tracing::debug!("{message}");
    message.lines().next().unwrap_or_default().into()
}

impl Loras {
    /// `TgiLora` in `adapter/abi.h` describes the arguments.
    pub fn load(
        &self,
        id: AdapterId,
        rows: &[i32],
        weights: &[u8],
        bfloat16: bool,
    ) -> Result<(), Error> {
        let lora = abi::Lora {
            id,
            rows: rows.into(),
            weights: weights.into(),
            bfloat16,
        };
        let shared = self.executor()?;
        // SAFETY: the handle is live, and the adapter copies the weights before it returns.
        check(unsafe { (shared.load_lora)(shared.handle, &lora) })
    }

    pub fn unload(&self, id: AdapterId) -> Result<(), Error> {
        let shared = self.executor()?;
        // SAFETY: the handle is live, and any id is allowed.
        check(unsafe { (shared.unload_lora)(shared.handle, id) })
    }

    fn executor(&self) -> Result<Arc<Shared>, Error> {
        let gone = || Error::Executor("the Executor has shut down".into());
        self.0.upgrade().ok_or_else(gone)
    }
}

impl Requests {
    pub(crate) fn loras(&self) -> Loras {
        Loras(Arc::downgrade(&self.0))
    }

    pub(crate) fn enqueue(&mut self, request: &abi::Request) -> Result<ExecutorId, Error> {
        let mut id = 0;
        // SAFETY: the handle is live, and the adapter copies the request before it returns.
        check(unsafe { (self.0.enqueue)(self.0.handle, request, &mut id) })?;
        Ok(id)
    }

    pub(crate) fn cancel(&mut self, id: ExecutorId) -> Result<(), Error> {
        // SAFETY: the handle is live, and any id is allowed.
        check(unsafe { (self.0.cancel)(self.0.handle, id) })
    }
}

impl Responses {
    /// Sleeps until there is output or the time is up.
    pub(crate) fn wait(&mut self, timeout: Duration) -> Result<Step, Error> {
        let milliseconds = u32::try_from(timeout.as_millis()).unwrap_or(u32::MAX);
        let mut step = abi::Step::default();
        // SAFETY: the handle is live, and the step is copied before another call can be made.
        check(unsafe { (self.0.wait)(self.0.handle, milliseconds, &mut step) })?;
        Ok(Step {
            outputs: step.outputs.get().iter().map(copy_output).collect(),
            stats: step.stats,
        })
    }
}

fn copy_output(output: &abi::Output) -> Output {
    Output {
        id: output.client_id,
        tokens: match (output.tokens.get(), output.top.get()) {
            // Nearly every output. Collecting one token costs several times as much.
            (&[id], []) => [Token::new(id, output.logprobs.get().first().copied())].into(),
            _ => copy_tokens(output),
        },
        prompt: output.prompt.get().into(),
        progress: output.progress,
        finish: output.finish,
        error: match output.error.get() {
            [] => Box::default(),
            message => summary(message).into(),
        },
    }
}

fn copy_tokens(output: &abi::Output) -> SmallVec<[Token; 1]> {
    let (ids, top) = (output.tokens.get(), output.top.get());
    let mut logprobs = output.logprobs.get().iter().copied();
    let mut positions = top.chunks((top.len() / ids.len().max(1)).max(1));
    let copy = |&id| Token {
        top: (positions.next().into_iter().flatten())
            .map(|score| (score.token, score.logprob))
            .collect(),
        ..Token::new(id, logprobs.next())
    };
    ids.iter().map(copy).collect()
}
