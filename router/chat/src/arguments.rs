//! The arguments of an earlier call, which a client may send as an object or as any text.

use serde_json::{Value, json};

/// Arguments that are no JSON, as in a call that was cut short, stay a string.
pub(crate) fn parsed(arguments: &Value) -> Value {
    match arguments {
        Value::Null => json!({}),
        Value::String(text) if text.trim().is_empty() => json!({}),
        Value::String(text) => serde_json::from_str(text).unwrap_or_else(|_| arguments.clone()),
        _ => arguments.clone(),
    }
}

/// For a template that prints only objects. A call that was cut short keeps what it had.
pub(crate) fn make_object(arguments: &mut Value) {
    if arguments.is_object() {
        return;
    }
    let value = parsed(arguments);
    *arguments = match value.as_str().and_then(closed).unwrap_or(value) {
        object @ Value::Object(_) => object,
        other => json!({ "arguments": other }),
    };
}

/// Closes the string and the brackets that JSON text leaves open, or else drops its last member.
fn closed(text: &str) -> Option<Value> {
    let mut closers = String::new();
    let (mut in_string, mut escaped) = (false, false);
    // Where the innermost unfinished member starts.
    let mut member = 0;
    for (position, byte) in text.bytes().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'"' => in_string = !in_string,
            _ if in_string => escaped = byte == b'\\',
            b',' => member = position,
            b'{' | b'[' => {
                closers.push(if byte == b'{' { '}' } else { ']' });
                member = position + 1;
            }
            b'}' | b']' => {
                closers.pop()?;
                member = position + 1;
            }
            _ => {}
        }
    }
    let closers: String = closers.chars().rev().collect();
    let quote = if in_string { "\"" } else { "" };
    let before_escape = text.rfind('\\').filter(|_| in_string);
    let cuts = [
        (Some(text.len()), quote),
        (before_escape, quote),
        (Some(member), ""),
    ];
    let close = |(end, quote): (Option<usize>, &str)| {
        serde_json::from_str(&[&text[..end?], quote, &closers].concat()).ok()
    };
    cuts.into_iter().find_map(close)
}
