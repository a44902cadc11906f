//! The part of a model that lives in the router: its tokenizer and chat templates.

use std::mem::take;

use tgi_trtllm_bridge::{PARAMETERS, SamplingOptions};
use tgi_trtllm_chat::ChatTemplates;

use crate::config::TEMPERATURES;
use crate::fetch::Fetcher;
use crate::{Config, Error, Tokenizer};

pub struct Model {
    pub(crate) config: Config,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) templates: ChatTemplates,
    pub(crate) fetcher: Fetcher,
}

impl Model {
    pub fn load(mut config: Config) -> Result<Self, Error> {
        let templates = take(&mut config.chat_templates);
        let templates = ChatTemplates::new(templates, take(&mut config.special_tokens))?;
        match templates.summary() {
            Some(summary) => tracing::info!("Chat template loaded; {summary}"),
            None => tracing::info!("The model has no chat template, so chats will be refused"),
        }
        warn_of_unusable(&config.sampling_defaults);
        Ok(Self {
            tokenizer: Tokenizer::from_json(&take(&mut config.tokenizer_json))?,
            templates,
            fetcher: Fetcher::new(config.images.allowed_media_domains.as_deref())?,
            config,
        })
    }

    /// The name that answers carry.
    pub fn name(&self) -> &str {
        let served = self.config.served_model_name.as_ref();
        served.unwrap_or(&self.config.model_id)
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }
}

/// Validation passes over these, since no client asked for them.
fn warn_of_unusable(defaults: &SamplingOptions) {
    let parameters = PARAMETERS.iter();
    let parameters = parameters.map(|row| (row.name, (row.get)(defaults), &row.range));
    let temperature = ("temperature", defaults.temperature, &TEMPERATURES);
    for (name, value, range) in parameters.chain([temperature]) {
        if let Some(value) = value.filter(|value| !range.contains(value)) {
            tracing::warn!(
                "generation_config.json has {name} = {value}, which is ignored: it must be from \
                 {:?} to {:?}",
                range.start(),
                range.end()
            );
        }
    }
}
