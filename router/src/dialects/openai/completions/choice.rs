//! A completion's choice. A chunk holds a stretch of one, and a whole answer all of it.

use std::borrow::Cow;

use serde::{Serialize, Serializer};
use tgi_trtllm_bridge::TokenId;
use utoipa::ToSchema;

use crate::dialects::openai::envelope::{StopReason, finish_reason};
use crate::{End, Token, Tokenizer};

/// What each choice holds besides the answer's text.
pub(super) struct Layout {
    /// For each prompt to be echoed, its text, unless that has to come from its tokens.
    pub(super) echo: Option<Vec<Option<String>>>,
    pub(super) choices_per_prompt: usize,
    pub(super) logprobs: bool,
    pub(super) token_ids: bool,
}

pub(super) struct Stretch<'a> {
    pub(super) index: usize,
    /// On the first stretch: the prompt, and its tokens if they were scored.
    pub(super) prompt: Option<(&'a [TokenId], &'a [Token])>,
    pub(super) text: &'a str,
    pub(super) tokens: &'a [Token],
    pub(super) end: Option<&'a End>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct CompletionChoice<'a> {
    /// The prompt's position times `n`, plus the sample's.
    index: usize,
    #[schema(value_type = String)]
    text: Cow<'a, str>,
    logprobs: Option<CompletionLogprobs<'a>>,
    /// `stop` or `length`.
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<StopReason<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

impl<'a> CompletionChoice<'a> {
    /// `offset` counts the characters of the choice's earlier tokens, and is moved past these.
    pub(super) fn new(
        stretch: Stretch<'a>,
        offset: &mut usize,
        layout: &Layout,
        tokenizer: &'a Tokenizer,
    ) -> Self {
        let mut text = Cow::from(stretch.text);
        let mut logprobs = layout.logprobs.then(CompletionLogprobs::default);
        if let (Some(echoes), Some((ids, scored))) = (&layout.echo, stretch.prompt) {
            let sent = echoes[stretch.index / layout.choices_per_prompt].clone();
            let echo = sent.unwrap_or_else(|| tokenizer.texts(ids).concat());
            if let Some(logprobs) = &mut logprobs {
                logprobs.add_prompt(scored, &echo, tokenizer);
                *offset = echo.chars().count();
            }
            text = (echo + stretch.text).into();
        }
        if let Some(logprobs) = &mut logprobs {
            for token in stretch.tokens {
                logprobs.add(token, *offset, tokenizer);
                *offset += token.shown_text().chars().count();
            }
        }
        let prompt_ids = stretch.prompt.map(|(ids, _)| ids);
        let token_ids = || stretch.tokens.iter().map(|token| token.id).collect();
        Self {
            index: stretch.index,
            text,
            logprobs,
            finish_reason: stretch.end.map(finish_reason),
            stop_reason: stretch.end.and_then(StopReason::of),
            prompt_token_ids: prompt_ids.filter(|_| layout.token_ids),
            token_ids: layout.token_ids.then(token_ids),
        }
    }
}

/// One entry in each list for each token, EOS included. An echoed prompt's first has nulls.
#[derive(Default, Serialize, ToSchema)]
struct CompletionLogprobs<'a> {
    /// Part of a character is written `bytes:\xe9`.
    #[schema(value_type = Vec<String>)]
    tokens: Vec<Cow<'a, str>>,
    token_logprobs: Vec<Option<f32>>,
    /// The likeliest tokens, and the chosen one.
    #[schema(value_type = Vec<Option<std::collections::BTreeMap<String, f32>>>)]
    top_logprobs: Vec<Option<Rivals<'a>>>,
    /// Where the token starts in `text`, in characters.
    text_offset: Vec<usize>,
}

/// A map that keeps its order: likeliest first.
struct Rivals<'a>(Vec<(Cow<'a, str>, f32)>);

impl Serialize for Rivals<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(label, logprob)| (label, logprob)))
    }
}

impl<'a> CompletionLogprobs<'a> {
    fn add(&mut self, token: &Token, offset: usize, tokenizer: &'a Tokenizer) {
        let rivals = |logprob| {
            let mut rivals = Vec::with_capacity(token.top.len() + 1);
            for &(id, logprob) in token.top.iter().chain([&(token.id, logprob)]) {
                // Where two tokens read the same, the likelier stands.
                let label = label(id, tokenizer);
                if !rivals.iter().any(|(other, _)| *other == label) {
                    rivals.push((label, logprob));
                }
            }
            Rivals(rivals)
        };
        self.tokens.push(label(token.id, tokenizer));
        self.token_logprobs.push(token.logprob);
        self.top_logprobs.push(token.logprob.map(rivals));
        self.text_offset.push(offset);
    }

    fn add_prompt(&mut self, tokens: &[Token], mut text: &str, tokenizer: &'a Tokenizer) {
        let mut offset = 0;
        for token in tokens {
            self.add(token, offset, tokenizer);
            // The tokenizer may have added the token, as BOS, or a space before it, or have
            // normalized its letters.
            let width = |piece: &str| piece.chars().count();
            let spellings = [Some(token.text.as_str()), token.text.strip_prefix(' ')];
            let mut spellings = spellings.into_iter().flatten();
            let characters = match spellings.find(|piece| text.starts_with(piece)) {
                Some(piece) => width(piece),
                None if tokenizer.is_special(token.id) => 0,
                None => width(&token.text),
            };
            let mut rest = text.chars();
            offset += rest.by_ref().take(characters).count();
            text = rest.as_str();
        }
    }
}

/// Labels are keys, so parts of characters must not all read U+FFFD. This is OpenAI's notation.
fn label(id: TokenId, tokenizer: &Tokenizer) -> Cow<'_, str> {
    let bytes = tokenizer.bytes(id);
    str::from_utf8(bytes).map_or_else(
        |_| {
            let escapes = bytes.iter().map(|byte| format!("\\x{byte:02x}"));
            format!("bytes:{}", escapes.collect::<String>()).into()
        },
        Cow::from,
    )
}
