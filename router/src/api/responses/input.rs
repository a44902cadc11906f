//! A request's `input`, as items.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::custom_input;
use super::item::Item;
use super::store::Recall;
use super::tools::{self, Function, ResponseTool, TOOL_SEARCH, qualified};
use crate::Error;
use crate::api::turns::{TextOrParts, unknown_kind};

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a string, or a list of messages, calls and their outputs"
)]
pub(super) enum ResponsesInput {
    Text(String),
    Items(Vec<InputItem>),
}

#[derive(Deserialize, ToSchema)]
pub(super) struct InputItem {
    /// `message` (the default), `agent_message`, `reasoning`, `item_reference`, `additional_tools`,
    /// or a call or output of a function, a custom tool or a tool search.
    r#type: Option<String>,
    /// Of the stored item that an `item_reference` stands for.
    id: Option<String>,
    role: Option<String>,
    content: Option<TextOrParts>,
    call_id: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    arguments: Option<Value>,
    input: Option<String>,
    output: Option<TextOrParts>,
    tools: Option<Vec<ResponseTool>>,
}

impl ResponsesInput {
    pub(super) fn into_items(self, recall: &mut Recall<'_>) -> Result<Vec<Item>, Error> {
        let given = match self {
            Self::Text(text) => {
                return Ok(vec![Item::Message {
                    role: "user".into(),
                    content: text.into(),
                }]);
            }
            Self::Items(given) => given,
        };
        let mut items = Vec::with_capacity(given.len());
        for (index, item) in given.into_iter().enumerate() {
            item.add_to(&mut items, index, recall)?;
        }
        Ok(items)
    }
}

impl InputItem {
    fn add_to(
        self,
        items: &mut Vec<Item>,
        index: usize,
        recall: &mut Recall<'_>,
    ) -> Result<(), Error> {
        let field = || format!("input[{index}]");
        let missing = |name| Error::invalid(format!("{}.{name}", field()), "is required");
        let read =
            |value: Option<TextOrParts>| value.map(|value| value.into_content(field)).transpose();
        let name = || match &self.name {
            Some(name) => Ok(qualified(self.namespace.as_deref(), name)),
            None => Err(missing("name")),
        };
        let functions = |tools: Option<_>| {
            let offered = tools::offer(tools.ok_or_else(|| missing("tools"))?);
            Ok::<_, Error>(tools::functions(
                &offered.map_err(|error| error.about(field()))?,
            ))
        };
        let arguments = self.arguments.map(|arguments| match arguments {
            Value::String(text) => text,
            object => object.to_string(),
        });
        let only_id = self.id.is_some() && self.role.is_none() && self.content.is_none();
        let default = if only_id { "item_reference" } else { "message" };
        let call_id = self.call_id;
        let item = match self.r#type.as_deref().unwrap_or(default) {
            "message" => Item::Message {
                role: self.role.ok_or_else(|| missing("role"))?,
                content: read(self.content)?.ok_or_else(|| missing("content"))?,
            },
            // From another agent, whose name is in the text.
            "agent_message" => Item::Message {
                role: "user".into(),
                content: read(self.content)?.ok_or_else(|| missing("content"))?,
            },
            "reasoning" => {
                let text = self.content.map(|content| content.into_reasoning(field));
                Item::Reasoning(text.transpose()?.unwrap_or_default())
            }
            "item_reference" => {
                let item = recall.item(&self.id.ok_or_else(|| missing("id"))?);
                item.map_err(|error| error.about(format!("{}.id", field())))?
            }
            "function_call" => Item::Call {
                id: call_id,
                name: name()?,
                arguments,
            },
            "custom_tool_call" => Item::Call {
                id: call_id,
                name: name()?,
                arguments: Some(custom_input::to_arguments(&self.input.unwrap_or_default())),
            },
            "tool_search_call" => Item::Call {
                id: call_id,
                name: TOOL_SEARCH.into(),
                arguments,
            },
            "function_call_output" | "custom_tool_call_output" => Item::Output {
                call_id,
                content: read(self.output)?.unwrap_or_default(),
            },
            "tool_search_output" => {
                let found = functions(self.tools)?;
                let names: Value = found.iter().map(Function::name).collect();
                items.push(Item::Tools {
                    functions: found,
                    search: call_id.clone(),
                });
                Item::Output {
                    call_id,
                    content: format!("Tools found: {names}").into(),
                }
            }
            "additional_tools" => Item::Tools {
                functions: functions(self.tools)?,
                search: None,
            },
            // OpenAI ran it earlier in the conversation, and the answer after it says what it found.
            "web_search_call" => return Ok(()),
            kind => return Err(unknown_kind(field(), kind)),
        };
        items.push(item);
        Ok(())
    }
}
