//! A request's `tool_choice`, in terms of the functions that the model sees.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tgi_trtllm_chat::{Tool, ToolChoice};
use utoipa::ToSchema;

use super::tools::{Function, TOOL_SEARCH, qualified};
use crate::Error;
use crate::api::tool_choice::keep_allowed;

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected `none`, `auto`, `required`, or an object that names tools"
)]
pub(super) enum ResponseToolChoice {
    Mode(ToolMode),
    Allowed {
        r#type: String,
        #[serde(default)]
        mode: ToolMode,
        tools: Vec<ToolName>,
    },
    Named(ToolName),
}

#[derive(Clone, Copy, Default, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum ToolMode {
    None,
    #[default]
    Auto,
    Required,
}

#[derive(Deserialize, Serialize, ToSchema)]
pub(super) struct ToolName {
    r#type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// Needed only where two namespaces have a tool of this name.
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
}

impl Default for ResponseToolChoice {
    fn default() -> Self {
        Self::Mode(ToolMode::Auto)
    }
}

impl ResponseToolChoice {
    pub(super) fn apply(&self, functions: &[Function]) -> Result<(Vec<Tool>, ToolChoice), Error> {
        let tools: Result<Vec<_>, _> = functions.iter().map(Function::to_tool).collect();
        let mut tools = tools?;
        let mode = match self {
            Self::Mode(mode) => mode,
            Self::Named(tool) => {
                let name = tool.resolve(&Names::of(functions))?;
                let name = name.ok_or_else(|| hosted(&tool.r#type))?;
                return Ok((tools, ToolChoice::Named(name)));
            }
            Self::Allowed {
                mode,
                tools: allowed,
                ..
            } => {
                keep_allowed(&mut tools, &Names::of(functions).all(allowed)?)?;
                if let (ToolMode::Required, [], [first, ..]) = (mode, &tools[..], &allowed[..]) {
                    return Err(hosted(&first.r#type));
                }
                mode
            }
        };
        let choice = match mode {
            ToolMode::None => ToolChoice::None,
            ToolMode::Auto => ToolChoice::Auto,
            ToolMode::Required if tools.is_empty() => {
                let problem = "requires a call, but `tools` has no function or custom tool";
                return Err(Error::invalid("tool_choice", problem));
            }
            ToolMode::Required => ToolChoice::Required,
        };
        Ok((tools, choice))
    }
}

fn hosted(kind: &str) -> Error {
    let problem = format!("demands `{kind:.40}`, but only a function or custom tool can be called");
    Error::invalid("tool_choice", problem)
}

#[derive(Default)]
struct Names<'a> {
    /// For each tool's own name, the namespaces that have it.
    homes: HashMap<&'a str, Vec<Option<&'a str>>>,
    members: HashMap<&'a str, Vec<String>>,
}

impl<'a> Names<'a> {
    fn of(functions: &'a [Function]) -> Self {
        let mut names = Self::default();
        for function in functions {
            let namespace = function.callee.namespace.as_deref();
            let homes = names.homes.entry(&function.callee.name).or_default();
            homes.push(namespace);
            if let Some(namespace) = namespace {
                let members = names.members.entry(namespace).or_default();
                members.push(function.name());
            }
        }
        names
    }

    fn all(mut self, allowed: &[ToolName]) -> Result<Vec<String>, Error> {
        let mut all = Vec::new();
        for tool in allowed {
            match (tool.r#type.as_str(), tool.name.as_deref()) {
                ("namespace", Some(name)) => match self.members.get_mut(name) {
                    Some(members) => all.append(members),
                    None => all.push(qualified(Some(name), "*")),
                },
                _ => all.extend(tool.resolve(&self)?),
            }
        }
        Ok(all)
    }
}

impl ToolName {
    /// `None` for a tool that the model is not offered.
    fn resolve(&self, names: &Names<'_>) -> Result<Option<String>, Error> {
        let name = match (self.r#type.as_str(), &self.name) {
            ("function" | "custom", Some(name)) => name.as_str(),
            ("function" | "custom", None) => {
                return Err(Error::invalid("tool_choice", "needs the tool's `name`"));
            }
            (TOOL_SEARCH, _) if names.homes.contains_key(TOOL_SEARCH) => TOOL_SEARCH,
            _ => return Ok(None),
        };
        let only_home = match names.homes.get(name).map(Vec::as_slice) {
            Some(&[home]) => home,
            _ => None,
        };
        Ok(Some(qualified(
            self.namespace.as_deref().or(only_home),
            name,
        )))
    }
}
