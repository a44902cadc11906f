//! What chats and completions report of their tokens, vLLM's additions included.

use std::borrow::Cow;

use serde::{Serialize, Serializer};
use tgi_trtllm_bridge::TokenId;
use utoipa::ToSchema;

use crate::{Token, Tokenizer};

/// One of vLLM's fields. Unless it was asked for, a chunk leaves it out to stay small, and a whole
/// answer has null, since vLLM's clients read it as an attribute.
pub(super) type Extra<T> = Option<Option<T>>;

pub(super) fn extra<T>(value: Option<T>, is_whole: bool) -> Extra<T> {
    (is_whole || value.is_some()).then_some(value)
}

#[derive(Clone, Copy)]
pub(super) struct Report {
    /// Whether to report log probabilities, and of how many likeliest tokens.
    pub(super) logprobs: Option<u32>,
    /// The same for the prompt's tokens.
    pub(super) prompt_logprobs: Option<u32>,
    pub(super) token_ids: bool,
    pub(super) names_by_id: bool,
}

impl Report {
    /// The backend has one count for the prompt and the answer, and each may want fewer.
    pub(super) fn likeliest(self, token: &Token) -> &[(TokenId, f32)] {
        first(&token.top, self.logprobs.unwrap_or(0))
    }

    /// The request's field that sets the backend's count.
    pub(super) fn top_n_field(self, usual: &'static str) -> &'static str {
        match self.prompt_logprobs > self.logprobs {
            true => "prompt_logprobs",
            false => usual,
        }
    }

    pub(super) fn name<'a>(self, id: TokenId, text: impl FnOnce() -> Cow<'a, str>) -> Cow<'a, str> {
        match self.names_by_id {
            true => format!("token_id:{id}").into(),
            false => text(),
        }
    }

    pub(super) fn prompt<'a>(
        self,
        tokens: &[Token],
        tokenizer: &'a Tokenizer,
    ) -> Option<PromptLogprobs<'a>> {
        let count = self.prompt_logprobs?;
        let position = |token| Position::new(token, count, tokenizer);
        Some(PromptLogprobs(tokens.iter().map(position).collect()))
    }
}

fn first(top: &[(TokenId, f32)], count: u32) -> &[(TokenId, f32)] {
    top.get(..count as usize).unwrap_or(top)
}

/// For each of the prompt's tokens, that token and the likeliest, by id. The first has null.
#[derive(Serialize, ToSchema)]
#[schema(value_type = Vec<Option<std::collections::BTreeMap<String, RankedLogprob>>>)]
pub(super) struct PromptLogprobs<'a>(Vec<Option<Position<'a>>>);

#[derive(Serialize, ToSchema)]
struct RankedLogprob<'a> {
    logprob: f32,
    /// From 1. Null for a token that is not among the likeliest that were asked for.
    rank: Option<u32>,
    #[schema(value_type = String)]
    decoded_token: Cow<'a, str>,
}

/// A map that keeps its order, since vLLM's clients take the first key for the prompt's token.
struct Position<'a>(Vec<(TokenId, RankedLogprob<'a>)>);

impl<'a> Position<'a> {
    fn new(token: &Token, count: u32, tokenizer: &'a Tokenizer) -> Option<Self> {
        let entry = |id, logprob, rank| {
            let decoded_token = tokenizer.text(id);
            (
                id,
                RankedLogprob {
                    logprob,
                    rank,
                    decoded_token,
                },
            )
        };
        let mut entries = vec![entry(token.id, token.logprob?, None)];
        for (&(id, logprob), rank) in first(&token.top, count).iter().zip(1..) {
            match id == token.id {
                true => entries[0].1.rank = Some(rank),
                false => entries.push(entry(id, logprob, Some(rank))),
            }
        }
        Some(Self(entries))
    }
}

impl Serialize for Position<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(id, entry)| (id, entry)))
    }
}
