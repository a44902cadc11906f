//! Limits on a JSON Schema that its size in bytes does not imply. Grammar compilers recurse once
//! for each reference that they follow and each property of an object, and take quadratic time
//! over the properties.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

const MAX_PROPERTIES: usize = 10_000;
const MAX_DEPTH: usize = 1024;

/// The error is the rest of a sentence about the field that holds the schema.
pub(super) fn check(source: &str) -> Result<(), String> {
    // The backend's check says what is wrong with a schema that cannot be read here.
    let Ok(root) = serde_json::from_str::<Value>(source) else {
        return Ok(());
    };
    let count = properties(&root);
    if count > MAX_PROPERTIES {
        return Err(format!(
            "has a schema with {count} properties, and the limit is {MAX_PROPERTIES}"
        ));
    }
    let mut depths = Depths {
        root: &root,
        rebased: children(&root).any(has_id),
        targets: HashMap::new(),
        unfollowed: HashSet::new(),
    };
    let too_deep = format!(
        "has a schema that nests too deeply through `$ref`: the limit is {MAX_DEPTH} levels"
    );
    let Some(levels) = depths.below(&root, MAX_DEPTH) else {
        return Err(too_deep);
    };
    // A reference that is not followed adds at most `levels` of depth before the next one.
    let unfollowed = depths.unfollowed.len();
    if levels * (1 + unfollowed) > MAX_DEPTH {
        return Err(format!(
            "{too_deep}, and each of its {unfollowed} references by `$anchor` or `$id` counts as \
             {levels}. Write them as `#/$defs/NAME`, with no inner `$id`"
        ));
    }
    Ok(())
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    let members = value.as_object().into_iter().flat_map(Map::values);
    members.chain(value.as_array().into_iter().flatten())
}

/// Below an `$id`, a pointer no longer starts from the root.
fn has_id(value: &Value) -> bool {
    value.get("$id").is_some_and(Value::is_string) || children(value).any(has_id)
}

fn properties(value: &Value) -> usize {
    value.as_object().map_or(0, own_properties) + children(value).map(properties).sum::<usize>()
}

/// A name that is required and not described is a property too.
fn own_properties(schema: &Map<String, Value>) -> usize {
    let described = schema.get("properties").and_then(Value::as_object);
    let required = schema.get("required").and_then(Value::as_array);
    let names = required.into_iter().flatten().filter_map(Value::as_str);
    let others = names.filter(|name| described.is_none_or(|known| !known.contains_key(*name)));
    described.map_or(0, Map::len) + others.count()
}

struct Depths<'a> {
    root: &'a Value,
    rebased: bool,
    /// The levels below each target of a reference. One that leads back to itself adds none.
    targets: HashMap<*const Value, usize>,
    /// The places of the references that are no plain pointer from the root.
    unfollowed: HashSet<*const u8>,
}

impl Depths<'_> {
    /// The levels of `value`, with references followed. `None` if they are more than `room`.
    fn below(&mut self, value: &Value, room: usize) -> Option<usize> {
        let mut deepest = 0;
        match value {
            Value::Array(items) => {
                let room = room.checked_sub(1)?;
                for item in items {
                    deepest = deepest.max(self.below(item, room)?);
                }
            }
            Value::Object(object) => {
                let room = room.checked_sub(1)?;
                for (key, inner) in object {
                    deepest = deepest.max(match (key.as_str(), inner) {
                        ("$ref", Value::String(reference)) => self.follow(reference, room)?,
                        _ => self.below(inner, room)?,
                    });
                }
            }
            _ => return Some(0),
        }
        Some(deepest + 1)
    }

    fn follow(&mut self, reference: &str, room: usize) -> Option<usize> {
        let pointer = reference.strip_prefix('#').filter(|_| !self.rebased);
        let Some(target) = pointer.and_then(|pointer| self.root.pointer(pointer)) else {
            self.unfollowed.insert(reference.as_ptr());
            return Some(0);
        };
        let address = std::ptr::from_ref(target);
        if let Some(&levels) = self.targets.get(&address) {
            return (levels <= room).then_some(levels);
        }
        self.targets.insert(address, 0);
        let levels = self.below(target, room)?;
        self.targets.insert(address, levels);
        Some(levels)
    }
}
