//! The request fields that every API has: the sampling options, and those that go with them.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use tgi_trtllm_bridge::TokenId;
use utoipa::ToSchema;

use crate::Error;

/// Declares a request with the sampling fields after its own, and `take_sampling` to read them.
/// `#[serde(flatten)]` would buffer every unknown field and lose the field's name from errors.
macro_rules! sampling_request {
    (
        { $(#[$attribute:meta])* $visibility:vis struct $name:ident { $($own:tt)* } }
        $($(#[$doc:meta])* $parameter:ident: $type:ident $rules:tt)*
    ) => {
        #[derive(serde::Deserialize, utoipa::ToSchema)]
        $(#[$attribute])*
        $visibility struct $name {
            $($own)*
            /// 0 is greedy.
            temperature: Option<f32>,
            /// 0 and -1 are off.
            top_k: Option<i64>,
            $($(#[$doc])* $parameter: Option<$type>,)*
            seed: Option<crate::api::body::Seed>,
            logit_bias: Option<crate::api::sampling::LogitBias>,
            /// No other token is sampled, so without an EOS among them only a limit ends the answer.
            allowed_token_ids: Option<Vec<u32>>,
            /// Words that the answer may not hold, as the tokenizer spells them.
            bad_words: Option<crate::api::Strings>,
            /// In a chat, reasoning is closed after so many tokens. -1 is no limit.
            thinking_token_budget: Option<i64>,
            /// False leaves a chat's reasoning out of the answer.
            include_reasoning: Option<bool>,
            /// Nothing but the length limit ends the answer before it has so many tokens.
            min_tokens: Option<crate::api::body::Count>,
            /// Tokens that end the answer as EOS does.
            stop_token_ids: Option<Vec<u32>>,
            ignore_eos: Option<bool>,
            /// Cached prefixes are shared only among requests with the same salt.
            cache_salt: Option<String>,
            /// The name of a LoRA adapter.
            adapter_id: Option<String>,
            priority: Option<crate::api::body::Priority>,
            // vLLM's options that this server lacks.
            #[schema(ignore)]
            logits_processors: Option<serde_json::Value>,
            #[schema(ignore)]
            logprob_token_ids: Option<serde_json::Value>,
            #[schema(ignore)]
            prompt_embeds: Option<serde_json::Value>,
            #[schema(ignore)]
            repetition_detection: Option<serde_json::Value>,
            #[schema(ignore)]
            watermarking: Option<serde_json::Value>,
            #[schema(ignore)]
            vllm_xargs: Option<serde_json::Value>,
            #[schema(ignore)]
            kv_transfer_params: Option<serde_json::Value>,
            #[schema(ignore)]
            ec_transfer_params: Option<serde_json::Value>,
            #[schema(ignore)]
            mm_processor_kwargs: Option<serde_json::Value>,
            #[schema(ignore)]
            media_io_kwargs: Option<serde_json::Value>,
            #[schema(ignore)]
            return_weight_versions: Option<serde_json::Value>,
        }

        impl $name {
            fn take_sampling(&mut self) -> Result<crate::Options, crate::Error> {
                crate::api::sampling::refuse_if_asked(&[
                    ("logits_processors", &self.logits_processors),
                    ("logprob_token_ids", &self.logprob_token_ids),
                    ("prompt_embeds", &self.prompt_embeds),
                    ("repetition_detection", &self.repetition_detection),
                    ("watermarking", &self.watermarking),
                    ("vllm_xargs", &self.vllm_xargs),
                    ("kv_transfer_params", &self.kv_transfer_params),
                    ("ec_transfer_params", &self.ec_transfer_params),
                    ("mm_processor_kwargs", &self.mm_processor_kwargs),
                    ("media_io_kwargs", &self.media_io_kwargs),
                    ("return_weight_versions", &self.return_weight_versions),
                ])?;
                let budget = crate::api::sampling::reasoning_budget(self.thinking_token_budget)?;
                Ok(crate::Options {
                    sampling: tgi_trtllm_bridge::SamplingOptions {
                        do_sample: false,
                        temperature: self.temperature,
                        top_k: self.top_k,
                        $($parameter: self.$parameter,)*
                        seed: self.seed.and_then(|seed| seed.get()),
                    },
                    logit_bias: self.logit_bias.take().unwrap_or_default().by_id()?,
                    allowed_token_ids: self.allowed_token_ids.take().unwrap_or_default(),
                    bad_words: crate::api::Strings::list(self.bad_words.take()),
                    max_reasoning_tokens: budget,
                    hide_reasoning: self.include_reasoning == Some(false),
                    min_tokens: self.min_tokens.map(|count| count.get()),
                    stop_token_ids: self.stop_token_ids.take().unwrap_or_default(),
                    ignore_eos: self.ignore_eos == Some(true),
                    cache_salt: self.cache_salt.take(),
                    adapter_id: self.adapter_id.take(),
                    priority: self.priority.map_or(0, |priority| priority.0),
                    ..Default::default()
                })
            }
        }
    };
    // The rule that callers use. It fetches the table, and comes back to the rule above.
    ($($request:tt)*) => {
        tgi_trtllm_bridge::sampling_parameters! {
            crate::api::sampling::sampling_request { $($request)* }
        }
    };
}

pub(super) use sampling_request;

/// False, 0 and what is empty ask for nothing.
pub(super) fn refuse_if_asked(fields: &[(&'static str, &Option<Value>)]) -> Result<(), Error> {
    let asks = |value: &Value| match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    };
    let mut fields = fields.iter();
    match fields.find(|(_, value)| value.as_ref().is_some_and(asks)) {
        Some((name, _)) => Err(Error::unsupported(*name)),
        None => Ok(()),
    }
}

pub(super) fn reasoning_budget(tokens: Option<i64>) -> Result<Option<u32>, Error> {
    match tokens {
        None | Some(-1) => Ok(None),
        Some(tokens @ 0..) => Ok(Some(u32::try_from(tokens).unwrap_or(u32::MAX))),
        Some(tokens) => {
            let problem = format!("must be 0 or more, or -1 for no limit, not {tokens}");
            Err(Error::invalid("thinking_token_budget", problem))
        }
    }
}

/// Token ids, as strings, to numbers from -100 to 100 that are added to their logits.
#[derive(Default, Deserialize, ToSchema)]
pub(super) struct LogitBias(BTreeMap<String, f32>);

impl LogitBias {
    pub(super) fn by_id(self) -> Result<BTreeMap<TokenId, f32>, Error> {
        const MOST_SHOWN: usize = 8;
        let (mut biases, mut wrong) = (BTreeMap::new(), Vec::new());
        for (key, bias) in self.0 {
            if let Ok(id) = key.parse() {
                biases.insert(id, bias);
            } else if wrong.len() < MOST_SHOWN {
                wrong.push(format!("`{key:.40}`"));
            }
        }
        if !wrong.is_empty() {
            let problem = format!("must have token ids for its keys, not {}", wrong.join(", "));
            return Err(Error::invalid("logit_bias", problem));
        }
        Ok(biases)
    }
}
