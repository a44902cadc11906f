//! Calls with a tag for each argument, turned into JSON as they arrive. Values are plain text,
//! typed by the schema. Nothing in them is escaped, so a closing tag ends a value only if what
//! follows it continues the call.

use serde_json::Value;

use super::deltas::Deltas;
use super::format::{Syntax, XmlTags};
use super::literal::from_text;
use super::name::{Name, Named};
use super::quoted::push_escaped;
use super::rules::Rules;
use super::step::Step;
use super::types::{Part, Types};

/// The most that is held of one tag, or of the tags and white space that may end a value.
const MAX_TAG_BYTES: usize = 256;
/// A value longer than this is no spelling of null.
const MAX_NULL_BYTES: usize = 8;

#[derive(Clone, Debug)]
pub(super) struct XmlCall {
    syntax: &'static Syntax,
    tags: &'static XmlTags,
    place: Place,
    tool: usize,
    /// The tag being read, or the part of a value that may be its end.
    tag: String,
    /// The keys so far. The last is that of the value being read.
    keys: Vec<String>,
}

#[derive(Clone, Debug)]
enum Place {
    Name(Name),
    AfterName,
    BeforeArguments,
    Key,
    Value(XmlValue),
}

#[derive(Clone, Debug)]
struct XmlValue {
    types: Types,
    /// What has not been given out: JSON if the value streams, and else its text.
    text: String,
    streams: bool,
    /// Whether it began with a line break; `None` until that is known.
    padded: Option<bool>,
}

/// What a tag turns out to be.
#[derive(Clone, Copy, PartialEq)]
enum Tag {
    Unfinished,
    Text,
    /// A key starts at this offset.
    Key(usize),
    CallEnd,
}

impl XmlCall {
    pub(super) fn new(syntax: &'static Syntax, tags: &'static XmlTags) -> Self {
        Self {
            syntax,
            tags,
            place: Place::Name(Name::default()),
            tool: 0,
            tag: String::new(),
            keys: Vec::new(),
        }
    }

    pub(super) fn feed(&mut self, c: char, rules: &Rules, out: &mut Deltas) -> Step {
        match &mut self.place {
            Place::Value(_) => return self.feed_value(c, rules, out),
            Place::Name(name) => {
                (self.tool, self.place) = match name.feed(c, self.syntax, rules) {
                    Named::More => return Step::More,
                    Named::Unknown => return Step::Refused,
                    Named::Tool(tool) if self.tags.name_end.is_empty() => {
                        (tool, Place::BeforeArguments)
                    }
                    Named::Tool(tool) => (tool, Place::AfterName),
                };
                return self.feed(c, rules, out);
            }
            _ => self.tag.push(c),
        }
        let too_long = self.tag.len() > MAX_TAG_BYTES;
        match self.place {
            Place::Key if too_long => return self.end(rules, out),
            Place::Key => self.read_key(rules, out),
            _ if too_long => return Step::Refused,
            Place::AfterName if c == '\n' => return Step::Refused,
            Place::AfterName if self.tag.ends_with(self.tags.name_end) => {
                self.tag.clear();
                self.place = Place::BeforeArguments;
            }
            Place::AfterName => {}
            // Only now is it a call, rather than prose that quotes a tag.
            _ => match self.next_tag(self.tag.trim_start(), rules) {
                Tag::Unfinished => {}
                Tag::Text => return Step::Refused,
                tag => {
                    out.start_call(&rules.tools[self.tool], None);
                    out.arguments("{");
                    return self.follow(tag, rules, out);
                }
            },
        }
        Step::More
    }

