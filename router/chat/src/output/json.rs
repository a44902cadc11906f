//! Calls written in JSON, read a character at a time so that their arguments stream.

use super::arguments::Arguments;
use super::deltas::Deltas;
use super::rules::Rules;
use super::step::Step;

const ARGUMENT_KEYS: [&str; 3] = ["arguments", "parameters", "args"];

/// Finds the end of a JSON object, array or string without checking what is inside.
#[derive(Clone, Debug, Default)]
struct Skim {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Skim {
    fn feed(&mut self, c: char) -> Step {
        match c {
            _ if self.escaped => self.escaped = false,
            '"' => self.in_string = !self.in_string,
            '\\' if self.in_string => self.escaped = true,
            _ if self.in_string => {}
            '{' | '[' => self.depth += 1,
            '}' | ']' if self.depth > 0 => self.depth -= 1,
            // A closing tag after a forgotten brace.
            '<' => return Step::Refused,
            _ if self.depth == 0 => return Step::Refused,
            _ => {}
        }
        match self.depth > 0 || self.in_string {
            true => Step::More,
            false => Step::Done,
        }
    }
}

/// `{"name": .., "arguments": ..}` in either order, after its opening brace.
#[derive(Clone, Debug, Default)]
pub(super) struct JsonCall {
    /// The object has no marker before it, so it is a call only if it has exactly a call's shape.
    bare: bool,
    place: Place,
    key: String,
    /// The key or value being read, unless it streams.
    text: String,
    tool: Option<usize>,
    /// Arguments that came before the name, or in a string.
    arguments: Option<String>,
    has_ended: bool,
}

#[derive(Clone, Debug, Default)]
enum Place {
    #[default]
    BeforeKey,
    Key(Skim),
    BeforeValue,
    Value(Skim),
    /// A number, a boolean or null.
    Scalar,
    Streaming(Box<Arguments>),
}

impl JsonCall {
    pub(super) fn new(bare: bool) -> Self {
        Self {
            bare,
            ..Self::default()
        }
    }

    /// Whether the call has been given out whole, and only the rest of its object is left.
    pub(super) fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub(super) fn feed(&mut self, c: char, rules: &Rules, out: &mut Deltas) -> Step {
        match (&mut self.place, c) {
            (Place::Streaming(arguments), _) => {
                if arguments.feed(c, rules, out) == Step::Done {
                    (self.place, self.has_ended) = (Place::BeforeKey, true);
                }
            }
            (Place::BeforeKey | Place::BeforeValue, _) if c.is_whitespace() => {}
            (Place::BeforeKey, ',') | (Place::BeforeValue, ':') => {}
            (Place::BeforeKey, '}') => return self.end_object(rules, out),
            (Place::BeforeKey, '"') => {
                return self.enter(Place::Key(Skim::default()), c, rules, out);
            }
            (Place::BeforeValue, '{' | '[' | '"') => {
                let streams = c == '{' && self.is_at_arguments();
                let place = match self.tool.take_if(|_| streams) {
                    Some(tool) => {
                        out.start_call(&rules.tools[tool], None);
                        Place::Streaming(Arguments::new(tool).into())
                    }
                    None => Place::Value(Skim::default()),
                };
                return self.enter(place, c, rules, out);
            }
            (Place::BeforeValue | Place::Scalar, '-' | '.' | '0'..='9' | 'a'..='z') => {
                self.place = Place::Scalar;
            }
            (Place::Scalar, _) => return self.enter(Place::BeforeKey, c, rules, out),
            (Place::BeforeKey | Place::BeforeValue, _) => return Step::Refused,
            (Place::Key(skim) | Place::Value(skim), _) => {
                self.text.push(c);
                match skim.feed(c) {
                    Step::Done if self.accept_text(rules, out) => {}
                    Step::More => {}
                    _ => return Step::Refused,
                }
            }
        }
        Step::More
    }

    pub(super) fn open_arguments(&mut self) -> Option<&mut Arguments> {
        match &mut self.place {
            Place::Streaming(arguments) => Some(arguments),
            _ => None,
        }
    }

    /// The model has ended its answer inside the object.
    pub(super) fn close(&mut self, rules: &Rules, out: &mut Deltas) {
        if let Some(arguments) = self.open_arguments() {
            arguments.close(rules, out);
        }
    }

    fn enter(&mut self, place: Place, c: char, rules: &Rules, out: &mut Deltas) -> Step {
        self.place = place;
        self.feed(c, rules, out)
    }

    fn is_at_arguments(&self) -> bool {
        ARGUMENT_KEYS.contains(&self.key.as_str())
    }

    /// Takes a whole key or value, and says whether this can still be a call.
    fn accept_text(&mut self, rules: &Rules, out: &mut Deltas) -> bool {
        let raw = std::mem::take(&mut self.text);
        let string = serde_json::from_str::<String>(&raw).ok();
        if let Place::Key(_) = std::mem::take(&mut self.place) {
            self.place = Place::BeforeValue;
            self.key = string.unwrap_or_default();
            let is_usual = matches!(&*self.key, "name" | "type" | "id") || self.is_at_arguments();
            return !self.bare || self.has_ended || is_usual;
        }
        if self.has_ended {
            return true;
        }
        if self.key == "name" {
            self.tool = string.and_then(|name| rules.tool_named(&name));
            if self.tool.is_none() {
                return false;
            }
        } else if self.is_at_arguments() {
            // Some models write the arguments as a string that holds JSON.
            match string.as_ref().unwrap_or(&raw).trim() {
                "" | "[]" => {}
                text if text.starts_with('{') => self.arguments = Some(text.into()),
                _ => return false,
            }
        }
        if let (Some(tool), Some(text)) = (self.tool, &self.arguments) {
            out.start_call(&rules.tools[tool], None);
            let mut arguments = Arguments::new(tool);
            if !(text.chars()).any(|c| arguments.feed(c, rules, out) == Step::Done) {
                arguments.close(rules, out);
            }
            (self.tool, self.has_ended) = (None, true);
        }
        true
    }

    fn end_object(&mut self, rules: &Rules, out: &mut Deltas) -> Step {
        match self.tool {
            _ if self.has_ended => {}
            Some(tool) if !self.bare => out.call_without_arguments(&rules.tools[tool], None),
            _ => return Step::Refused,
        }
        Step::Done
    }
}
