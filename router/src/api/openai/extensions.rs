//! vLLM's spellings of structured output.

use serde::Deserialize;
use serde_json::Value;
use tgi_trtllm_bridge::Grammar;
use utoipa::ToSchema;

use crate::Error;
use crate::api::sampling::refuse_if_asked;
use crate::api::structured::{Format, any_object, json_schema, one_of};

/// One constraint on the answer.
#[derive(Default, Deserialize, ToSchema)]
pub(in crate::api) struct StructuredOutputs {
    /// A JSON Schema.
    pub(super) json: Option<Value>,
    pub(super) regex: Option<String>,
    pub(super) choice: Option<Vec<String>>,
    pub(super) json_object: Option<bool>,
    /// Refused.
    pub(super) grammar: Option<Value>,
    /// Refused.
    pub(super) structural_tag: Option<Value>,
    /// Refused.
    pub(super) whitespace_pattern: Option<Value>,
    /// Refused if true; set `additionalProperties` in the schema.
    pub(super) disable_additional_properties: Option<Value>,
}

/// The grammar, and the field that gave it.
type Constraint = (Grammar, &'static str);

impl StructuredOutputs {
    /// `names` are those of the fields that held `json`, `regex`, `choice` and `grammar`.
    fn constraints(self, names: [&'static str; 4]) -> Result<Vec<Constraint>, Error> {
        let [json, regex, choice, grammar] = names;
        if self.grammar.is_some() || self.structural_tag.is_some() {
            let problem = "is not supported with a context-free grammar or structural tags; \
                use a JSON Schema, a regex or a list of choices";
            return Err(Error::invalid(grammar, problem));
        }
        refuse_if_asked(&[
            (
                "structured_outputs.whitespace_pattern",
                &self.whitespace_pattern,
            ),
            (
                "structured_outputs.disable_additional_properties",
                &self.disable_additional_properties,
            ),
        ])?;
        let mut found = Vec::new();
        if let Some(schema) = self.json {
            found.push((json_schema(schema, json)?, json));
        }
        if let Some(source) = self.regex {
            found.push((Grammar::Regex(source.into()), regex));
        }
        if let Some(choices) = self.choice {
            found.push((one_of(&choices, choice)?, choice));
        }
        if self.json_object == Some(true) {
            found.push((any_object(), json));
        }
        Ok(found)
    }
}

/// The one constraint that a request sets, in whichever spelling.
pub(super) fn constraint(
    response_format: Option<Format>,
    structured_outputs: Option<StructuredOutputs>,
    guided: StructuredOutputs,
) -> Result<Option<Constraint>, Error> {
    let mut found = Vec::new();
    if let Some(format) = response_format {
        let grammar = format.grammar("response_format")?;
        found.extend(grammar.map(|grammar| (grammar, "response_format")));
    }
    let outputs = structured_outputs.unwrap_or_default();
    found.extend(outputs.constraints(["structured_outputs"; 4])?);
    let names = [
        "guided_json",
        "guided_regex",
        "guided_choice",
        "guided_grammar",
    ];
    found.extend(guided.constraints(names)?);
    only_one(found)
}

/// For a route that has its own spelling of a format, and none of the older `guided_` fields.
pub(in crate::api) fn constraint_beside(
    format: Option<Constraint>,
    structured_outputs: Option<StructuredOutputs>,
) -> Result<Option<Constraint>, Error> {
    let outputs = structured_outputs.unwrap_or_default();
    let others = outputs.constraints(["structured_outputs"; 4])?;
    only_one(format.into_iter().chain(others).collect())
}

fn only_one(mut found: Vec<Constraint>) -> Result<Option<Constraint>, Error> {
    if let [(_, first), (_, second), ..] = found[..] {
        let problem = format!("cannot be combined with `{first}`: an answer has one constraint");
        return Err(Error::invalid(second, problem));
    }
    Ok(found.pop())
}
