//! A request's tools. The model sees each as a function, and a call goes back in its tool's shape.

use serde::de;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use tgi_trtllm_chat::{InputGrammar, Tool};
use utoipa::ToSchema;

use super::custom_input;
use crate::Error;
use crate::api::hosted;

pub(super) const TOOL_SEARCH: &str = "tool_search";
/// How the types of the tools that OpenAI runs begin. A date or `_preview` may follow.
const HOSTED: [&str; 7] = [
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    TOOL_SEARCH,
    "web_search",
];
/// Every function in a namespace repeats its name.
const MAX_NAMESPACE_BYTES: usize = 256;

#[derive(Deserialize, ToSchema)]
pub(super) struct ResponseTool {
    /// `function`, `custom`, `namespace`, or a `tool_search` that the client runs. Hosted tools,
    /// such as `web_search`, are left out.
    r#type: String,
    name: Option<String>,
    description: Option<String>,
    #[serde(default, deserialize_with = "as_compact_text")]
    #[schema(value_type = Option<Value>)]
    parameters: Option<Box<RawValue>>,
    strict: Option<bool>,
    /// A custom tool's grammar is shown to the model, and enforced.
    format: Option<CustomFormat>,
    /// A namespace's functions and custom tools.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<ResponseTool>>,
    execution: Option<String>,
}

/// The response repeats each schema, which is far smaller as text. The client's own text will not
/// do: a line break in it would split a server-sent event.
fn as_compact_text<'de, D: Deserializer<'de>>(json: D) -> Result<Option<Box<RawValue>>, D::Error> {
    let schema = Option::<Value>::deserialize(json)?;
    let text = schema.as_ref().map(to_raw_value).transpose();
    text.map_err(de::Error::custom)
}

#[derive(Clone, Deserialize, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum CustomFormat {
    Text,
    Grammar {
        syntax: GrammarSyntax,
        definition: String,
    },
}

#[derive(Clone, Copy, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum GrammarSyntax {
    Lark,
    Regex,
}

/// A tool that the model is offered, as the response repeats it.
#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum OfferedTool {
    Function {
        name: String,
        description: Option<String>,
        #[schema(value_type = Option<Value>)]
        parameters: Option<Box<RawValue>>,
        strict: Option<bool>,
    },
    Custom {
        name: String,
        description: String,
        format: CustomFormat,
    },
    Namespace {
        name: String,
        description: String,
        #[schema(value_type = Vec<Object>)]
        tools: Vec<OfferedTool>,
    },
    ToolSearch {
        execution: &'static str,
        description: Option<String>,
        #[schema(value_type = Option<Value>)]
        parameters: Option<Box<RawValue>>,
    },
}

/// What the client calls a function, and the kind of item in which it expects a call.
#[derive(Clone)]
pub(super) struct Callee {
    pub(super) kind: CallKind,
    pub(super) namespace: Option<String>,
    pub(super) name: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CallKind {
    Function,
    Custom,
    ToolSearch,
}

#[derive(Clone)]
pub(super) struct Function {
    pub(super) callee: Callee,
    description: Option<String>,
    /// JSON text.
    parameters: Option<String>,
    strict: bool,
    grammar: Option<InputGrammar>,
}

/// The name that the model sees.
pub(super) fn qualified(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) if !namespace.is_empty() => format!("{namespace}__{name}"),
        _ => name.into(),
    }
}

/// Leaves out the tools that OpenAI would run.
pub(super) fn offer(tools: Vec<ResponseTool>) -> Result<Vec<OfferedTool>, Error> {
    let offered = tools.into_iter().map(ResponseTool::offer);
    offered.filter_map(Result::transpose).collect()
}

impl ResponseTool {
    fn offer(self) -> Result<Option<OfferedTool>, Error> {
        let wrong = |problem: &str| Error::invalid("tools", problem);
        let name = self.name.filter(|name| !name.is_empty());
        let name = name.ok_or_else(|| wrong("holds a tool with no `name`"));
        Ok(Some(match self.r#type.as_str() {
            "function" => OfferedTool::Function {
                name: name?,
                description: self.description,
                parameters: self.parameters,
                strict: self.strict,
            },
            "custom" => OfferedTool::Custom {
                name: name?,
                description: self.description.unwrap_or_default(),
                format: self.format.unwrap_or(CustomFormat::Text),
            },
            "namespace" => {
                let (name, tools) = (name?, self.tools.unwrap_or_default());
                if name.len() > MAX_NAMESPACE_BYTES {
                    let limit = MAX_NAMESPACE_BYTES;
                    return Err(wrong(&format!("names a namespace in over {limit} bytes")));
                }
                if tools.iter().any(|tool| tool.r#type == "namespace") {
                    return Err(wrong("holds a namespace inside a namespace"));
                }
                OfferedTool::Namespace {
                    name,
                    description: self.description.unwrap_or_default(),
                    tools: offer(tools)?,
                }
            }
            TOOL_SEARCH if self.execution.as_deref() == Some("client") => OfferedTool::ToolSearch {
                execution: "client",
                description: self.description,
                parameters: self.parameters,
            },
            kind => {
                let known = HOSTED.into_iter().find(|name| kind.starts_with(name));
                let problem = || wrong(&format!("holds `{kind:.40}`; declare it as a `function`"));
                hosted::leave_out(known.ok_or_else(problem)?, false)?;
                return Ok(None);
            }
        }))
    }
}