    /// Reads as far as a character that may start the end of a value, and returns the rest.
    pub(super) fn read_value<'a>(&mut self, text: &'a str, out: &mut Deltas) -> &'a str {
        let value = match &mut self.place {
            Place::Value(value) if value.padded.is_some() && self.tag.is_empty() => value,
            _ => return text,
        };
        let end = text.bytes().position(|byte| matches!(byte, b'<' | b'\n'));
        let (inside, rest) = text.split_at(end.unwrap_or(text.len()));
        inside.chars().for_each(|c| value.push(c));
        value.release(out);
        rest
    }

    /// The model has ended its answer inside the call.
    pub(super) fn close(&mut self, rules: &Rules, out: &mut Deltas) {
        if !out.in_call {
            return;
        }
        if let Place::Value(value) = &mut self.place {
            let ends = [self.tags.value.close, self.tags.call_end];
            let tag = self.tag.trim_start();
            if !tag.is_empty() && !ends.iter().any(|end| tag.starts_with(end)) {
                self.tag.chars().for_each(|c| value.push(c));
            }
            self.end_value(rules, out);
        }
        self.end(rules, out);
    }

    fn end(&mut self, rules: &Rules, out: &mut Deltas) -> Step {
        out.arguments("}");
        out.end_call(&rules.tools[self.tool]);
        Step::Done
    }

    fn follow(&mut self, tag: Tag, rules: &Rules, out: &mut Deltas) -> Step {
        let Tag::Key(start) = tag else {
            return self.end(rules, out);
        };
        self.tag.drain(..start);
        self.place = Place::Key;
        self.read_key(rules, out);
        Step::More
    }

    /// What `text`, the end of `self.tag`, is where an argument or the call's end must come.
    fn next_tag(&self, text: &str, rules: &Rules) -> Tag {
        let mut ends = rules.closers.iter().chain([&self.tags.call_end]);
        if text == self.tags.key.open {
            Tag::Key(self.tag.len())
        } else if ends.clone().any(|end| *end == text) {
            Tag::CallEnd
        } else if self.tags.key.open.starts_with(text) || ends.any(|end| end.starts_with(text)) {
            Tag::Unfinished
        } else {
            Tag::Text
        }
    }

    fn read_key(&mut self, rules: &Rules, out: &mut Deltas) {
        if !self.tag.ends_with(self.tags.value.open) {
            return;
        }
        let tag = std::mem::take(&mut self.tag);
        let (key, attributes) = (tag.split_once(self.tags.key.close))
            .unwrap_or((&tag[..tag.len() - self.tags.value.open.len()], ""));
        let key = key.trim();
        let mut types = Types::at(&[Part::Key(key.into())], rules.tools[self.tool].schema());
        // DeepSeek and Kimi say whether the value is a string.
        if let Some((_, said)) = attributes.split_once("=\"") {
            types = types.narrowed(said.starts_with("true") || said.starts_with("string"));
        }
        let comma = if self.keys.is_empty() { "" } else { ", " };
        let streams = types == Types::STRING;
        let quote = if streams { "\"" } else { "" };
        out.arguments(&format!("{comma}{}: {quote}", Value::from(key)));
        self.keys.push(key.into());
        self.place = Place::Value(XmlValue {
            types,
            text: String::new(),
            streams,
            padded: (!self.tags.padded).then_some(false),
        });
    }

    fn feed_value(&mut self, c: char, rules: &Rules, out: &mut Deltas) -> Step {
        let Place::Value(value) = &mut self.place else {
            return Step::Refused;
        };
        if value.padded.is_none() && *value.padded.insert(c == '\n') {
            return Step::More;
        }
        let padded = value.padded == Some(true);
        self.tag.push(c);
        let mut text_bytes = 0;
        let tag = loop {
            let rest = &self.tag[text_bytes..];
            match (self.end_of_value(rest, padded, rules), rest.chars().next()) {
                (Tag::Text, Some(first)) => text_bytes += first.len_utf8(),
                (tag, _) => break tag,
            }
        };
        if let Place::Value(value) = &mut self.place {
            self.tag[..text_bytes].chars().for_each(|c| value.push(c));
            value.release(out);
        }
        if let Tag::Unfinished | Tag::Text = tag {
            self.tag.drain(..text_bytes);
            return Step::More;
        }
        self.end_value(rules, out);
        self.follow(tag, rules, out)
    }

    /// What `text`, the end of `self.tag`, is inside a value.
    fn end_of_value(&self, text: &str, padded: bool, rules: &Rules) -> Tag {
        if !text.starts_with(['<', '\n']) || text.len() > MAX_TAG_BYTES {
            return Tag::Text;
        }
        let on_new_line = text.strip_prefix('\n').filter(|_| self.tags.padded);
        let tags = on_new_line.unwrap_or(text);
        if let Some(after) = tags.strip_prefix(self.tags.value.close) {
            let is_inline = padded && !after.is_empty() && !text.contains('\n');
            return match is_inline && after.starts_with('<') {
                true => Tag::Text,
                false => self.next_tag(after.trim_start(), rules),
            };
        }
        match on_new_line {
            _ if self.tags.value.close.starts_with(tags) => Tag::Unfinished,
            Some(tags) => self.after_unclosed_value(tags, rules),
            None => Tag::Text,
        }
    }

    /// Models forget a value's closing tag. Without it, only a key that the tool still lacks, or
    /// both the tags that end a call, show that the value is over.
    fn after_unclosed_value(&self, text: &str, rules: &Rules) -> Tag {
        let (key, call_end) = (self.tags.key, self.tags.call_end);
        if let Some(after) = text.strip_prefix(call_end) {
            return match self.next_tag(after.trim_start(), rules) {
                Tag::Key(_) => Tag::Text,
                tag => tag,
            };
        }
        let Some(rest) = text.strip_prefix(key.open) else {
            return match key.open.starts_with(text) || call_end.starts_with(text) {
                true => Tag::Unfinished,
                false => Tag::Text,
            };
        };
        let listed = &rules.tools[self.tool].schema()["properties"];
        let is_missing = |name| listed.get(name).is_some() && !self.keys.iter().any(|k| k == name);
        match rest.strip_suffix(key.close) {
            Some(name) if is_missing(name) => Tag::Key(self.tag.len() - rest.len()),
            None if !rest.contains(['\n', '<']) => Tag::Unfinished,
            _ => Tag::Text,
        }
    }

    fn end_value(&mut self, rules: &Rules, out: &mut Deltas) {
        let (Place::Value(value), Some(key)) = (&mut self.place, self.keys.last()) else {
            return;
        };
        if value.streams {
            value.text.push('"');
            return value.release(out);
        }
        let (path, schema) = ([Part::Key(key.clone())], rules.tools[self.tool].schema());
        out.arguments(&from_text(&value.text, value.types, &path, schema));
    }
}

impl XmlValue {
    fn push(&mut self, c: char) {
        if self.streams {
            return push_escaped(c, &mut self.text);
        }
        self.text.push(c);
        if self.types == Types::STRING | Types::NULL && self.text.len() > MAX_NULL_BYTES {
            self.streams = true;
            let text = std::mem::replace(&mut self.text, "\"".into());
            text.chars().for_each(|c| self.push(c));
        }
    }

    fn release(&mut self, out: &mut Deltas) {
        if self.streams {
            out.arguments(&self.text);
            self.text.clear();
        }
    }
}
