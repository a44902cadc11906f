//! A custom tool takes plain text, which the model writes as a function's one argument.

use serde_json::{Map, Value, json};

pub(super) const SCHEMA: &str =
    r#"{"type":"object","properties":{"input":{"type":"string"}},"required":["input"]}"#;

pub(super) fn to_arguments(input: &str) -> String {
    json!({ "input": input }).to_string()
}

pub(super) fn from_arguments(arguments: &str) -> String {
    InputReader::default().finish(arguments)
}

/// Takes the text out of arguments that are still growing.
#[derive(Default)]
pub(super) struct InputReader {
    /// The first unread byte, once the string has opened.
    position: Option<usize>,
}

impl InputReader {
    /// The text that is new since the last call.
    pub(super) fn read(&mut self, arguments: &str) -> String {
        let mut text = String::new();
        let Some(start) = self.position.or_else(|| string_start(arguments)) else {
            return text;
        };
        let mut rest = &arguments[start..];
        loop {
            let plain;
            (plain, rest) = rest.split_at(rest.find(['"', '\\']).unwrap_or(rest.len()));
            text.push_str(plain);
            let Some(escape) = whole_escape(rest) else {
                break;
            };
            let decoded = serde_json::from_str::<String>(&format!("\"{escape}\""));
            text.push_str(decoded.as_deref().unwrap_or(escape));
            rest = &rest[escape.len()..];
        }
        self.position = Some(arguments.len() - rest.len());
        text
    }

    /// The rest of the text. Arguments that do not start with `input` can only be read whole.
    pub(super) fn finish(mut self, arguments: &str) -> String {
        let text = self.read(arguments);
        if self.position.is_some() {
            return text;
        }
        let Ok(object) = serde_json::from_str::<Map<String, Value>>(arguments) else {
            return arguments.into();
        };
        let only = object.values().next().filter(|_| object.len() == 1);
        match object.get("input").or(only) {
            Some(Value::String(text)) => text.clone(),
            Some(other) => other.to_string(),
            None if object.is_empty() => String::new(),
            None => arguments.into(),
        }
    }
}

fn string_start(arguments: &str) -> Option<usize> {
    let mut tokens = ["{", "\"input\"", ":", "\""].into_iter();
    let rest = tokens.try_fold(arguments, |rest, token| {
        rest.trim_start().strip_prefix(token)
    })?;
    Some(arguments.len() - rest.len())
}

/// The escape at the start of `text`, if all of it has arrived. A surrogate pair counts as one.
fn whole_escape(text: &str) -> Option<&str> {
    let letters = match text.as_bytes() {
        [
            b'\\',
            b'u',
            b'd' | b'D',
            b'8' | b'9' | b'a' | b'A' | b'b' | b'B',
            _,
            _,
            next @ ..,
        ] => match next {
            [] | [b'\\'] | [b'\\', b'u', ..] => 12,
            _ => 6,
        },
        [b'\\', b'u', ..] => 6,
        [b'\\', ..] => 2,
        _ => return None,
    };
    let (start, last) = text.char_indices().nth(letters - 1)?;
    Some(&text[..start + last.len_utf8()])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn letter_by_letter(arguments: &str) -> String {
        let mut reader = InputReader::default();
        let cuts = arguments.char_indices();
        let early: String = cuts
            .map(|(end, _)| reader.read(&arguments[..end]))
            .collect();
        early + &reader.finish(arguments)
    }

    proptest! {
        #[test]
        fn any_text_is_read_back(text in "(?s).{0,20}") {
            let units = text.encode_utf16().map(|unit| format!("\\u{unit:04x}"));
            let escaped = format!("{{ \"input\" : \"{}\" }}", units.collect::<String>());
            for arguments in [to_arguments(&text), escaped] {
                prop_assert_eq!(&from_arguments(&arguments), &text);
                prop_assert_eq!(&letter_by_letter(&arguments), &text);
            }
        }

        #[test]
        fn broken_arguments_read_the_same_whole_and_streamed(
            arguments in r#"(\{"input":")?(\\|\\u|\\ud83d|d|0|é|"|\}){0,12}"#,
        ) {
            prop_assert_eq!(letter_by_letter(&arguments), from_arguments(&arguments));
        }
    }

    #[test]
    fn a_model_that_strays_from_the_schema_is_understood() {
        for (arguments, input) in [
            (r#"{"patch": "a"}"#, "a"),
            (r#"{"why": "b", "input": "a"}"#, "a"),
            (r#"{"input": [1]}"#, "[1]"),
            (r#"{"a": 1, "b": 2}"#, r#"{"a": 1, "b": 2}"#),
            (r#"{"input": "cut\n sho"#, "cut\n sho"),
            ("{}", ""),
        ] {
            assert_eq!(letter_by_letter(arguments), input);
        }
    }
}
