//! Structured output in every spelling that clients send.

use serde::Deserialize;
use serde_json::Value;
use tgi_trtllm_bridge::Grammar;
use utoipa::ToSchema;

use super::implied::imply_objects;
use crate::Error;
use crate::json_values::JsonValues;

/// As in TGI, an object in this field's schema has only the properties that it lists.
pub(super) const TGI_FIELD: &str = "grammar";

/// OpenAI's `response_format` and TGI's `grammar`. Each route takes the spellings of both.
#[derive(Debug, Deserialize, ToSchema)]
pub(crate) struct Format {
    #[serde(rename = "type")]
    kind: Option<FormatKind>,
    /// OpenAI: `{name, schema, strict}`.
    json_schema: Option<Value>,
    /// TGI: the schema, `{name, schema}` for `json_schema`, or the regex.
    value: Option<Value>,
    /// The schema, as LangChain and the Responses API send it.
    schema: Option<Value>,
    /// The regex, as trtllm-serve takes it.
    regex: Option<Value>,
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum FormatKind {
    Text,
    Json,
    JsonObject,
    JsonSchema,
    Regex,
}

impl Format {
    /// `None` for plain text. Errors name `field`.
    pub(crate) fn grammar(self, field: &'static str) -> Result<Option<Grammar>, Error> {
        let given = self.json_schema.or(self.value).or(self.schema);
        let grammar = match (self.kind, given.or(self.regex)) {
            (Some(FormatKind::Text), _) | (None, None) => return Ok(None),
            (None, Some(_)) => return Err(Error::invalid(field, "needs a `type`")),
            (Some(FormatKind::Regex), Some(Value::String(regex))) => Grammar::Regex(regex.into()),
            (Some(FormatKind::Regex), _) => {
                let problem = "of type `regex` needs the expression as a string in `value`";
                return Err(Error::invalid(field, problem));
            }
            (Some(FormatKind::JsonSchema), None) => {
                let problem = "of type `json_schema` needs `json_schema: {name, schema}`";
                return Err(Error::invalid(field, problem));
            }
            (Some(_), None) => any_object(),
            (Some(_), Some(given)) => match unwrap_envelope(given) {
                Some(schema) => json_schema(schema, field)?,
                None => any_object(),
            },
        };
        Ok(Some(grammar))
    }
}

/// Takes the schema out of `{name, schema, strict}`. None of those is a keyword of JSON Schema, so
/// a bare schema is told apart.
fn unwrap_envelope(given: Value) -> Option<Value> {
    let Value::Object(mut object) = given else {
        return Some(given);
    };
    if let Some(schema) = object.remove("schema") {
        return Some(schema).filter(|schema| !schema.is_null());
    }
    let is_label = |key: &String| ["name", "description", "strict"].contains(&key.as_str());
    let only_labels = object.contains_key("name") && object.keys().all(is_label);
    (!only_labels).then_some(Value::Object(object))
}

pub(crate) fn any_object() -> Grammar {
    Grammar::JsonSchema(r#"{"type":"object"}"#.into())
}

/// Takes a schema, or a string that holds one.
pub(crate) fn json_schema(schema: Value, field: &'static str) -> Result<Grammar, Error> {
    let not_json = |cause| Error::invalid(field, format!("has a schema that is not JSON: {cause}"));
    let mut schema = match schema {
        Value::String(text) => {
            let mut values = JsonValues::default();
            values.add_text(&text);
            let too_many = |excess| Error::invalid(field, format!("has {excess}"));
            values.check().map_err(too_many)?;
            serde_json::from_str(&text).map_err(not_json)?
        }
        schema => schema,
    };
    imply_objects(&mut schema, field == TGI_FIELD);
    match schema {
        Value::Object(_) => Ok(Grammar::JsonSchema(schema.to_string().into())),
        Value::Bool(true) => Ok(Grammar::JsonSchema("{}".into())),
        _ => Err(Error::invalid(field, "needs a JSON Schema: an object")),
    }
}

/// A regex that matches exactly one of the strings.
pub(super) fn one_of(choices: &[String], field: &'static str) -> Result<Grammar, Error> {
    if choices.is_empty() {
        return Err(Error::invalid(field, "needs at least one choice"));
    }
    let mut regex = String::from("(");
    for (index, choice) in choices.iter().enumerate() {
        if index > 0 {
            regex.push('|');
        }
        for letter in choice.chars() {
            // Only these, because regex engines disagree on what else may be escaped.
            if r"\.+*?()|[]{}^$".contains(letter) {
                regex.push('\\');
            }
            regex.push(letter);
        }
    }
    regex.push(')');
    Ok(Grammar::Regex(regex.into()))
}
