//! The LoRA adapters that requests may name, and their lifetimes in the backend.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tgi_trtllm_bridge::{self as bridge, AdapterId, AdapterLoader, Ready};

use crate::{AdapterSource, Config, Error, ErrorKind, Options};

/// What TGI's clients call the base model.
const TGI_NAMES: [&str; 2] = ["tgi", "__base_model__"];
const MAX_NAME_BYTES: usize = 256;

/// Gives the local folder of a Hub id or a path. It blocks, and may take Python's GIL.
pub type FetchAdapter = Arc<dyn Fn(&str) -> Result<String, String> + Send + Sync>;

pub(crate) struct Adapters {
    /// `None` unless the operator asked for adapters.
    loader: Option<Arc<dyn AdapterLoader>>,
    base_names: Vec<String>,
    max_loras: u32,
    last_id: AtomicU64,
    by_name: Mutex<BTreeMap<String, Arc<Adapter>>>,
}

pub(crate) struct Adapter {
    id: AdapterId,
    pub(crate) name: String,
    pub(crate) source: String,
    loader: Arc<dyn AdapterLoader>,
    /// It has lost its name, and leaves the backend with its last request.
    retired: AtomicBool,
    /// Requests before their first token, and after it.
    waiting: AtomicU64,
    running: AtomicU64,
}

/// The names of the adapters that have requests.
pub(crate) struct AdapterUse {
    pub(crate) max_loras: u32,
    pub(crate) waiting: Vec<String>,
    pub(crate) running: Vec<String>,
}

impl Adapters {
    /// Blocks while the backend loads the operator's list.
    pub(crate) fn new(config: &Config, backend: &Ready) -> Result<Self, Error> {
        let names = [&config.model_id]
            .into_iter()
            .chain(&config.served_model_name);
        let names = names.chain(&config.served_model_aliases).cloned();
        let mut adapters = Self {
            loader: None,
            base_names: names.chain(TGI_NAMES.map(Into::into)).collect(),
            max_loras: 0,
            last_id: AtomicU64::new(0),
            by_name: Mutex::default(),
        };
        let Some(asked) = &config.adapters else {
            return Ok(adapters);
        };
        adapters.max_loras = asked.max_loras;
        adapters.loader =
            (backend.adapter_loader.clone()).filter(|_| backend.capabilities.has("adapter"));
        adapters.loader()?;
        for adapter in &asked.initial {
            adapters.check_name(&adapter.name, false)?;
            adapters.load(adapter.clone())?;
        }
        Ok(adapters)
    }

    pub(crate) fn are_enabled(&self) -> bool {
        self.loader.is_some()
    }

    /// Whether a new adapter may have this name.
    pub(crate) fn check_name(&self, name: &str, may_replace: bool) -> Result<(), Error> {
        // The metrics list the names with commas.
        let is_unfit = |c: char| c == ',' || c.is_control();
        let problem = if name.is_empty() || name.len() > MAX_NAME_BYTES {
            &format!("must have from 1 to {MAX_NAME_BYTES} bytes")
        } else if name.contains(is_unfit) || name.trim() != name {
            "cannot hold a comma or a control character, or have a space at either end"
        } else if self.base_names.iter().any(|base| base == name) {
            "cannot be one of the base model's"
        } else if !may_replace && self.by_name().contains_key(name) {
            "is taken by one that has already been loaded. Unload that first, or set `load_inplace`"
        } else {
            return Ok(());
        };
        let message = format!("the adapter's name {problem}: \"{name:.80}\"");
        Err(Error::new(ErrorKind::Invalid, message))
    }

    /// Blocks. An adapter of the same name is replaced only once this one has loaded.
    pub(crate) fn load(&self, source: AdapterSource) -> Result<(), Error> {
        let loader = self.loader()?.clone();
        let AdapterSource {
            name,
            source,
            folder,
        } = source;
        let id = self.last_id.fetch_add(1, Relaxed) + 1;
        let files = bridge::Adapter {
            id,
            name: name.clone(),
            path: folder,
        };
        loader
            .load(&files)
            .map_err(|reason| unloadable(ErrorKind::Internal, &name, &reason))?;
        tracing::info!("Loaded the adapter {name} from {source}");
        let adapter = Arc::new(Adapter {
            id,
            name: name.clone(),
            source,
            loader,
            retired: AtomicBool::new(false),
            waiting: AtomicU64::new(0),
            running: AtomicU64::new(0),
        });
        let replaced = self.by_name().insert(name, adapter);
        replaced.inspect(|old| old.retired.store(true, Relaxed));
        Ok(())
    }

    /// Requests that already have the adapter finish on it.
    pub(crate) fn unload(&self, name: &str) -> Result<(), Error> {
        let adapter = self.by_name().remove(name);
        let adapter = adapter.ok_or_else(|| not_found("lora_name", name))?;
        adapter.retired.store(true, Relaxed);
        Ok(())
    }

