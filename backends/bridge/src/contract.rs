//! The messages. A backend sees token ids and images; one request is one sequence.

use std::any::Any;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Capabilities, Sampling};

pub type TokenId = u32;
/// Counts from 1 and is never reused.
pub type RequestId = u64;
/// Counts from 1 and is never reused, so that no cached page outlives its adapter.
pub type AdapterId = u64;

/// What a backend learns before it loads.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Start {
    /// The text of `tokenizer.json`, for compiling grammars.
    pub tokenizer_json: String,
    pub eos_token_ids: Vec<TokenId>,
    /// `None` when the operator has turned images off.
    pub image_limits: Option<ImageLimits>,
}

/// What a backend answers once it is loaded and warm.
#[derive(Clone)]
pub struct Ready {
    pub limits: Limits,
    pub capabilities: Capabilities,
    /// `None` when the backend enforces no grammars.
    pub grammar_check: Option<GrammarCheck>,
    /// `None` when the backend was not started for adapters.
    pub adapter_loader: Option<Arc<dyn AdapterLoader>>,
    /// `None` when the model, as this backend serves it, takes only text.
    pub image_loader: Option<Arc<dyn ImageLoader>>,
}

/// A LoRA adapter in a local folder, as PEFT saves it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Adapter {
    pub id: AdapterId,
    pub name: String,
    pub path: String,
}

/// Both methods may block, and may take Python's GIL, so call them from a blocking thread.
pub trait AdapterLoader: Send + Sync {
    /// Readies the adapter for requests, or says why it cannot be applied exactly.
    fn load(&self, adapter: &Adapter) -> Result<(), String>;
    /// No request names the adapter after this, but one that was cancelled may still be running.
    fn unload(&self, id: AdapterId) -> Result<(), String>;
}

/// Those of the operator's limits that only whoever decodes an image can keep.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ImageLimits {
    pub max_pixels: u32,
    /// For processed images, whether a request holds them or not.
    pub cache_bytes: u64,
}

/// How a model's prompts speak of images.
#[derive(Clone, Debug, Deserialize)]
pub struct ImageTokens {
    /// The text that is replaced by a [`LoadedImage::expansion`].
    pub placeholder: String,
    /// What the model's own template prints for an image. It holds `placeholder` once.
    pub marker: String,
    /// The token in whose place the model reads one of an image's embeddings.
    pub id: TokenId,
}

pub trait ImageLoader: Send + Sync {
    fn tokens(&self) -> &ImageTokens;
    /// Decodes and processes one request's files, or says what is wrong with one. It gives up, and
    /// returns no more, after the image that takes them past `max_tokens`. It blocks, and may take
    /// Python's GIL, so call it from a blocking thread.
    fn load(&self, files: Vec<Vec<u8>>, max_tokens: usize) -> Result<Vec<LoadedImage>, String>;
}

/// An image in whatever form its backend takes. The router only passes it back.
pub type ProcessedImage = Arc<dyn Any + Send + Sync>;

pub struct LoadedImage {
    pub expansion: String,
    /// How often `expansion` holds [`ImageTokens::id`]. At least 1.
    pub tokens: usize,
    pub processed: ProcessedImage,
}

/// One image of a request.
#[derive(Clone, Debug)]
pub struct Image {
    /// `prompt[start..end]` runs from its first image token to its last.
    pub start: usize,
    pub end: usize,
    pub processed: ProcessedImage,
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        (self.start, self.end) == (other.start, other.end)
            && Arc::ptr_eq(&self.processed, &other.processed)
    }
}

/// Gives the form in which to submit a grammar, or says why the backend could not enforce it. It may
/// block, and may take Python's GIL, so call it from a blocking thread.
pub type GrammarCheck = Arc<dyn Fn(&Grammar) -> Result<Grammar, String> + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub max_input_tokens: u32,
    pub max_total_tokens: u32,
    /// Sequences that can run at once; more wait their turn.
    pub max_batch_size: u32,
    /// Every token id in a request must be below this.
    pub vocab_size: u32,
}

