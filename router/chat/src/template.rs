//! One template, and the way from a conversation to its prompt.

use std::sync::Arc;

use serde_json::{Map, Value};

use crate::effort::Efforts;
use crate::jinja::Jinja;
use crate::output::format::CallFormat;
use crate::output::reasoning::Reasoning;
use crate::output::{Expected, OutputParser, Start};
use crate::profile::Profile;
use crate::rules::{Rules, Trial};
use crate::schema::{Admit, call_schema};
use crate::{
    AnswerFormat, ChatError, Content, Conversation, Message, Part, Tool, ToolChoice, history, tools,
};

/// Put after the text to continue, to find its end in the prompt. The space shows whether the
/// template trims.
const END_OF_TEXT: &str = "END_OF_THE_TEXT_TO_CONTINUE ";

const THINKING_VARIABLES: [&str; 4] = [
    "enable_thinking",
    "reasoning_effort",
    "reasoning_content",
    "thinking is",
];

pub struct ChatPrompt {
    /// Holds its own special tokens, so encode it without adding any.
    pub text: String,
    /// The URLs of the images for which `text` should hold a placeholder each, in order.
    pub images: Vec<Arc<str>>,
    /// A JSON Schema to enforce in place of the request's own grammar.
    pub schema: Option<String>,
    /// The JSON Schema under which a call of a `strict` tool is written again, if it does not fit.
    pub strict_schema: Option<String>,
    /// The answer is a new text, rather than more of the prompt's.
    pub starts_answer: bool,
    /// `None` if the whole answer is content.
    pub parser: Option<OutputParser>,
    /// The prompt ends inside reasoning, and the grammar must wait until that is closed.
    pub defers_grammar: bool,
}

pub(crate) struct Template {
    jinja: Jinja,
    special_tokens: Map<String, Value>,
    /// Its model is known to reason when asked to.
    can_think: bool,
    rules: Rules,
    efforts: Efforts,
    pub(crate) profile: Profile,
}

impl Template {
    pub(crate) fn new(
        source: &str,
        special_tokens: &Map<String, Value>,
    ) -> Result<Self, minijinja::Error> {
        let jinja = Jinja::compile(source)?;
        let profile = Profile::of(&jinja, source, special_tokens);
        let trial = Trial {
            jinja: &jinja,
            profile: &profile,
            special_tokens,
            with_tools: true,
        };
        Ok(Self {
            rules: Rules::of(&trial),
            efforts: Efforts::of(&trial),
            profile,
            special_tokens: special_tokens.clone(),
            can_think: THINKING_VARIABLES.iter().any(|name| source.contains(name)),
            jinja,
        })
    }

    /// Rewrites what the template would refuse, drop or move, and nothing else.
    pub(crate) fn fit(&self, messages: Vec<Message>, with_tools: bool) -> Vec<Message> {
        let trial = Trial {
            jinja: &self.jinja,
            profile: &self.profile,
            special_tokens: &self.special_tokens,
            with_tools,
        };
        let messages = history::adapt(messages, &self.profile);
        self.rules.repair(messages, &trial)
    }

