//! The `tojson` filter of transformers, which is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, State, Value};

use super::error::invalid;
use super::python;

/// Deeper than any JSON that the router parses; only a template's own cycle gets here.
const MAX_DEPTH: usize = 256;
const MAX_INDENT: usize = 64;

struct Style {
    ensure_ascii: bool,
    indent: Option<String>,
    between_items: String,
    after_key: String,
    sort_keys: bool,
}

/// JSON with Python's spacing, which is what models have seen.
pub(crate) fn dumps(value: impl Into<Value>) -> String {
    let value = value.into();
    let style = Style {
        ensure_ascii: false,
        indent: None,
        between_items: ", ".into(),
        after_key: ": ".into(),
        sort_keys: false,
    };
    let mut out = String::new();
    match style.write(&mut out, &value, 0) {
        Ok(()) => out,
        Err(_) => value.to_string(),
    }
}

pub(super) fn tojson(
    state: &State,
    value: &Value,
    ensure_ascii: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let option = |name| options.get::<Option<Value>>(name);
    let indent = option("indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT)),
    });
    let (between_items, after_key) = match option("separators")? {
        Some(pair) => (
            pair.get_item_by_index(0)?.to_string(),
            pair.get_item_by_index(1)?.to_string(),
        ),
        None if indent.is_some() => (",".into(), ": ".into()),
        None => (", ".into(), ": ".into()),
    };
    let style = Style {
        ensure_ascii: (option("ensure_ascii")?.or(ensure_ascii)).is_some_and(|on| on.is_true()),
        sort_keys: option("sort_keys")?.is_some_and(|on| on.is_true()),
        indent,
        between_items,
        after_key,
    };
    options.assert_all_used()?;
    let mut out = String::new();
    style.write(&mut out, value, 0)?;
    // Charge extra fuel: serialising costs more than the copy that minijinja charges for.
    state.consume_fuel(out.len() as u64 / 8)?;
    Ok(out)
}

impl Style {
    fn write(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => out.push_str("null"),
            ValueKind::Bool => out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => out.push_str(&python::number(value)),
            ValueKind::String => self.write_string(out, &python::str(value))?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map if depth < MAX_DEPTH => {
                self.write_container(out, value, depth)?;
            }
            kind => return Err(invalid(format!("tojson cannot write this {kind} value"))),
        }
        Ok(())
    }

    fn write_container(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        out.push(if is_map { '{' } else { '[' });
        for (position, item) in items.iter().enumerate() {
            if position > 0 {
                out.push_str(&self.between_items);
            }
            self.start_line(out, depth + 1);
            if is_map {
                self.write_string(out, &python::str(item))?;
                out.push_str(&self.after_key);
                self.write(out, &value.get_item(item)?, depth + 1)?;
            } else {
                self.write(out, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.start_line(out, depth);
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn start_line(&self, out: &mut String, depth: usize) {
        if let Some(indent) = &self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
    }

    fn write_string(&self, out: &mut String, text: &str) -> Result<(), Error> {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            out.push_str(&quoted);
            return Ok(());
        }
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => out.push(byte.into()),
                _ => write!(out, "\\u{unit:04x}")?,
            }
        }
        Ok(())
    }
}
