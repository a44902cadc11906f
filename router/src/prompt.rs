//! A request as an API or a library call hands it over, before any check.

use std::collections::BTreeMap;

use serde::Deserialize;
use tgi_trtllm_bridge::{Grammar, SamplingOptions, TokenId};
use tgi_trtllm_chat::Conversation;
use utoipa::ToSchema;

use crate::FieldNames;

#[derive(Clone, Debug)]
pub struct Prompt {
    pub input: Input,
    pub options: Options,
    /// Errors name `input` or a field of [`Options`], unless this says what the client calls it.
    pub field_names: FieldNames,
}

#[derive(Clone, Debug)]
pub enum Input {
    /// Each is continued on its own.
    Prompts(Vec<RawPrompt>),
    /// TGI's prompt. To a model that takes images, `![](URL)` is one.
    Markdown(String),
    /// Its `answer_format` is set from [`Options::grammar`].
    Chat(Box<Conversation>),
}

#[derive(Clone, Debug)]
pub enum RawPrompt {
    Text(String),
    /// Used as they are: no special token is added.
    Tokens(Vec<TokenId>),
}

/// The default samples until EOS or the end of the context.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The model or one of its adapters. A server without adapters takes any name.
    pub model: Option<String>,
    pub adapter_id: Option<String>,
    /// Lower is served sooner.
    pub priority: i64,

    /// Cut to the room that the context has left. 0 only scores the prompt.
    pub max_new_tokens: Option<u32>,
    pub min_tokens: Option<u32>,
    /// After so many tokens, reasoning that is still going on is closed and the answer begins.
    pub max_reasoning_tokens: Option<u32>,
    /// The model reasons as usual, and the answer leaves that text out.
    pub hide_reasoning: bool,
    /// What is unset comes from the model's defaults, unless the temperature is 0: greedy.
    pub sampling: SamplingOptions,
    pub logit_bias: BTreeMap<TokenId, f32>,
    /// Empty allows all.
    pub allowed_token_ids: Vec<TokenId>,
    pub bad_words: Vec<String>,
    pub grammar: Option<Grammar>,

    pub stop: Vec<String>,
    pub stop_token_ids: Vec<TokenId>,
    pub ignore_eos: bool,
    /// Whether a matched stop string or stop token stays in the text. EOS never does.
    pub keep_stop: bool,
    pub keep_special_tokens: bool,

    /// Answers for each prompt.
    pub n: Option<u32>,
    /// Samples for each prompt, of which a collected answer keeps the `n` likeliest.
    pub best_of: Option<u32>,

    pub logprobs: Logprobs,
    pub top_n: u32,
    pub prompt_logprobs: bool,

    /// Keeps only so many tokens of a prompt. `u32::MAX` leaves room for `max_new_tokens`.
    pub truncate: Option<u32>,
    /// The side to cut, sparing what the tokenizer adds, such as BOS. Unset is a plain left cut.
    pub truncation_side: Option<Side>,
    /// Unset: on for text, and off for a chat, whose template writes them.
    pub add_special_tokens: Option<bool>,
    /// Names a prefix cache that only requests with the same salt share.
    pub cache_salt: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Logprobs {
    #[default]
    Off,
    /// For a wire format that always has the field: it is null if the backend has no value.
    IfAvailable,
    Required,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Left,
    Right,
}

impl Prompt {
    pub fn new(input: Input, options: Options) -> Self {
        Self {
            input,
            options,
            field_names: Vec::new(),
        }
    }
}

impl Input {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Prompts(vec![RawPrompt::Text(text.into())])
    }

    pub(crate) fn count(&self) -> usize {
        match self {
            Self::Prompts(prompts) => prompts.len(),
            Self::Markdown(_) | Self::Chat(_) => 1,
        }
    }
}
