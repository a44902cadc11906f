//! An object or a list as models write one, turned into JSON as it arrives.
//!
//! JSON that has the schema's types passes unchanged. Python's literals, Gemma's bare keys, and
//! missing or extra commas and brackets are mended, so that the result always parses.

use serde_json::Value;

use super::format::GEMMA_QUOTE;
use super::quoted::{Quoted, push_escaped, push_plain, unescaped};
use super::scalars::{loose_scalar, scalar};
use super::step::Step;
use super::types::{Part, Types};

/// Longer than any marker that follows arguments, and than any word that is a scalar.
const MAX_WORD_BYTES: usize = 48;

#[derive(Clone, Debug, Default)]
pub(super) struct Literal {
    /// From the arguments to the value being read.
    path: Vec<Part>,
    /// For each open container, the bracket that will close it.
    closers: Vec<char>,
    place: Place,
    item: Item,
    has_items: bool,
    /// The word, key or string being read, unless it streams.
    text: String,
    /// The text was neither JSON nor Python.
    guessed: bool,
}

/// What has been read since the last value. It is given out only if another value follows.
#[derive(Clone, Debug, Default)]
struct Item {
    lead: String,
    comma: bool,
    key: bool,
    colon: bool,
}

impl Item {
    /// Keeps the memory, since every value has one.
    fn clear(&mut self) {
        self.lead.clear();
        (self.comma, self.key, self.colon) = (false, false, false);
    }
}

#[derive(Clone, Debug, Default)]
enum Place {
    #[default]
    Between,
    Word,
    /// After `<`: Gemma's quote, or a marker that shows the arguments to be over.
    Tag,
    String(Text),
}

#[derive(Clone, Debug)]
struct Text {
    quoted: Quoted,
    streams: bool,
    /// White space after a quote. What comes next shows whether that quote closed the string.
    after_quote: Option<String>,
}

impl Literal {
    fn at(path: &[Part]) -> Self {
        Self {
            path: path.to_vec(),
            ..Self::default()
        }
    }

    /// The first character is an opening bracket.
    pub(super) fn feed(&mut self, c: char, schema: &Value, out: &mut String) -> Step {
        match self.place {
            Place::Between => self.feed_between(c, schema, out),
            Place::Word => self.feed_word(c, schema, out),
            Place::Tag => self.feed_tag(c, schema, out),
            Place::String(_) => self.feed_string(c, schema, out),
        }
        match self.closers.is_empty() {
            true => Step::Done,
            false => Step::More,
        }
    }

