//! Turns a [`Prompt`] into requests that the backend can run as they are, or refuses it by name.

mod bad_words;
mod checks;
mod grammar;
mod input;
mod options;
mod sampling;
mod schema_shape;
mod truncation;

use std::sync::Arc;

use tgi_trtllm_bridge::{Grammar, LoadedImage, Ready, TokenId};
use tgi_trtllm_chat::{Conversation, OutputParser};

use self::grammar::GrammarChecker;
pub(crate) use self::input::answer_format;
use self::input::{EncodedPrompt, Encoder, Illustrated};
pub(crate) use self::options::fanout;
use crate::adapters::Lease;
use crate::images::{self, Images};
use crate::request::{Fanout, ReasoningLimit, Seeds, TextRules, ValidRequest};
use crate::workers::Workers;
use crate::{Error, Input, Model, Options, Prompt};

/// Tokenizing this many bytes costs little more than handing them to another thread.
const SMALL_BYTES: usize = 512;
const ORDINARY_BYTES: usize = 64 << 10;
const MAX_DECODED_TOKENS: usize = 1 << 20;
const MAX_DECODED_BYTES: usize = 8 << 20;

pub(crate) struct Validator {
    model: Arc<Model>,
    backend: Ready,
    workers: Workers,
    grammars: GrammarChecker,
    images: Images,
    seeds: Seeds,
}

impl Validator {
    pub(crate) fn new(model: Arc<Model>, backend: Ready) -> Self {
        let large_at_once = model.config.limits.validation_workers as usize;
        if model.config.seed.is_some() && !backend.capabilities.has("seed") {
            tracing::warn!("--seed has no effect, because this backend takes no seeds");
        }
        Self {
            seeds: Seeds::new(model.config.seed),
            workers: Workers::new(SMALL_BYTES, ORDINARY_BYTES, large_at_once),
            grammars: GrammarChecker::new(backend.grammar_check.clone()),
            images: Images::new(model.clone(), &backend),
            model,
            backend,
        }
    }

    /// Cheap checks come first, so that a refusal is quick.
    pub(crate) async fn validate(
        &self,
        prompt: Prompt,
        fanout: Fanout,
        adapter: Option<Lease>,
    ) -> Result<ValidRequest, Error> {
        let Prompt { input, options, .. } = prompt;
        options::check_reasoning(&options, &input)?;
        if let Input::Chat(conversation) = &input {
            self.images.check_count(conversation.count_images())?;
        }
        let mut shared = options::shared_request(&options, fanout, &self.model, &self.backend)?;
        shared.adapter = adapter.as_ref().map_or(0, Lease::id);
        let priority = options.priority;
        if !options.bad_words.is_empty() {
            let size = bad_words::check(&options.bad_words, &self.backend)?;
            let (model, words) = (self.model.clone(), options.bad_words.clone());
            let limits = self.backend.limits;
            let encode = move || bad_words::encode(&words, &model.tokenizer, limits);
            shared.bad_words = self.workers.run_at(priority, size, encode).await?;
        }
        let mut rules = TextRules::new(&options);
        let own_grammar = match &options.grammar {
            Some(grammar) => Some(self.grammars.check(grammar, "grammar", priority).await?),
            None => None,
        };

        let encoder = self.encoder(&options);
        let (model, size) = (self.model.clone(), input::size(&input));
        let encode = move || encoder.encode(&model, input);
        let mut encoded = self.workers.run_at(priority, size, encode).await?;
        let call_grammar = self.call_grammar(encoded.tool_schema, priority).await?;
        let mut grammar = call_grammar.or(own_grammar);
        let narrows_strict_tools =
            encoded.strict_schema.is_some() && !options.allowed_token_ids.is_empty();
        if grammar.is_some() || narrows_strict_tools {
            options::check_may_end(&options)?;
        }
        let strict_grammar = self.call_grammar(encoded.strict_schema, priority).await?;
        if grammar.is_some() || strict_grammar.is_some() {
            let can = &self.backend.capabilities;
            sampling::fit_to_grammar(&mut shared.sampling, &options.sampling, can)?;
        }
        rules.starts_answer = encoded.starts_answer;
        let parser = encoded.parser.as_ref();
        let closing = parser.and_then(OutputParser::end_of_reasoning);
        let is_limited = options.max_reasoning_tokens.is_some() || encoded.defers_grammar;
        let reasoning_limit = match closing.filter(|_| is_limited) {
            Some(end) => {
                let encode = |text| self.model.tokenizer.encode(text, false);
                Some(ReasoningLimit {
                    tokens: options.max_reasoning_tokens.unwrap_or(u32::MAX),
                    closing: encode(&end.closing)?.into(),
                    after_marker: encode(&end.after_marker)?.into(),
                    grammar: grammar.take_if(|_| encoded.defers_grammar),
                })
            }
            None => None,
        };

        if let Some(illustrated) = encoded.illustrated {
            // Boxed, so that a text request's future is no larger for it.
            encoded.prompts = vec![Box::pin(self.encode_images(illustrated, &options)).await?];
        }
        if options.prompt_logprobs {
            for prompt in &encoded.prompts {
                options::check_scored(prompt.ids.len(), &self.backend)?;
            }
        }

        let request = |EncodedPrompt { ids, images }| {
            let room = self.backend.limits.max_total_tokens - ids.len() as u32;
            let mut request = shared.clone();
            (request.prompt, request.images) = (ids.into(), images);
            request.max_new_tokens = shared.max_new_tokens.min(room);
            request.min_new_tokens = shared.min_new_tokens.min(room);
            request.grammar = grammar.clone();
            request.sampling.seed = options.sampling.seed.unwrap_or_else(|| self.seeds.draw());
            request
        };
        Ok(ValidRequest {
            requests: encoded.prompts.into_iter().map(request).collect(),
            adapter,
            fanout,
            rules,
            parser: encoded.parser,
            reasoning_limit,
            strict_grammar,
        })
    }

