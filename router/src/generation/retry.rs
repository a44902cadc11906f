//! Enforces `strict` tools when the model is free not to call them. It writes a call in its own
//! format, with no grammar; only if that does not fit is the sequence submitted again, from where
//! the call began and under a grammar.

use tgi_trtllm_bridge::{Client, Grammar, Request, TokenId, Updates};

pub(super) struct Retry {
    client: Client,
    request: Request,
    generated: Vec<TokenId>,
    /// How many of them came before the latest call.
    before_call: usize,
}

impl Retry {
    pub(super) fn new(
        grammar: &Grammar,
        client: &Client,
        request: &Request,
        eos: &[TokenId],
    ) -> Self {
        let mut request = request.clone();
        request.grammar = Some(grammar.clone());
        request.prompt_logprobs = false;
        // A complete grammar allows only EOS, so nothing may forbid that.
        request.min_new_tokens = 0;
        for &id in eos {
            if id < client.backend().limits.vocab_size && !request.stop_token_ids.contains(&id) {
                request.stop_token_ids.push(id);
            }
        }
        Self {
            client: client.clone(),
            request,
            generated: Vec::new(),
            before_call: 0,
        }
    }

    pub(super) fn note(&mut self, id: TokenId, in_call: bool) {
        self.generated.push(id);
        if !in_call {
            self.before_call = self.generated.len();
        }
    }

    /// `None` if the limits leave no room. The tokens of the first try count against them.
    pub(super) fn submit(self) -> Option<Updates> {
        let mut request = self.request;
        let kept = &self.generated[..self.before_call];
        request.prompt = [&request.prompt[..], kept].concat().into();
        request.max_new_tokens =
            (request.max_new_tokens).saturating_sub(self.generated.len() as u32);
        let most_input = self.client.backend().limits.max_input_tokens as usize;
        let has_room = request.max_new_tokens > 0 && request.prompt.len() <= most_input;
        has_room.then(|| self.client.submit(request))
    }
}
