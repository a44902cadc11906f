//! TGI's stream: one event for each token, and the whole text with the last.

use std::sync::Arc;

use serde::Serialize;
use utoipa::ToSchema;

use super::Tgi;
use super::request::Layout;
use super::response::{TgiToken, finish_reason};
use crate::api::sse::{Encoder, Events};
use crate::{Generation, Model, Step, Token};

#[derive(Serialize, ToSchema)]
pub(super) struct StreamResponse<'a> {
    /// Counts from 1.
    index: u32,
    token: TgiToken<'a>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    top_tokens: Vec<TgiToken<'a>>,
    /// Null until the last event.
    generated_text: Option<&'a str>,
    /// In the last event, if asked for.
    details: Option<StreamDetails>,
}

#[derive(Serialize, ToSchema)]
struct StreamDetails {
    finish_reason: &'static str,
    generated_tokens: u32,
    seed: Option<u64>,
    input_length: u32,
}

pub(super) struct TokenEvents {
    model: Arc<Model>,
    details: bool,
    text: String,
    index: u32,
}

impl TokenEvents {
    pub(super) fn new(model: Arc<Model>, layout: Layout) -> Self {
        Self {
            model,
            details: layout.details,
            text: layout.prefix,
            index: 0,
        }
    }
}

impl Encoder for TokenEvents {
    type Api = Tgi;

    fn step(&mut self, step: Step, generation: &Generation, events: &mut Events) {
        // The last event needs a token even if the backend ended the sequence without one.
        let token = step.token.unwrap_or_else(|| Token {
            hidden: true,
            ..Token::default()
        });
        self.index += 1;
        self.text.push_str(token.shown_text());
        let details = step.end.as_ref().filter(|_| self.details);
        events.data(&StreamResponse {
            index: self.index,
            token: TgiToken::new(&token),
            top_tokens: TgiToken::top(&token, self.model.tokenizer()),
            generated_text: step.end.is_some().then_some(&self.text),
            details: details.map(|end| StreamDetails {
                finish_reason: finish_reason(end),
                generated_tokens: end.generated_tokens,
                seed: end.seed,
                input_length: generation.usage().prompt_tokens,
            }),
        });
    }
}
