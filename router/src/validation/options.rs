//! Checks the options against the operator's limits and the backend's abilities.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use tgi_trtllm_bridge::{Ready, Request};

use super::checks::{at_most, check_ids, in_range, needs};
use super::sampling;
use crate::request::Fanout;
use crate::{Error, Input, Logprobs, Model, Options, Prompt, RequestLimits};

const MAX_STOP_STRING_BYTES: usize = 4096;
const MAX_STOP_TOKEN_IDS: usize = 1024;
/// Of `logit_bias`, and of `allowed_token_ids`. Each sequence has its own copy.
const MAX_ENTRIES: usize = 1 << 20;

pub(crate) fn fanout(prompt: &Prompt, limits: &RequestLimits) -> Result<Fanout, Error> {
    let prompts = prompt.input.count();
    if prompts == 0 {
        return Err(Error::invalid("input", "cannot be empty"));
    }
    let most_prompts = limits.max_client_batch_size.max(1) as usize;
    at_most("input", prompts, most_prompts, "prompts")?;
    let most_samples = limits.max_best_of.max(1);
    let kept = prompt.options.n.unwrap_or(1);
    in_range("n", kept, &(1..=most_samples))?;
    let samples = prompt.options.best_of.unwrap_or(kept);
    in_range("best_of", samples, &(kept..=most_samples))?;
    Ok(Fanout {
        prompts,
        samples,
        kept,
    })
}

/// The request that all sequences start from. It has no prompt, grammar, bad words, seed or
/// adapter yet.
pub(super) fn shared_request(
    options: &Options,
    fanout: Fanout,
    model: &Model,
    backend: &Ready,
) -> Result<Request, Error> {
    let (config, can) = (&model.config, &backend.capabilities);
    let sampling = sampling::resolve(&options.sampling, &config.sampling_defaults, backend)?;
    if fanout.is_best_of() && sampling.is_greedy() {
        let problem = "needs sampling, because greedy answers are all the same";
        return Err(Error::invalid("best_of", problem));
    }
    check_lengths(options, backend)?;
    check_stops(options, &config.limits, backend)?;
    check_logit_bias(options, fanout, backend)?;
    check_allowed(options, fanout, backend)?;
    needs("priority", options.priority != 0, can.has("priority"))?;

    let required = options.logprobs == Logprobs::Required;
    needs("logprobs", required, can.has("logprobs"))?;
    needs("best_of", fanout.is_best_of(), can.has("logprobs"))?;
    if options.top_n > 0 && can.max_top_n == 0 {
        // Not "leave it out": a completion's `logprobs` of 0 still scores the chosen tokens.
        let problem = "must be 0, as the backend that this server runs gives no top tokens";
        return Err(Error::invalid("top_n", problem));
    }
    needs(
        "prompt_logprobs",
        options.prompt_logprobs,
        can.has("prompt_logprobs"),
    )?;
    let most_top = can.max_top_n.min(config.limits.max_top_n_tokens);
    in_range("top_n", options.top_n, &(0..=most_top))?;
    let wanted = options.logprobs != Logprobs::Off || options.top_n > 0 || fanout.is_best_of();

    let eos = config.eos_token_ids.iter().copied();
    let eos = eos.filter(|&id| !options.ignore_eos && id < backend.limits.vocab_size);
    let mut stop_token_ids: Vec<_> = eos.collect();
    for id in &options.stop_token_ids {
        if !stop_token_ids.contains(id) {
            stop_token_ids.push(*id);
        }
    }
    Ok(Request {
        prompt: Default::default(),
        // To score a prompt the backend must sample a token, which the stream then leaves out.
        max_new_tokens: options.max_new_tokens.unwrap_or(u32::MAX).max(1),
        min_new_tokens: options.min_tokens.unwrap_or(0),
        stop_token_ids,
        sampling,
        logit_bias: options.logit_bias.clone().into_iter().collect(),
        allowed_token_ids: options.allowed_token_ids.clone(),
        bad_words: Vec::new(),
        grammar: None,
        logprobs: wanted && can.has("logprobs"),
        top_n: options.top_n.min(backend.limits.vocab_size),
        prompt_logprobs: options.prompt_logprobs,
        cache_namespace: options.cache_salt.as_deref().map_or(0, cache_namespace),
        adapter: 0,
        priority: options.priority,
        images: Vec::new(),
    })
}

