//! The JSON for a value whose spelling does not settle its type.

use serde_json::{Number, Value};

use super::literal::Literal;
use super::step::Step;
use super::types::{Part, Types};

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

/// The text between XML tags, or a string where the schema allows none.
pub(super) fn from_text(text: &str, types: Types, path: &[Part], schema: &Value) -> String {
    let word = text.trim();
    let may_be_string = types.has(Types::STRING);
    let reading = match scalar(word) {
        Some((json, kind)) => Some((json.to_owned(), kind)),
        None if word.starts_with(['{', '[']) => container(word, may_be_string, path, schema),
        None if may_be_string => None,
        None if word.starts_with('(') => container(word, false, path, schema),
        None => loose_scalar(word),
    };
    match reading {
        Some((json, kind)) if types.admits(kind) => json,
        _ => Value::from(text).to_string(),
    }
}

/// If the text `may_be_string`, only JSON and Python's literals are anything else.
fn container(
    text: &str,
    may_be_string: bool,
    path: &[Part],
    schema: &Value,
) -> Option<(String, Types)> {
    let (mut literal, mut json) = (Literal::at(path), String::new());
    let mut letters = text.chars();
    if !letters.any(|c| literal.feed(c, schema, &mut json) == Step::Done) {
        literal.close(schema, &mut json);
    }
    let kind = match json.starts_with('{') {
        true => Types::OBJECT,
        false => Types::ARRAY,
    };
    let is_plain = letters.as_str().is_empty() && !(literal.guessed && may_be_string);
    is_plain.then_some((json, kind))
}

/// `"5"`, `TRUE`, `+5`, `007` or `.5`.
fn loose_scalar(word: &str) -> Option<(String, Types)> {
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
