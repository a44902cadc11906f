//! What a schema's author means and does not say: whatever has `properties` is an object.

use serde_json::{Map, Value};

/// Under these, allowing less in one place may allow more in the whole, or nothing at all.
const COMBINING: [&str; 7] = [
    "allOf",
    "oneOf",
    "not",
    "if",
    "dependencies",
    "dependentSchemas",
    "unevaluatedProperties",
];

/// With `closed`, an object also has only the properties that it lists, unless it says otherwise.
pub(super) fn imply_objects(schema: &mut Value, closed: bool) {
    let is_simple = !combines(schema);
    visit(schema, closed, is_simple);
}

fn combines(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(combines),
        Value::Object(object) => is_combination(object) || object.values().any(combines),
        _ => false,
    }
}

fn is_combination(schema: &Map<String, Value>) -> bool {
    let has = |keyword: &&str| schema.contains_key(*keyword);
    let extends = ["$ref", "anyOf"].iter().any(has) && ["properties", "required"].iter().any(has);
    extends || COMBINING.iter().any(has)
}

/// Parts of a schema that combines others may be used anywhere, so only its root is touched.
fn visit(schema: &mut Value, closed: bool, is_simple: bool) {
    let Value::Object(object) = schema else {
        return;
    };
    let lists_values = object.contains_key("enum") || object.contains_key("const");
    if let Some(listed) = object.get("properties").and_then(Value::as_object)
        && !lists_values
        && !is_combination(object)
    {
        let required = object.get("required").and_then(Value::as_array);
        let is_listed = |name: &Value| name.as_str().is_some_and(|name| listed.contains_key(name));
        let needs_no_others = !listed.is_empty()
            && required.into_iter().flatten().all(is_listed)
            && !object.contains_key("minProperties");
        object.entry("type").or_insert("object".into());
        if closed && needs_no_others {
            object.entry("additionalProperties").or_insert(false.into());
        }
    }
    for (keyword, inner) in object.iter_mut().filter(|_| is_simple) {
        let deeper = |each| visit(each, closed, true);
        match (keyword.as_str(), inner) {
            ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().for_each(deeper);
            }
            ("anyOf" | "prefixItems" | "items", Value::Array(list)) => {
                list.iter_mut().for_each(deeper)
            }
            ("items" | "additionalProperties", one) => deeper(one),
            _ => {}
        }
    }
}
