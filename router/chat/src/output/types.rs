//! The JSON types that a tool's schema allows at a place in its arguments.

use std::ops::{BitAnd, BitOr};

use serde_json::Value;

/// Bounds a walk of the schema, because references may form a cycle.
const MAX_VISITS: usize = 256;
/// Values below this depth may have any type.
const MAX_DEPTH: usize = 16;

/// One step from a container to a value in it.
#[derive(Clone, Debug)]
pub(super) enum Part {
    Key(String),
    Index(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Types(u8);

impl Types {
    const NONE: Self = Self(0);
    pub(super) const NULL: Self = Self(1);
    pub(super) const BOOLEAN: Self = Self(2);
    const INTEGER: Self = Self(4);
    const FRACTION: Self = Self(8);
    pub(super) const STRING: Self = Self(16);
    pub(super) const ARRAY: Self = Self(32);
    pub(super) const OBJECT: Self = Self(64);
    const ANY: Self = Self(127);

    pub(super) fn at(path: &[Part], root: &Value) -> Self {
        if path.len() > MAX_DEPTH {
            return Self::ANY;
        }
        match allowed(root, path, root, &mut { MAX_VISITS }) {
            Self::NONE => Self::ANY,
            types => types,
        }
    }

    pub(super) fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if number.as_f64().is_some_and(|n| n.fract() != 0.0) => {
                Self::FRACTION
            }
            Value::Number(_) => Self::INTEGER,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// What the keyword `type` says.
    pub(super) fn named(names: &Value) -> Self {
        match (names, names.as_str()) {
            (Value::Array(names), _) => Self::union(names.iter().map(Self::named)),
            (_, Some("null")) => Self::NULL,
            (_, Some("boolean")) => Self::BOOLEAN,
            (_, Some("integer")) => Self::INTEGER,
            (_, Some("number")) => Self::INTEGER | Self::FRACTION,
            (_, Some("string")) => Self::STRING,
            (_, Some("array")) => Self::ARRAY,
            (_, Some("object")) => Self::OBJECT,
            _ => Self::ANY,
        }
    }

    pub(super) fn has(self, kind: Self) -> bool {
        self & kind != Self::NONE
    }

    /// Whether text that reads as `kind` is that, rather than a string.
    pub(super) fn admits(self, kind: Self) -> bool {
        self.has(kind) || !self.has(Self::STRING)
    }

    /// Narrowed to a string or to anything else, unless that leaves nothing.
    pub(super) fn narrowed(self, is_string: bool) -> Self {
        let mask = if is_string {
            Self::STRING.0
        } else {
            !Self::STRING.0
        };
        match self & Self(mask) {
            Self::NONE => self,
            types => types,
        }
    }

    fn union(all: impl Iterator<Item = Self>) -> Self {
        all.fold(Self::NONE, BitOr::bitor)
    }
}

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Types {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

/// The schema that a local `$ref` points to.
pub(super) fn referred<'a>(reference: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(reference.as_str()?.strip_prefix('#')?)
}

/// The keywords that bear on types. One pass finds them, since this runs for every value.
#[derive(Default)]
struct Keywords<'a> {
    names: Option<&'a Value>,
    values: Option<&'a [Value]>,
    nullable: bool,
    properties: Option<&'a Value>,
    other_properties: Option<&'a Value>,
    has_patterns: bool,
    first_items: Option<&'a Value>,
    items: Option<&'a Value>,
}

fn allowed(schema: &Value, path: &[Part], root: &Value, visits: &mut usize) -> Types {
    let schema = match schema {
        Value::Bool(false) => return Types::NONE,
        Value::Object(schema) if *visits > 0 => schema,
        _ => return Types::ANY,
    };
    *visits -= 1;
    let (mut types, mut found) = (Types::ANY, Keywords::default());
    for (keyword, value) in schema {
        let mut visit = |branch| allowed(branch, path, root, visits);
        let branches = || value.as_array().into_iter().flatten().take(MAX_VISITS + 1);
        match keyword.as_str() {
            "anyOf" | "oneOf" => types = types & Types::union(branches().map(visit)),
            "allOf" => types = branches().map(visit).fold(types, BitAnd::bitand),
            "$ref" => types = types & referred(value, root).map_or(Types::ANY, &mut visit),
            "type" => found.names = Some(value),
            "enum" => found.values = value.as_array().map(Vec::as_slice),
            "const" => found.values = Some(std::slice::from_ref(value)),
            "nullable" => found.nullable = *value == true,
            "properties" => found.properties = Some(value),
            "additionalProperties" => found.other_properties = Some(value),
            "patternProperties" => found.has_patterns = true,
            "prefixItems" => found.first_items = Some(value),
            "items" => found.items = Some(value),
            _ => {}
        }
    }
    let own = found.types();
    let Some((part, rest)) = path.split_first() else {
        return types & own;
    };
    let inner = match part {
        Part::Key(key) if own.has(Types::OBJECT) => {
            let others = found.other_properties.filter(|_| !found.has_patterns);
            found.properties.and_then(|all| all.get(key)).or(others)
        }
        Part::Index(index) if own.has(Types::ARRAY) => {
            let listed = found.first_items.or(found.items);
            listed.and_then(|all| all.get(index)).or(found.items)
        }
        _ => return Types::NONE,
    };
    types & inner.map_or(Types::ANY, |inner| allowed(inner, rest, root, visits))
}

impl Keywords<'_> {
    fn types(&self) -> Types {
        let types = match (self.names, self.values) {
            (Some(names), _) => Types::named(names),
            (_, Some(values)) => Types::union(values.iter().map(Types::of)),
            _ => Types::ANY,
        };
        match self.nullable {
            true => types | Types::NULL,
            false => types,
        }
    }
}
