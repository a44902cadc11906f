//! Calls written in JSON, read a character at a time so that their arguments stream.

use super::deltas::Deltas;
use super::step::Step;
use crate::Tool;

/// Longer than any name, with Mistral's call id.
const MAX_HEADER_BYTES: usize = 512;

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
    name: Option<String>,
    /// Arguments that came before the name.
    arguments: Option<String>,
    pub(super) started: bool,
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
    Streaming(Skim),
}

impl JsonCall {
    pub(super) fn new(bare: bool) -> Self {
        Self {
            bare,
            ..Self::default()
        }
    }

    pub(super) fn feed(&mut self, c: char, tools: &[Tool], out: &mut Deltas) -> Step {
        let at_arguments = matches!(self.key.as_str(), "arguments" | "parameters");
        match (&mut self.place, c) {
            (Place::BeforeKey | Place::BeforeValue, _) if c.is_whitespace() => {}
            (Place::BeforeKey, ',') | (Place::BeforeValue, ':') => {}
            (Place::BeforeKey, '}') => return self.close(out),
            (Place::BeforeKey, '"') => return self.enter(Place::Key, c, tools, out),
            (Place::BeforeValue, '{') if at_arguments && self.name.is_some() => {
                self.start(out);
                return self.enter(Place::Streaming, c, tools, out);
            }
            (Place::BeforeValue, '{' | '[' | '"') => {
                return self.enter(Place::Value, c, tools, out);
            }
            (Place::BeforeValue | Place::Scalar, '-' | '.' | '0'..='9' | 'a'..='z') => {
                self.place = Place::Scalar;
            }
            (Place::Scalar, _) => {
                self.place = Place::BeforeKey;
                return self.feed(c, tools, out);
            }
            (Place::BeforeKey | Place::BeforeValue, _) => return Step::Refused,
            (Place::Streaming(skim), _) => match stream(skim, c, out) {
                Step::Done => self.place = Place::BeforeKey,
                step => return step,
            },
            (Place::Key(skim) | Place::Value(skim), _) => {
                self.text.push(c);
                match skim.feed(c) {
                    Step::Done if self.accept_text(at_arguments, tools, out) => {}
                    Step::More => {}
                    _ => return Step::Refused,
                }
            }
        }
        Step::More
    }

    fn enter(
        &mut self,
        place: fn(Skim) -> Place,
        c: char,
        tools: &[Tool],
        out: &mut Deltas,
    ) -> Step {
        self.place = place(Skim::default());
        self.feed(c, tools, out)
    }

    /// Takes a whole key or value, and says whether this can still be a call.
    fn accept_text(&mut self, at_arguments: bool, tools: &[Tool], out: &mut Deltas) -> bool {
        let raw = std::mem::take(&mut self.text);
        let string = serde_json::from_str::<String>(&raw).ok();
        if let Place::Key(_) = std::mem::take(&mut self.place) {
            self.place = Place::BeforeValue;
            self.key = string.unwrap_or_default();
            let usual = ["name", "arguments", "parameters", "type", "id"];
            return !self.bare || self.started || usual.contains(&self.key.as_str());
        }
        if self.started {
            return true;
        }
        if self.key == "name" {
            let listed = |name: &String| tools.iter().any(|tool| tool.name == *name);
            self.name = string.filter(|name| !name.is_empty() && (!self.bare || listed(name)));
            if self.name.is_none() {
                return false;
            }
        } else if at_arguments {
            // Some models write the arguments as a string that holds JSON.
            self.arguments = Some(string.unwrap_or(raw)).filter(|text| !text.is_empty());
        }
        if self.arguments.is_some() && self.start(out) {
            out.arguments(&self.arguments.take().unwrap_or_default());
        }
        true
    }

    /// Announces the call, if its name is known and that has not been done.
    fn start(&mut self, out: &mut Deltas) -> bool {
        let Some(name) = self.name.take() else {
            return false;
        };
        out.start_call(&name);
        self.started = true;
        true
    }

    fn close(&mut self, out: &mut Deltas) -> Step {
        if !self.bare && self.start(out) {
            out.arguments("{}");
        }
        if self.started {
            Step::Done
        } else {
            Step::Refused
        }
    }
}

fn stream(skim: &mut Skim, c: char, out: &mut Deltas) -> Step {
    let step = skim.feed(c);
    if step != Step::Refused {
        out.arguments(c.encode_utf8(&mut [0; 4]));
    }
    step
}

/// Mistral's `NAME[CALL_ID]ID[ARGS]{..}`, where both markers may be absent.
#[derive(Clone, Debug, Default)]
pub(super) struct NamedCall {
    header: String,
    arguments: Skim,
    pub(super) started: bool,
}

impl NamedCall {
    pub(super) fn feed(&mut self, c: char, out: &mut Deltas) -> Step {
        if !self.started {
            if c != '{' {
                self.header.push(c);
                let fits = self.header.len() <= MAX_HEADER_BYTES;
                return if fits { Step::More } else { Step::Refused };
            }
            let name = self.header.split('[').next().unwrap_or_default().trim();
            if name.is_empty() || name.contains(char::is_whitespace) {
                return Step::Refused;
            }
            out.start_call(name);
            self.started = true;
        }
        stream(&mut self.arguments, c, out)
    }
}
