//! JSON Schemas that force tool calls. They use only `anyOf`, `enum` and local references, which
//! llguidance and xgrammar read alike.

use serde_json::{Map, Value, json};

use crate::{InputGrammar, Tool};

/// What the schema admits.
pub(crate) enum Admit {
    OneCall,
    /// A list of one or more.
    Calls,
    /// One call, or an answer that fits this schema.
    CallOr(Value),
}

pub(crate) fn call_schema(tools: &[&Tool], arguments_key: &str, admit: Admit) -> Value {
    let mut definitions = Map::new();
    let mut define = |name: String, mut schema: Value| {
        let path = format!("#/$defs/{name}");
        relocate(&mut schema, &path);
        definitions.insert(name, schema);
        json!({ "$ref": path })
    };
    let mut choices = Vec::new();
    for (position, tool) in tools.iter().enumerate() {
        choices.push(json!({
            "type": "object",
            "properties": {
                "name": { "type": "string", "enum": [tool.name] },
                arguments_key: define(format!("tool{position}"), arguments_schema(tool)),
            },
            "required": ["name", arguments_key],
            "additionalProperties": false,
        }));
    }
    let mut schema = match admit {
        Admit::OneCall => json!({ "anyOf": choices }),
        Admit::Calls => json!({ "type": "array", "items": { "anyOf": choices }, "minItems": 1 }),
        Admit::CallOr(answer) => {
            choices.push(define("answer".into(), answer));
            json!({ "anyOf": choices })
        }
    };
    schema["$defs"] = definitions.into();
    schema
}

/// Arguments are an object. A function that lists its arguments takes no others.
pub(crate) fn arguments_schema(tool: &Tool) -> Value {
    let given = tool.parameters.as_ref().and_then(Value::as_object);
    let mut schema = given.cloned().unwrap_or_default();
    let composed = ["$ref", "allOf", "anyOf", "oneOf", "enum", "const"];
    if composed.iter().any(|key| schema.contains_key(*key)) {
        return schema.into();
    }
    let takes_any = schema.contains_key("type") && !schema.contains_key("properties");
    let listed = |name: &Value| schema.get("properties")?.get(name.as_str()?);
    let required = schema.get("required").and_then(Value::as_array);
    let lists_required = required.is_none_or(|names| names.iter().all(|n| listed(n).is_some()));
    schema.entry("type").or_insert("object".into());
    if let Some(pattern) = tool.input_pattern() {
        let input = json!({ "type": "string", "pattern": pattern });
        schema.insert(
            "properties".into(),
            json!({ InputGrammar::ARGUMENT: input }),
        );
    }
    if lists_required {
        // Explicit, because the two grammar engines default to opposite answers.
        schema
            .entry("additionalProperties")
            .or_insert(takes_any.into());
    }
    schema.into()
}

/// Makes a root schema valid at `path` inside another.
fn relocate(schema: &mut Value, path: &str) {
    let object = match schema {
        Value::Array(items) => return items.iter_mut().for_each(|item| relocate(item, path)),
        Value::Object(object) => object,
        _ => return,
    };
    // Either would start a new document, against which references resolve.
    object.shift_remove("$id");
    object.shift_remove("$schema");
    for (key, value) in object {
        match (key.as_str(), value) {
            ("$ref", Value::String(target)) if target == "#" || target.starts_with("#/") => {
                target.replace_range(..1, path);
            }
            ("const" | "enum" | "default" | "examples", _) => {}
            (
                "properties" | "patternProperties" | "dependentSchemas" | "$defs" | "definitions",
                Value::Object(named),
            ) => named.values_mut().for_each(|inner| relocate(inner, path)),
            (_, inner) => relocate(inner, path),
        }
    }
}
