//! Ends a model's reasoning at its budget, and starts a grammar where the reasoning ends. No backend
//! can be told to do either, so the router writes the closing marker itself and submits the
//! sequence again, which the prefix cache makes cheap.

use tgi_trtllm_bridge::{self as bridge, Client, Request, TokenId, Update, Updates};

use super::Token;
use crate::request::ReasoningLimit;

pub(super) struct Budget {
    limit: ReasoningLimit,
    client: Client,
    request: Request,
    generated: Vec<TokenId>,
}

impl Budget {
    /// `None` if the answer's own length limit comes first, and no grammar waits.
    pub(super) fn new(limit: &ReasoningLimit, client: &Client, request: &Request) -> Option<Self> {
        if limit.tokens >= request.max_new_tokens && limit.grammar.is_none() {
            return None;
        }
        // The reasoning becomes part of a prompt, so it must also fit one.
        let taken = (request.prompt.len() + limit.closing.len()) as u32;
        let most_input = client.backend().limits.max_input_tokens;
        let mut limit = limit.clone();
        limit.tokens = limit.tokens.min(most_input.saturating_sub(taken));
        Some(Self {
            limit,
            client: client.clone(),
            request: request.clone(),
            generated: Vec::new(),
        })
    }

    pub(super) fn holds_grammar(&self) -> bool {
        self.limit.grammar.is_some()
    }

    /// Whether this token would end the sequence before its grammar has been applied.
    pub(super) fn stops_too_soon(&self, id: TokenId) -> bool {
        self.holds_grammar() && self.request.stop_token_ids.contains(&id)
    }

    /// Counts a token, and says whether the sequence must be submitted again after it.
    pub(super) fn spend(&mut self, token: &Token) -> bool {
        self.generated.push(token.id);
        match token.reasoning {
            true => self.generated.len() >= self.limit.tokens as usize,
            false => self.holds_grammar(),
        }
    }

    /// What the router writes, as an update, and what follows it if there is room for more.
    pub(super) fn close(mut self, still_reasoning: bool) -> (Update, Option<Updates>) {
        let closing = match still_reasoning {
            true => &self.limit.closing,
            false => &self.limit.after_marker,
        };
        self.generated.extend_from_slice(closing);
        let (mut request, spent) = (self.request, self.generated.len() as u32);
        request.prompt = [&request.prompt[..], &self.generated[..]].concat().into();
        request.max_new_tokens = request.max_new_tokens.saturating_sub(spent);
        request.min_new_tokens = request.min_new_tokens.saturating_sub(spent);
        request.prompt_logprobs = false;
        request.grammar = self.limit.grammar.take().or(request.grammar);
        let most_input = self.client.backend().limits.max_input_tokens as usize;
        let goes_on = request.max_new_tokens > 0 && request.prompt.len() <= most_input;
        let tokens = closing.iter().map(|&id| bridge::Token::new(id, None));
        let update = Update {
            tokens: tokens.collect(),
            end: (!goes_on).then_some(bridge::End::Length),
            ..Update::default()
        };
        (update, goes_on.then(|| self.client.submit(request)))
    }
}
