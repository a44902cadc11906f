//! A Messages request, and the prompt it stands for.

use serde::Deserialize;
use serde_json::{Map, Value};
use tgi_trtllm_bridge::Grammar;
use tgi_trtllm_chat::{Conversation, DeferredTools, Tool, ToolChoice};
use utoipa::ToSchema;

use super::messages::{InputMessage, TextOrBlocks};
use crate::api::sampling::sampling_request;
use crate::api::structured::Format;
use crate::api::turns::Turns;
use crate::api::{Count, Strings, hosted};
use crate::{Error, Input, Options, Prompt};

const FORMAT_FIELD: &str = "output_config.format";
const TOOL_SEARCH: &str = "tool_search_tool";
/// How the types of the tools that Anthropic runs begin. A date follows.
const SERVER_TOOLS: [&str; 5] = [
    "web_search",
    "web_fetch",
    "code_execution",
    TOOL_SEARCH,
    "advisor",
];

sampling_request! {
    #[schema(examples(json!({"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 50})))]
    pub(super) struct MessagesRequest {
        /// The model, or one of its adapters. A server without adapters takes any name.
        model: Option<String>,
        /// A final message from the assistant is continued.
        messages: Vec<InputMessage>,
        system: Option<TextOrBlocks>,
        /// By default, and at most, the room left in the context.
        max_tokens: Option<Count>,
        stop_sequences: Option<Strings>,
        pub(super) stream: Option<bool>,
        tools: Option<Vec<MessageTool>>,
        tool_choice: Option<MessageToolChoice>,
        thinking: Option<Thinking>,
        output_config: Option<OutputConfig>,
        /// The older name of `output_config.format`.
        output_format: Option<Format>,
        /// Variables for the chat template. They win over `thinking`.
        #[schema(value_type = Option<Object>)]
        chat_template_kwargs: Option<Map<String, Value>>,
        /// Refused unless empty.
        mcp_servers: Option<Vec<Value>>,
    }
}

#[derive(Deserialize, ToSchema)]
struct MessageTool {
    /// `custom`. Tools that Anthropic runs are left out, and others that it defines are refused.
    r#type: Option<String>,
    name: String,
    description: Option<String>,
    input_schema: Option<Value>,
    /// The input fits `input_schema` under `tool_choice: auto` too.
    strict: Option<bool>,
    /// The model sees the tool from the first `tool_reference` to it.
    defer_loading: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
struct MessageToolChoice {
    r#type: MessageToolMode,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum MessageToolMode {
    #[default]
    Auto,
    Any,
    Tool,
    None,
}

#[derive(Deserialize, ToSchema)]
struct Thinking {
    /// Anything but `disabled` sets the template's `enable_thinking`.
    r#type: String,
    /// Reasoning is closed after so many tokens, and the answer begins.
    budget_tokens: Option<Count>,
}

#[derive(Deserialize, ToSchema)]
struct OutputConfig {
    format: Option<Format>,
    /// The template's `reasoning_effort`.
    effort: Option<String>,
}

impl MessagesRequest {
    pub(super) fn into_prompt(mut self) -> Result<Prompt, Error> {
        if self.max_tokens.is_some_and(|count| count.get() == 0) {
            return Err(Error::invalid("max_tokens", "must be at least 1"));
        }
        let thinking = self.thinking.as_ref();
        let budget = thinking.and_then(|thinking| thinking.budget_tokens);
        let shared = self.take_sampling()?;
        let options = Options {
            model: self.model.take(),
            max_new_tokens: self.max_tokens.map(Count::get),
            max_reasoning_tokens: budget.map(Count::get).or(shared.max_reasoning_tokens),
            grammar: self.take_grammar()?,
            stop: Strings::list(self.stop_sequences.take()),
            ..shared
        };
        Ok(Prompt {
            input: Input::Chat(Box::new(self.into_conversation()?)),
            options,
            field_names: vec![
                ("input", "messages"),
                ("stop", "stop_sequences"),
                ("grammar", FORMAT_FIELD),
            ],
        })
    }

    pub(super) fn take_grammar(&mut self) -> Result<Option<Grammar>, Error> {
        let format = self
            .output_config
            .as_mut()
            .and_then(|config| config.format.take());
        let format = format.or(self.output_format.take());
        format.map_or(Ok(None), |format| format.grammar(FORMAT_FIELD))
    }

