//! Decodes a sequence one token at a time, in the context of what came before.

use tgi_trtllm_bridge::TokenId;

use super::Tokenizer;
use super::pieces::Scheme;
use super::window::{CONTEXT, Window};

pub(crate) struct Decoder(State);

enum State {
    Pieces {
        /// The first bytes of a character whose last has not come.
        unfinished: Vec<u8>,
        /// No text has come yet, so SentencePiece may drop a leading space.
        at_start: bool,
    },
    Window(Window),
}

impl Decoder {
    /// Continues the text of those tokens of `prompt` that are `shown`.
    pub(crate) fn new(
        tokenizer: &Tokenizer,
        prompt: &[TokenId],
        shown: impl Fn(TokenId) -> bool,
    ) -> Self {
        let has_text = |&id: &TokenId| shown(id) && !tokenizer.bytes(id).is_empty();
        let context = prompt.iter().rev().copied().filter(has_text);
        let mut context: Vec<_> = context.take(CONTEXT).collect();
        context.reverse();
        if tokenizer.pieces.scheme == Scheme::Other {
            return Self(State::Window(Window::new(tokenizer, context)));
        }
        let mut decoder = Self(State::Pieces {
            unfinished: Vec::new(),
            at_start: context.is_empty(),
        });
        let mut prompt_text = String::new();
        for id in context {
            decoder.push(tokenizer, id, &mut prompt_text);
        }
        decoder
    }

    /// Appends to `out` the characters that this token completes.
    pub(crate) fn push(&mut self, tokenizer: &Tokenizer, id: TokenId, out: &mut String) {
        let piece = tokenizer.bytes(id);
        match &mut self.0 {
            State::Window(window) => window.push(tokenizer, id, out),
            State::Pieces { .. } if piece.is_empty() => {}
            State::Pieces {
                unfinished,
                at_start,
            } => match (std::mem::take(at_start), str::from_utf8(piece)) {
                (true, Ok(_)) => out.push_str(&tokenizer.decode(&[id])),
                (false, Ok(text)) if unfinished.is_empty() => out.push_str(text),
                _ => {
                    unfinished.extend_from_slice(piece);
                    drain_characters(unfinished, tokenizer.pieces.scheme, out);
                }
            },
        }
    }

    /// Appends U+FFFD for a character that will now never be finished.
    pub(crate) fn finish(&mut self, tokenizer: &Tokenizer, out: &mut String) {
        match &mut self.0 {
            State::Window(window) => window.finish(tokenizer, out),
            State::Pieces { unfinished, .. } => {
                replace(&std::mem::take(unfinished), tokenizer.pieces.scheme, out);
            }
        }
    }
}

impl Tokenizer {
    /// The text that each of the ids adds to those before it, special tokens included.
    pub(crate) fn texts(&self, ids: &[TokenId]) -> Vec<String> {
        let mut decoder = Decoder::new(self, &[], |_| true);
        let text_of = |&id| {
            let mut text = String::new();
            decoder.push(self, id, &mut text);
            text
        };
        ids.iter().map(text_of).collect()
    }
}

/// Moves everything to `out` but a tail that more bytes could make a character of.
fn drain_characters(bytes: &mut Vec<u8>, scheme: Scheme, out: &mut String) {
    let mut chunks = bytes.utf8_chunks().peekable();
    let mut kept = 0;
    while let Some(chunk) = chunks.next() {
        out.push_str(chunk.valid());
        let rest = chunk.invalid();
        let cut_short = str::from_utf8(rest).is_err_and(|error| error.error_len().is_none());
        if cut_short && chunks.peek().is_none() {
            kept = rest.len();
        } else {
            replace(rest, scheme, out);
        }
    }
    bytes.drain(..bytes.len() - kept);
}

/// Byte-level decoders write one U+FFFD for a broken character, SentencePiece one for each byte.
fn replace(broken: &[u8], scheme: Scheme, out: &mut String) {
    let count = match scheme {
        Scheme::ByteLevel => broken.len().min(1),
        _ => broken.len(),
    };
    out.extend(std::iter::repeat_n(char::REPLACEMENT_CHARACTER, count));
}
