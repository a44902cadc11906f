//! TGI's request, and the prompt it stands for.

use serde::Deserialize;
use utoipa::ToSchema;

use crate::api::structured::Format;
use crate::api::{Count, Seed, Strings};
use crate::{Error, Input, Logprobs, Options, Prompt, SamplingOptions};

const FIELD_NAMES: [(&str, &str); 3] = [
    ("input", "inputs"),
    ("top_n", "top_n_tokens"),
    ("prompt_logprobs", "decoder_input_details"),
];

#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"inputs": "My name is Olivier and I", "parameters": {"max_new_tokens": 20}})))]
pub(in crate::api) struct GenerateRequest {
    inputs: String,
    parameters: Option<Parameters>,
    /// Read by `/` and `/invocations` only.
    pub(super) stream: Option<bool>,
}

/// Decoding is greedy unless `do_sample` is true, `temperature` is neither 0 nor 1, or one of
/// `top_k`, `top_p`, `min_p` and `typical_p` narrows the choice.
#[derive(Default, Deserialize, ToSchema)]
struct Parameters {
    /// By default, and at most, the room left in the context.
    max_new_tokens: Option<Count>,
    min_new_tokens: Option<Count>,
    do_sample: Option<bool>,
    /// 0 is greedy.
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    typical_p: Option<f32>,
    repetition_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    seed: Option<Seed>,
    /// The text ends with the first of these to appear.
    stop: Option<Strings>,
    ignore_eos: Option<bool>,
    /// Keeps only the last so many tokens of the prompt.
    truncate: Option<Count>,
    /// Puts the prompt before the answer. The default is true on `/` and `/invocations`.
    return_full_text: Option<bool>,
    details: Option<bool>,
    /// Adds the prompt's tokens and log probabilities to `details`. Not in streams.
    decoder_input_details: Option<bool>,
    /// Samples so many answers and gives the one of highest mean log probability. Not in streams.
    best_of: Option<Count>,
    top_n_tokens: Option<Count>,
    grammar: Option<Format>,
    /// Refused if true.
    watermark: Option<bool>,
    /// Refused if set.
    adapter_id: Option<String>,
}

/// Each sample repeats the prompt as it was sent, which under `truncate` no context bounds.
const MAX_ECHOED_BYTES: usize = 64 << 20;

/// What the response holds, apart from the answer.
pub(super) struct Layout {
    /// The prompt, if the text is to start with it.
    pub(super) prefix: String,
    pub(super) details: bool,
    pub(super) characters: usize,
}

impl GenerateRequest {
    pub(super) fn into_prompt(
        self,
        streamed: bool,
        full_text_by_default: bool,
    ) -> Result<(Prompt, Layout), Error> {
        let parameters = self.parameters.unwrap_or_default();
        if self.inputs.is_empty() {
            return Err(Error::invalid("inputs", "cannot be empty"));
        }
        parameters.check(streamed)?;
        let prompt_logprobs = parameters.decoder_input_details == Some(true);
        let full_text = parameters.return_full_text.unwrap_or(full_text_by_default);
        let copies = parameters.best_of.map_or(1, Count::get) as usize;
        let echoed = self.inputs.len().saturating_mul(copies);
        if full_text && copies > 1 && echoed > MAX_ECHOED_BYTES {
            let problem = format!(
                "repeats {echoed} bytes over all of `best_of`, and the limit is {MAX_ECHOED_BYTES}"
            );
            return Err(Error::invalid("return_full_text", problem));
        }
        let layout = Layout {
            prefix: if full_text { &self.inputs } else { "" }.into(),
            details: parameters.details == Some(true) || prompt_logprobs,
            characters: self.inputs.chars().count(),
        };
        let grammar = |format: Format| format.grammar("grammar").transpose();
        let options = Options {
            max_new_tokens: parameters.max_new_tokens.map(Count::get),
            min_new_tokens: parameters.min_new_tokens.map(Count::get),
            sampling: parameters.sampling(),
            grammar: parameters.grammar.and_then(grammar).transpose()?,
            stop: Strings::list(parameters.stop),
            keep_stop: true,
            ignore_eos: parameters.ignore_eos == Some(true),
            best_of: parameters.best_of.map(Count::get),
            logprobs: match streamed || layout.details {
                true => Logprobs::IfAvailable,
                false => Logprobs::Off,
            },
            top_n: parameters.top_n_tokens.map_or(0, Count::get),
            prompt_logprobs,
            truncate: parameters.truncate.map(Count::get),
            ..Options::default()
        };
        let prompt = Prompt {
            input: Input::text(self.inputs),
            options,
            field_names: FIELD_NAMES.into(),
        };
        Ok((prompt, layout))
    }
}

impl Parameters {
    fn check(&self, streamed: bool) -> Result<(), Error> {
        if self.max_new_tokens.is_some_and(|count| count.get() == 0) {
            return Err(Error::invalid("max_new_tokens", "must be at least 1"));
        }
        if streamed && self.decoder_input_details == Some(true) {
            let problem = "cannot be streamed; use /generate";
            return Err(Error::invalid("decoder_input_details", problem));
        }
        if self.watermark == Some(true) {
            return Err(Error::unsupported("watermark"));
        }
        if self.adapter_id.as_ref().is_some_and(|id| !id.is_empty()) {
            return Err(Error::unsupported("adapter_id"));
        }
        Ok(())
    }

    fn sampling(&self) -> SamplingOptions {
        let is_on = |value: Option<f32>, off| value.is_some_and(|value| value != off);
        let do_sample = self.do_sample == Some(true);
        let samples = do_sample
            || is_on(self.temperature, 1.0)
            || self.top_k.is_some_and(|count| count > 0)
            || is_on(self.top_p, 1.0)
            || is_on(self.min_p, 0.0)
            || is_on(self.typical_p, 1.0)
            // TGI takes any temperature as the sampling that `best_of` needs.
            || self.temperature.is_some() && self.best_of.is_some_and(|count| count.get() > 1);
        SamplingOptions {
            do_sample,
            temperature: if samples { self.temperature } else { Some(0.0) },
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            typical_p: self.typical_p,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            seed: self.seed.and_then(Seed::get),
        }
    }
}