    fn encoder(&self, options: &Options) -> Encoder {
        Encoder::new(options, self.backend.limits, self.images.tokens())
    }

    async fn encode_images(
        &self,
        prompt: Illustrated,
        options: &Options,
    ) -> Result<EncodedPrompt, Error> {
        let (text, images) = self.load_images(prompt.text, prompt.urls, options).await?;
        let (encoder, model, size) = (self.encoder(options), self.model.clone(), text.len());
        let special = prompt.special_tokens_by_default;
        let encode = move || encoder.tokenize(&model.tokenizer, &text, images, special);
        self.workers.run_at(options.priority, size, encode).await
    }

    async fn load_images(
        &self,
        text: String,
        urls: Vec<Arc<str>>,
        options: &Options,
    ) -> Result<(String, Vec<LoadedImage>), Error> {
        if urls.is_empty() {
            return Ok((text, Vec::new()));
        }
        let encoder = self.encoder(options);
        let most = encoder.max_tokens;
        let loaded = self.images.load(text, urls, most, options.priority).await?;
        loaded.ok_or_else(|| encoder.too_long(format!("images of over {most} tokens")))
    }

    async fn call_grammar(
        &self,
        schema: Option<String>,
        priority: i64,
    ) -> Result<Option<Grammar>, Error> {
        let Some(schema) = schema else {
            return Ok(None);
        };
        let grammar = Grammar::JsonSchema(schema.into());
        self.grammars
            .check(&grammar, "tools", priority)
            .await
            .map(Some)
    }

    /// Runs work on a text where its size will not hold up other requests.
    pub(crate) async fn with_text<T: Send + 'static>(
        &self,
        text: String,
        work: impl FnOnce(&Model, String) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (model, size) = (self.model.clone(), text.len());
        self.workers.run(size, move || work(&model, text)).await
    }

    /// The text of a client's token ids, special tokens included.
    pub(crate) async fn decode(&self, ids: Vec<TokenId>) -> Result<String, Error> {
        checks::at_most("tokens", ids.len(), MAX_DECODED_TOKENS, "ids")?;
        checks::check_ids("tokens", ids.iter().copied(), self.backend.limits)?;
        let model = self.model.clone();
        let size = ids.iter().map(|&id| model.tokenizer.bytes(id).len()).sum();
        checks::at_most("tokens", size, MAX_DECODED_BYTES, "bytes of text")?;
        let work = size.max(ids.len());
        (self
            .workers
            .run(work, move || Ok(model.tokenizer.decode(&ids))))
        .await
    }

    /// The prompt that the chat template makes of a conversation, with the tokens of its images.
    pub(crate) async fn render(&self, conversation: Conversation) -> Result<String, Error> {
        self.images.check_count(conversation.count_images())?;
        let (model, size) = (self.model.clone(), input::chat_size(&conversation));
        let tokens = self.images.tokens().cloned();
        let render = move || input::render(&model, conversation, tokens.as_ref());
        let chat = self.workers.run(size, render).await?;
        Ok(self
            .load_images(chat.text, chat.images, &Options::default())
            .await?
            .0)
    }

    /// TGI's prompt, with the tokens of its images in their places.
    pub(crate) async fn expand_markdown(&self, text: String) -> Result<String, Error> {
        let Some(tokens) = self.images.tokens().cloned() else {
            return Ok(text);
        };
        let mark = move |_: &Model, text: String| {
            let (text, urls) = images::prompt::from_markdown(&text, &tokens);
            if !urls.is_empty() {
                images::prompt::check_placeholders(&text, urls.len(), &tokens)?;
            }
            Ok((text, urls))
        };
        let (text, urls) = self.with_text(text, mark).await?;
        Ok(self.load_images(text, urls, &Options::default()).await?.0)
    }
}
