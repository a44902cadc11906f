//! A Responses request, and the prompt it stands for.

use serde::de::{self, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};
use tgi_trtllm_bridge::Grammar;
use tgi_trtllm_chat::{Conversation, Tool, ToolChoice};
use utoipa::ToSchema;

use super::input::ResponsesInput;
use crate::api::openai::extensions::{StructuredOutputs, constraint_beside};
use crate::api::sampling::sampling_request;
use crate::api::structured::Format;
use crate::api::tool_choice::keep_allowed;
use crate::api::{Count, Strings};
use crate::{Error, Input, Options, Prompt};

const FORMAT_FIELD: &str = "text.format";

sampling_request! {
    /// `model` may be any name: the server has one model.
    #[schema(examples(json!({"input": "Name a river.", "max_output_tokens": 50})))]
    pub(super) struct ResponsesRequest {
        input: ResponsesInput,
        instructions: Option<String>,
        /// By default, and at most, the room left in the context.
        max_output_tokens: Option<Count>,
        pub(super) stream: Option<bool>,
        stop: Option<Strings>,
        tools: Option<Vec<ResponseTool>>,
        tool_choice: Option<ResponseToolChoice>,
        parallel_tool_calls: Option<bool>,
        text: Option<TextConfig>,
        structured_outputs: Option<StructuredOutputs>,
        reasoning: Option<ReasoningConfig>,
        metadata: Option<Value>,
        /// Variables for the chat template, such as `enable_thinking`.
        #[schema(value_type = Option<Object>)]
        chat_template_kwargs: Option<Map<String, Value>>,
        /// Log probabilities are refused; `/v1/chat/completions` has them.
        include: Option<Vec<String>>,
        /// Refused unless 0.
        top_logprobs: Option<Count>,
        /// Refused.
        previous_response_id: Option<Value>,
        /// Refused.
        conversation: Option<Value>,
        /// Refused.
        #[schema(value_type = Option<Value>)]
        prompt: Option<IgnoredAny>,
        /// Refused if true.
        background: Option<bool>,
    }
}

/// What a response repeats of its request.
#[derive(Serialize, ToSchema)]
pub(super) struct ResponseSettings {
    instructions: Option<String>,
    max_output_tokens: Option<u32>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    tools: Vec<ResponseTool>,
    tool_choice: ResponseToolChoice,
    parallel_tool_calls: bool,
    text: Option<TextConfig>,
    reasoning: Option<ReasoningConfig>,
    metadata: Option<Value>,
}

#[derive(Deserialize, Serialize, ToSchema)]
struct ResponseTool {
    /// `function`. Tools that OpenAI runs are refused.
    r#type: String,
    name: Option<String>,
    description: Option<String>,
    #[serde(default, deserialize_with = "as_compact_text")]
    #[schema(value_type = Option<Value>)]
    parameters: Option<Box<RawValue>>,
    strict: Option<bool>,
}

/// The response repeats each schema, which is far smaller as text. The client's own text will not
/// do: a line break in it would split a server-sent event.
fn as_compact_text<'de, D: Deserializer<'de>>(json: D) -> Result<Option<Box<RawValue>>, D::Error> {
    let schema = Option::<Value>::deserialize(json)?;
    let text = schema.as_ref().map(to_raw_value).transpose();
    text.map_err(de::Error::custom)
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected `none`, `auto`, `required`, or an object that names functions"
)]
enum ResponseToolChoice {
    Mode(ToolMode),
    Named {
        r#type: String,
        name: String,
    },
    Allowed {
        r#type: String,
        mode: ToolMode,
        tools: Vec<ResponseTool>,
    },
}

#[derive(Clone, Copy, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ToolMode {
    None,
    Auto,
    Required,
}

#[derive(Deserialize, Serialize, ToSchema)]
struct TextConfig {
    #[schema(value_type = Option<Format>)]
    format: Option<Value>,
}

#[derive(Deserialize, Serialize, ToSchema)]
struct ReasoningConfig {
    /// The template's `reasoning_effort`.
    effort: Option<String>,
}

