//! One request of the bridge, run as one or more requests to the Executor: its segments.
//!
//! A later segment takes all the tokens so far as its prompt. There are two reasons for one:
//!
//! - The Executor sets aside cache for the longest answer that a request allows. A client that sets
//!   no limit would hold a whole context's worth, and a few such would fill the GPU.
//! - The Executor holds back only one stop token until `min_new_tokens`. Where there are several, a
//!   first segment of that length bans them all.
//!
//! Stop tokens otherwise go as one-token stop words, because the Executor's `endId` drops the token
//! and its log probability, and there is only one.

use std::time::Instant;

use tgi_trtllm_bridge::{
    AdapterId, End, Grammar, Prefill, Request, RequestId, Token, TokenId, Update,
};

use crate::Config;
use crate::abi::{self, Finish};
use crate::adapter::Output;

pub(crate) struct Sequence {
    id: RequestId,
    request: Box<Request>,
    bias: Vec<abi::Bias>,
    bad_words: Vec<TokenId>,
    received: Instant,
    tokens_per_block: u32,
    max_segment_tokens: u32,
    max_input_tokens: u32,
    generated: u32,
    /// The prompt and the answer so far, kept only if another segment may need them.
    history: Vec<TokenId>,
    /// The value of `generated` at which this segment stops.
    segment_end: u32,
    /// As last reported in this segment.
    progress: abi::Progress,
}

