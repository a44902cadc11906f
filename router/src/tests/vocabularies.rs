//! Small tokenizers of each kind. In all of them, ids below 256 are bytes, words follow, and the
//! special tokens come last.

use serde_json::{Map, Value, json};
use tgi_trtllm_bridge::TokenId;

const WORDS: [&str; 16] = [
    " The",
    " ferry",
    " leaves",
    " at",
    " harbour",
    "Next",
    " question",
    ":",
    "ab",
    "aab",
    "ba",
    " ",
    "é",
    "鲸鱼",
    "\u{2028}",
    "  a",
];
pub(super) const BOS: TokenId = 256 + WORDS.len() as TokenId;
pub(super) const EOS: TokenId = BOS + 1;
/// A token that the reference decodes to nothing; the server never sees it.
const GAP: TokenId = BOS + 2;
/// The model has a few more ids than the tokenizer.
pub(super) const VOCAB_SIZE: TokenId = BOS + 8;

pub(super) fn word(text: &str) -> TokenId {
    256 + WORDS.iter().position(|word| *word == text).unwrap() as TokenId
}

pub(super) fn bytes(text: &str) -> Vec<TokenId> {
    text.bytes().map(TokenId::from).collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    ByteLevel,
    ByteFallback,
    /// No byte fallback: its byte tokens read as they are written.
    Metaspace,
    /// Byte-level behind a second step, which makes the router decode a window of tokens.
    UnusualByteLevel,
    WordPiece,
}

impl Kind {
    pub(super) const ALL: [Self; 5] = [
        Self::ByteLevel,
        Self::ByteFallback,
        Self::Metaspace,
        Self::UnusualByteLevel,
        Self::WordPiece,
    ];

    pub(super) fn json(self) -> Value {
        let byte_level = json!({
            "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true
        });
        let replace =
            |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let sequence = |steps| json!({"type": "Sequence", "decoders": steps});
        let decoder = match self {
            Self::ByteLevel => byte_level.clone(),
            Self::UnusualByteLevel => sequence(json!([byte_level, {"type": "Fuse"}])),
            Self::ByteFallback => sequence(json!([
                replace("▁", " "),
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ])),
            Self::Metaspace => {
                json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"})
            }
            Self::WordPiece => json!({"type": "WordPiece", "prefix": "##", "cleanup": false}),
        };
        let byte_tokens = (0..=u8::MAX).map(|byte| self.byte_token(byte));
        let tokens = byte_tokens.chain(WORDS.map(|word| self.word_token(word)));
        let tokens = tokens.chain(["<s>".into(), "</s>".into()]);
        let vocab: Map<_, _> = tokens
            .zip(0..)
            .map(|(text, id)| (text, json!(id)))
            .collect();
        assert_eq!(vocab.len(), GAP as usize);
        let special = |id, content| {
            json!({"id": id, "content": content, "special": true, "single_word": false,
                   "lstrip": false, "rstrip": false, "normalized": false})
        };
        json!({
            "added_tokens": [special(BOS, "<s>"), special(EOS, "</s>")],
            "pre_tokenizer": self.is_byte_level().then_some(byte_level),
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
                "pair": [],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
            },
            "decoder": decoder,
            "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
            "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
            "padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "?"},
        })
    }

    fn is_byte_level(self) -> bool {
        matches!(self, Self::ByteLevel | Self::UnusualByteLevel)
    }

    fn byte_token(self, byte: u8) -> String {
        if !self.is_byte_level() {
            return format!("<0x{byte:02X}>");
        }
        let shift = match byte {
            0..=0x20 => 0x100,
            0x7f..=0xa0 => 0xa2,
            0xad => 0x96,
            _ => 0,
        };
        char::from_u32(u32::from(byte) + shift).unwrap().into()
    }

    fn word_token(self, word: &str) -> String {
        // A word of one byte would be that byte's token again.
        let word = if word.len() == 1 && self.is_byte_level() {
            &word.repeat(2)
        } else {
            word
        };
        match (self, word.strip_prefix(' ')) {
            _ if self.is_byte_level() => word.bytes().map(|byte| self.byte_token(byte)).collect(),
            (Self::WordPiece, Some(rest)) if !rest.is_empty() => rest.into(),
            (Self::WordPiece, _) => format!("##{word}"),
            _ => word.replace(' ', "▁"),
        }
    }
}

/// The tokenizers crate's own decoding of whole sequences.
pub(super) struct Reference(Kind, tokenizers::Tokenizer);

impl Reference {
    pub(super) fn new(kind: Kind) -> Self {
        let mut json = kind.json();
        json["model"]["vocab"][""] = GAP.into();
        Self(kind, json.to_string().parse().unwrap())
    }

    /// With byte fallback, the crate turns a whole run of bytes into U+FFFD if one of them is
    /// stray, which no stream could do without holding back every newline. So it is given each
    /// whole character as a run of its own.
    pub(super) fn decode(&self, ids: &[TokenId]) -> String {
        let mut ids: Vec<_> = ids.iter().copied().filter(|&id| id < BOS).collect();
        if self.0 == Kind::ByteFallback {
            let runs = ids.chunk_by(|a, b| (*a < 256) == (*b < 256));
            ids = runs.flat_map(split_at_stray_bytes).collect();
        }
        self.1.decode(&ids, true).unwrap()
    }
}

fn split_at_stray_bytes(run: &[TokenId]) -> Vec<TokenId> {
    let Ok(run_bytes) = run
        .iter()
        .map(|&id| u8::try_from(id))
        .collect::<Result<Vec<_>, _>>()
    else {
        return run.to_vec();
    };
    let mut ids = Vec::new();
    for chunk in run_bytes.utf8_chunks() {
        ids.extend(bytes(chunk.valid()));
        ids.push(GAP);
        ids.extend(chunk.invalid().iter().map(|&byte| TokenId::from(byte)));
        ids.push(GAP);
    }
    ids
}
