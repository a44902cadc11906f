//! TGI's request, and the prompt it stands for.

use serde::Deserialize;
use utoipa::ToSchema;

use crate::api::sampling::sampling_request;
use crate::api::structured::{Format, TGI_FIELD};
use crate::api::{Count, Strings};
use crate::{Error, Input, Logprobs, Options, Prompt};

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

sampling_request! {
    /// Decoding is greedy unless `do_sample` is true, `temperature` is neither 0 nor 1, or a
    /// filter such as `top_k` or `top_p` narrows the choice.
    #[derive(Default)]
    struct Parameters {
        /// By default, and at most, the room left in the context.
        max_new_tokens: Option<Count>,
        /// TGI's name for `min_tokens`, over which it wins.
        min_new_tokens: Option<Count>,
        do_sample: Option<bool>,
        /// The text ends with the first of these to appear.
        stop: Option<Strings>,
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
    }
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
        let mut parameters = self.parameters.unwrap_or_default();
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
        let mut field_names = Vec::from(FIELD_NAMES);
        if parameters.min_new_tokens.is_some() {
            field_names.push(("min_tokens", "min_new_tokens"));
        }
        let sampling = parameters.take_options()?;
        let grammar = |format: Format| format.grammar(TGI_FIELD).transpose();
        let options = Options {
            max_new_tokens: parameters.max_new_tokens.map(Count::get),
            grammar: parameters.grammar.and_then(grammar).transpose()?,
            stop: Strings::list(parameters.stop),
            keep_stop: true,
            best_of: parameters.best_of.map(Count::get),
            logprobs: match streamed || layout.details {
                true => Logprobs::IfAvailable,
                false => Logprobs::Off,
            },
            top_n: parameters.top_n_tokens.map_or(0, Count::get),
            prompt_logprobs,
            truncate: parameters.truncate.map(Count::get),
            ..sampling
        };
        let prompt = Prompt {
            input: Input::Markdown(self.inputs),
            options,
            field_names,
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
        Ok(())
    }

    /// TGI is greedy unless the request asks for sampling.
    fn take_options(&mut self) -> Result<Options, Error> {
        let mut options = self.take_sampling()?;
        options.min_tokens = self.min_new_tokens.map(Count::get).or(options.min_tokens);
        let sampling = &mut options.sampling;
        sampling.do_sample = self.do_sample == Some(true);
        let samples = sampling.do_sample
            || self.temperature.is_some_and(|value| value != 1.0)
            || sampling.active_filter().is_some()
            // TGI takes any temperature as the sampling that `best_of` needs.
            || self.temperature.is_some() && self.best_of.is_some_and(|count| count.get() > 1);
        if !samples {
            sampling.temperature = Some(0.0);
        }
        Ok(options)
    }
}
