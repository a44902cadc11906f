//! A chat request, and the prompt it stands for.

use std::mem::take;

use serde_json::{Map, Value};
use tgi_trtllm_chat::{Content, Conversation, Message, Part, ToolChoice};

use super::messages::ChatMessage;
use super::tools::{ChatTool, ChatToolChoice};
use crate::api::openai::request::request;
use crate::{Error, Input, Logprobs, Options, Prompt};

request! {
    #[schema(examples(json!({"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 50})))]
    pub(in crate::api) struct ChatRequest {
        messages: Vec<ChatMessage>,
        /// Wins over `max_tokens`.
        max_completion_tokens: Option<Count>,
        logprobs: Option<bool>,
        top_logprobs: Option<Count>,
        tools: Option<Vec<ChatTool>>,
        tool_choice: Option<ChatToolChoice>,
        parallel_tool_calls: Option<bool>,
        /// Added to the last message when there are tools.
        tool_prompt: Option<String>,
        add_generation_prompt: Option<bool>,
        /// By default, a final message from the assistant is continued.
        continue_final_message: Option<bool>,
        /// Variables for the chat template, such as `enable_thinking`.
        #[schema(value_type = Option<Object>)]
        chat_template_kwargs: Option<Map<String, Value>>,
        /// Passed to the chat template.
        documents: Option<Value>,
        /// Passed to the chat template.
        reasoning_effort: Option<Value>,
        /// Only `text`.
        modalities: Option<Vec<String>>,
        /// Refused if true; `/chat_tokenize` gives the text.
        return_prompt_text: Option<Value>,
        /// Refused; use `tools`.
        functions: Option<Value>,
        /// Refused; use `--chat-template`.
        chat_template: Option<Value>,
        /// Refused if true.
        echo: Option<Value>,
        /// Refused.
        web_search_options: Option<Value>,
    }
}

impl ChatRequest {
    pub(super) fn characters(&self) -> usize {
        self.messages.iter().map(ChatMessage::characters).sum()
    }

    pub(super) fn take_prompt(&mut self) -> Result<Prompt, Error> {
        let (options, grammar_field) = self.options()?;
        let conversation = self.take_conversation()?;
        Ok(Prompt {
            input: Input::Chat(Box::new(conversation)),
            options,
            field_names: vec![
                ("input", "messages"),
                ("grammar", grammar_field),
                ("top_n", self.report().top_n_field("top_logprobs")),
                ("truncate", "truncate_prompt_tokens"),
            ],
        })
    }

    pub(super) fn report(&self) -> Report {
        let count = self.top_logprobs.map_or(0, Count::get);
        self.shared_report((self.logprobs == Some(true)).then_some(count))
    }

    pub(in crate::api) fn take_options(&mut self) -> Result<Options, Error> {
        Ok(self.options()?.0)
    }

    fn options(&mut self) -> Result<(Options, &'static str), Error> {
        let mut modalities = self.modalities.iter().flatten();
        let beyond_text = modalities.any(|modality| modality != "text");
        // An empty object asks for a search with the default options.
        let searches = self.web_search_options.is_some();
        refuse_if_asked(&[
            ("modalities", &Some(beyond_text.into())),
            ("return_prompt_text", &self.return_prompt_text),
            ("functions", &self.functions),
            ("chat_template", &self.chat_template),
            ("echo", &self.echo),
            ("web_search_options", &Some(searches.into())),
        ])?;
        let (mut options, grammar_field) = self.shared_options()?;
        let mut length_field = "max_tokens";
        if let Some(count) = self.max_completion_tokens {
            (options.max_new_tokens, length_field) = (Some(count.get()), "max_completion_tokens");
        }
        if options.max_new_tokens == Some(0) {
            return Err(Error::invalid(length_field, "must be at least 1"));
        }
        let top_n = self.top_logprobs.map_or(0, Count::get);
        options.top_n = options.top_n.max(top_n);
        if self.logprobs == Some(true) {
            options.logprobs = Logprobs::Required;
        } else if top_n > 0 {
            return Err(Error::invalid("top_logprobs", "needs `logprobs: true`"));
        }
        Ok((options, grammar_field))
    }

    pub(in crate::api) fn take_conversation(&mut self) -> Result<Conversation, Error> {
        let messages = take(&mut self.messages).into_iter().enumerate();
        let messages = messages.map(|(index, message)| message.into_message(index));
        let mut messages = messages.collect::<Result<Vec<_>, _>>()?;
        let tools = self.tools.take().into_iter().flatten().enumerate();
        let tools = tools.map(|(index, tool)| tool.into_tool(index));
        let mut tools = tools.collect::<Result<_, _>>()?;
        let tool_choice = match self.tool_choice.take() {
            Some(choice) => choice.apply(&mut tools)?,
            None => ToolChoice::Auto,
        };
        if let (Some(text), Some(last)) = (self.tool_prompt.take(), messages.last_mut())
            && !tools.is_empty()
        {
            append(last, text);
        }

        let mut variables = self.chat_template_kwargs.take().unwrap_or_default();
        for (name, value) in [
            ("documents", self.documents.take()),
            ("reasoning_effort", self.reasoning_effort.take()),
        ] {
            variables.extend(value.map(|value| (name.into(), value)));
        }
        Ok(Conversation {
            messages,
            tools,
            tool_choice,
            single_tool_call: self.parallel_tool_calls == Some(false),
            add_generation_prompt: self.add_generation_prompt,
            continue_final_message: self.continue_final_message,
            variables,
            ..Conversation::default()
        })
    }
}

fn append(message: &mut Message, text: String) {
    match &mut message.content {
        Some(Content::Text(content)) => content.extend(["\n", &text]),
        Some(Content::Parts(parts)) => parts.push(Part::Text(text)),
        None => message.content = Some(Content::Text(text)),
    }
}