impl ResponsesRequest {
    pub(super) fn into_prompt(mut self) -> Result<(Prompt, ResponseSettings), Error> {
        if self.max_output_tokens.is_some_and(|count| count.get() == 0) {
            return Err(Error::invalid("max_output_tokens", "must be at least 1"));
        }
        self.refuse_unsupported()?;
        let sampling = self.take_sampling()?;
        let settings = ResponseSettings {
            instructions: self.instructions,
            max_output_tokens: self.max_output_tokens.map(Count::get),
            temperature: self.temperature,
            top_p: self.top_p,
            tools: self.tools.unwrap_or_default(),
            tool_choice: self
                .tool_choice
                .unwrap_or(ResponseToolChoice::Mode(ToolMode::Auto)),
            parallel_tool_calls: self.parallel_tool_calls != Some(false),
            text: self.text,
            reasoning: self.reasoning,
            metadata: self.metadata,
        };
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        let effort = settings
            .reasoning
            .as_ref()
            .and_then(|reasoning| reasoning.effort.as_deref());
        variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
        let (tools, tool_choice) = settings.tools()?;
        let conversation = Conversation {
            messages: self.input.into_messages(settings.instructions.as_deref())?,
            tools,
            tool_choice,
            single_tool_call: !settings.parallel_tool_calls,
            // A final message from the assistant is an earlier answer, not the start of this one.
            add_generation_prompt: Some(true),
            variables,
            ..Conversation::default()
        };
        let format = settings.grammar()?.map(|grammar| (grammar, FORMAT_FIELD));
        let (grammar, grammar_field) = constraint_beside(format, self.structured_outputs)?.unzip();
        let grammar_field = grammar_field.unwrap_or(FORMAT_FIELD);
        let options = Options {
            max_new_tokens: settings.max_output_tokens,
            grammar,
            stop: Strings::list(self.stop),
            ..sampling
        };
        let prompt = Prompt {
            input: Input::Chat(Box::new(conversation)),
            options,
            field_names: vec![("messages", "input"), ("grammar", grammar_field)],
        };
        Ok((prompt, settings))
    }

    fn refuse_unsupported(&self) -> Result<(), Error> {
        let stored = "needs stored state, which this server does not keep; send the whole conversation in `input`";
        let logprobs = "asks for log probabilities, which only `/v1/chat/completions` gives";
        let mut included = self.include.iter().flatten();
        let refusals = [
            (
                "previous_response_id",
                self.previous_response_id.is_some(),
                stored,
            ),
            ("conversation", self.conversation.is_some(), stored),
            ("prompt", self.prompt.is_some(), stored),
            ("background", self.background == Some(true), stored),
            (
                "include",
                included.any(|name| name.ends_with("logprobs")),
                logprobs,
            ),
            (
                "top_logprobs",
                self.top_logprobs.is_some_and(|count| count.get() > 0),
                logprobs,
            ),
        ];
        match refusals.into_iter().find(|&(_, asked, _)| asked) {
            Some((field, _, problem)) => Err(Error::invalid(field, problem)),
            None => Ok(()),
        }
    }
}

impl ResponseSettings {
    fn grammar(&self) -> Result<Option<Grammar>, Error> {
        let Some(format) = self.text.as_ref().and_then(|text| text.format.as_ref()) else {
            return Ok(None);
        };
        let wrong = |cause| {
            Error::invalid(
                FORMAT_FIELD,
                format!("is wrong: {:.300}", format!("{cause}")),
            )
        };
        Format::deserialize(format)
            .map_err(wrong)?
            .grammar(FORMAT_FIELD)
    }

    fn tools(&self) -> Result<(Vec<Tool>, ToolChoice), Error> {
        let tools: Result<Vec<_>, _> = self.tools.iter().map(ResponseTool::to_tool).collect();
        let mut tools = tools?;
        let mode = match &self.tool_choice {
            ResponseToolChoice::Named { name, .. } => {
                return Ok((tools, ToolChoice::Named(name.clone())));
            }
            ResponseToolChoice::Mode(mode) => mode,
            ResponseToolChoice::Allowed {
                mode,
                tools: allowed,
                ..
            } => {
                keep_allowed(&mut tools, allowed.iter().flat_map(|tool| &tool.name))?;
                mode
            }
        };
        let choice = match mode {
            ToolMode::None => ToolChoice::None,
            ToolMode::Auto => ToolChoice::Auto,
            ToolMode::Required => ToolChoice::Required,
        };
        Ok((tools, choice))
    }
}

impl ResponseTool {
    fn to_tool(&self) -> Result<Tool, Error> {
        if self.r#type != "function" {
            let problem = format!("holds `{:.40}`, but only functions work here", self.r#type);
            return Err(Error::invalid("tools", problem));
        }
        let parameters = (self.parameters.as_ref()).map(|text| serde_json::from_str(text.get()));
        let wrong = |cause| Error::invalid("tools", format!("holds a wrong schema: {cause}"));
        Ok(Tool {
            name: self.name.clone().unwrap_or_default(),
            description: self.description.clone(),
            parameters: parameters.transpose().map_err(wrong)?,
            as_sent: None,
            strict: self.strict == Some(true),
        })
    }
}
