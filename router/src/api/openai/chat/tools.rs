//! OpenAI's `tools` and `tool_choice`.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tgi_trtllm_chat::{Tool, ToolChoice};
use utoipa::ToSchema;

use crate::Error;
use crate::api::tool_choice::keep_allowed;

/// Kept as JSON, because templates print a tool as the client wrote it.
#[derive(Deserialize, ToSchema)]
#[schema(value_type = ToolDefinition)]
pub(super) struct ChatTool(Value);

#[derive(Deserialize, ToSchema)]
struct ToolDefinition {
    /// `function`.
    #[serde(rename = "type")]
    kind: Option<String>,
    function: FunctionDefinition,
}

#[derive(Deserialize, ToSchema)]
struct FunctionDefinition {
    name: String,
    description: Option<String>,
    /// The JSON Schema of the arguments.
    #[schema(value_type = Option<Value>)]
    parameters: Option<IgnoredAny>,
    /// TGI's older name for `parameters`.
    #[schema(value_type = Option<Value>)]
    arguments: Option<IgnoredAny>,
    /// The arguments fit `parameters` under `tool_choice: auto` too.
    strict: Option<bool>,
}

impl ChatTool {
    /// `index` is its place in `tools`, for errors.
    pub(super) fn into_tool(mut self, index: usize) -> Result<Tool, Error> {
        let refuse = |problem| Error::invalid(format!("tools[{index}]"), problem);
        if self.0["type"]
            .as_str()
            .is_some_and(|kind| kind != "function")
        {
            return Err(refuse("must be of type `function`".into()));
        }
        let definition = ToolDefinition::deserialize(&self.0);
        let ToolDefinition { kind, function } =
            definition.map_err(|cause| refuse(format!("is wrong: {:.300}", cause.to_string())))?;
        // Null means absent here too.
        if let Some(Value::Object(fields)) = self.0.get_mut("function") {
            fields.retain(|_, value| !value.is_null());
        }
        let standard = kind.is_some() && function.arguments.is_none();
        let schema = match function.parameters {
            Some(_) => "/function/parameters",
            None => "/function/arguments",
        };
        Ok(Tool {
            name: function.name,
            description: function.description,
            parameters: self.0.pointer_mut(schema).map(Value::take),
            strict: function.strict == Some(true),
            as_sent: standard.then_some(self.0),
            grammar: None,
        })
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected `none`, `auto`, `required`, or an object that names a function"
)]
pub(super) enum ChatToolChoice {
    /// `none`, `auto`, `required`, or a function's name.
    Word(String),
    Named(NamedTool),
    Allowed {
        allowed_tools: AllowedTools,
    },
    Bare(FunctionName),
}

#[derive(Deserialize, ToSchema)]
pub(super) struct NamedTool {
    function: FunctionName,
}

#[derive(Deserialize, ToSchema)]
pub(super) struct FunctionName {
    name: String,
}

#[derive(Deserialize, ToSchema)]
pub(super) struct AllowedTools {
    /// `auto` or `required`.
    mode: Option<String>,
    tools: Vec<NamedTool>,
}

impl ChatToolChoice {
    /// Takes out of `tools` those that the choice does not allow.
    pub(super) fn apply(self, tools: &mut Vec<Tool>) -> Result<ToolChoice, Error> {
        Ok(match self {
            Self::Word(word) => match word.as_str() {
                "none" => ToolChoice::None,
                "auto" => ToolChoice::Auto,
                "required" => ToolChoice::Required,
                _ => ToolChoice::Named(word),
            },
            Self::Named(NamedTool { function }) | Self::Bare(function) => {
                ToolChoice::Named(function.name)
            }
            Self::Allowed { allowed_tools } => allowed_tools.apply(tools)?,
        })
    }
}

impl AllowedTools {
    fn apply(self, tools: &mut Vec<Tool>) -> Result<ToolChoice, Error> {
        keep_allowed(tools, self.tools.iter().map(|tool| &tool.function.name))?;
        match self.mode.as_deref() {
            None | Some("auto") => Ok(ToolChoice::Auto),
            Some("required") => Ok(ToolChoice::Required),
            Some(_) => {
                let problem = "must have the mode `auto` or `required`";
                Err(Error::invalid("tool_choice", problem))
            }
        }
    }
}