    /// After the first character: reads as far as one that may close the outermost bracket, and
    /// returns the rest.
    pub(super) fn read<'a>(
        &mut self,
        mut text: &'a str,
        schema: &Value,
        out: &mut String,
    ) -> &'a str {
        loop {
            if let Place::String(string) = &self.place
                && string.after_quote.is_none()
                && string.quoted.holds_nothing()
            {
                let json = if string.streams {
                    &mut *out
                } else {
                    &mut self.text
                };
                text = push_plain(text, json);
            }
            let mut letters = text.chars();
            let Some(c) = letters.next().filter(|&c| !self.may_end_at(c)) else {
                return text;
            };
            self.feed(c, schema, out);
            text = letters.as_str();
        }
    }

    fn may_end_at(&self, c: char) -> bool {
        match (&self.place, c) {
            (Place::Tag, _) => true,
            (_, '}' | ']' | ')') => self.depth_of(c) == Some(0),
            _ => false,
        }
    }

    /// How many containers are around the one that this bracket closes.
    fn depth_of(&self, closer: char) -> Option<usize> {
        self.closers.iter().rposition(|open| *open == closer)
    }

    /// Ends whatever is still open.
    pub(super) fn close(&mut self, schema: &Value, out: &mut String) {
        match self.place {
            Place::Word if !self.wants_key() => self.end_word(schema, out),
            Place::String(_) => self.end_string(schema, out),
            _ => {}
        }
        while !self.closers.is_empty() {
            self.guessed = true;
            self.close_container(out);
        }
    }

    fn in_object(&self) -> bool {
        !self.closers.is_empty() && matches!(self.path.last(), Some(Part::Key(_)))
    }

    fn wants_key(&self) -> bool {
        self.in_object() && !self.item.key
    }

    fn feed_between(&mut self, c: char, schema: &Value, out: &mut String) {
        match c {
            ' ' | '\n' | '\r' | '\t' => self.item.lead.push(c),
            ',' => {
                if self.item.key {
                    self.item.clear();
                    self.guessed = true;
                }
                if self.has_items && !std::mem::replace(&mut self.item.comma, true) {
                    self.item.lead.push(c);
                }
            }
            ':' | '=' if self.item.key && !self.item.colon => {
                self.item.colon = true;
                self.item.lead.push(':');
            }
            '}' | ']' | ')' => {
                self.guessed |= self.closers.last() != Some(&c);
                let depth = self.depth_of(c);
                while depth.is_some_and(|depth| self.closers.len() > depth) {
                    self.close_container(out);
                }
            }
            '{' if self.wants_key() => self.guessed = true,
            '{' | '[' | '(' if !self.wants_key() => self.open_container(c, out),
            '"' => self.open_string("\"", schema, out),
            '\'' => self.open_string("'", schema, out),
            '<' => (self.place, self.text) = (Place::Tag, c.into()),
            _ => {
                self.place = Place::Word;
                self.feed_word(c, schema, out);
            }
        }
    }

    fn open_container(&mut self, bracket: char, out: &mut String) {
        // Parentheses hold a call's keyword arguments, or else a tuple.
        let is_object = bracket == '{' || (bracket == '(' && self.path.is_empty());
        self.start_value(out);
        self.has_items = false;
        out.push(if is_object { '{' } else { '[' });
        self.path.push(match is_object {
            true => Part::Key(String::new()),
            false => Part::Index(0),
        });
        self.closers.push(match bracket {
            '{' => '}',
            '[' => ']',
            _ => ')',
        });
    }

    fn close_container(&mut self, out: &mut String) {
        let item = &mut self.item;
        self.guessed |= item.key;
        if !item.comma && !item.key {
            out.push_str(&item.lead);
        }
        item.clear();
        out.push(if self.in_object() { '}' } else { ']' });
        self.path.pop();
        self.closers.pop();
        self.end_value();
    }

    fn start_value(&mut self, out: &mut String) {
        let item = &mut self.item;
        if self.has_items && !item.comma {
            out.push(',');
            self.guessed = true;
        }
        out.push_str(&item.lead);
        if item.key && !item.colon {
            out.push(':');
            self.guessed = true;
        }
        item.clear();
    }

    fn end_value(&mut self) {
        (self.place, self.has_items) = (Place::Between, true);
        if let Some(Part::Index(index)) = self.path.last_mut() {
            *index += 1;
        }
    }

    /// `text` holds the key as the inside of a JSON string.
    fn end_key(&mut self) {
        (self.place, self.item.key) = (Place::Between, true);
        self.item.lead.push('"');
        self.item.lead.push_str(&self.text);
        self.item.lead.push('"');
        if let Some(Part::Key(key)) = self.path.last_mut() {
            key.clear();
            key.push_str(&unescaped(&self.text));
        }
        self.text.clear();
    }

    fn feed_word(&mut self, c: char, schema: &Value, out: &mut String) {
        let closer = self.closers.last().copied();
        let ends = matches!(c, ',' | '}' | '<') || Some(c) == closer;
        if !self.wants_key() {
            let is_scalar = || self.text.len() <= MAX_WORD_BYTES && scalar(&self.text).is_some();
            if !(ends || c == '\n' || (c.is_whitespace() && is_scalar())) {
                return self.text.push(c);
            }
            self.end_word(schema, out);
        } else if c == ':' || (c == '=' && closer == Some(')')) {
            let key = std::mem::take(&mut self.text);
            key.trim()
                .chars()
                .for_each(|c| push_escaped(c, &mut self.text));
            self.end_key();
            self.guessed = true;
        } else if ends {
            (self.place, self.text, self.guessed) = (Place::Between, String::new(), true);
        } else {
            return self.text.push(c);
        }
        self.feed_between(c, schema, out);
    }

    fn end_word(&mut self, schema: &Value, out: &mut String) {
        self.start_value(out);
        let word = self.text.trim();
        let reading = scalar(word);
        self.guessed |= reading.is_none();
        let fits = |kind| kind == Types::NULL || Types::at(&self.path, schema).admits(kind);
        match reading {
            Some((json, kind)) if fits(kind) => out.push_str(json),
            _ => out.push_str(&Value::from(word).to_string()),
        }
        self.text.clear();
        self.end_value();
    }

    fn feed_tag(&mut self, c: char, schema: &Value, out: &mut String) {
        self.text.push(c);
        if self.text == GEMMA_QUOTE {
            self.text.clear();
            self.open_string(GEMMA_QUOTE, schema, out);
        } else if c == '>' || self.text.len() > MAX_WORD_BYTES {
            self.close(schema, out);
        }
    }

    fn open_string(&mut self, quote: &'static str, schema: &Value, out: &mut String) {
        let streams = !self.wants_key() && Types::at(&self.path, schema).has(Types::STRING);
        if streams {
            self.start_value(out);
            out.push('"');
        }
        self.place = Place::String(Text {
            quoted: Quoted::new(quote),
            streams,
            after_quote: None,
        });
    }

    fn feed_string(&mut self, c: char, schema: &Value, out: &mut String) {
        let wants_key = self.wants_key();
        let Place::String(text) = &mut self.place else {
            return;
        };
        let json = if text.streams {
            &mut *out
        } else {
            &mut self.text
        };
        if let Some(space) = &mut text.after_quote {
            if matches!(c, ' ' | '\n' | '\r' | '\t') {
                return space.push(c);
            }
            let lacks_comma = !space.is_empty() && text.quoted.quote().starts_with(c);
            if matches!(c, ',' | '}' | '<') || self.closers.last() == Some(&c) || lacks_comma {
                let space = std::mem::take(space);
                self.end_string(schema, out);
                self.item.lead.push_str(&space);
                return self.feed_between(c, schema, out);
            }
            // The model did not escape a quote.
            let inside = text.quoted.quote().chars().chain(space.chars());
            inside.for_each(|c| push_escaped(c, json));
            (text.after_quote, self.guessed) = (None, true);
        }
        match text.quoted.feed(c, json) {
            true if wants_key && !text.streams => self.end_string(schema, out),
            true => text.after_quote = Some(String::new()),
            false => {}
        }
    }

    fn end_string(&mut self, schema: &Value, out: &mut String) {
        let Place::String(mut text) = std::mem::take(&mut self.place) else {
            return;
        };
        if text.streams {
            text.quoted.flush(out);
            out.push('"');
            return self.end_value();
        }
        text.quoted.flush(&mut self.text);
        if self.wants_key() {
            return self.end_key();
        }
        self.start_value(out);
        let types = Types::at(&self.path, schema);
        out.push_str(&from_text(
            &unescaped(&self.text),
            types,
            &self.path,
            schema,
        ));
        self.text.clear();
        self.end_value();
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
    while (letters.next()).is_some_and(|c| literal.feed(c, schema, &mut json) == Step::More) {
        letters = literal.read(letters.as_str(), schema, &mut json).chars();
    }
    literal.close(schema, &mut json);
    let kind = match json.starts_with('{') {
        true => Types::OBJECT,
        false => Types::ARRAY,
    };
    let is_plain = letters.as_str().is_empty() && !(literal.guessed && may_be_string);
    is_plain.then_some((json, kind))
}