/// Never 0. The hash has a secret key, so nobody can search for a salt that collides with another.
fn cache_namespace(salt: &str) -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    // An empty salt is likely an unset variable, which many clients could have in common.
    let key = match salt {
        "" => &RandomState::new(),
        _ => &*KEY,
    };
    key.hash_one(salt).max(1)
}

fn check_lengths(options: &Options, backend: &Ready) -> Result<(), Error> {
    if options.truncate == Some(0) {
        return Err(Error::invalid("truncate", "must be at least 1"));
    }
    let least = options.min_tokens.unwrap_or(0);
    let most = options.max_new_tokens.unwrap_or(u32::MAX);
    in_range("min_tokens", least, &(0..=most))?;
    let available = backend.capabilities.has("min_new_tokens");
    needs("min_tokens", least > 0, available)
}

fn check_stops(options: &Options, limits: &RequestLimits, backend: &Ready) -> Result<(), Error> {
    let most = limits.max_stop_sequences as usize;
    at_most("stop", options.stop.len(), most, "strings")?;
    let longest = options.stop.iter().map(String::len).max().unwrap_or(0);
    at_most("stop", longest, MAX_STOP_STRING_BYTES, "bytes in a string")?;
    let ids = &options.stop_token_ids;
    at_most("stop_token_ids", ids.len(), MAX_STOP_TOKEN_IDS, "ids")?;
    check_ids("stop_token_ids", ids.iter().copied(), backend.limits)
}

fn check_logit_bias(options: &Options, fanout: Fanout, backend: &Ready) -> Result<(), Error> {
    let (biases, available) = (&options.logit_bias, backend.capabilities.has("logit_bias"));
    needs("logit_bias", !biases.is_empty(), available)?;
    let copies = biases.len().saturating_mul(fanout.sequences());
    at_most(
        "logit_bias",
        copies,
        MAX_ENTRIES,
        "entries over all samples",
    )?;
    check_ids("logit_bias", biases.keys().copied(), backend.limits)?;
    let check = |&bias| in_range("logit_bias", bias, &(-100.0..=100.0));
    biases.values().try_for_each(check)
}

fn check_allowed(options: &Options, fanout: Fanout, backend: &Ready) -> Result<(), Error> {
    const FIELD: &str = "allowed_token_ids";
    let ids = &options.allowed_token_ids;
    needs(FIELD, !ids.is_empty(), backend.capabilities.has(FIELD))?;
    let copies = ids.len().saturating_mul(fanout.sequences());
    at_most(FIELD, copies, MAX_ENTRIES, "ids over all samples")?;
    check_ids(FIELD, ids.iter().copied(), backend.limits)
}

/// Only a chat's answer is split into reasoning and the rest.
pub(super) fn check_reasoning(options: &Options, input: &Input) -> Result<(), Error> {
    let field = match input {
        Input::Chat(_) => return Ok(()),
        _ if options.max_reasoning_tokens.is_some() => "thinking_token_budget",
        _ if options.hide_reasoning => "include_reasoning",
        _ => return Ok(()),
    };
    Err(Error::invalid(field, "is for chats, not for plain prompts"))
}

/// A grammar may allow just one token, such as EOS at its end, so nothing may forbid that.
pub(super) fn check_may_end(options: &Options) -> Result<(), Error> {
    let field = match options {
        Options {
            ignore_eos: true, ..
        } => "ignore_eos",
        Options {
            min_tokens: Some(1..),
            ..
        } => "min_tokens",
        _ if !options.allowed_token_ids.is_empty() => "allowed_token_ids",
        _ => return Ok(()),
    };
    let problem = "cannot be combined with structured output or a forced tool call";
    Err(Error::invalid(field, problem))
}

pub(super) fn check_scored(prompt_tokens: usize, backend: &Ready) -> Result<(), Error> {
    match backend.capabilities.max_scored_tokens {
        Some(most) if prompt_tokens > most as usize => {
            let problem = format!(
                "needs a prompt of at most {most} tokens on this backend, not {prompt_tokens}"
            );
            Err(Error::invalid("prompt_logprobs", problem))
        }
        _ => Ok(()),
    }
}
