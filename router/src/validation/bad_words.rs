//! Words that an answer may not hold, as token ids.

use std::collections::BTreeSet;

use tgi_trtllm_bridge::{Limits, Ready, TokenId};

use super::checks::{at_most, check_ids, needs};
use crate::{Error, Tokenizer};

const FIELD: &str = "bad_words";
const MAX_BYTES: usize = 64 << 10;
/// A backend compares them all with the answer in every step.
const MAX_TOKENS: usize = 4096;

/// Gives their size in bytes.
pub(super) fn check(words: &[String], backend: &Ready) -> Result<usize, Error> {
    needs(FIELD, true, backend.capabilities.has(FIELD))?;
    let size = words.iter().map(|word| word.len() + 1).sum();
    at_most(FIELD, size, MAX_BYTES, "bytes")?;
    Ok(size)
}

/// A word has other tokens after a space than without one, and both spellings are banned.
pub(super) fn encode(
    words: &[String],
    tokenizer: &Tokenizer,
    limits: Limits,
) -> Result<Vec<Vec<TokenId>>, Error> {
    let mut spellings = BTreeSet::new();
    for word in words.iter().map(|word| word.trim_start()) {
        for text in [word.to_owned(), format!(" {word}")] {
            let ids = tokenizer.encode(&text, false)?;
            if ids.is_empty() {
                return Err(Error::invalid(FIELD, "cannot hold a blank word"));
            }
            spellings.insert(ids);
        }
    }
    let ids = || spellings.iter().flatten().copied();
    let what = "tokens, with and without a space before each word";
    at_most(FIELD, ids().count(), MAX_TOKENS, what)?;
    check_ids(FIELD, ids(), limits)?;
    Ok(spellings.into_iter().collect())
}
