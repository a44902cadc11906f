//! A prompt as `echo` repeats it.

use std::ops::Range;

use tgi_trtllm_bridge::TokenId;

use crate::tokenizer::Span;
use crate::{Options, RawPrompt, Token, Tokenizer};

pub(super) enum Echo {
    Sent(String),
    /// Ids, or a text that may have been cut.
    Decoded {
        /// Whether the tokenizer added tokens, such as BOS, that are no part of the text.
        has_added: bool,
        /// Whether those have an empty name in `logprobs`, as vLLM gives them.
        blanks_added: bool,
    },
}

impl Echo {
    pub(super) fn of(prompt: &RawPrompt, options: &Options) -> Self {
        match prompt {
            RawPrompt::Text(text) if options.truncate.is_none() => Self::Sent(text.clone()),
            RawPrompt::Text(_) => Self::Decoded {
                has_added: options.add_special_tokens != Some(false),
                blanks_added: options.truncation_side.is_some(),
            },
            RawPrompt::Tokens(_) => Self::Decoded {
                has_added: false,
                blanks_added: false,
            },
        }
    }

    /// The positions of the tokens that go by their names in `logprobs`.
    pub(super) fn named(&self, ids: &[TokenId], tokenizer: &Tokenizer) -> Range<usize> {
        match *self {
            Self::Decoded {
                has_added,
                blanks_added: true,
            } => own_tokens(ids, has_added, tokenizer),
            _ => 0..ids.len(),
        }
    }

    /// The text, and where in it each of the `scored` tokens starts, in characters.
    pub(super) fn text(
        &self,
        ids: &[TokenId],
        scored: &[Token],
        tokenizer: &Tokenizer,
    ) -> (String, Vec<usize>) {
        let width = |text: &String| text.chars().count();
        let (text, widths) = match self {
            Self::Sent(text) if scored.is_empty() => (text.clone(), Vec::new()),
            Self::Sent(text) => {
                let decoded = || scored.iter().map(|token| width(&token.text)).collect();
                let widths = widths_as_sent(scored, text, tokenizer);
                (text.clone(), widths.unwrap_or_else(decoded))
            }
            Self::Decoded { has_added, .. } => {
                let own = own_tokens(ids, *has_added, tokenizer);
                let mut texts = vec![String::new(); own.start];
                texts.extend(tokenizer.texts(&ids[own]));
                texts.resize(ids.len(), String::new());
                (texts.concat(), texts.iter().map(width).collect())
            }
        };
        let mut offset = 0;
        let start = |width| {
            offset += width;
            offset - width
        };
        (text, widths.into_iter().map(start).collect())
    }
}

/// The positions of the text's own tokens, between those that the tokenizer added.
fn own_tokens(ids: &[TokenId], has_added: bool, tokenizer: &Tokenizer) -> Range<usize> {
    let (before, after) = match has_added {
        true => tokenizer.added_around(),
        false => Default::default(),
    };
    let rest = ids.strip_prefix(&before[..]).unwrap_or(ids);
    let start = ids.len() - rest.len();
    start..start + rest.strip_suffix(&after[..]).unwrap_or(rest).len()
}

/// The characters of `text` that each token completes. Tokens need not decode to the text they
/// came from: the tokenizer may add BOS or a space, normalize letters, or not know them.
fn widths_as_sent(tokens: &[Token], text: &str, tokenizer: &Tokenizer) -> Option<Vec<usize>> {
    let ids = || tokens.iter().map(|token| token.id);
    let encodings = [true, false].into_iter();
    let spans = encodings
        .filter_map(|add_special_tokens| tokenizer.spans(text, add_special_tokens).ok())
        .find(|spans| spans.iter().map(|span| span.id).eq(ids()))?;
    let mut taken = 0;
    let width = |(index, span): (usize, &Span)| {
        let next = spans.get(index + 1).filter(|next| next.stop > 0);
        let next_start = next.map_or(span.stop, |next| next.start);
        let end = match text.get(span.stop..next_start) {
            // White space that no token spans belongs to the next token.
            Some(gap) => span.stop + gap.trim_end().len(),
            // The tokens of one character all span it, and only the last completes it.
            None => next_start,
        };
        let piece = text.get(taken..end).unwrap_or_default();
        taken += piece.len();
        piece.chars().count()
    };
    Some(spans.iter().enumerate().map(width).collect())
}
