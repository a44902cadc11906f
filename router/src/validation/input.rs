//! Text and chats to token ids that fit the model.

use std::sync::Arc;

use serde_json::{Map, Value};
use tgi_trtllm_bridge::{Grammar, Image, ImageTokens, Limits, LoadedImage, TokenId};
use tgi_trtllm_chat::{
    AnswerFormat, ChatPrompt, Content, Conversation, Message, OutputParser, Tool, ToolCall,
};

use super::checks::check_ids;
use super::truncation::Truncation;
use crate::images::prompt::{check_placeholders, follow_cut, from_markdown, locate};
use crate::json_values::JsonValues;
use crate::{Error, ErrorKind, Input, Model, Options, RawPrompt, Tokenizer};

/// What a template is taken to add around a tool, a call or a variable.
const STRUCTURE_BYTES: usize = 1024;
/// What a template is taken to add around a message.
const MESSAGE_BYTES: usize = 32;

/// A text with more bytes than this for each token of the context is first counted in slices.
const PLAUSIBLE_TOKEN_BYTES: usize = 8;
const SLICE_BYTES: usize = 64 << 10;
/// More tokens than cutting a text in two can add to it.
const TOKENS_PER_CUT: usize = 128;

/// Roughly how many bytes of text encoding this will go through.
pub(super) fn size(input: &Input) -> usize {
    let size = |prompt: &RawPrompt| match prompt {
        RawPrompt::Text(text) => text.len() + 1,
        // Ids need only a comparison each.
        RawPrompt::Tokens(ids) => ids.len() / 64,
    };
    match input {
        Input::Prompts(prompts) => prompts.iter().map(size).sum(),
        Input::Markdown(text) => text.len() + 1,
        Input::Chat(conversation) => chat_size(conversation),
    }
}

pub(super) fn chat_size(conversation: &Conversation) -> usize {
    let size = |message: &Message| {
        let content = message.content.as_ref().map_or(0, Content::text_size);
        let others = [&message.reasoning, &message.name, &message.tool_call_id];
        let others: usize = others.into_iter().flatten().map(String::len).sum();
        let call = |call: &ToolCall| {
            let id = call.id.as_ref().map_or(0, String::len);
            STRUCTURE_BYTES + id + call.name.len() + json_size(&call.arguments)
        };
        let calls: usize = message.tool_calls.iter().map(call).sum();
        MESSAGE_BYTES + message.role.len() + content + others + calls
    };
    let tool = |tool: &Tool| {
        let description = tool.description.as_ref().map_or(0, String::len);
        let rest = (tool.as_sent.as_ref()).map_or(tool.name.len() + description, json_size);
        STRUCTURE_BYTES + rest + tool.parameters.as_ref().map_or(0, json_size)
    };
    let variable = |value| STRUCTURE_BYTES + json_size(value);
    let messages = conversation.messages.iter().map(size);
    let tools = conversation.tools.iter().map(tool);
    let variables = conversation.variables.values().map(variable);
    messages.chain(tools).chain(variables).sum()
}

fn json_size(value: &Value) -> usize {
    const PUNCTUATION: usize = 4;
    let field = |(key, value): (&String, &Value)| key.len() + json_size(value);
    PUNCTUATION
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(json_size).sum(),
            Value::Object(fields) => fields.iter().map(field).sum(),
            _ => 0,
        }
}

/// Arguments that came as strings are parsed for the template, and no one has counted them yet.
pub(super) fn render(
    model: &Model,
    mut conversation: Conversation,
    images: Option<&ImageTokens>,
) -> Result<ChatPrompt, Error> {
    let calls = conversation
        .messages
        .iter()
        .flat_map(|message| &message.tool_calls);
    let texts = calls.filter_map(|call| call.arguments.as_str());
    let mut values = JsonValues::default();
    texts.for_each(|text| values.add_text(text));
    let too_many = |excess| Error::invalid("input", format!("has tool calls with {excess}"));
    values.check().map_err(too_many)?;
    add_defaults(
        &mut conversation.variables,
        &model.config.chat_template_kwargs,
    );
    conversation.image_marker = images
        .map(|tokens| tokens.marker.clone())
        .unwrap_or_default();
    let chat = model.templates.render(conversation)?;
    if let Some(tokens) = images {
        check_placeholders(&chat.text, chat.images.len(), tokens)?;
    }
    Ok(chat)
}

