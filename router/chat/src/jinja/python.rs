//! What Python does with values, where minijinja and its `pycompat` differ or stop short.

use std::borrow::Cow;

use minijinja::value::{Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::error::invalid;

pub(super) fn str(value: &Value) -> Cow<'_, str> {
    match value.as_str() {
        Some(text) => text.into(),
        None if value.is_undefined() => "".into(),
        None => repr(value).into(),
    }
}

fn repr(value: &Value) -> String {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Number => number(value),
        ValueKind::Seq if !value.is_tuple() => {
            let items: Vec<_> = items().map(|item| repr(&item)).collect();
            format!("[{}]", items.join(", "))
        }
        ValueKind::Map => {
            let entry = |key: Value| {
                let item = value.get_item(&key).unwrap_or_default();
                format!("{}: {}", repr(&key), repr(&item))
            };
            format!("{{{}}}", items().map(entry).collect::<Vec<_>>().join(", "))
        }
        ValueKind::String => format!("{value:?}"),
        _ => value.to_string(),
    }
}

/// Rust switches to exponents at the same sizes as Python, but writes `1e-7` for `1e-07`.
pub(super) fn number(value: &Value) -> String {
    let text = format!("{value:?}");
    match text.split_once('e') {
        None => text,
        Some((digits, exponent)) => match exponent.strip_prefix('-') {
            Some(exponent) => format!("{digits}e-{exponent:0>2}"),
            None => format!("{digits}e+{exponent:0>2}"),
        },
    }
}

/// Matches the characters given to `strip`, or else Python's white space.
fn stripped(characters: Option<&str>) -> impl Fn(char) -> bool {
    move |c| match characters {
        Some(characters) => characters.contains(c),
        None => c.is_whitespace() || ('\x1c'..='\x1f').contains(&c),
    }
}

pub(super) fn trim(value: &Value, characters: Option<&str>) -> Value {
    str(value).trim_matches(stripped(characters)).into()
}

pub(super) fn call_method(
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let argument = || from_args::<(&str,)>(args).map(|(argument,)| argument);
    let characters = || from_args::<(Option<&str>,)>(args).map(|(given,)| stripped(given));
    let triple = |parts: [&str; 3]| Value::from(Tuple::from(parts.map(Value::from)));
    Ok(match (value.as_str(), method) {
        (Some(text), "strip") => text.trim_matches(characters()?).into(),
        (Some(text), "lstrip") => text.trim_start_matches(characters()?).into(),
        (Some(text), "rstrip") => text.trim_end_matches(characters()?).into(),
        (Some(text), "removeprefix") => text.strip_prefix(argument()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(argument()?).unwrap_or(text).into(),
        (Some(text), "partition") => triple(match text.split_once(argument()?) {
            Some((before, after)) => [before, argument()?, after],
            None => [text, "", ""],
        }),
        (Some(text), "rpartition") => triple(match text.rsplit_once(argument()?) {
            Some((before, after)) => [before, argument()?, after],
            None => ["", "", text],
        }),
        (Some(text), "rsplit") => {
            let (separator, most): (Option<&str>, Option<i64>) = from_args(args)?;
            let most = most.and_then(|most| usize::try_from(most).ok());
            rsplit(text, separator, most.unwrap_or(usize::MAX))
        }
        (Some(text), "index" | "rindex") => {
            let found = match method {
                "index" => text.find(argument()?),
                _ => text.rfind(argument()?),
            };
            let end = found.ok_or_else(|| invalid("substring not found"))?;
            text[..end].chars().count().into()
        }
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (&Value,) = from_args(args)?;
            let found = value.try_iter()?.position(|item| item == *wanted);
            found.ok_or_else(|| invalid("item is not in list"))?.into()
        }
        _ => return pycompat::unknown_method_callback(state, value, method, args),
    })
}

fn rsplit(text: &str, separator: Option<&str>, most: usize) -> Value {
    let pieces: Vec<&str> = match separator {
        Some(separator) => text.rsplitn(most.saturating_add(1), separator).collect(),
        None => {
            let mut pieces = Vec::new();
            let mut rest = text.trim_end();
            while pieces.len() < most
                && let Some((before, word)) = rest.rsplit_once(char::is_whitespace)
            {
                pieces.push(word);
                rest = before.trim_end();
            }
            pieces.extend(Some(rest).filter(|rest| !rest.is_empty()));
            pieces
        }
    };
    pieces.into_iter().rev().map(Value::from).collect()
}
