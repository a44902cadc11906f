//! The tools of a request: checked, and written out for the model.

use std::collections::{HashMap, HashSet};

use minijinja::Value as TemplateValue;
use minijinja::value::Serde;
use serde_json::{Value, json};

use crate::jinja::dumps;
use crate::{ChatError, Conversation, DeferredTools, Tool, ToolChoice};

/// A small model that was never trained on tools tends to repeat its call unless told this.
pub(crate) const AFTER_RESULT: &str = "If this is enough, tell me the answer in your own words.";

pub(crate) fn check(tools: &[Tool], choice: &ToolChoice) -> Result<(), ChatError> {
    let mut names = HashSet::new();
    for Tool {
        name, parameters, ..
    } in tools
    {
        let problem = if name.is_empty() {
            "every tool needs a name".to_owned()
        } else if !names.insert(name) {
            format!("two tools are named {name:?}; give each its own name")
        } else if !matches!(parameters, None | Some(Value::Null | Value::Object(_))) {
            format!("the parameters of tool {name:?} must be a JSON Schema object")
        } else {
            continue;
        };
        return Err(ChatError::invalid("tools", problem));
    }
    let problem = match choice {
        ToolChoice::Required if tools.is_empty() => {
            "it requires a call, but `tools` is empty".to_owned()
        }
        ToolChoice::Named(name) if !names.contains(name) => {
            format!("it names {name:?}, which is not in `tools`")
        }
        _ => return Ok(()),
    };
    Err(ChatError::invalid("tool_choice", problem))
}

/// Writes deferred tools into the results that loaded them, and moves them to the end of the
/// tools. Returns how many come before them, for the template to list.
pub(crate) fn defer(chat: &mut Conversation) -> usize {
    let DeferredTools { names, loaded } = &mut chat.deferred;
    if let ToolChoice::Named(name) = &chat.tool_choice {
        names.remove(name);
    }
    let is_deferred = |tool: &Tool| names.contains(&tool.name);
    let listed = chat.tools.iter().filter(|tool| !is_deferred(tool)).count();
    // With an empty list, a template would not say how to call a tool.
    if listed == 0 || listed == chat.tools.len() {
        return chat.tools.len();
    }
    chat.tools.sort_by_key(is_deferred);
    let deferred = chat.tools[listed..].iter();
    let mut unseen: HashMap<_, _> = deferred.map(|tool| (&tool.name, tool)).collect();
    for message in &mut chat.messages {
        let names = message
            .tool_call_id
            .as_ref()
            .and_then(|id| loaded.remove(id));
        let tools = names
            .into_iter()
            .flatten()
            .filter_map(|name| unseen.remove(&name));
        tools.for_each(|tool| message.append(dumps(tool.function())));
    }
    listed
}

impl Tool {
    pub(crate) fn schema(&self) -> &Value {
        self.parameters.as_ref().unwrap_or(&Value::Null)
    }

    /// The tool as templates expect it.
    pub(crate) fn definition(&self) -> TemplateValue {
        let Some(as_sent) = &self.as_sent else {
            return TemplateValue::from_pairs([
                ("type", "function".into()),
                ("function", self.function()),
            ]);
        };
        let parameters = Serde(&self.parameters).into();
        let function = replace(&as_sent["function"], "parameters", &parameters);
        replace(as_sent, "function", &function)
    }

    fn function(&self) -> TemplateValue {
        let fields = [
            ("name", Some(self.name.as_str().into())),
            (
                "description",
                self.description.as_deref().map(TemplateValue::from),
            ),
            (
                "parameters",
                self.parameters.as_ref().map(|schema| Serde(schema).into()),
            ),
        ];
        TemplateValue::from_pairs(
            fields
                .into_iter()
                .filter_map(|(key, value)| Some((key, value?))),
        )
    }

    /// Fills in what the APIs let a client omit, and says whether anything was missing.
    pub(crate) fn complete(&mut self) -> bool {
        let parameters = self.parameters.get_or_insert_default();
        if !parameters.is_object() {
            *parameters = json!({ "type": "object" });
        }
        let lacks_properties = parameters["properties"].is_null();
        if lacks_properties {
            parameters["properties"] = json!({});
        }
        let was_incomplete = lacks_properties || self.description.is_none();
        if was_incomplete {
            self.description.get_or_insert_default();
            self.as_sent = None;
        }
        was_incomplete
    }
}

/// The object, with a new value for `key` if it has that key.
fn replace(object: &Value, key: &str, new: &TemplateValue) -> TemplateValue {
    let fields = object.as_object().into_iter().flatten();
    TemplateValue::from_pairs(fields.map(|(name, value)| match name == key {
        true => (name.as_str(), new.clone()),
        false => (name.as_str(), Serde(value).into()),
    }))
}

/// Tells a model of the tools, when its template would not.
pub(crate) fn instructions(tools: &[Tool], choice: &ToolChoice, constrained: bool) -> String {
    const CALL: &str = r#"{"name": <the tool's name>, "arguments": <an object>}"#;
    let list: Vec<_> = tools.iter().map(|tool| dumps(tool.function())).collect();
    let how = match choice {
        ToolChoice::Named(name) => format!("Call the tool {name} by writing {CALL}."),
        ToolChoice::Required => format!("Answer by calling a tool. A call is written {CALL}."),
        _ if constrained => format!("To call a tool, write {CALL}. Otherwise just answer."),
        _ => format!("To call a tool, write <tool_call>{CALL}</tool_call>. Otherwise just answer."),
    };
    format!("You have these tools:\n{}\n\n{how}", list.join("\n"))
}
