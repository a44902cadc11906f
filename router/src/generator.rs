//! The entry point: the HTTP APIs and the Python library all submit requests here.

use std::sync::Arc;

use tgi_trtllm_bridge::{Client, Grammar, TokenId};
use tgi_trtllm_chat::Conversation;

use crate::adapters::Adapters;
use crate::admission::{Admission, Refusal};
use crate::telemetry::{Observer, Telemetry};
use crate::validation::{self, Validator};
use crate::{Answer, Error, ErrorKind, Generation, Model, Options, Prompt};

/// The most text that the tokenize routes take: about a million tokens.
const MAX_TOKENIZE_BYTES: usize = 4 << 20;

/// A model and its running backend. Cheap to clone.
#[derive(Clone)]
pub struct Generator(Arc<Shared>);

struct Shared {
    model: Arc<Model>,
    adapters: Adapters,
    client: Client,
    admission: Admission,
    telemetry: Telemetry,
    validator: Validator,
}

impl Generator {
    pub(crate) fn new(
        model: Model,
        adapters: Adapters,
        client: Client,
        admission: Admission,
        telemetry: Telemetry,
    ) -> Self {
        let model = Arc::new(model);
        Self(Arc::new(Shared {
            validator: Validator::new(model.clone(), client.backend().clone()),
            model,
            adapters,
            client,
            admission,
            telemetry,
        }))
    }

    pub fn model(&self) -> &Arc<Model> {
        &self.0.model
    }

    pub(crate) fn adapters(&self) -> &Adapters {
        &self.0.adapters
    }

    /// The name that the answer to such a request carries: its adapter's, or the model's.
    pub(crate) fn name_for(&self, options: &Options) -> String {
        let adapter = self.adapters().named_by(options);
        adapter.unwrap_or(self.model().name()).into()
    }

    pub(crate) fn client(&self) -> &Client {
        &self.0.client
    }

    pub(crate) fn admission(&self) -> &Admission {
        &self.0.admission
    }

    /// Admits, validates and submits a prompt. Whatever is wrong with it shows here, before the
    /// first step.
    pub async fn stream(&self, prompt: Prompt) -> Result<Generation, Error> {
        self.start(prompt, true).await
    }

    /// The stream, collected. Dropping the future cancels the request.
    pub async fn answer(&self, prompt: Prompt) -> Result<Answer, Error> {
        Answer::collect(self.start(prompt, false).await?).await
    }

    async fn start(&self, mut prompt: Prompt, streamed: bool) -> Result<Generation, Error> {
        let observer = Observer::new(self.0.telemetry.clone());
        let field_names = std::mem::take(&mut prompt.field_names);
        let started = self.submit(prompt, streamed, &observer).await;
        started.map_err(|error| {
            let error = error.renamed(&field_names);
            observer.refused(&error);
            error
        })
    }

    async fn submit(
        &self,
        prompt: Prompt,
        streamed: bool,
        observer: &Observer,
    ) -> Result<Generation, Error> {
        let fanout = validation::fanout(&prompt, &self.0.model.config.limits)?;
        if streamed && fanout.is_best_of() {
            let problem = "cannot be streamed, because the best is known only at the end";
            return Err(Error::invalid("best_of", problem));
        }
        let adapter = self.adapters().lease(&prompt.options)?;
        // Before tokenizing, so that an overloaded server spends nothing on what it refuses.
        let permit = self.0.admission.admit(fanout.sequences())?;
        let valid = self.0.validator.validate(prompt, fanout, adapter).await?;
        let (model, client) = (self.model(), self.client());
        Ok(Generation::start(model, client, valid, permit, observer))
    }

    /// TGI's prompt, with the tokens of its images in their places.
    pub(crate) async fn expand_markdown(&self, text: String) -> Result<String, Error> {
        let expanded = self.0.validator.expand_markdown(text).await;
        expanded.map_err(|error| error.renamed(&vec![("input", "inputs")]))
    }

    /// The prompt that the chat template makes of a conversation, with the tokens of its images.
    pub(crate) async fn render(
        &self,
        mut conversation: Conversation,
        grammar: Option<&Grammar>,
    ) -> Result<String, Error> {
        conversation.answer_format = validation::answer_format(grammar);
        let rendered = self.0.validator.render(conversation).await;
        rendered.map_err(|error| error.renamed(&vec![("input", "messages")]))
    }

    /// Runs `work`, which tokenizes `text`, where that will not hold up other requests.
    pub(crate) async fn tokenizing<T: Send + 'static>(
        &self,
        text: String,
        work: impl FnOnce(&Model, String) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let size = text.len();
        if size > MAX_TOKENIZE_BYTES {
            let message =
                format!("the text has {size} bytes, and the limit is {MAX_TOKENIZE_BYTES}");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        self.0.validator.with_text(text, work).await
    }

    pub(crate) async fn detokenize(&self, ids: Vec<TokenId>) -> Result<String, Error> {
        self.0.validator.decode(ids).await
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let kind = match refusal {
            Refusal::Overloaded => ErrorKind::Overloaded,
            Refusal::Draining => ErrorKind::Unavailable,
            Refusal::TooLarge { .. } => ErrorKind::Invalid,
        };
        Self::new(kind, refusal.to_string())
    }
}
