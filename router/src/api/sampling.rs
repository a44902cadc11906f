//! The request fields that every API has: the sampling options, and those that go with them.

use std::collections::BTreeMap;

use serde::Deserialize;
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
            /// Nothing but the length limit ends the answer before it has so many tokens.
            min_tokens: Option<crate::api::body::Count>,
            /// Tokens that end the answer as EOS does.
            stop_token_ids: Option<Vec<u32>>,
            ignore_eos: Option<bool>,
            /// Cached prefixes are shared only among requests with the same salt.
            cache_salt: Option<String>,
        }

        impl $name {
            fn take_sampling(&mut self) -> Result<crate::Options, crate::Error> {
                Ok(crate::Options {
                    sampling: tgi_trtllm_bridge::SamplingOptions {
                        do_sample: false,
                        temperature: self.temperature,
                        top_k: self.top_k,
                        $($parameter: self.$parameter,)*
                        seed: self.seed.and_then(|seed| seed.get()),
                    },
                    logit_bias: self.logit_bias.take().unwrap_or_default().by_id()?,
                    min_tokens: self.min_tokens.map(|count| count.get()),
                    stop_token_ids: self.stop_token_ids.take().unwrap_or_default(),
                    ignore_eos: self.ignore_eos == Some(true),
                    cache_salt: self.cache_salt.take(),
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

/// Token ids, as strings, to numbers from -100 to 100 that are added to their logits.
#[derive(Default, Deserialize, ToSchema)]
pub(super) struct LogitBias(BTreeMap<String, f32>);

impl LogitBias {
    pub(super) fn by_id(self) -> Result<BTreeMap<TokenId, f32>, Error> {
        let wrong = |_| Error::invalid("logit_bias", "must have token ids for its keys");
        let entry = |(id, bias): (String, f32)| Ok((id.parse().map_err(wrong)?, bias));
        self.0.into_iter().map(entry).collect()
    }
}
