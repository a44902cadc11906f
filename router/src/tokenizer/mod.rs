//! Text to token ids, and token ids to text one at a time.

mod decoder;
mod pieces;
mod window;

use std::borrow::Cow;
use std::str::FromStr;

use tgi_trtllm_bridge::TokenId;

pub(crate) use self::decoder::Decoder;
use self::pieces::Pieces;
use crate::{Error, ErrorKind};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    pieces: Pieces,
}

/// A token and the bytes of the text that it came from.
pub(crate) struct Span {
    pub(crate) id: TokenId,
    pub(crate) start: usize,
    pub(crate) stop: usize,
}

impl Tokenizer {
    pub(crate) fn from_json(json: &str) -> Result<Self, Error> {
        let unreadable = |cause| {
            let message = format!("cannot read tokenizer.json: {cause}");
            Error::new(ErrorKind::Invalid, message)
        };
        let json = json.trim_start_matches('\u{feff}');
        let mut inner = tokenizers::Tokenizer::from_str(json).map_err(unreadable)?;
        // Training runs leave these in the file, and they would pad or cut every prompt.
        inner.with_padding(None);
        inner.with_truncation(None).map_err(unreadable)?;
        let pieces = Pieces::new(&inner);
        Ok(Self { inner, pieces })
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>, Error> {
        let encoding = self.inner.encode_fast(text, add_special_tokens);
        Ok(encoding.map_err(cannot_encode)?.get_ids().to_vec())
    }

    pub(crate) fn spans(&self, text: &str, add_special_tokens: bool) -> Result<Vec<Span>, Error> {
        let encoding = self.inner.encode(text, add_special_tokens);
        let encoding = encoding.map_err(cannot_encode)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        let spans = tokens.map(|(&id, &(start, stop))| Span { id, start, stop });
        Ok(spans.collect())
    }

    /// What the token adds to a text; part of a character, maybe. A model may have more ids than
    /// its tokenizer, and those add nothing.
    pub fn bytes(&self, id: TokenId) -> &[u8] {
        self.pieces.bytes(id)
    }

    /// The token on its own, with U+FFFD for parts of characters.
    pub fn text(&self, id: TokenId) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes(id))
    }

    pub fn is_special(&self, id: TokenId) -> bool {
        self.pieces.is_special(id)
    }

    /// The library's own decoding, which fails for none of the decoders it has.
    fn decode(&self, ids: &[TokenId]) -> String {
        self.inner.decode(ids, false).unwrap_or_default()
    }
}

fn cannot_encode(cause: tokenizers::Error) -> Error {
    Error::invalid("input", format!("cannot be tokenized: {cause}"))
}