fn add_defaults(variables: &mut Map<String, Value>, defaults: &Map<String, Value>) {
    let thinks = (variables.get("reasoning_effort")).map(|effort| Value::Bool(effort != "none"));
    for (name, default) in defaults {
        // A request that names an effort has also said whether to think.
        let implied = thinks.as_ref().filter(|_| name == "enable_thinking");
        let value = || implied.unwrap_or(default).clone();
        variables.entry(name).or_insert_with(value);
    }
}

pub(super) struct EncodedPrompt {
    pub(super) ids: Vec<TokenId>,
    pub(super) images: Vec<Image>,
}

/// A prompt that cannot be tokenized until its images are loaded.
pub(super) struct Illustrated {
    /// With a placeholder for each image.
    pub(super) text: String,
    pub(super) urls: Vec<Arc<str>>,
    pub(super) special_tokens_by_default: bool,
}

#[derive(Default)]
pub(super) struct Encoded {
    pub(super) prompts: Vec<EncodedPrompt>,
    /// Takes the place of `prompts`.
    pub(super) illustrated: Option<Illustrated>,
    /// The schema that a forced tool call must fit, which replaces the request's own grammar.
    pub(super) tool_schema: Option<String>,
    pub(super) strict_schema: Option<String>,
    pub(super) starts_answer: bool,
    pub(super) parser: Option<OutputParser>,
    pub(super) defers_grammar: bool,
}

#[derive(Clone)]
pub(super) struct Encoder {
    limits: Limits,
    pub(super) max_tokens: usize,
    image_tokens: Option<ImageTokens>,
    truncation: Option<Truncation>,
    add_special_tokens: Option<bool>,
    answer_format: AnswerFormat,
}

impl Encoder {
    pub(super) fn new(
        options: &Options,
        limits: Limits,
        image_tokens: Option<&ImageTokens>,
    ) -> Self {
        // A prompt must leave room for one new token.
        let room = limits.max_total_tokens.saturating_sub(1);
        let max_tokens = limits.max_input_tokens.min(room) as usize;
        Self {
            limits,
            max_tokens,
            image_tokens: image_tokens.cloned(),
            truncation: Truncation::new(options, limits, max_tokens),
            add_special_tokens: options.add_special_tokens,
            answer_format: answer_format(options.grammar.as_ref()),
        }
    }

    pub(super) fn encode(&self, model: &Model, input: Input) -> Result<Encoded, Error> {
        let (tokenizer, image_tokens) = (&model.tokenizer, self.image_tokens.as_ref());
        let check = |text: &str, images| {
            image_tokens.map_or(Ok(()), |tokens| check_placeholders(text, images, tokens))
        };
        let one = |text: String, urls: Vec<_>, special_tokens_by_default| {
            let mut encoded = Encoded::default();
            if urls.is_empty() {
                let prompt = self.tokenize(tokenizer, &text, Vec::new(), special_tokens_by_default);
                encoded.prompts.push(prompt?);
            } else {
                encoded.illustrated = Some(Illustrated {
                    text,
                    urls,
                    special_tokens_by_default,
                });
            }
            Ok::<_, Error>(encoded)
        };
        match input {
            Input::Prompts(prompts) => {
                let encode = |prompt| match prompt {
                    RawPrompt::Text(text) => {
                        check(&text, 0)?;
                        self.tokenize(tokenizer, &text, Vec::new(), true)
                    }
                    RawPrompt::Tokens(ids) => self.fit(ids, Vec::new(), || (0, 0)),
                };
                Ok(Encoded {
                    prompts: prompts.into_iter().map(encode).collect::<Result<_, _>>()?,
                    ..Encoded::default()
                })
            }
            Input::Markdown(text) => {
                let (text, urls) = match image_tokens {
                    Some(tokens) => from_markdown(&text, tokens),
                    None => (text, Vec::new()),
                };
                check(&text, urls.len())?;
                one(text, urls, true)
            }
            Input::Chat(mut conversation) => {
                conversation.answer_format = self.answer_format.clone();
                let chat = render(model, *conversation, image_tokens)?;
                Ok(Encoded {
                    tool_schema: chat.schema,
                    strict_schema: chat.strict_schema,
                    starts_answer: chat.starts_answer,
                    parser: chat.parser,
                    defers_grammar: chat.defers_grammar,
                    ..one(chat.text, chat.images, false)?
                })
            }
        }
    }