    pub(crate) fn prompt(&self, mut chat: Conversation) -> Result<ChatPrompt, ChatError> {
        let profile = &self.profile;
        let schema = self.call_schema(&chat)?;
        let constrained = schema.is_some() || chat.answer_format != AnswerFormat::Free;
        let continued = take_continuation(&mut chat)?;

        let after_result = chat.messages.last().is_some_and(|last| last.role == "tool");
        let listed = tools::defer(&mut chat);
        let mut messages = self.fit(chat.messages, !chat.tools.is_empty());
        if !chat.tools.is_empty() && !profile.prints_tools {
            let text = tools::instructions(&chat.tools[..listed], &chat.tool_choice, constrained);
            history::instruct(&mut messages, text, profile);
            let may_answer = after_result && chat.tool_choice == ToolChoice::Auto;
            if let Some(last) = messages
                .last_mut()
                .filter(|last| may_answer && last.role == "user")
            {
                last.append(tools::AFTER_RESULT);
            }
        }
        let images = history::mark_images(&mut messages, profile, &chat.image_marker);
        let mut variables = self.special_tokens.clone();
        variables.insert("documents".into(), Value::Null);
        // Under a grammar the model reasons only if the request asks for that.
        let thinks = asks_to_think(&chat.variables);
        if constrained || thinks == Some(false) {
            variables.insert("enable_thinking".into(), (thinks == Some(true)).into());
        }
        variables.extend(chat.variables);
        self.efforts.translate(&mut variables);
        variables.insert("messages".into(), history::to_json(&messages, profile));
        let add_prompt = chat.add_generation_prompt.unwrap_or(continued.is_none());
        variables.insert("add_generation_prompt".into(), add_prompt.into());
        let mut text = self.render(&variables, &mut chat.tools[..listed])?;
        if continued.is_some() {
            cut_for_continuation(&mut text)?;
        }

        let mut start = start_of_answer(&text, continued.as_deref(), profile.reasoning);
        let thinks = thinks == Some(true);
        if constrained && let Some(tags) = profile.reasoning {
            let header = tags.channels.map(|channels| channels.answer);
            let is_closed = text.trim_end().ends_with(header.unwrap_or(tags.close));
            match start {
                Start::NewReasoning if !thinks => text.push_str(&tags.end(false).closing),
                Start::NewAnswer if is_closed || !add_prompt => {}
                // Left to itself, the model might skip its reasoning and answer with no grammar.
                Start::NewAnswer if thinks && self.can_think => {
                    text.push_str(&tags.opening());
                    start = Start::NewReasoning;
                }
                Start::NewAnswer => text.extend(header),
                _ => {}
            }
        }
        let in_reasoning = matches!(start, Start::NewReasoning | Start::MidReasoning);
        let defers_grammar = constrained && thinks && in_reasoning;
        let answers_at_once = constrained && !defers_grammar;
        let strict_schema = self.strict_schema(&chat.tools).filter(|_| !constrained);
        let parser = OutputParser::new(Expected {
            calls: match schema {
                Some(_) => Some(CallFormat::Constrained),
                None => (!chat.tools.is_empty()).then_some(profile.format),
            },
            tools: chat.tools,
            single_call: chat.single_tool_call,
            short_ids: profile.format == CallFormat::Mistral,
            reasoning: profile.reasoning.filter(|_| !answers_at_once),
            start: if answers_at_once {
                Start::NewAnswer
            } else {
                start
            },
        });
        Ok(ChatPrompt {
            text,
            images,
            schema,
            strict_schema,
            starts_answer: add_prompt || continued.is_some_and(|text| text.is_empty()),
            parser,
            defers_grammar,
        })
    }

    /// Some templates fail on a tool with no description or parameters, so those get a second try.
    fn render(
        &self,
        variables: &Map<String, Value>,
        tools: &mut [Tool],
    ) -> Result<String, ChatError> {
        self.jinja.render(variables, tools).or_else(|error| {
            match tools
                .iter_mut()
                .fold(false, |any, tool| tool.complete() | any)
            {
                true => self.jinja.render(variables, tools),
                false => Err(error),
            }
        })
    }

    fn strict_schema(&self, tools: &[Tool]) -> Option<String> {
        let strict: Vec<&Tool> = tools.iter().filter(|tool| tool.strict).collect();
        let key = self.profile.format.arguments_key();
        (!strict.is_empty()).then(|| call_schema(&strict, key, Admit::OneCall).to_string())
    }

