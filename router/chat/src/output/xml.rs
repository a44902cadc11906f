//! Qwen's XML calls, turned into JSON as they arrive. Values are plain text, typed by the schema.

use serde_json::Value;

use super::deltas::Deltas;
use super::format::{HERMES, XML_FUNCTION};
use super::markers::MarkerScan;
use super::step::Step;
use crate::Tool;

const MAX_NAME_BYTES: usize = 512;
const BETWEEN_PARAMETERS: [&str; 3] = ["<parameter=", "</function>", HERMES.close];
/// The last two end a value whose closing tag the model forgot.
const AFTER_VALUE: [&str; 4] = [
    "\n</parameter>",
    "</parameter>",
    "\n<parameter=",
    "\n</function>",
];

#[derive(Clone, Debug, Default)]
pub(super) struct XmlCall {
    place: Place,
    scan: MarkerScan,
    /// The tag or value being read, unless it streams.
    text: String,
    tool: Option<usize>,
    /// The JSON types that the value being read may have; empty for any.
    types: Vec<String>,
    has_parameters: bool,
    pub(super) started: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Place {
    #[default]
    FunctionTag,
    Between,
    Key,
    BeforeValue,
    Value,
}

impl XmlCall {
    pub(super) fn feed(&mut self, c: char, tools: &[Tool], out: &mut Deltas) -> Step {
        match self.place {
            Place::FunctionTag | Place::Key if c != '>' => {
                self.text.push(c);
                let fits = self.place == Place::Key
                    || XML_FUNCTION.starts_with(&self.text)
                    || self.text.starts_with(XML_FUNCTION);
                if !fits || c == '\n' || self.text.len() > MAX_NAME_BYTES {
                    return Step::Refused;
                }
            }
            Place::FunctionTag => {
                let tag = std::mem::take(&mut self.text);
                let name = tag.strip_prefix(XML_FUNCTION).unwrap_or_default().trim();
                if name.is_empty() {
                    return Step::Refused;
                }
                self.tool = tools.iter().position(|tool| tool.name == name);
                out.start_call(name);
                out.arguments("{");
                self.started = true;
                self.place = Place::Between;
            }
            Place::Between => {
                if let Some(marker) = self.scan.feed(c, &BETWEEN_PARAMETERS, |_| {}) {
                    return self.follow(marker, out);
                }
            }
            Place::Key => self.start_value(tools, out),
            Place::BeforeValue => {
                self.place = Place::Value;
                if c != '\n' {
                    return self.feed(c, tools, out);
                }
            }
            Place::Value => {
                let marker = self.scan.feed(c, &AFTER_VALUE, |c| self.text.push(c));
                self.release_value(marker.is_some(), out);
                if let Some(marker) = marker {
                    return self.follow(marker, out);
                }
            }
        }
        Step::More
    }

    /// The answer has ended inside the call. Its JSON stays open, since arguments may be missing.
    pub(super) fn finish(&mut self, out: &mut Deltas) {
        if self.place == Place::Value {
            self.text.push_str(&self.scan.take());
            self.release_value(false, out);
        }
    }

    fn follow(&mut self, marker: &str, out: &mut Deltas) -> Step {
        self.place = match marker.trim_start() {
            "</parameter>" => Place::Between,
            "<parameter=" => Place::Key,
            _ => {
                out.arguments("}");
                return Step::Done;
            }
        };
        Step::More
    }

    fn start_value(&mut self, tools: &[Tool], out: &mut Deltas) {
        let key = std::mem::take(&mut self.text);
        let key = key.trim();
        self.types.clear();
        if let Some(root) = self.tool.and_then(|tool| tools[tool].parameters.as_ref()) {
            collect_types(&root["properties"][key], root, &mut 64, &mut self.types);
        }
        let comma = if self.has_parameters { ", " } else { "" };
        let quote = if self.streams() { "\"" } else { "" };
        out.arguments(&format!("{comma}{}: {quote}", Value::from(key)));
        self.has_parameters = true;
        self.place = Place::BeforeValue;
    }

    fn streams(&self) -> bool {
        !self.types.is_empty() && self.types.iter().all(|kind| kind == "string")
    }

    fn release_value(&mut self, complete: bool, out: &mut Deltas) {
        if self.streams() {
            let quoted = Value::from(std::mem::take(&mut self.text)).to_string();
            out.arguments(&quoted[1..quoted.len() - usize::from(!complete)]);
        } else if complete {
            out.arguments(&typed(&std::mem::take(&mut self.text), &self.types));
        }
    }
}

/// The JSON for a value. Templates print Python's `True` and `None`, so models write them too.
fn typed(text: &str, types: &[String]) -> String {
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let allows = |kind: &str| types.iter().any(|allowed| allowed == kind);
    match serde_json::from_str::<Value>(json) {
        Ok(Value::Number(_)) if allows("integer") => json.to_owned(),
        Ok(value) if !value.is_string() && (!allows("string") || allows(type_of(&value))) => {
            json.to_owned()
        }
        _ => Value::from(text).to_string(),
    }
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// `visits` bounds the walk, because references may form a cycle.
fn collect_types(schema: &Value, root: &Value, visits: &mut usize, types: &mut Vec<String>) {
    let Some(left) = visits.checked_sub(1) else {
        return;
    };
    *visits = left;
    let list = |key: &str| schema[key].as_array().into_iter().flatten();
    let named = list("type").chain([&schema["type"]]);
    let values = list("enum").chain(schema.get("const"));
    let value_types: Vec<&str> = values.map(type_of).collect();
    for kind in named.filter_map(Value::as_str).chain(value_types) {
        if types.len() < 8 && !types.iter().any(|known| known == kind) {
            types.push(kind.to_owned());
        }
    }
    let target = (schema["$ref"].as_str()).and_then(|path| root.pointer(path.strip_prefix('#')?));
    for branch in ["anyOf", "oneOf", "allOf"]
        .into_iter()
        .flat_map(list)
        .chain(target)
    {
        collect_types(branch, root, visits, types);
    }
}
