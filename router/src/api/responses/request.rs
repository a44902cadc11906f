//! A Responses request, and the prompt it stands for.

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use tgi_trtllm_chat::Conversation;

use super::input::ResponsesInput;
use super::item::to_messages;
use super::response::Head;
use super::settings::{FIXED, FORMAT_FIELD, ReasoningConfig, ResponseSettings, TextConfig};
use super::store::{Draft, Store};
use super::tool_choice::ResponseToolChoice;
use super::tools::{self, ResponseTool};
use super::toolset::Toolset;
use crate::api::openai::extensions::{StructuredOutputs, constraint_beside};
use crate::api::sampling::{refuse_if_asked, sampling_request};
use crate::api::{Count, Strings};
use crate::{Error, Generator, Input, Options, Prompt};

sampling_request! {
    #[schema(examples(json!({"input": "Name a river.", "max_output_tokens": 50})))]
    pub(super) struct ResponsesRequest {
        /// The model, or one of its adapters. A server without adapters takes any name.
        model: Option<String>,
        /// Required, unless `previous_response_id` is given.
        input: Option<ResponsesInput>,
        instructions: Option<String>,
        /// By default, and at most, the room left in the context.
        max_output_tokens: Option<Count>,
        pub(super) stream: Option<bool>,
        stop: Option<Strings>,
        include_stop_str_in_output: Option<bool>,
        /// True by default.
        skip_special_tokens: Option<bool>,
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
        /// A stored response, whose conversation comes before `input`. Its `instructions` do not.
        previous_response_id: Option<String>,
        /// True by default.
        store: Option<bool>,
        safety_identifier: Option<String>,
        prompt_cache_key: Option<String>,
        /// Refused.
        conversation: Option<Value>,
        /// Refused.
        #[schema(value_type = Option<Value>)]
        prompt: Option<IgnoredAny>,
        /// Refused if true.
        background: Option<bool>,
        // vLLM's way to give and get a conversation as tokens.
        #[schema(ignore)]
        previous_input_messages: Option<Value>,
        #[schema(ignore)]
        enable_response_messages: Option<Value>,
    }
}

impl ResponsesRequest {
    /// The draft is there if the response is to be stored.
    pub(super) fn into_prompt(
        mut self,
        generator: &Generator,
        store: &Arc<Store>,
    ) -> Result<(Prompt, Head, Option<Draft>), Error> {
        if self.max_output_tokens.is_some_and(|count| count.get() == 0) {
            return Err(Error::invalid("max_output_tokens", "must be at least 1"));
        }
        self.refuse_unsupported()?;
        let sampling = self.take_sampling()?;
        let previous = self.previous_response_id.as_deref();
        let mut recall = store.recall(previous)?;
        let input = match self.input {
            Some(input) => input.into_items(&mut recall)?,
            None if previous.is_some() => Vec::new(),
            None => return Err(Error::invalid("input", "is required")),
        };
        let draft = recall.draft(&input, self.store != Some(false));
        let items = recall.earlier_items().cloned().chain(input);
        let offered = tools::offer(self.tools.unwrap_or_default())?;
        let mut toolset = Toolset::new(tools::functions(&offered));
        let messages = to_messages(self.instructions.as_deref(), items, &mut toolset);
        let (text, grammar) = TextConfig::resolve(self.text)?;
        let defaults = &generator.model().config.sampling_defaults;
        let settings = ResponseSettings {
            previous_response_id: self.previous_response_id,
            instructions: self.instructions,
            max_output_tokens: self.max_output_tokens.map(Count::get),
            temperature: self.temperature.or(defaults.temperature).unwrap_or(1.0),
            top_p: self.top_p.or(defaults.top_p).unwrap_or(1.0),
            presence_penalty: self.presence_penalty.unwrap_or_default(),
            frequency_penalty: self.frequency_penalty.unwrap_or_default(),
            tools: offered,
            tool_choice: self.tool_choice.unwrap_or_default(),
            parallel_tool_calls: self.parallel_tool_calls != Some(false),
            text,
            reasoning: self.reasoning,
            metadata: self.metadata,
            store: draft.is_some(),
            safety_identifier: self.safety_identifier,
            prompt_cache_key: self.prompt_cache_key,
            fixed: FIXED,
        };
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        let effort = settings
            .reasoning
            .as_ref()
            .and_then(|reasoning| reasoning.effort.as_deref());
        variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
        let (tools, tool_choice) = settings.tool_choice.apply(&toolset.functions)?;
        let conversation = Conversation {
            messages,
            tools,
            tool_choice,
            deferred: toolset.deferred,
            single_tool_call: !settings.parallel_tool_calls,
            // A final message from the assistant is an earlier answer, not the start of this one.
            add_generation_prompt: Some(true),
            variables,
            ..Conversation::default()
        };
        let format = grammar.map(|grammar| (grammar, FORMAT_FIELD));
        let (grammar, grammar_field) = constraint_beside(format, self.structured_outputs)?.unzip();
        let grammar_field = grammar_field.unwrap_or(FORMAT_FIELD);
        let options = Options {
            model: self.model,
            max_new_tokens: settings.max_output_tokens,
            grammar,
            stop: Strings::list(self.stop),
            keep_stop: self.include_stop_str_in_output == Some(true),
            keep_special_tokens: self.skip_special_tokens == Some(false),
            ..sampling
        };
        let head = Head::new(generator.name_for(&options), settings, toolset.functions)?;
        let prompt = Prompt {
            input: Input::Chat(Box::new(conversation)),
            options,
            field_names: vec![("messages", "input"), ("grammar", grammar_field)],
        };
        Ok((prompt, head, draft))
    }

    fn refuse_unsupported(&self) -> Result<(), Error> {
        refuse_if_asked(&[
            ("previous_input_messages", &self.previous_input_messages),
            ("enable_response_messages", &self.enable_response_messages),
        ])?;
        let stored = "is not supported; use `previous_response_id`, or send everything in `input`";
        let logprobs = "asks for log probabilities, which only `/v1/chat/completions` gives";
        let mut included = self.include.iter().flatten();
        let refusals = [
            ("conversation", self.conversation.is_some(), stored),
            ("prompt", self.prompt.is_some(), stored),
            (
                "background",
                self.background == Some(true),
                "is not supported; use `stream`",
            ),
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
