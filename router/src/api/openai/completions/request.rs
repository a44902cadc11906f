//! A completion request, and the prompt it stands for.

use std::fmt;

use serde::de::{self, SeqAccess};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use utoipa::ToSchema;

use super::choice::Layout;
use super::echo::Echo;
use crate::api::openai::request::request;
use crate::{Error, Input, Logprobs, Prompt, RawPrompt};

request! {
    #[schema(examples(json!({"prompt": "My name is Olivier and I", "max_tokens": 20})))]
    pub(in crate::api) struct CompletionRequest {
        #[schema(value_type = PromptForms)]
        prompt: Prompts,
        /// Adds each token's log probability, and those of so many likeliest tokens.
        logprobs: Option<Count>,
        /// Puts the prompt before the answer, in `logprobs` too. Allows `max_tokens: 0`.
        echo: Option<bool>,
        /// Refused.
        suffix: Option<Value>,
    }
}

#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it describes `Prompts` in the OpenAPI document")]
enum PromptForms {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

/// Read in one pass: trying each form in turn would first copy every id into a tree.
struct Prompts(Vec<RawPrompt>);

impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PromptsVisitor)
    }
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a string, a token id or a list of token ids"
)]
enum Item {
    Id(u32),
    Text(String),
    Tokens(Vec<u32>),
}

struct PromptsVisitor;

impl<'de> de::Visitor<'de> for PromptsVisitor {
    type Value = Prompts;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string, a list of token ids, or a list of either")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Prompts, E> {
        Ok(Prompts(vec![RawPrompt::Text(text.into())]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Prompts, A::Error> {
        let (mut ids, mut prompts) = (Vec::new(), Vec::new());
        while let Some(item) = items.next_element()? {
            match item {
                Item::Id(id) => ids.push(id),
                Item::Text(text) => prompts.push(RawPrompt::Text(text)),
                Item::Tokens(ids) => prompts.push(RawPrompt::Tokens(ids)),
            }
        }
        match (ids.is_empty(), prompts.is_empty()) {
            (true, _) => Ok(Prompts(prompts)),
            (false, true) => Ok(Prompts(vec![RawPrompt::Tokens(ids)])),
            (false, false) => Err(de::Error::custom("token ids are mixed with prompts")),
        }
    }
}

impl CompletionRequest {
    pub(super) fn characters(&self) -> usize {
        let count = |prompt: &RawPrompt| match prompt {
            RawPrompt::Text(text) => text.chars().count(),
            RawPrompt::Tokens(_) => 0,
        };
        self.prompt.0.iter().map(count).sum()
    }

    pub(super) fn take_prompt(&mut self) -> Result<(Prompt, Layout), Error> {
        refuse_if_asked(&[("suffix", &self.suffix)])?;
        let (mut options, grammar_field) = self.shared_options()?;
        let echo = self.echo == Some(true);
        if options.max_new_tokens == Some(0) && !echo {
            let problem = "must be at least 1, unless `echo` is true";
            return Err(Error::invalid("max_tokens", problem));
        }
        if let Some(count) = self.logprobs {
            options.logprobs = Logprobs::Required;
            options.top_n = options.top_n.max(count.get());
            options.prompt_logprobs |= echo;
        }
        let report = self.shared_report(self.logprobs.map(Count::get));
        let scoring_field = report.prompt_logprobs.map_or("echo", |_| "prompt_logprobs");

        let prompts = std::mem::take(&mut self.prompt.0);
        let echo_of = |prompt| Echo::of(prompt, &options);
        let layout = Layout {
            echo: echo.then(|| prompts.iter().map(echo_of).collect()),
            choices_per_prompt: options.n.unwrap_or(1) as usize,
            report,
        };
        let prompt = Prompt {
            input: Input::Prompts(prompts),
            options,
            field_names: vec![
                ("input", "prompt"),
                ("grammar", grammar_field),
                ("top_n", report.top_n_field("logprobs")),
                ("prompt_logprobs", scoring_field),
                ("truncate", "truncate_prompt_tokens"),
            ],
        };
        Ok((prompt, layout))
    }
}
