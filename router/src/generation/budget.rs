//! Ends a model's reasoning at its budget. No backend can be told to, so the router writes the
//! closing marker itself and submits the sequence again, which the prefix cache makes cheap.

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
    /// `None` if the answer's own length limit comes first.
    pub(super) fn new(limit: &ReasoningLimit, client: &Client, request: &Request) -> Option<Self> {
        if limit.tokens >= request.max_new_tokens {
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

    /// Counts a token, and says whether the reasoning must end after it.
    pub(super) fn spend(&mut self, token: &Token) -> bool {
        self.generated.push(token.id);
        token.reasoning && self.generated.len() >= self.limit.tokens as usize
    }

    /// The closing marker as an update, and what follows it if there is room for more.
    pub(super) fn close(mut self) -> (Update, Option<Updates>) {
        let closing = &self.limit.closing;
        self.generated.extend_from_slice(closing);
        let (mut request, spent) = (self.request, self.generated.len() as u32);
        request.prompt = [&request.prompt[..], &self.generated[..]].concat().into();
        request.max_new_tokens = request.max_new_tokens.saturating_sub(spent);
        request.min_new_tokens = request.min_new_tokens.saturating_sub(spent);
        request.prompt_logprobs = false;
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
