//! Text to token ids, and token ids to text one at a time.

mod decoder;
mod pieces;
mod runs;
mod slices;
mod window;

use std::borrow::Cow;
use std::str::FromStr;

use tgi_trtllm_bridge::TokenId;

pub(crate) use self::decoder::Decoder;
use self::pieces::Pieces;
use self::slices::Slicing;
pub(crate) use self::slices::Span;
use crate::{Error, ErrorKind};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    pieces: Pieces,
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
        let encode = |text: &str, special| self.inner.encode_fast(text, special);
        let ids = Slicing::USUAL.encode(text, add_special_tokens, encode, |span| span.id);
        ids.map_err(cannot_encode)
    }

    /// The tokens that `add_special_tokens` puts before a text, and those after it.
    pub(crate) fn added_around(&self) -> (Vec<TokenId>, Vec<TokenId>) {
        let sample = self.inner.encode_fast("a", true).unwrap_or_default();
        let mut tokens = sample
            .get_ids()
            .iter()
            .zip(sample.get_special_tokens_mask());
        let added = |(&id, &mask): (&TokenId, &u32)| (mask == 1).then_some(id);
        let before = tokens.by_ref().map_while(added).collect();
        (before, tokens.filter_map(added).collect())
    }

    /// The token as the vocabulary spells it, such as `Ġthe`.
    pub(crate) fn name(&self, id: TokenId) -> Option<String> {
        self.inner.id_to_token(id)
    }

    pub(crate) fn spans(&self, text: &str, add_special_tokens: bool) -> Result<Vec<Span>, Error> {
        self.map_spans(text, add_special_tokens, |span| span)
    }

    pub(crate) fn map_spans<T>(
        &self,
        text: &str,
        add_special_tokens: bool,
        keep: impl Fn(Span) -> T,
    ) -> Result<Vec<T>, Error> {
        let encode = |text: &str, special| self.inner.encode(text, special);
        let spans = Slicing::USUAL.encode(text, add_special_tokens, encode, keep);
        spans.map_err(cannot_encode)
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
    pub(crate) fn decode(&self, ids: &[TokenId]) -> String {
        self.inner.decode(ids, false).unwrap_or_default()
    }
}

fn cannot_encode(cause: tokenizers::Error) -> Error {
    Error::invalid("input", format!("cannot be tokenized: {cause}"))
}
