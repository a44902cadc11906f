//! Tokenizes a long text in slices, because the library takes hundreds of bytes of memory for each
//! byte of text that it holds.
//!
//! Neighbouring slices overlap. They are joined only at a cut after which both have the same
//! tokens, so whatever a tokenizer does at the ends of a text does not show.

use std::ops::Range;

use tgi_trtllm_bridge::TokenId;
use tokenizers::{Encoding, Result};

/// A token and the bytes of the text that it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) id: TokenId,
    pub(crate) start: usize,
    pub(crate) stop: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Slicing {
    /// A slice ends at the first cut after so many bytes.
    pub(super) bytes: usize,
    /// The least text that is looked at on each side of a cut. Far more than a token holds.
    pub(super) context: usize,
    /// A text that would need a longer slice is refused.
    pub(super) longest: usize,
}

impl Slicing {
    pub(super) const USUAL: Self = Self {
        bytes: 32 << 10,
        context: 256,
        longest: 256 << 10,
    };
}

/// Where one slice's tokens end and the next one's begin, and the overlap around that place.
#[derive(Default)]
struct Cut {
    overlap: Range<usize>,
    /// The overlap's tokens on each side.
    before: Vec<TokenId>,
    after: Vec<TokenId>,
}

impl Slicing {
    /// Gives what `encode` gives for the whole text, with each token mapped by `keep`.
    pub(super) fn encode<T>(
        self,
        text: &str,
        add_special_tokens: bool,
        encode: impl Fn(&str, bool) -> Result<Encoding>,
        keep: impl Fn(Span) -> T,
    ) -> Result<Vec<T>> {
        let encode_slice = |slice: &str, special| match slice.len() {
            bytes if bytes > self.longest => Err(format!(
                "it has {bytes} bytes in a row with almost no break between words, \
                 and the limit is {}",
                self.longest
            )
            .into()),
            _ => encode(slice, special),
        };
        if text.len() > 2 * self.bytes
            && let Some(tokens) = self.sliced(text, add_special_tokens, &encode_slice, &keep)?
        {
            return Ok(tokens);
        }
        let whole = encode(text, add_special_tokens)?;
        Ok(spans(&whole, 0).map(keep).collect())
    }

    /// `None` if two slices disagree about their overlap.
    fn sliced<T>(
        self,
        text: &str,
        add_special_tokens: bool,
        encode: &impl Fn(&str, bool) -> Result<Encoding>,
        keep: &impl Fn(Span) -> T,
    ) -> Result<Option<Vec<T>>> {
        let mut tokens = Vec::new();
        let mut cut = Cut::default();
        loop {
            let start = cut.overlap.start;
            let next = self.next_cut(text, cut.overlap.end + self.bytes, encode)?;
            let end = next.as_ref().map_or(text.len(), |next| next.overlap.end);
            let slice = encode(&text[start..end], add_special_tokens)?;
            // The mask marks what the post-processor put around the slice, such as BOS.
            let added = slice.get_special_tokens_mask().iter();
            let opening = added.clone().take_while(|&&mask| mask == 1).count();
            let closing = added.rev().take_while(|&&mask| mask == 1).count();
            let after = next.as_ref().map_or(&[][..], |next| &next.after);
            let own = slice.get_ids().get(opening..slice.len() - closing);
            let own = own.and_then(|ids| ids.strip_prefix(&cut.before[..])?.strip_suffix(after));
            let Some(own) = own else {
                return Ok(None);
            };
            let skipped = opening + cut.before.len();
            let first = if start == 0 { 0 } else { skipped };
            let last = skipped + own.len() + if next.is_some() { 0 } else { closing };
            tokens.extend(spans(&slice, start).take(last).skip(first).map(keep));
            match next {
                Some(next) => cut = next,
                None => return Ok(Some(tokens)),
            }
        }
    }

    fn next_cut(
        self,
        text: &str,
        mut from: usize,
        encode: &impl Fn(&str, bool) -> Result<Encoding>,
    ) -> Result<Option<Cut>> {
        let mut step = 1;
        while let Some(start) = word_edge(text, from)
            && let Some(at) = word_edge(text, start + self.context)
            && let Some(end) = word_edge(text, at + self.context)
        {
            let before = encode(&text[start..at], false)?.get_ids().to_vec();
            let both = encode(&text[start..end], false)?;
            if let Some(after) = both.get_ids().strip_prefix(&before[..]) {
                let (overlap, after) = (start..end, after.to_vec());
                return Ok(Some(Cut {
                    overlap,
                    before,
                    after,
                }));
            }
            // Growing steps bound the time spent on a text that cannot be cut.
            (from, step) = (at + step, step * 2);
        }
        Ok(None)
    }
}

/// The first place after `from` where letters, digits or marks give way to another kind. Inside a
/// run of one kind, the tokens can depend on where the run began, however far back that is.
fn word_edge(text: &str, from: usize) -> Option<usize> {
    let kind = |c: char| (c.is_alphabetic(), c.is_numeric(), c.is_whitespace());
    let from = (from..text.len()).find(|&index| text.is_char_boundary(index))?;
    let rest = &text[from..];
    let mut pairs = rest.chars().zip(rest.char_indices().skip(1));
    let edge = pairs.find(|&(left, (_, right))| !left.is_whitespace() && kind(left) != kind(right));
    edge.map(|(_, (index, _))| from + index)
}