    fn deferred_tools(&self) -> DeferredTools {
        let tools = || self.tools.iter().flatten();
        // That search is left out, so nothing would ever load them.
        if tools().any(|tool| tool.server_kind() == Some(TOOL_SEARCH)) {
            return DeferredTools::default();
        }
        let deferred = tools().filter(|tool| tool.defer_loading == Some(true));
        DeferredTools {
            names: deferred.map(|tool| tool.name.clone()).collect(),
            loaded: self
                .messages
                .iter()
                .flat_map(InputMessage::loaded_tools)
                .collect(),
        }
    }

    pub(super) fn into_conversation(self) -> Result<Conversation, Error> {
        let deferred = self.deferred_tools();
        if self.mcp_servers.is_some_and(|servers| !servers.is_empty()) {
            return Err(Error::unsupported("mcp_servers"));
        }
        if self.messages.is_empty() {
            return Err(Error::invalid("messages", "cannot be empty"));
        }
        let mut turns = Turns::default();
        let system = self.system.map(TextOrBlocks::into_system_prompt);
        if let Some(text) = system.transpose()?.filter(|text| !text.is_empty()) {
            turns.say("system", "", text);
        }
        for (index, message) in self.messages.into_iter().enumerate() {
            message.add_to(&mut turns, index)?;
        }

        // Thinking is off unless asked for, as at Anthropic.
        let thinks = self
            .thinking
            .is_some_and(|thinking| thinking.r#type != "disabled");
        let mut variables = Map::from_iter([("enable_thinking".into(), thinks.into())]);
        variables.extend(self.chat_template_kwargs.unwrap_or_default());
        let effort = self.output_config.and_then(|config| config.effort);
        variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
        let choice = self.tool_choice.unwrap_or_default();
        let tools = choice.without_server_tools(self.tools.unwrap_or_default())?;
        let tools = tools.into_iter().map(MessageTool::into_tool);
        Ok(Conversation {
            messages: turns.0,
            tools: tools.collect::<Result<_, _>>()?,
            deferred,
            single_tool_call: choice.disable_parallel_tool_use == Some(true),
            tool_choice: match (choice.r#type, choice.name) {
                (MessageToolMode::Auto, _) => ToolChoice::Auto,
                (MessageToolMode::Any, _) => ToolChoice::Required,
                (MessageToolMode::None, _) => ToolChoice::None,
                (MessageToolMode::Tool, Some(name)) => ToolChoice::Named(name),
                (MessageToolMode::Tool, None) => {
                    return Err(Error::invalid("tool_choice.name", "is required"));
                }
            },
            variables,
            ..Conversation::default()
        })
    }
}

impl MessageToolChoice {
    fn without_server_tools(&self, mut tools: Vec<MessageTool>) -> Result<Vec<MessageTool>, Error> {
        let has_others = tools.iter().any(|tool| tool.server_kind().is_none());
        for tool in &tools {
            let Some(kind) = tool.server_kind() else {
                continue;
            };
            let is_demanded = match self.r#type {
                MessageToolMode::Any => !has_others,
                MessageToolMode::Tool => self.name.as_ref() == Some(&tool.name),
                MessageToolMode::Auto | MessageToolMode::None => false,
            };
            hosted::leave_out(kind, is_demanded)?;
        }
        tools.retain(|tool| tool.server_kind().is_none());
        Ok(tools)
    }
}

impl MessageTool {
    fn server_kind(&self) -> Option<&'static str> {
        let kind = self.r#type.as_deref()?;
        SERVER_TOOLS.into_iter().find(|name| kind.starts_with(name))
    }

    fn into_tool(self) -> Result<Tool, Error> {
        if let Some(kind) = self.r#type.filter(|kind| kind != "custom") {
            let problem =
                format!("holds `{kind:.40}`, but only tools with an `input_schema` work here");
            return Err(Error::invalid("tools", problem));
        }
        Ok(Tool {
            name: self.name,
            description: self.description,
            parameters: self.input_schema,
            strict: self.strict == Some(true),
            ..Tool::default()
        })
    }
}
