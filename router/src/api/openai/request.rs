//! The fields that chat and completion requests share.

/// Declares a request with the shared fields after its own, and `shared_options` to read them.
macro_rules! request {
    ($(#[$attribute:meta])* $visibility:vis struct $name:ident { $($own:tt)* }) => {
        use $crate::api::openai::envelope::StreamOptions;
        use $crate::api::openai::extensions::{StructuredOutputs, constraint};
        use $crate::api::openai::report::Report;
        use $crate::api::openai::request::truncation;
        use $crate::api::sampling::refuse_if_asked;
        use $crate::api::structured::Format;
        use $crate::api::{Count, Strings};

        $crate::api::sampling::sampling_request! {
            $(#[$attribute])*
            $visibility struct $name {
                $($own)*
                /// The model, or one of its adapters. A server without adapters takes any name.
                model: Option<String>,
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
                /// Keeps only so many tokens of the prompt; -1 for all that fit with `max_tokens`.
                truncate_prompt_tokens: Option<i64>,
                /// The side to cut: by default the left. Naming it spares BOS and its like.
                truncation_side: Option<$crate::Side>,
                /// Scores the prompt, with so many likeliest tokens at each position. Not in streams.
                prompt_logprobs: Option<Count>,
                /// Writes the tokens in `logprobs` as `token_id:5`.
                return_tokens_as_token_ids: Option<bool>,
                /// Adds `token_ids` and `prompt_token_ids` to each choice.
                return_token_ids: Option<bool>,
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
                /// Refused; name the adapter in `model`.
                lora_request: Option<serde_json::Value>,
            }
        }

        impl $name {
            fn shared_report(&self, logprobs: Option<u32>) -> Report {
                Report {
                    logprobs,
                    prompt_logprobs: self.prompt_logprobs.map(Count::get),
                    token_ids: self.return_token_ids == Some(true),
                    names_by_id: self.return_tokens_as_token_ids == Some(true),
                }
            }

            /// Also gives the name of the field that holds the grammar.
            fn shared_options(&mut self) -> Result<($crate::Options, &'static str), $crate::Error> {
                let penalizes_length = self.length_penalty.map(|penalty| penalty != 1.0);
                refuse_if_asked(&[
                    ("use_beam_search", &self.use_beam_search.map(Into::into)),
                    ("length_penalty", &penalizes_length.map(Into::into)),
                    ("lora_request", &self.lora_request),
                ])?;
                if self.prompt_logprobs.is_some() && self.stream == Some(true) {
                    return Err($crate::Error::invalid("prompt_logprobs", "cannot be streamed"));
                }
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
                    model: self.model.take(),
                    max_new_tokens: self.max_tokens.map(Count::get),
                    grammar,
                    stop: Strings::list(self.stop.take()),
                    keep_stop: self.include_stop_str_in_output == Some(true),
                    keep_special_tokens: self.skip_special_tokens == Some(false),
                    n: self.n.map(Count::get),
                    best_of: self.best_of.map(Count::get),
                    truncate: self.truncate_prompt_tokens.map(truncation),
                    truncation_side: self.truncation_side,
                    prompt_logprobs: self.prompt_logprobs.is_some(),
                    top_n: self.prompt_logprobs.map_or(0, Count::get),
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