/// `start` is where the encoded text lies in the whole. A token that was added has no place.
fn spans(encoding: &Encoding, start: usize) -> impl Iterator<Item = Span> {
    let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
    let tokens = tokens.zip(encoding.get_special_tokens_mask());
    tokens.map(move |((&id, &(first, last)), &added)| {
        let shift = if added == 1 { 0 } else { start };
        Span {
            id,
            start: first + shift,
            stop: last + shift,
        }
    })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;
    use serde_json::{Value, json};
    use tokenizers::Tokenizer;

    use super::*;

    const SMALL: Slicing = Slicing {
        bytes: 24,
        context: 12,
        longest: usize::MAX,
    };

    /// Merges that span words, marks and digits, behind each usual way to split a text.
    fn tokenizers() -> Vec<Tokenizer> {
        let merges = [
            ["a", "a"],
            ["a", "b"],
            ["▁", "ab"],
            ["Ġ", "ab"],
            ["▁", "▁"],
            ["Ġ", "Ġ"],
            ["1", "1"],
            ["ab", "."],
            ["b", "▁"],
            ["aa", "aa"],
            [".", "1"],
        ];
        let letters = ["<s>", "</s>", "?", "a", "b", "1", ".", "▁", "Ġ", "鲸"].map(String::from);
        let tokens = letters.into_iter().chain(merges.map(|pair| pair.concat()));
        let vocab: serde_json::Map<_, _> = tokens.zip((0..).map(Value::from)).collect();
        let special = |name: &str| json!({"id": name, "ids": [vocab[name]], "tokens": [name]});
        let piece = |name| json!({"SpecialToken": {"id": name, "type_id": 0}});
        let bytes = |prefix, regex| {
            json!({"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": true,
                   "use_regex": regex})
        };
        let digits = json!({"type": "Split", "behavior": "Isolated", "invert": false,
                            "pattern": {"Regex": r" ?\p{L}+|\p{N}{1,3}|\s+(?!\S)"}});
        let prepend = json!({"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]});
        let metaspace = json!({"type": "Metaspace", "replacement": "▁",
                               "prepend_scheme": "first", "split": false});
        let in_threes = json!({"type": "Sequence", "pretokenizers": [digits, bytes(false, false)]});
        let build = |(normalizer, pre_tokenizer): (Value, Value)| {
            let json = json!({
                "added_tokens": [{"id": 1, "content": "</s>", "special": true, "single_word": false,
                                  "lstrip": true, "rstrip": true, "normalized": false}],
                "normalizer": normalizer,
                "pre_tokenizer": pre_tokenizer,
                "post_processor": {
                    "type": "TemplateProcessing",
                    "single": [piece("<s>"), {"Sequence": {"id": "A", "type_id": 0}}, piece("</s>")],
                    "pair": [],
                    "special_tokens": {"<s>": special("<s>"), "</s>": special("</s>")},
                },
                "model": {"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": "?"},
            });
            json.to_string().parse().unwrap()
        };
        let plain = [bytes(false, true), bytes(true, true), in_threes, metaspace];
        let kinds = plain.map(|each| (Value::Null, each)).into_iter();
        kinds.chain([(prepend, Value::Null)]).map(build).collect()
    }

    fn texts() -> impl Strategy<Value = String> {
        let part = prop_oneof![
            30 => "[ab1. \n鲸]| ab|ab\\.|</s>",
            1 => "a{20,40}|1{20,40}| {20,40}",
        ];
        prop::collection::vec(part, 0..150).prop_map(|parts| parts.concat())
    }

    #[test]
    fn slices_have_the_tokens_and_offsets_of_the_whole() {
        let tokenizers = tokenizers();
        let config = ProptestConfig {
            failure_persistence: None,
            ..Default::default()
        };
        proptest!(config, |(text in texts(), special: bool)| {
            for tokenizer in &tokenizers {
                let encode = |text: &str, special| tokenizer.encode(text, special);
                let sliced = SMALL.encode(&text, special, encode, |s| (s.id, (s.start, s.stop)));
                let whole = encode(&text, special).unwrap();
                let expected = whole.get_ids().iter().copied().zip(whole.get_offsets().to_vec());
                prop_assert_eq!(sliced.unwrap(), expected.collect::<Vec<_>>());
            }
        });
    }

    #[test]
    fn the_library_never_holds_much_of_a_text() {
        let text = "ab. aa 11 鲸.".repeat(200);
        for tokenizer in tokenizers() {
            let longest = Cell::new(0);
            let encode = |text: &str, special| {
                longest.set(text.len().max(longest.get()));
                tokenizer.encode_fast(text, special)
            };
            SMALL.encode(&text, true, encode, |span| span.id).unwrap();
            assert!(longest.get() < text.len() / 10, "{longest:?}");
        }
    }
}
