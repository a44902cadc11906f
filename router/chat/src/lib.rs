//! Chat templates, and the parsing of tool calls and reasoning. No HTTP and no tokenizer.
//!
//! [`ChatTemplates::render`] turns a [`Conversation`] into the text that transformers'
//! `apply_chat_template` gives, with the grammar and the [`OutputParser`] that its answer needs.

mod arguments;
mod content;
mod conversation;
mod effort;
mod error;
mod grammar;
mod history;
mod jinja;
mod output;
mod probe;
mod profile;
mod repair;
mod rules;
mod schema;
mod template;
mod tools;
mod transcript;

use std::collections::BTreeMap;

pub use content::{Content, Part};
pub use conversation::{
    AnswerFormat, Conversation, DeferredTools, InputGrammar, Message, Tool, ToolCall, ToolChoice,
};
pub use error::ChatError;
use output::format::CallFormat;
pub use output::{Delta, EndOfReasoning, OutputParser};
use serde_json::{Map, Value};
pub use template::ChatPrompt;
use template::Template;
pub use transcript::Transcript;

/// A model's templates, by name.
pub struct ChatTemplates(BTreeMap<String, Template>);

impl ChatTemplates {
    /// Takes names and sources, and transformers' `special_tokens_map`. `tool_use` serves requests
    /// with tools and `default` all others. With no template, every chat is refused.
    pub fn new(
        templates: impl IntoIterator<Item = (String, String)>,
        special_tokens: Map<String, Value>,
    ) -> Result<Self, ChatError> {
        let in_use = |(name, _): &(String, String)| name == "default" || name == "tool_use";
        let compile =
            |(name, source): (String, String)| match Template::new(&source, &special_tokens) {
                Ok(template) => Ok((name, template)),
                Err(error) => Err(ChatError::Template(format!(
                    "the chat template {name:?} does not compile: {error}"
                ))),
            };
        let compiled = templates.into_iter().filter(in_use).map(compile);
        Ok(Self(compiled.collect::<Result<_, _>>()?))
    }

    pub fn render(&self, mut chat: Conversation) -> Result<ChatPrompt, ChatError> {
        if chat.messages.is_empty() {
            return Err(ChatError::invalid(
                "messages",
                "it must hold at least one message",
            ));
        }
        let reserved = ["messages", "tools", "add_generation_prompt"];
        if let Some(name) = reserved
            .iter()
            .find(|name| chat.variables.contains_key(**name))
        {
            let message = format!("`{name}` is a field of the request itself");
            return Err(ChatError::invalid("chat_template_kwargs", message));
        }
        tools::check(&chat.tools, &chat.tool_choice)?;
        if chat.tool_choice == ToolChoice::None {
            chat.tools.clear();
        }
        grammar::to_patterns(&mut chat.tools)?;
        let template = self.select(!chat.tools.is_empty()).ok_or_else(|| {
            ChatError::Template(
                "this model has no default chat template; send a plain prompt, \
                 or start the server with --chat-template"
                    .into(),
            )
        })?;
        template.prompt(chat)
    }

    /// One line for the log on how answers will be read; `None` with no template.
    pub fn summary(&self) -> Option<String> {
        let profile = &self.select(true)?.profile;
        let calls = match profile.format {
            _ if !profile.prints_tools => {
                "described in the prompt, as the template has none".into()
            }
            CallFormat::TaggedJson(tags) => format!("JSON in {}", tags.open),
            CallFormat::Marked(syntax) => syntax.name.into(),
            CallFormat::Harmony => "Harmony".into(),
            CallFormat::Llama3 => "Llama 3 JSON".into(),
            CallFormat::Granite3 => "Granite 3".into(),
            CallFormat::Mistral => "Mistral".into(),
            CallFormat::Generic | CallFormat::Constrained => {
                "format not recognised, so only required and named tools are reliable".into()
            }
        };
        let reasoning = profile.reasoning.map_or("none", |tags| tags.open.trim());
        Some(format!("tool calls: {calls}; reasoning: {reasoning}"))
    }

    fn select(&self, has_tools: bool) -> Option<&Template> {
        let for_tools = self.0.get("tool_use").filter(|_| has_tools);
        for_tools.or(self.0.get("default"))
    }
}
