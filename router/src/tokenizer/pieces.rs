//! Every token's bytes, worked out once, so that decoding a token is a copy.

use std::collections::HashMap;

use serde_json::{Value, json};
use tgi_trtllm_bridge::TokenId;

/// How a tokenizer's decoder turns tokens into text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scheme {
    /// Each character of a token stands for one byte, as in GPT-2.
    ByteLevel,
    /// `▁` stands for a space, and with byte fallback `<0xNN>` for a byte.
    SentencePiece { byte_fallback: bool },
    /// A token's text may depend on its neighbours.
    Other,
}

impl Scheme {
    fn of(tokenizer: &tokenizers::Tokenizer) -> Self {
        let decoder = serde_json::to_value(tokenizer.get_decoder()).unwrap_or_default();
        let steps = decoder["decoders"].as_array();
        let steps = steps.map_or(std::slice::from_ref(&decoder), Vec::as_slice);
        let name = |step: &Value| match step["type"].as_str() {
            Some("ByteLevel") => "bytes",
            Some("ByteFallback") => "fallback",
            Some("Fuse") => "fuse",
            Some("Metaspace") if step["replacement"] == "▁" => "metaspace",
            Some("Replace")
                if step["pattern"] == json!({"String": "▁"}) && step["content"] == " " =>
            {
                "spaces"
            }
            Some("Strip") if step["content"] == " " && step["start"] == 1 && step["stop"] == 0 => {
                "strip"
            }
            _ => "other",
        };
        match steps.iter().map(name).collect::<Vec<_>>()[..] {
            ["bytes"] => Self::ByteLevel,
            ["metaspace" | "spaces"] => Self::SentencePiece {
                byte_fallback: false,
            },
            ["spaces", "fallback"]
            | ["spaces", "fallback", "fuse"]
            | ["spaces", "fallback", "fuse", "strip"] => Self::SentencePiece {
                byte_fallback: true,
            },
            _ => Self::Other,
        }
    }
}

pub(super) struct Pieces {
    pub(super) scheme: Scheme,
    bytes: Vec<u8>,
    /// Token `id` is `bytes[bounds[id]..bounds[id + 1]]`.
    bounds: Vec<usize>,
    special: Vec<bool>,
}

impl Pieces {
    pub(super) fn new(tokenizer: &tokenizers::Tokenizer) -> Self {
        let scheme = Scheme::of(tokenizer);
        let alphabet = byte_level_alphabet();
        let count = tokenizer.get_vocab(true).into_values().max();
        let count = count.map_or(0, |last| last + 1);
        let (mut bytes, mut bounds, mut special) = (Vec::new(), vec![0], Vec::new());
        for id in 0..count {
            let token = tokenizer.id_to_token(id).unwrap_or_default();
            special.push(tokenizer.get_added_vocabulary().is_special_token(&token));
            bytes.extend(match scheme {
                Scheme::ByteLevel => {
                    let mapped = token.chars().map(|letter| alphabet.get(&letter).copied());
                    // Added tokens are stored as plain text.
                    let mapped: Option<Vec<u8>> = mapped.collect();
                    mapped.unwrap_or_else(|| token.into_bytes())
                }
                Scheme::SentencePiece { byte_fallback } => match fallback_byte(&token) {
                    Some(byte) if byte_fallback => vec![byte],
                    _ => token.replace('▁', " ").into_bytes(),
                },
                Scheme::Other => text_after_itself(tokenizer, id).into_bytes(),
            });
            bounds.push(bytes.len());
        }
        Self {
            scheme,
            bytes,
            bounds,
            special,
        }
    }

    pub(super) fn bytes(&self, id: TokenId) -> &[u8] {
        match self.bounds.get(id as usize..id as usize + 2) {
            Some(&[start, end]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    pub(super) fn is_special(&self, id: TokenId) -> bool {
        self.special.get(id as usize).is_some_and(|&is| is)
    }
}

/// GPT-2's table: a visible Latin-1 byte is itself, and the others count up from U+0100.
fn byte_level_alphabet() -> HashMap<char, u8> {
    let mut stand_ins = '\u{100}'..;
    let letter = |byte| match byte {
        0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff => Some((char::from(byte), byte)),
        _ => Some((stand_ins.next()?, byte)),
    };
    (0..=u8::MAX).filter_map(letter).collect()
}

fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16)
        .ok()
        .filter(|_| digits.len() == 2)
}

/// Decoders treat a text's first token differently, so this gives the token a neighbour.
fn text_after_itself(tokenizer: &tokenizers::Tokenizer, id: TokenId) -> String {
    let decode = |ids: &[TokenId]| tokenizer.decode(ids, false).unwrap_or_default();
    let (once, twice) = (decode(&[id]), decode(&[id, id]));
    match twice.strip_prefix(&once) {
        Some(second) if !second.is_empty() => second.into(),
        _ => once,
    }
}