pub(super) fn functions(tools: &[OfferedTool]) -> Vec<Function> {
    tools.iter().flat_map(OfferedTool::functions).collect()
}

impl OfferedTool {
    fn functions(&self) -> Vec<Function> {
        let text = |schema: &Option<Box<RawValue>>| schema.as_ref().map(|raw| raw.get().into());
        let (kind, name, description, parameters) = match self {
            Self::Function {
                name,
                description,
                parameters,
                ..
            } => (
                CallKind::Function,
                name.as_str(),
                description.clone(),
                text(parameters),
            ),
            Self::ToolSearch {
                description,
                parameters,
                ..
            } => (
                CallKind::ToolSearch,
                TOOL_SEARCH,
                description.clone(),
                text(parameters),
            ),
            Self::Custom {
                name,
                description,
                format,
            } => {
                let parameters = Some(custom_input::SCHEMA.into());
                (
                    CallKind::Custom,
                    name.as_str(),
                    Some(format.after(description)),
                    parameters,
                )
            }
            Self::Namespace {
                name,
                description,
                tools,
            } => {
                return in_namespace(name, description, functions(tools));
            }
        };
        let callee = Callee {
            kind,
            namespace: None,
            name: name.into(),
        };
        let (strict, grammar) = match self {
            Self::Function { strict, .. } => (*strict == Some(true), None),
            Self::Custom { format, .. } => (false, format.grammar()),
            _ => (false, None),
        };
        vec![Function {
            callee,
            description,
            parameters,
            strict: strict || grammar.is_some(),
            grammar,
        }]
    }
}

/// Templates have no place for a namespace's description, so its first function carries it.
fn in_namespace(name: &str, description: &str, mut functions: Vec<Function>) -> Vec<Function> {
    for function in &mut functions {
        function.callee.namespace = Some(name.into());
    }
    if let Some(first) = functions.first_mut().filter(|_| !description.is_empty()) {
        let (pattern, own) = (qualified(Some(name), "*"), first.description.take());
        let both = format!("{pattern}: {description}\n\n{}", own.unwrap_or_default());
        first.description = Some(both.trim_end().into());
    }
    functions
}

impl CustomFormat {
    fn after(&self, description: &str) -> String {
        match self {
            Self::Text => description.into(),
            Self::Grammar { syntax, definition } => {
                let syntax = match syntax {
                    GrammarSyntax::Lark => "lark",
                    GrammarSyntax::Regex => "regex",
                };
                format!("{description}\n\n`input` must match this {syntax} grammar:\n{definition}")
            }
        }
    }

    fn grammar(&self) -> Option<InputGrammar> {
        let Self::Grammar { syntax, definition } = self.clone() else {
            return None;
        };
        Some(match syntax {
            GrammarSyntax::Lark => InputGrammar::Lark(definition),
            GrammarSyntax::Regex => InputGrammar::Regex(definition),
        })
    }
}

impl Function {
    pub(super) fn name(&self) -> String {
        qualified(self.callee.namespace.as_deref(), &self.callee.name)
    }

    pub(super) fn bytes(&self) -> usize {
        let texts = [&self.callee.namespace, &self.description, &self.parameters];
        let texts: usize = texts.into_iter().flatten().map(String::len).sum();
        let grammar = self.grammar.as_ref().map_or(0, InputGrammar::bytes);
        size_of::<Self>() + self.callee.name.len() + texts + grammar
    }

    pub(super) fn to_tool(&self) -> Result<Tool, Error> {
        let parameters = self.parameters.as_deref().map(serde_json::from_str);
        let wrong = |cause| Error::invalid("tools", format!("holds a wrong schema: {cause}"));
        Ok(Tool {
            name: self.name(),
            description: self.description.clone(),
            parameters: parameters.transpose().map_err(wrong)?,
            strict: self.strict,
            grammar: self.grammar.clone(),
            ..Tool::default()
        })
    }
}
