//! A finished chat as training data, read and rendered as `/v1/chat/completions` would.

use tgi_trtllm_bridge::TokenId;

use super::body::parse_now;
use super::openai::ChatRequest;
use crate::tokenizer::Span;
use crate::{Error, Model};

impl Model {
    /// Takes a chat request's JSON. Gives its ids, and for each whether the assistant wrote it.
    pub fn encode_transcript(&self, body: &str) -> Result<(Vec<TokenId>, Vec<bool>), Error> {
        let chat = parse_now::<ChatRequest>(body.as_bytes())?.take_conversation()?;
        if chat.count_images() > 0 {
            let problem = "has an image, and hidden states are captured for text alone";
            return Err(Error::invalid("messages", problem));
        }
        let text_of = |id: &TokenId| self.tokenizer.texts(&[*id]).concat();
        let turn_ends = self.config.eos_token_ids.iter().map(text_of);
        let turn_ends: Vec<_> = turn_ends.filter(|text| !text.is_empty()).collect();
        let transcript = self.templates.transcript(chat, &turn_ends)?;
        let token = |Span { id, start, stop }| {
            let mut turns = transcript.assistant_spans.iter();
            (id, turns.any(|turn| start < turn.end && stop > turn.start))
        };
        let tokens = self.tokenizer.spans(&transcript.text, false)?;
        Ok(tokens.into_iter().map(token).unzip())
    }
}
