//! A completion's choice. A chunk holds a stretch of one, and a whole answer all of it.

use std::borrow::Cow;

use serde::{Serialize, Serializer};
use tgi_trtllm_bridge::TokenId;
use utoipa::ToSchema;

use super::echo::Echo;
use crate::api::openai::envelope::{StopReason, finish_reason};
use crate::api::openai::report::{Extra, PromptLogprobs, Report, extra};
use crate::{End, Token, Tokenizer};

/// What each choice holds besides the answer's text.
pub(super) struct Layout {
    /// One for each prompt.
    pub(super) echo: Option<Vec<Echo>>,
    pub(super) choices_per_prompt: usize,
    pub(super) report: Report,
}

pub(super) struct Stretch<'a> {
    pub(super) index: usize,
    /// On the first stretch: the prompt, and its tokens if they were scored.
    pub(super) prompt: Option<(&'a [TokenId], &'a [Token])>,
    pub(super) text: &'a str,
    pub(super) tokens: &'a [Token],
    pub(super) end: Option<&'a End>,
    pub(super) is_whole: bool,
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
    #[schema(value_type = Option<Vec<u32>>)]
    prompt_token_ids: Extra<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<u32>>)]
    token_ids: Extra<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<PromptLogprobs>)]
    prompt_logprobs: Extra<PromptLogprobs<'a>>,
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
        let report = layout.report;
        let mut logprobs = report.logprobs.map(|_| CompletionLogprobs::default());
        if let (Some(echoes), Some((ids, scored))) = (&layout.echo, stretch.prompt) {
            let echo = &echoes[stretch.index / layout.choices_per_prompt];
            let named = echo.named(ids, tokenizer);
            let (echo, starts) = echo.text(ids, scored, tokenizer);
            if let Some(logprobs) = &mut logprobs {
                for (token, start) in scored.iter().zip(starts) {
                    logprobs.add(token, start, report, tokenizer);
                }
                for (position, name) in logprobs.tokens.iter_mut().enumerate() {
                    if !named.contains(&position) && !report.names_by_id {
                        *name = Cow::default();
                    }
                }
                *offset = echo.chars().count();
            }
            text = (echo + stretch.text).into();
        }
        if let Some(logprobs) = &mut logprobs {
            for token in stretch.tokens {
                logprobs.add(token, *offset, report, tokenizer);
                *offset += token.shown_text().chars().count();
            }
        }
        let prompt_ids = stretch.prompt.map(|(ids, _)| ids);
        let scores = (stretch.prompt).and_then(|(_, scored)| report.prompt(scored, tokenizer));
        let token_ids = || stretch.tokens.iter().map(|token| token.id).collect();
        Self {
            index: stretch.index,
            text,
            logprobs,
            finish_reason: stretch.end.map(finish_reason),
            stop_reason: stretch.end.and_then(StopReason::of),
            prompt_token_ids: extra(prompt_ids.filter(|_| report.token_ids), stretch.is_whole),
            token_ids: extra(report.token_ids.then(token_ids), stretch.is_whole),
            prompt_logprobs: extra(scores, stretch.is_whole),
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
    fn add(&mut self, token: &Token, offset: usize, report: Report, tokenizer: &'a Tokenizer) {
        let name = |id| report.name(id, || label(id, tokenizer));
        let rivals = |logprob| {
            let mut rivals = Vec::with_capacity(token.top.len() + 1);
            for &(id, logprob) in report.likeliest(token).iter().chain([&(token.id, logprob)]) {
                // Of two tokens with the same text, the likelier is kept.
                let label = name(id);
                if !rivals.iter().any(|(other, _)| *other == label) {
                    rivals.push((label, logprob));
                }
            }
            Rivals(rivals)
        };
        self.tokens.push(name(token.id));
        self.token_logprobs.push(token.logprob);
        self.top_logprobs.push(token.logprob.map(rivals));
        self.text_offset.push(offset);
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
