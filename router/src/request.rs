//! A request that has passed validation, as generation takes it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tgi_trtllm_bridge::{Grammar, Request, TokenId};
use tgi_trtllm_chat::OutputParser;

use crate::Options;
use crate::adapters::Lease;
use crate::stop_strings::StopStrings;

pub(crate) struct ValidRequest {
    /// One for each prompt, with the seed of its first sample.
    pub(crate) requests: Vec<Request>,
    pub(crate) adapter: Option<Lease>,
    pub(crate) fanout: Fanout,
    pub(crate) rules: TextRules,
    pub(crate) parser: Option<OutputParser>,
    pub(crate) reasoning_limit: Option<ReasoningLimit>,
    /// Under this, a call of a `strict` tool that does not fit its schema is written again.
    pub(crate) strict_grammar: Option<Grammar>,
}

/// How many sequences a request becomes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fanout {
    pub(crate) prompts: usize,
    /// Sequences for each prompt, and how many of them are answers.
    pub(crate) samples: u32,
    pub(crate) kept: u32,
}

impl Fanout {
    pub(crate) fn sequences(self) -> usize {
        self.prompts * self.samples as usize
    }

    pub(crate) fn is_best_of(self) -> bool {
        self.samples > self.kept
    }
}

/// The options that the router applies itself.
#[derive(Clone)]
pub(crate) struct TextRules {
    pub(crate) stop: StopStrings,
    pub(crate) keep_stop: bool,
    pub(crate) keep_special_tokens: bool,
    pub(crate) hide_reasoning: bool,
    /// `max_new_tokens` was 0.
    pub(crate) score_only: bool,
    /// The text is a chat's answer, and so is decoded without the prompt before it.
    pub(crate) starts_answer: bool,
}

impl TextRules {
    pub(crate) fn new(options: &Options) -> Self {
        Self {
            stop: StopStrings::new(&options.stop),
            keep_stop: options.keep_stop,
            keep_special_tokens: options.keep_special_tokens,
            hide_reasoning: options.hide_reasoning,
            score_only: options.max_new_tokens == Some(0),
            starts_answer: false,
        }
    }
}

#[derive(Clone)]
pub(crate) struct ReasoningLimit {
    pub(crate) tokens: u32,
    /// What the model would have written to end its reasoning.
    pub(crate) closing: Arc<[TokenId]>,
    /// The part of `closing` after the marker, which a grammar would not let the model write.
    pub(crate) after_marker: Arc<[TokenId]>,
    /// Applies from the end of the reasoning, and is not in the request until then.
    pub(crate) grammar: Option<Grammar>,
}

/// Seeds that the server picks fit a double, so that JavaScript clients can send them back.
const SEED_BITS: u32 = 53;

/// The seeds of requests that bring none.
pub(crate) struct Seeds(Option<AtomicU64>);

impl Seeds {
    /// With a seed of its own, it gives the same series in every run.
    pub(crate) fn new(seed: Option<u32>) -> Self {
        Self(seed.map(|seed| AtomicU64::new(u64::from(seed) << 32)))
    }

    pub(crate) fn draw(&self) -> u64 {
        let range = ..1 << SEED_BITS;
        match &self.0 {
            Some(count) => {
                fastrand::Rng::with_seed(count.fetch_add(1, Ordering::Relaxed)).u64(range)
            }
            None => fastrand::u64(range),
        }
    }
}

/// The first sample keeps the seed. The others are spread out, so that the samples of seed 1 are
/// not those of seed 2.
pub(crate) fn seed_of_sample(seed: u64, sample: u32) -> u64 {
    seed ^ (u64::from(sample).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SEED_BITS))
}
