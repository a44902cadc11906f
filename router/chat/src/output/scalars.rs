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