/// One validated sequence. It fits the backend's [`Limits`] and [`Capabilities`].
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Request {
    /// Never empty. Shared, because `n` samples have one prompt.
    pub prompt: Arc<[TokenId]>,
    /// At least 1.
    pub max_new_tokens: u32,
    /// No stop token may be sampled until this many tokens are out.
    pub min_new_tokens: u32,
    /// The EOS ids (left out under `ignore_eos`) and the request's own stop tokens.
    pub stop_token_ids: Vec<TokenId>,
    pub sampling: Sampling,
    pub logit_bias: Vec<(TokenId, f32)>,
    /// If there are any, no other token may be sampled. Never with a grammar.
    pub allowed_token_ids: Vec<TokenId>,
    /// None is empty. A word's last token is banned wherever the answer ends with its others.
    pub bad_words: Vec<Vec<TokenId>>,
    pub grammar: Option<Grammar>,
    /// Whether the client reads [`Token::logprob`]. A backend may skip the work if not.
    pub logprobs: bool,
    /// Alternatives to report at each position, prompt positions included.
    pub top_n: u32,
    pub prompt_logprobs: bool,
    /// A cached prefix is shared only among requests with the same number. 0 is the common cache.
    pub cache_namespace: u64,
    /// 0 is the base model.
    pub adapter: AdapterId,
    /// Lower is served sooner and preempted later.
    pub priority: i64,
    /// In the order of the prompt, which already holds a token for each of their embeddings.
    #[serde(skip)]
    pub images: Vec<Image>,
}

impl Request {
    /// A greedy request with no option set.
    pub fn greedy(prompt: impl Into<Arc<[TokenId]>>, max_new_tokens: u32) -> Self {
        Self {
            prompt: prompt.into(),
            max_new_tokens,
            min_new_tokens: 0,
            stop_token_ids: Vec::new(),
            sampling: Sampling::default(),
            logit_bias: Vec::new(),
            allowed_token_ids: Vec::new(),
            bad_words: Vec::new(),
            grammar: None,
            logprobs: false,
            top_n: 0,
            prompt_logprobs: false,
            cache_namespace: 0,
            adapter: 0,
            priority: 0,
            images: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", content = "source", rename_all = "snake_case")]
pub enum Grammar {
    /// A JSON Schema as text. "Any JSON object" is `{"type": "object"}`.
    JsonSchema(Arc<str>),
    /// A regular expression that the whole output matches.
    Regex(Arc<str>),
    /// In xgrammar's syntax. Only a backend's own [`GrammarCheck`] makes one.
    Ebnf(Arc<str>),
}

/// From the router to the backend.
#[derive(Debug)]
pub enum Command {
    Submit(RequestId, Box<Request>),
    /// The request needs no further update. It may have ended already.
    Cancel(RequestId),
    /// Drop all work and return. Nothing follows.
    Shutdown,
}

/// Log probabilities are the model's own, over its whole vocabulary, before bias, penalties,
/// temperature, filters and grammar. A backend that cannot give that documents what it gives.
#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub id: TokenId,
    /// `None` where the backend has no value.
    pub logprob: Option<f32>,
    /// The `top_n` likeliest tokens at this position, likeliest first.
    pub top: Vec<(TokenId, f32)>,
}

impl Token {
    pub fn new(id: TokenId, logprob: Option<f32>) -> Self {
        Self {
            id,
            logprob,
            top: Vec::new(),
        }
    }
}

/// What one step did for one request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Update {
    pub id: RequestId,
    /// None, one or several new tokens. A stop token is included, and is the last.
    pub tokens: SmallVec<[Token; 1]>,
    /// Sent once, no later than the first token.
    pub prefill: Option<Box<Prefill>>,
    /// Draft tokens checked in this step, and how many of them were right.
    pub drafted: u16,
    pub accepted: u16,
    /// Set on the last update, and only there.
    pub end: Option<End>,
}

/// The results of prefill.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prefill {
    /// Prompt tokens taken from the prefix cache.
    pub cached_tokens: u32,
    /// Seconds between the backend's receiving the request and starting on it, if it knows.
    pub queued_seconds: Option<f32>,
    /// If asked for: one entry for each prompt token but the first.
    pub logprobs: Vec<Token>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    /// The last token is one of `stop_token_ids`. This wins a tie with `Length`.
    StopToken,
    Length,
    /// This request failed; others go on.
    Failed(Box<str>),
    /// The backend died or was shut down. Only the bridge itself sends this.
    BackendGone(Box<str>),
}