    /// In the order of their names.
    pub(crate) fn list(&self) -> Vec<Arc<Adapter>> {
        self.by_name().values().cloned().collect()
    }

    pub(crate) fn in_use(&self) -> AdapterUse {
        let all = self.list();
        let with = |count: fn(&Adapter) -> &AtomicU64| {
            let used = all
                .iter()
                .filter(|adapter| count(adapter).load(Relaxed) > 0);
            used.map(|adapter| adapter.name.clone()).collect()
        };
        AdapterUse {
            max_loras: self.max_loras,
            waiting: with(|adapter| &adapter.waiting),
            running: with(|adapter| &adapter.running),
        }
    }

    /// The adapter that a request asks for, which need not exist.
    pub(crate) fn named_by<'a>(&self, options: &'a Options) -> Option<&'a str> {
        let named = self.other_than_base(&options.adapter_id);
        let named = named.or_else(|| self.other_than_base(&options.model));
        named.filter(|_| self.are_enabled())
    }

    /// Whether a request with this `model` would find it.
    pub(crate) fn serves(&self, model: &Option<String>) -> bool {
        let adapter = self.other_than_base(model).filter(|_| self.are_enabled());
        adapter.is_none_or(|name| self.by_name().contains_key(name))
    }

    /// `None` for the base model.
    pub(crate) fn lease(&self, options: &Options) -> Result<Option<Lease>, Error> {
        let adapter_id = self.other_than_base(&options.adapter_id);
        if adapter_id.is_some() && !self.are_enabled() {
            let problem = "needs a server that was started with `--lora-adapters`";
            return Err(Error::invalid("adapter_id", problem));
        }
        let Some(name) = self.named_by(options) else {
            return Ok(None);
        };
        if self
            .other_than_base(&options.model)
            .is_some_and(|model| model != name)
        {
            let problem = "names one adapter and `model` another; leave one out";
            return Err(Error::invalid("adapter_id", problem));
        }
        let field = adapter_id.map_or("model", |_| "adapter_id");
        let adapter = self.by_name().get(name).cloned();
        let adapter = adapter.ok_or_else(|| not_found(field, name))?;
        adapter.waiting.fetch_add(1, Relaxed);
        Ok(Some(Lease {
            adapter,
            is_running: false,
        }))
    }

    fn other_than_base<'a>(&self, name: &'a Option<String>) -> Option<&'a str> {
        let name = name.as_ref().filter(|name| !name.is_empty())?;
        (!self.base_names.contains(name)).then_some(name)
    }

    fn loader(&self) -> Result<&Arc<dyn AdapterLoader>, Error> {
        let message = "this backend cannot apply adapters to this model";
        (self.loader.as_ref()).ok_or_else(|| Error::new(ErrorKind::Invalid, message))
    }

    fn by_name(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Adapter>>> {
        self.by_name.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// vLLM's clients expect 404 for an adapter that is not there, and 500 for one that is unfit.
pub(crate) fn unloadable(kind: ErrorKind, name: &str, reason: &str) -> Error {
    let message = format!("the adapter `{name}` cannot be loaded: {reason}");
    Error::new(kind, message)
}

fn not_found(field: &'static str, name: &str) -> Error {
    let problem = format!("names none of the adapters that `/v1/models` lists: \"{name:.80}\"");
    Error::new(ErrorKind::NotFound, problem).about(field)
}

impl Drop for Adapter {
    fn drop(&mut self) {
        if !*self.retired.get_mut() {
            return;
        }
        let (loader, id, name) = (self.loader.clone(), self.id, self.name.clone());
        let unload = move || match loader.unload(id) {
            Ok(()) => tracing::info!("Unloaded the adapter {name}"),
            Err(reason) => tracing::warn!("The adapter {name} was not freed: {reason}"),
        };
        // This thread may serve HTTP, so it must not wait for the backend.
        if let Err(error) = std::thread::Builder::new().spawn(unload) {
            tracing::warn!("The adapter {} was not freed: {error}", self.name);
        }
    }
}

/// Keeps an adapter in the backend for a request, which may be submitted more than once.
pub(crate) struct Lease {
    adapter: Arc<Adapter>,
    is_running: bool,
}

impl Lease {
    pub(crate) fn id(&self) -> AdapterId {
        self.adapter.id
    }

    pub(crate) fn note_running(&mut self) {
        self.count().fetch_sub(1, Relaxed);
        self.is_running = true;
        self.count().fetch_add(1, Relaxed);
    }

    fn count(&self) -> &AtomicU64 {
        match self.is_running {
            true => &self.adapter.running,
            false => &self.adapter.waiting,
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.count().fetch_sub(1, Relaxed);
    }
}
