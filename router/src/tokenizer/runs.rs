//! An image stands in a prompt as one token, thousands of times over. Each run is encoded once.

use std::iter::repeat_n;

use tgi_trtllm_bridge::TokenId;

use super::Tokenizer;
use crate::Error;

impl Tokenizer {
    /// As `encode`, and faster for a text with long runs of the token `id`.
    pub(crate) fn encode_with_runs(
        &self,
        text: &str,
        add_special_tokens: bool,
        id: TokenId,
    ) -> Result<Vec<TokenId>, Error> {
        // Only an added token never merges with its neighbours.
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        if let Some(token) = added.get(&id).filter(|token| !token.content.is_empty()) {
            let (short, lengths) = shorten_runs(text, &token.content);
            let ids = self.encode(&short, add_special_tokens)?;
            if ids.iter().filter(|&&one| one == id).count() == lengths.len() {
                let mut lengths = lengths.into_iter();
                let run = |one| match one == id {
                    true => repeat_n(one, lengths.next().unwrap_or(1)),
                    false => repeat_n(one, 1),
                };
                return Ok(ids.into_iter().flat_map(run).collect());
            }
        }
        self.encode(text, add_special_tokens)
    }
}

/// The text with `token` once for each run of it, and the runs' lengths.
fn shorten_runs(mut text: &str, token: &str) -> (String, Vec<usize>) {
    let (mut short, mut lengths) = (String::new(), Vec::new());
    while let Some((before, mut rest)) = text.split_once(token) {
        let mut length = 1;
        while let Some(after) = rest.strip_prefix(token) {
            (rest, length) = (after, length + 1);
        }
        short.extend([before, token]);
        lengths.push(length);
        text = rest;
    }
    (short + text, lengths)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    /// Tokens 4 and 5 are added ones, and the second holds the first. Token 0 merges with itself.
    fn tokenizer(strips: bool) -> Tokenizer {
        let added = |id, content| {
            json!({
                "id": id, "content": content, "special": true, "normalized": false,
                "single_word": false, "lstrip": strips, "rstrip": strips,
            })
        };
        let vocab = json!({"a": 0, " ": 1, "aa": 2, "b": 3});
        let file = json!({
            "added_tokens": [added(4, "<i>"), added(5, "b<i>b")],
            "model": {"type": "BPE", "vocab": vocab, "merges": [["a", "a"]]},
        });
        Tokenizer::from_json(&file.to_string()).unwrap()
    }

    proptest! {
        #[test]
        fn the_ids_are_those_of_the_whole_text(
            text in "(a| |b|(<i>){1,4}){0,12}",
            strips: bool,
            id in 0..7_u32,
        ) {
            let tokenizer = tokenizer(strips);
            let expected = tokenizer.encode(&text, true).unwrap();
            prop_assert_eq!(tokenizer.encode_with_runs(&text, true, id).unwrap(), expected);
        }
    }
}
