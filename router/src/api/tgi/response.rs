//! TGI's whole response, and the tokens that its streams share with it.

use std::borrow::Cow;

use serde::Serialize;
use utoipa::ToSchema;

use super::request::Layout;
use crate::{Answer, Choice, End, Finish, Token, Tokenizer};

#[derive(Serialize, ToSchema)]
pub(super) struct GenerateResponse<'a> {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details<'a>>,
}

#[derive(Serialize, ToSchema)]
struct Details<'a> {
    #[serde(flatten)]
    sequence: SequenceDetails<'a>,
    /// The samples that lost.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    best_of_sequences: Vec<BestOfSequence<'a>>,
}

#[derive(Serialize, ToSchema)]
struct BestOfSequence<'a> {
    generated_text: String,
    #[serde(flatten)]
    sequence: SequenceDetails<'a>,
}

#[derive(Serialize, ToSchema)]
struct SequenceDetails<'a> {
    /// `length`, `eos_token` or `stop_sequence`.
    finish_reason: &'static str,
    generated_tokens: u32,
    /// Null if decoding was greedy.
    seed: Option<u64>,
    /// Empty without `decoder_input_details`.
    prefill: Vec<PrefillToken<'a>>,
    tokens: Vec<TgiToken<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    top_tokens: Vec<Vec<TgiToken<'a>>>,
}

#[derive(Serialize, ToSchema)]
struct PrefillToken<'a> {
    id: u32,
    text: &'a str,
    logprob: Option<f32>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct TgiToken<'a> {
    id: u32,
    /// Empty while a character is unfinished.
    #[schema(value_type = String)]
    text: Cow<'a, str>,
    logprob: Option<f32>,
    /// Its text is not part of `generated_text`.
    special: bool,
}

/// In TGI, the length wins over a stop on the last token allowed.
pub(super) fn finish_reason(end: &End) -> &'static str {
    match end.at_limit {
        true => Finish::Length.name(),
        false => end.finish.name(),
    }
}

impl<'a> TgiToken<'a> {
    pub(super) fn new(token: &'a Token) -> Self {
        Self {
            id: token.id,
            text: token.text.as_str().into(),
            logprob: token.logprob,
            special: token.hidden,
        }
    }

    pub(super) fn top(token: &Token, tokenizer: &'a Tokenizer) -> Vec<Self> {
        let rival = |&(id, logprob)| Self {
            id,
            text: tokenizer.text(id),
            logprob: Some(logprob),
            special: tokenizer.is_special(id),
        };
        token.top.iter().map(rival).collect()
    }
}

impl<'a> GenerateResponse<'a> {
    pub(super) fn new(answer: &'a Answer, layout: &Layout, tokenizer: &'a Tokenizer) -> Self {
        // Clients join a stream's text in the same way.
        let text = |choice: &Choice| {
            let mut text = layout.prefix.clone();
            text.extend(choice.tokens.iter().map(Token::shown_text));
            text
        };
        let runner_up = |choice| BestOfSequence {
            generated_text: text(choice),
            sequence: SequenceDetails::new(choice, tokenizer),
        };
        let best = &answer.choices[0];
        Self {
            generated_text: text(best),
            details: layout.details.then(|| Details {
                sequence: SequenceDetails::new(best, tokenizer),
                best_of_sequences: answer.runners_up.iter().map(runner_up).collect(),
            }),
        }
    }
}

impl<'a> SequenceDetails<'a> {
    fn new(choice: &'a Choice, tokenizer: &'a Tokenizer) -> Self {
        let prefill = choice.prefill.tokens.iter().map(|token| PrefillToken {
            id: token.id,
            text: &token.text,
            logprob: token.logprob,
        });
        let top = |token| TgiToken::top(token, tokenizer);
        let has_top = choice.tokens.iter().any(|token| !token.top.is_empty());
        Self {
            finish_reason: finish_reason(&choice.end),
            generated_tokens: choice.end.generated_tokens,
            seed: choice.end.seed,
            prefill: prefill.collect(),
            tokens: choice.tokens.iter().map(TgiToken::new).collect(),
            top_tokens: choice.tokens.iter().filter(|_| has_top).map(top).collect(),
        }
    }
}