    /// `text` holds the tokens of `images`.
    pub(super) fn tokenize(
        &self,
        tokenizer: &Tokenizer,
        mut text: &str,
        images: Vec<LoadedImage>,
        special_tokens_by_default: bool,
    ) -> Result<EncodedPrompt, Error> {
        if let Some(end) = self.overflowing_end(tokenizer, text)? {
            if self.truncation.is_none() {
                let (bytes, tokens) = (text.len(), self.max_tokens);
                return Err(self.too_long(format!("{bytes} bytes and over {tokens} tokens")));
            }
            // Images are found by counting from the start.
            if images.is_empty() {
                text = end;
            }
        }
        let add_special_tokens = self.add_special_tokens.unwrap_or(special_tokens_by_default);
        let added = || {
            let added = add_special_tokens.then(|| tokenizer.added_around());
            added.map_or((0, 0), |(before, after)| (before.len(), after.len()))
        };
        let ids = match self.image_tokens.as_ref().filter(|_| !images.is_empty()) {
            Some(tokens) => tokenizer.encode_with_runs(text, add_special_tokens, tokens.id),
            None => tokenizer.encode(text, add_special_tokens),
        };
        self.fit(ids?, images, added)
    }

    /// An end of the text that is sure to hold too many tokens. Finding one costs what the context
    /// allows, however long the text is.
    fn overflowing_end<'a>(
        &self,
        tokenizer: &Tokenizer,
        text: &'a str,
    ) -> Result<Option<&'a str>, Error> {
        if text.len() <= SLICE_BYTES.max(PLAUSIBLE_TOKEN_BYTES * self.max_tokens) {
            return Ok(None);
        }
        let from_start = self.truncation.is_some_and(Truncation::keeps_start);
        let split = |text: &'a str, size: usize| {
            let mut at = if from_start { size } else { text.len() - size };
            while !text.is_char_boundary(at) {
                at += 1;
            }
            let (head, tail) = text.split_at(at);
            if from_start {
                (head, tail)
            } else {
                (tail, head)
            }
        };
        let (mut rest, mut tokens) = (text, 0);
        while rest.len() > SLICE_BYTES {
            let slice;
            (slice, rest) = split(rest, SLICE_BYTES);
            let count = tokenizer.encode(slice, false)?.len();
            tokens += count.saturating_sub(TOKENS_PER_CUT);
            if tokens > self.max_tokens {
                return Ok(Some(split(text, text.len() - rest.len()).0));
            }
        }
        Ok(None)
    }

    fn fit(
        &self,
        mut ids: Vec<TokenId>,
        images: Vec<LoadedImage>,
        added: impl FnOnce() -> (usize, usize),
    ) -> Result<EncodedPrompt, Error> {
        let located = (self.image_tokens.as_ref()).map(|tokens| locate(&ids, images, tokens));
        let mut images = located.transpose()?.unwrap_or_default();
        if let Some(cut) = self
            .truncation
            .and_then(|truncation| truncation.apply(&mut ids, added))
        {
            follow_cut(&mut images, cut)?;
        }
        if ids.is_empty() {
            return Err(Error::invalid("input", "cannot be empty"));
        }
        if ids.len() > self.max_tokens {
            return Err(self.too_long(format!("{} tokens", ids.len())));
        }
        check_ids("input", ids.iter().copied(), self.limits)?;
        Ok(EncodedPrompt { ids, images })
    }

    /// Gateways look for "this model's maximum context length is" to fall back to another model.
    pub(super) fn too_long(&self, size: String) -> Error {
        let (context, limit) = (self.limits.max_total_tokens, self.max_tokens);
        let problem = format!(
            "has {size}, but this model's maximum context length is {context} tokens, \
             of which a prompt may take {limit}"
        );
        Error::new(ErrorKind::ContextLength, problem).about("input")
    }
}

pub(crate) fn answer_format(grammar: Option<&Grammar>) -> AnswerFormat {
    match grammar {
        None => AnswerFormat::Free,
        Some(Grammar::JsonSchema(schema)) => AnswerFormat::JsonSchema(schema.clone()),
        Some(Grammar::Regex(_) | Grammar::Ebnf(_)) => AnswerFormat::Regex,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_chat_is_large_wherever_its_text_is() {
        const SIZE: usize = 1 << 20;
        let large = || json!({ "a": ["a".repeat(SIZE)] });
        let mut chats = vec![Conversation::default(); 5];
        for chat in &mut chats {
            chat.tools.push(Tool::default());
            chat.messages.push(Message::default());
            chat.messages[0].tool_calls.push(ToolCall::default());
        }
        chats[0].tools[0].description = Some("a".repeat(SIZE));
        chats[1].tools[0].parameters = Some(large());
        chats[2].tools[0].as_sent = Some(large());
        chats[3].messages[0].tool_calls[0].arguments = large();
        chats[4].variables.insert("documents".into(), large());
        assert!(chats.iter().all(|chat| chat_size(chat) > SIZE));
    }
}
