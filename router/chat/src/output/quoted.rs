//! A string in JSON's, Python's or Gemma's quotes, turned into the inside of a JSON string.

use std::borrow::Cow;
use std::fmt::Write;

use super::format::GEMMA_QUOTE;
use super::markers::MarkerScan;

#[derive(Clone, Debug)]
pub(super) struct Quoted {
    quote: &'static str,
    scan: MarkerScan,
    /// An unfinished escape, from its backslash.
    escape: String,
    /// The escape of the first half of a surrogate pair.
    half: String,
}

impl Quoted {
    pub(super) fn new(quote: &'static str) -> Self {
        Self {
            quote,
            scan: MarkerScan::default(),
            escape: String::new(),
            half: String::new(),
        }
    }

    pub(super) fn quote(&self) -> &'static str {
        self.quote
    }

    pub(super) fn holds_nothing(&self) -> bool {
        self.escape.is_empty() && self.half.is_empty() && self.scan.is_empty()
    }

    /// Returns true at a closing quote.
    pub(super) fn feed(&mut self, c: char, out: &mut String) -> bool {
        if !self.escape.is_empty() {
            return self.feed_escape(c, out);
        }
        if c == '\\' && self.quote != GEMMA_QUOTE {
            self.escape.push(c);
            return false;
        }
        self.drop_half(out);
        if self.quote.len() == 1 && self.quote.starts_with(c) {
            return true;
        }
        let found = self.scan.feed(c, &[self.quote], |c| push_escaped(c, out));
        found.is_some()
    }

    /// Gives out what was held back, as text.
    pub(super) fn flush(&mut self, out: &mut String) {
        self.drop_half(out);
        let held = std::mem::take(&mut self.escape) + &self.scan.take();
        held.chars().for_each(|c| push_escaped(c, out));
    }

    fn feed_escape(&mut self, c: char, out: &mut String) -> bool {
        let kind = self.escape[1..].chars().next().unwrap_or(c);
        let digits = match kind {
            '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | '\'' => Some(0),
            'x' => Some(2),
            'u' => Some(4),
            'U' => Some(8),
            _ => None,
        };
        let Some(digits) = digits.filter(|_| self.escape.len() == 1 || c.is_ascii_hexdigit())
        else {
            // No escape after all, as in a regular expression's `\d`.
            self.flush(out);
            return self.feed(c, out);
        };
        self.escape.push(c);
        if self.escape.len() < 2 + digits {
            return false;
        }
        let escape = std::mem::take(&mut self.escape);
        let code = u32::from_str_radix(&escape[2..], 16).unwrap_or_default();
        if kind == 'u' && (0xdc00..0xe000).contains(&code) && !self.half.is_empty() {
            out.extend([std::mem::take(&mut self.half), escape]);
            return false;
        }
        self.drop_half(out);
        match (kind, char::from_u32(code)) {
            ('u', None) if code < 0xdc00 => self.half = escape,
            (_, None) => out.push(char::REPLACEMENT_CHARACTER),
            ('x' | 'U', Some(c)) => push_escaped(c, out),
            ('\'', _) => out.push('\''),
            _ => out.push_str(&escape),
        }
        false
    }

    fn drop_half(&mut self, out: &mut String) {
        if !self.half.is_empty() {
            self.half.clear();
            out.push(char::REPLACEMENT_CHARACTER);
        }
    }
}

/// Copies the start of `text` that is itself inside any kind of quotes, and returns the rest.
pub(super) fn push_plain<'a>(text: &'a str, out: &mut String) -> &'a str {
    let is_special = |byte| matches!(byte, 0..b' ' | b'"' | b'\'' | b'\\' | b'<');
    let (plain, rest) = text.split_at(text.bytes().position(is_special).unwrap_or(text.len()));
    out.push_str(plain);
    rest
}

/// The text that the inside of a JSON string stands for.
pub(super) fn unescaped(json: &str) -> Cow<'_, str> {
    match json.contains('\\') {
        true => Cow::Owned(serde_json::from_str(&format!("\"{json}\"")).unwrap_or_default()),
        false => json.into(),
    }
}

pub(super) fn push_escaped(c: char, out: &mut String) {
    match c {
        '"' => out.push_str("\\\""),
        '\\' => out.push_str("\\\\"),
        '\n' => out.push_str("\\n"),
        '\r' => out.push_str("\\r"),
        '\t' => out.push_str("\\t"),
        '\0'..' ' => _ = write!(out, "\\u{:04x}", u32::from(c)),
        _ => out.push(c),
    }
}
