//! A chat request as every API hands it over.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::Content;

/// Everything that decides a chat's prompt and how its answer is read.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub deferred: DeferredTools,
    pub tool_choice: ToolChoice,
    /// `parallel_tool_calls: false`: at most one call in an answer.
    pub single_tool_call: bool,
    /// What the client's own grammar makes of the answer.
    pub answer_format: AnswerFormat,
    /// Unset: on, unless the final message is continued.
    pub add_generation_prompt: Option<bool>,
    /// Unset: on if the final message is text from the assistant, unless `add_generation_prompt`
    /// is set.
    pub continue_final_message: Option<bool>,
    /// More variables for the template, such as `enable_thinking` or `documents`.
    pub variables: Map<String, Value>,
    /// The text that stands for an image in a message where the template prints none.
    pub image_marker: String,
}

impl Conversation {
    pub fn count_images(&self) -> usize {
        self.messages.iter().flat_map(Message::images).count()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    /// `system`, `developer`, `user`, `assistant`, `tool`, or a role of the template's own.
    pub role: String,
    pub content: Option<Content>,
    pub name: Option<String>,
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    pub tool_call_id: Option<String>,
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<Content>) -> Self {
        Self {
            role: role.into(),
            content: Some(content.into()),
            ..Self::default()
        }
    }

    pub(crate) fn images(&self) -> impl Iterator<Item = &Arc<str>> {
        self.content.iter().flat_map(Content::images)
    }
}

/// A call that the assistant made earlier in the conversation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolCall {
    pub id: Option<String>,
    pub name: String,
    /// An object, or a string that holds one.
    pub arguments: Value,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// The JSON Schema of the arguments.
    pub parameters: Option<Value>,
    /// The whole tool, if the client wrote it in OpenAI's chat shape. Templates print it as it is,
    /// so its key order and extra keys are part of the prompt. A null holds the place of
    /// `parameters`, which can be too large to keep twice.
    pub as_sent: Option<Value>,
    /// Its arguments must fit `parameters` even if the model is free not to call it.
    pub strict: bool,
    /// Is enforced wherever `parameters` are, but the template does not see it.
    pub grammar: Option<InputGrammar>,
}

/// What all of a tool's [`InputGrammar::ARGUMENT`] must match.
#[derive(Clone, Debug, PartialEq)]
pub enum InputGrammar {
    Lark(String),
    /// In the syntax of Rust's `regex`.
    Regex(String),
    /// What rendering makes of either: a JSON Schema's `pattern`, which `regex` reads alike.
    Pattern(String),
}

impl InputGrammar {
    pub const ARGUMENT: &str = "input";

    pub fn bytes(&self) -> usize {
        let (Self::Lark(text) | Self::Regex(text) | Self::Pattern(text)) = self;
        text.len()
    }
}

/// Tools that stay out of the template's list. The model finds each in the result of the search
/// that loads it, so the prompt keeps its prefix.
#[derive(Clone, Debug, Default)]
pub struct DeferredTools {
    pub names: HashSet<String>,
    /// By the id of a call, the names that its result loads.
    pub loaded: HashMap<String, Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    None,
    #[default]
    Auto,
    Required,
    Named(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum AnswerFormat {
    #[default]
    Free,
    /// The text of a JSON Schema.
    JsonSchema(Arc<str>),
    Regex,
}
