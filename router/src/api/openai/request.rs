//! The fields that chat and completion requests share.

use serde_json::Value;

use crate::Error;

/// Declares a request with the shared fields after its own, and `shared_options` to read them.
macro_rules! request {
    ($(#[$attribute:meta])* $visibility:vis struct $name:ident { $($own:tt)* }) => {
        use $crate::api::openai::envelope::StreamOptions;
        use $crate::api::openai::extensions::{StructuredOutputs, constraint};
        use $crate::api::openai::request::{refuse_if_set, truncation};
        use $crate::api::structured::Format;
        use $crate::api::{Count, Strings};

        $crate::api::sampling::sampling_request! {
            $(#[$attribute])*
            $visibility struct $name {
                $($own)*
                /// Any name, or none: the server has one model.
                #[serde(rename = "model")]
                _model: Option<String>,
                /// By default, and at most, the room left in the context.
                max_tokens: Option<Count>,
                n: Option<Count>,
                /// Samples so many answers and gives the `n` likeliest. Not in streams.
                best_of: Option<Count>,
                /// The text ends before the first of these to appear.
                stop: Option<Strings>,
                include_stop_str_in_output: Option<bool>,
                /// True by default.
                skip_special_tokens: Option<bool>,
                /// By default true for completions and false for chat.
                add_special_tokens: Option<bool>,
                /// Keeps only the last so many tokens of the prompt; -1 for as many as fit.
                truncate_prompt_tokens: Option<i64>,
                /// Adds `token_ids` and `prompt_token_ids` to each choice.
                pub(super) return_token_ids: Option<bool>,
                pub(super) stream: Option<bool>,
                pub(super) stream_options: Option<StreamOptions>,
                response_format: Option<Format>,
                structured_outputs: Option<StructuredOutputs>,
                guided_json: Option<serde_json::Value>,
                guided_regex: Option<String>,
                guided_choice: Option<Vec<String>>,
                /// Refused.
                guided_grammar: Option<serde_json::Value>,
                /// Refused if true.
                use_beam_search: Option<bool>,
                /// Refused unless 1.
                length_penalty: Option<f32>,
                /// Refused unless empty.
                bad_words: Option<serde_json::Value>,
                /// Refused unless empty.
                allowed_token_ids: Option<serde_json::Value>,
                /// Refused; use `echo` and `logprobs` on `/v1/completions`.
                prompt_logprobs: Option<serde_json::Value>,
                /// Refused.
                lora_request: Option<serde_json::Value>,
            }
        }

        impl $name {
            /// Also gives the name of the field that holds the grammar.
            fn shared_options(&mut self) -> Result<($crate::Options, &'static str), $crate::Error> {
                let length_penalty = self.length_penalty.filter(|&penalty| penalty != 1.0);
                refuse_if_set([
                    ("use_beam_search", self.use_beam_search.map(Into::into)),
                    ("length_penalty", length_penalty.map(Into::into)),
                    ("bad_words", self.bad_words.take()),
                    ("allowed_token_ids", self.allowed_token_ids.take()),
                    ("prompt_logprobs", self.prompt_logprobs.take()),
                    ("lora_request", self.lora_request.take()),
                ])?;
                let guided = StructuredOutputs {
                    json: self.guided_json.take(),
                    regex: self.guided_regex.take(),
                    choice: self.guided_choice.take(),
                    grammar: self.guided_grammar.take(),
                    ..Default::default()
                };
                let (format, outputs) = (self.response_format.take(), self.structured_outputs.take());
                let (grammar, grammar_field) = constraint(format, outputs, guided)?.unzip();
                let options = $crate::Options {
                    max_new_tokens: self.max_tokens.map(Count::get),
                    grammar,
                    stop: Strings::list(self.stop.take()),
                    keep_stop: self.include_stop_str_in_output == Some(true),
                    keep_special_tokens: self.skip_special_tokens == Some(false),
                    n: self.n.map(Count::get),
                    best_of: self.best_of.map(Count::get),
                    truncate: self.truncate_prompt_tokens.map(truncation),
                    add_special_tokens: self.add_special_tokens,
                    ..self.take_sampling()?
                };
                Ok((options, grammar_field.unwrap_or("response_format")))
            }
        }
    };
}

pub(super) use request;

/// Validation cuts a large count to the context, and refuses 0.
pub(super) fn truncation(count: i64) -> u32 {
    match count {
        ..-1 => 0,
        _ => u32::try_from(count).unwrap_or(u32::MAX),
    }
}

/// Refuses options that this server lacks, unless their value asks for nothing.
pub(super) fn refuse_if_set<const N: usize>(
    fields: [(&'static str, Option<Value>); N],
) -> Result<(), Error> {
    let is_set = |value: &Value| match value {
        Value::Null | Value::Bool(false) => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        _ => true,
    };
    let mut fields = fields.into_iter();
    match fields.find(|(_, value)| value.as_ref().is_some_and(is_set)) {
        Some((name, _)) => Err(Error::unsupported(name)),
        None => Ok(()),
    }
}
