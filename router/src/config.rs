//! What the router needs to know of a model and of the operator's limits.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::Deserialize;
use serde_json::{Map, Value};
use tgi_trtllm_bridge::{ImageLimits, SamplingOptions, TokenId};

use crate::flags::flags;

pub(crate) const TEMPERATURES: RangeInclusive<f32> = 0.0..=1000.0;

/// Plain data: finding and reading the model's files is the caller's work.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// A Hub id or a folder, for `/info`.
    pub model_id: String,
    /// The Hub commit, if the files came from there.
    pub model_sha: Option<String>,
    /// The name in answers and in `/v1/models`; `model_id` if unset.
    pub served_model_name: Option<String>,
    /// Further names that `/v1/models` lists.
    pub served_model_aliases: Vec<String>,
    /// The backend's name, for `/info`.
    pub backend: String,
    /// The text of `tokenizer.json`.
    pub tokenizer_json: String,
    /// Jinja sources by name: `default`, `tool_use`. Empty for a base model.
    pub chat_templates: BTreeMap<String, String>,
    /// Variables for the templates, such as `bos_token`.
    pub special_tokens: Map<String, Value>,
    /// The operator's variables for the templates. A request's own win.
    pub chat_template_kwargs: Map<String, Value>,
    pub eos_token_ids: Vec<TokenId>,
    /// From `generation_config.json`, whose other keys are ignored. A request that samples takes
    /// from here the options it leaves out; a greedy one takes nothing.
    pub sampling_defaults: SamplingOptions,
    /// Fixes the seeds of requests that bring none, in the order of their arrival.
    pub seed: Option<u32>,
    pub limits: RequestLimits,
    /// `None` unless the operator asked for LoRA adapters.
    pub adapters: Option<AdapterConfig>,
    pub images: ImageConfig,
}

/// Python declares these flags, since `LLM` takes them too. The default takes no image.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ImageConfig {
    pub allowed_media_domains: Option<String>,
    pub max_images: usize,
    pub max_image_bytes: usize,
    pub max_image_pixels: u32,
    pub image_cache_gib: f64,
}

impl ImageConfig {
    pub(crate) fn limits(&self) -> Option<ImageLimits> {
        (self.max_images > 0).then_some(ImageLimits {
            max_pixels: self.max_image_pixels,
            cache_bytes: (self.image_cache_gib * f64::from(1 << 30)) as u64,
        })
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdapterConfig {
    /// Loaded before the server is ready.
    pub initial: Vec<AdapterSource>,
    /// How many can share a batch, for the metrics.
    pub max_loras: u32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdapterSource {
    pub name: String,
    /// The Hub id or the folder, as the operator gave it.
    pub source: String,
    /// Where its files are.
    pub folder: String,
}

flags! {
    /// The limits on one request, which hold offline too.
    #[derive(Clone, Copy, Debug)]
    pub struct RequestLimits {
        /// The largest `n` or `best_of`.
        #[flag(section = "Limits")]
        pub max_best_of: u32 = 128,
        /// Prompts in one request.
        #[flag(section = "Limits")]
        pub max_client_batch_size: u32 = 1024,
        /// Stop strings in one request.
        #[flag(section = "Limits", minimum = 0)]
        pub max_stop_sequences: u32 = 256,
        /// Alternatives reported for each token.
        #[flag(section = "Limits", minimum = 0)]
        pub max_top_n_tokens: u32 = 20,
        /// Tokens that `/tokenize`, `/chat_tokenize` and `/detokenize` take. 0 is no limit.
        #[flag(section = "Limits", minimum = 0)]
        pub max_tokenize_tokens: u32 = 0,
        /// Large prompts that are tokenized at once; more wait their turn.
        #[flag(section = "Limits")]
        pub validation_workers: u32 = 2,
    }
}