    fn call_schema(&self, chat: &Conversation) -> Result<Option<String>, ChatError> {
        let mut tools: Vec<&Tool> = chat.tools.iter().collect();
        let one_call = chat.single_tool_call || self.profile.one_call_a_turn;
        let invalid = |message| Err(ChatError::invalid("response_format", message));
        let admit = match (&chat.tool_choice, &chat.answer_format) {
            _ if tools.is_empty() => return Ok(None),
            (ToolChoice::Named(name), _) => {
                tools.retain(|tool| tool.name == *name);
                Admit::OneCall
            }
            (ToolChoice::Required, _) if one_call => Admit::OneCall,
            (ToolChoice::Required, _) => Admit::Calls,
            (_, AnswerFormat::Free) => return Ok(None),
            (_, AnswerFormat::JsonSchema(source)) => match serde_json::from_str(source) {
                Ok(answer) => Admit::CallOr(answer),
                Err(error) => return invalid(format!("the answer's schema is not JSON: {error}")),
            },
            (_, AnswerFormat::Regex) => {
                let hint = "use a JSON Schema, or set `tool_choice` to \"none\"";
                return invalid(format!("a regular expression rules out tool calls; {hint}"));
            }
        };
        let schema = call_schema(&tools, self.profile.format.arguments_key(), admit);
        Ok(Some(schema.to_string()))
    }
}

/// What the request says of reasoning, by a template's own switch or else by an effort.
fn asks_to_think(variables: &Map<String, Value>) -> Option<bool> {
    let switch = |name| variables.get(name)?.as_bool();
    let effort = variables
        .get("reasoning_effort")
        .filter(|effort| !effort.is_null());
    (switch("enable_thinking").or(switch("thinking"))).or(effort.map(|effort| effort != "none"))
}

/// If the final message is to be continued, marks its end and returns its text.
fn take_continuation(chat: &mut Conversation) -> Result<Option<String>, ChatError> {
    let invalid = |message| Err(ChatError::invalid("continue_final_message", message));
    let forced = matches!(
        chat.tool_choice,
        ToolChoice::Required | ToolChoice::Named(_)
    );
    let is_prefill = |last: &Message| {
        last.role == "assistant" && last.content.is_some() && last.tool_calls.is_empty()
    };
    let new_turn = chat.add_generation_prompt;
    let by_default = new_turn.is_none() && !forced && chat.messages.last().is_some_and(is_prefill);
    if !chat.continue_final_message.unwrap_or(by_default) {
        return Ok(None);
    }
    if new_turn == Some(true) {
        return invalid("it cannot be true together with `add_generation_prompt`");
    }
    let text = match chat
        .messages
        .last_mut()
        .and_then(|last| last.content.as_mut())
    {
        Some(Content::Text(text)) => Some(text),
        Some(Content::Parts(parts)) => match parts.last_mut() {
            Some(Part::Text(text)) => Some(text),
            _ => None,
        },
        None => None,
    };
    let Some(text) = text else {
        return invalid("the final message has no text to continue");
    };
    let continued = text.clone();
    text.push_str(END_OF_TEXT);
    Ok(Some(continued))
}

fn cut_for_continuation(prompt: &mut String) -> Result<(), ChatError> {
    let mut end = prompt.rfind(END_OF_TEXT.trim_end()).ok_or_else(|| {
        ChatError::Template("the chat template does not print the message to continue".into())
    })?;
    if !prompt[end..].starts_with(END_OF_TEXT) {
        end = prompt[..end].trim_end().len();
    }
    prompt.truncate(end);
    Ok(())
}

fn start_of_answer(prompt: &str, continued: Option<&str>, reasoning: Option<Reasoning>) -> Start {
    let left_open = |text: &str, tags: Reasoning| text.rfind(tags.open) > text.rfind(tags.close);
    match (reasoning, continued) {
        (Some(tags), _) if prompt.trim_end().ends_with(tags.open) => Start::NewReasoning,
        (Some(tags), Some(text)) if left_open(text, tags) => Start::MidReasoning,
        (_, Some(text)) if !text.is_empty() => Start::MidContent,
        _ => Start::NewAnswer,
    }
}
