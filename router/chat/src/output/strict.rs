//! Whether a call of a `strict` tool is sure to fit its schema. A doubt costs only time, since the
//! call is then written again under a grammar, so a keyword that is not known here is a doubt.

use serde_json::{Map, Value};

use super::types::{Types, referred};
use crate::Tool;
use crate::grammar::surely_matches;
use crate::schema::arguments_schema;

/// Bounds the work, because references may form a cycle and unions multiply.
const MAX_VISITS: usize = 100_000;
const MAX_DEPTH: usize = 128;

pub(super) fn surely_fits(arguments: &str, tool: &Tool) -> bool {
    let root = arguments_schema(tool);
    let mut check = Check {
        root: &root,
        input_pattern: tool.input_pattern(),
        visits: MAX_VISITS,
    };
    serde_json::from_str(arguments).is_ok_and(|value| check.fits(&value, &root, 0))
}

struct Check<'a> {
    root: &'a Value,
    /// A client's own `pattern` is ECMAScript's, which may mean something else here.
    input_pattern: Option<&'a str>,
    visits: usize,
}

impl Check<'_> {
    fn fits(&mut self, value: &Value, schema: &Value, depth: usize) -> bool {
        let Value::Object(keywords) = schema else {
            return *schema == Value::Bool(true);
        };
        if self.visits == 0 || depth > MAX_DEPTH {
            return false;
        }
        self.visits -= 1;
        (keywords.keys()).all(|keyword| self.holds(keyword, value, keywords, depth + 1))
    }

    fn holds(
        &mut self,
        keyword: &str,
        value: &Value,
        schema: &Map<String, Value>,
        depth: usize,
    ) -> bool {
        let rule = &schema[keyword];
        let list = || rule.as_array().into_iter().flatten();
        let fields = || value.as_object().into_iter().flatten();
        let items = || value.as_array().into_iter().flatten();
        let bound = |size: Option<f64>, holds: fn(&f64, &f64) -> bool| {
            size.is_none_or(|size| rule.as_f64().is_some_and(|bound| holds(&size, &bound)))
        };
        let length = || value.as_str().map(|text| text.chars().count() as f64);
        let count = || value.as_array().map(|items| items.len() as f64);
        match keyword {
            "title" | "description" | "default" | "examples" | "deprecated" | "$comment"
            | "$schema" | "$defs" | "definitions" => true,
            "type" => Types::named(rule).has(Types::of(value)),
            "const" => rule == value,
            "enum" => list().any(|allowed| allowed == value),
            "$ref" => referred(rule, self.root).is_some_and(|to| self.fits(value, to, depth)),
            "anyOf" => list().any(|branch| self.fits(value, branch, depth)),
            "allOf" => list().all(|branch| self.fits(value, branch, depth)),
            "required" => {
                let is_given = |key: &Value| key.as_str().and_then(|key| value.get(key)).is_some();
                !value.is_object() || list().all(is_given)
            }
            "properties" => fields()
                .all(|(key, field)| rule.get(key).is_none_or(|to| self.fits(field, to, depth))),
            "additionalProperties" => {
                let listed = schema.get("properties").unwrap_or(&Value::Null);
                fields()
                    .all(|(key, field)| listed.get(key).is_some() || self.fits(field, rule, depth))
            }
            "items" => items().all(|item| self.fits(item, rule, depth)),
            "pattern" => (self.input_pattern.zip(value.as_str()))
                .is_some_and(|(pattern, text)| rule == pattern && surely_matches(pattern, text)),
            "minimum" => bound(value.as_f64(), f64::ge),
            "maximum" => bound(value.as_f64(), f64::le),
            "exclusiveMinimum" => bound(value.as_f64(), f64::gt),
            "exclusiveMaximum" => bound(value.as_f64(), f64::lt),
            "minLength" => bound(length(), f64::ge),
            "maxLength" => bound(length(), f64::le),
            "minItems" => bound(count(), f64::ge),
            "maxItems" => bound(count(), f64::le),
            _ => false,
        }
    }
}
