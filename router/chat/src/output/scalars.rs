//! The JSON for a word that may be a number, a boolean or null.

use serde_json::{Number, Value};

use super::types::Types;

/// A number, a boolean or null. Templates print Python's `True` and `None`, so models write them.
pub(super) fn scalar(word: &str) -> Option<(&str, Types)> {
    Some(match word {
        "true" | "True" => ("true", Types::BOOLEAN),
        "false" | "False" => ("false", Types::BOOLEAN),
        "null" | "None" => ("null", Types::NULL),
        _ => (word, Types::of(&word.parse::<Number>().ok()?.into())),
    })
}

/// A word with no quotes, in an object or a list.
pub(super) fn from_word(word: &str, types: Types) -> String {
    match scalar(word) {
        Some((json, kind)) if kind == Types::NULL || types.admits(kind) => json.to_owned(),
        _ => Value::from(word).to_string(),
    }
}

/// `"5"`, `TRUE`, `+5`, `007` or `.5`.
pub(super) fn loose_scalar(word: &str) -> Option<(String, Types)> {
    let word = word.trim_matches(['"', '\'']).to_lowercase();
    if let Some((json, kind)) = scalar(&word) {
        return Some((json.to_owned(), kind));
    }
    let number = match word.parse::<i64>() {
        Ok(whole) => Value::from(whole),
        Err(_) if word.contains('.') => Number::from_f64(word.parse().ok()?)?.into(),
        Err(_) => return None,
    };
    Some((number.to_string(), Types::of(&number)))
}
