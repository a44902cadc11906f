//! Incremental decoding for any decoder: decode the last few tokens, and keep what is new.

use tgi_trtllm_bridge::TokenId;

use super::Tokenizer;

/// Released tokens that are decoded again with each new one.
pub(super) const CONTEXT: usize = 8;
/// A run of tokens that never forms a character is released at this length, to bound the work.
const MAX_WAITING: usize = 32;

pub(super) struct Window {
    ids: Vec<TokenId>,
    /// How many of `ids` have been released, and their text.
    released: usize,
    text: String,
}

impl Window {
    pub(super) fn new(tokenizer: &Tokenizer, context: Vec<TokenId>) -> Self {
        let mut window = Self {
            ids: context,
            released: 0,
            text: String::new(),
        };
        window.slide(tokenizer);
        window
    }

    pub(super) fn push(&mut self, tokenizer: &Tokenizer, id: TokenId, out: &mut String) {
        self.ids.push(id);
        let text = tokenizer.decode(&self.ids);
        let unfinished = text.ends_with(char::REPLACEMENT_CHARACTER);
        if !unfinished || self.ids.len() - self.released >= MAX_WAITING {
            self.release(tokenizer, &text, out);
        }
    }

    pub(super) fn finish(&mut self, tokenizer: &Tokenizer, out: &mut String) {
        if self.ids.len() > self.released {
            self.release(tokenizer, &tokenizer.decode(&self.ids), out);
        }
    }

    fn release(&mut self, tokenizer: &Tokenizer, text: &str, out: &mut String) {
        match text.strip_prefix(&self.text) {
            Some(new) => out.push_str(new),
            // The new tokens changed text that is already out, so they are read on their own.
            None => out.push_str(&tokenizer.decode(&self.ids[self.released..])),
        }
        self.slide(tokenizer);
    }

    fn slide(&mut self, tokenizer: &Tokenizer) {
        self.ids.drain(..self.ids.len().saturating_sub(CONTEXT));
        self.text = tokenizer.decode(&self.ids);
        // A window that starts inside a character would spoil the bytes that follow.
        while self.ids.len() > 1 && self.text.starts_with(char::REPLACEMENT_CHARACTER) {
            self.ids.remove(0);
            self.text = tokenizer.decode(&self.ids);
        }
        self.released = self.ids.len();
    }
}