impl Sequence {
    /// Fails on the combinations of options that the Executor cannot run.
    pub(crate) fn new(
        id: RequestId,
        mut request: Box<Request>,
        config: &Config,
    ) -> Result<Self, &'static str> {
        let mut max_segment_tokens = config.max_segment_tokens.unwrap_or(u32::MAX);
        if request.grammar.is_some() {
            if request.min_new_tokens > 0 {
                return Err("a grammar cannot be combined with a minimum number of tokens");
            }
            if request.sampling.typical_p < 1.0 {
                return Err("a grammar cannot be combined with typical_p");
            }
            // Another segment would start the grammar again.
            max_segment_tokens = u32::MAX;
            // Even under `ignore_eos`: xgrammar throws if asked to go on, and that fails the batch.
            let guided = config.guided_decoding.iter();
            let eos_token_ids = guided.flat_map(|guided| &guided.eos_token_ids);
            request.stop_token_ids.extend(eos_token_ids);
        }
        if request.sampling.temperature < config.min_temperature {
            request.sampling.temperature = 0.0;
        }
        request.stop_token_ids.sort_unstable();
        request.stop_token_ids.dedup();
        let bias = request.logit_bias.iter();
        let words = request.bad_words.iter();
        let sequence = Self {
            id,
            bias: bias
                .map(|&(token, bias)| abi::Bias { token, bias })
                .collect(),
            bad_words: words
                .flat_map(|word| word.iter().copied().chain([abi::END_OF_WORD]))
                .collect(),
            request,
            received: Instant::now(),
            tokens_per_block: config.tokens_per_block,
            max_segment_tokens,
            max_input_tokens: config.max_input_tokens,
            generated: 0,
            history: Vec::new(),
            segment_end: 0,
            progress: abi::Progress::default(),
        };
        let (length, _) = sequence.plan_segment();
        let resumes = length < sequence.request.max_new_tokens;
        if resumes && sequence.prompt_length() + length > config.max_input_tokens {
            return Err(
                "the prompt and the minimum number of tokens exceed the engine's input limit",
            );
        }
        Ok(sequence)
    }

    pub(crate) fn prompt_length(&self) -> u32 {
        self.request.prompt.len() as u32
    }

    pub(crate) fn adapter(&self) -> AdapterId {
        self.request.adapter
    }

    fn plan_segment(&self) -> (u32, Stops) {
        let request = &self.request;
        let left = request.max_new_tokens - self.generated;
        // A segment takes all the rest if the next would have too long a prompt.
        let room = (self.max_input_tokens).saturating_sub(self.prompt_length() + self.generated);
        let length = match self.max_segment_tokens {
            most if most <= room => left.min(most),
            _ => left,
        };
        let short_by = request.min_new_tokens.saturating_sub(self.generated);
        // The logits processor knows nothing of `endId`.
        let processed = request.top_n > 0 || request.sampling.typical_p < 1.0;
        match request.stop_token_ids[..] {
            [] => (length, Stops::Allowed),
            _ if short_by == 0 => (length, Stops::Allowed),
            [token] if short_by < length && !processed => (length, Stops::After(short_by, token)),
            _ => (length.min(short_by), Stops::Banned),
        }
    }

    pub(crate) fn start_segment(&mut self) -> abi::Request<'_> {
        let (length, stops) = self.plan_segment();
        self.segment_end = self.generated + length;
        self.progress = abi::Progress::default();
        if self.history.is_empty() && self.segment_end < self.request.max_new_tokens {
            self.history = self.request.prompt.to_vec();
        }
        let request = &*self.request;
        let (grammar_kind, grammar) = match &request.grammar {
            None => (abi::Grammar::None, ""),
            Some(Grammar::JsonSchema(source)) => (abi::Grammar::JsonSchema, &**source),
            Some(Grammar::Regex(source)) => (abi::Grammar::Regex, &**source),
            Some(Grammar::Ebnf(source)) => (abi::Grammar::Ebnf, &**source),
        };
        let mut segment = abi::Request {
            client_id: self.id,
            tokens: match self.generated {
                0 => request.prompt[..].into(),
                _ => self.history[..].into(),
            },
            prompt_length: self.prompt_length(),
            max_new_tokens: length,
            stop_tokens: abi::Slice::default(),
            banned_tokens: abi::Slice::default(),
            end_id: -1,
            min_new_tokens: 0,
            sampling: self.sampling(),
            logit_bias: self.bias[..].into(),
            allowed_tokens: request.allowed_token_ids[..].into(),
            bad_words: self.bad_words[..].into(),
            grammar: grammar.into(),
            grammar_kind,
            logprobs: request.logprobs,
            prompt_logprobs: request.prompt_logprobs && self.generated == 0,
            top_n: request.top_n,
            cache_salt: request.cache_namespace,
            lora_id: request.adapter,
            priority: request.priority,
        };
        match stops {
            Stops::Allowed => segment.stop_tokens = request.stop_token_ids[..].into(),
            Stops::Banned => segment.banned_tokens = request.stop_token_ids[..].into(),
            Stops::After(count, token) => {
                (segment.min_new_tokens, segment.end_id) = (count, token as i32)
            }
        }
        segment
    }

    fn sampling(&self) -> abi::Sampling {
        let sampling = &self.request.sampling;
        // A later segment must not replay the first one's random numbers, nor the next seed's.
        let offset = u64::from(self.generated).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        abi::Sampling {
            seed: sampling.seed.wrapping_add(offset),
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            repetition_penalty: sampling.repetition_penalty,
            frequency_penalty: sampling.frequency_penalty,
            presence_penalty: sampling.presence_penalty,
            typical_p: sampling.typical_p,
        }
    }

    /// If the output ends a segment and the update has no `end`, another segment must be started.
    pub(crate) fn advance(&mut self, output: Output) -> Update {
        let mut tokens = output.tokens;
        if let (Finish::EndId, &[token]) = (output.finish, &self.request.stop_token_ids[..]) {
            tokens.push(Token::new(token, None));
        }
        let first = self.generated == 0 && !tokens.is_empty();
        self.generated += tokens.len() as u32;
        if !self.history.is_empty() {
            self.history.extend(tokens.iter().map(|token| token.id));
        }
        let before = std::mem::replace(&mut self.progress, output.progress);
        Update {
            id: self.id,
            prefill: first.then(|| Box::new(self.prefill(&output.prompt))),
            drafted: self.progress.drafted.saturating_sub(before.drafted) as u16,
            accepted: self.progress.accepted.saturating_sub(before.accepted) as u16,
            end: match output.finish {
                Finish::NotFinished => None,
                Finish::EndId | Finish::StopToken | Finish::Length => self.end(tokens.last()),
                Finish::Cancelled => Some(End::Failed("the Executor cancelled the request".into())),
                Finish::Failed | Finish::ForwardFailed => Some(End::Failed(output.error)),
            },
            tokens,
        }
    }

    /// Decided from the tokens: with speculation, the Executor may report a stop word that lies
    /// past the length limit.
    fn end(&self, last: Option<&Token>) -> Option<End> {
        if last.is_some_and(|token| self.request.stop_token_ids.contains(&token.id)) {
            return Some(End::StopToken);
        }
        // A segment that ends early was shortened to fit the engine, so the context is full.
        let goes_on =
            self.generated == self.segment_end && self.segment_end < self.request.max_new_tokens;
        (!goes_on).then_some(End::Length)
    }

    fn prefill(&self, scores: &[abi::Score]) -> Prefill {
        let scored = |scores: &[abi::Score]| Token {
            top: (scores[1..].iter())
                .map(|score| (score.token, score.logprob))
                .collect(),
            ..Token::new(scores[0].token, Some(scores[0].logprob))
        };
        let positions = scores.chunks(1 + self.request.top_n as usize);
        let queued = self.received.elapsed().as_secs_f32() - self.progress.prefill_seconds;
        let reused = self.progress.reused_blocks * self.tokens_per_block;
        Prefill {
            cached_tokens: reused.min(self.prompt_length() - 1),
            queued_seconds: Some(queued.max(0.0)),
            logprobs: positions.map(scored).collect(),
        }
    }
}

/// What a segment does about the stop tokens.
enum Stops {
    Allowed,
    Banned,
    /// The single stop token is the Executor's `endId`, and is banned for this many tokens.
    After(u32, TokenId),
}
