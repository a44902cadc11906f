//! What the Executor is started with. Python works it out from the engine and the user's options.

use serde::Deserialize;
use tgi_trtllm_bridge::TokenId;

/// The same on every rank.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub engine_folder: String,
    pub vocab_size: u32,
    /// The engine's own limit, whatever lower one the user has set.
    pub max_input_tokens: u32,
    pub max_batch_size: u32,
    /// Tokens in one forward pass.
    pub max_num_tokens: u32,
    pub tokens_per_block: u32,
    /// Each holds a batch of its own.
    pub pipeline_stages: u32,
    /// With several stages, a folder that every rank can reach. Otherwise empty.
    pub shared_folder: String,
    /// Each layer's, repeated over the layers. Empty if they all see the whole sequence.
    pub attention_windows: Vec<u32>,
    /// A request with a lower temperature is greedy.
    pub min_temperature: f32,
    pub kv_max_tokens: Option<u32>,
    /// The cache's share of the memory that the engine leaves free.
    pub kv_memory_fraction: Option<f32>,
    /// The prefix cache's tier in host memory, on each rank.
    pub host_cache_bytes: u64,
    pub lora: Option<LoraLimits>,
    pub chunked_context: bool,
    pub block_reuse: bool,
    pub cuda_graphs: bool,
    /// The most new tokens to ask of the Executor at a time.
    pub max_segment_tokens: Option<u32>,
    pub guided_decoding: Option<GuidedDecoding>,
}

/// The room to keep for LoRA adapters.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LoraLimits {
    pub max_loras: u32,
    pub max_rank: u32,
    /// Over all layers.
    pub modules: u32,
}

/// What xgrammar needs to know of the tokenizer.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GuidedDecoding {
    /// The tokens as the tokenizer spells them, in the order of their ids.
    pub vocabulary: Vec<String>,
    pub tokenizer_json: String,
    pub eos_token_ids: Vec<TokenId>,
}
