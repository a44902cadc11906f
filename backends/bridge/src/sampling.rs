//! The sampling parameters, each declared once.
//!
//! A row of [`sampling_parameters!`] becomes a field of [`Sampling`] and [`SamplingOptions`], a
//! field of every HTTP API's request, its validation and its capability in `/info`.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// Calls the macro `$callback` with `{ $arguments }`, followed by the table.
///
/// `temperature`, `top_k` and `seed` are not rows, because each has rules of its own.
#[macro_export]
macro_rules! sampling_parameters {
    ($callback:path { $($arguments:tt)* }) => {
        $callback! {
            { $($arguments)* }

            /// Keeps the likeliest tokens that hold this much probability. 1 is off, 0 is greedy.
            top_p: f32 {
                kind: Filter, range: 0.0..=1.0, off: 1.0,
                capability: "sampling", model_default: true
            }
            /// Drops tokens less likely than this share of the likeliest. 0 is off.
            min_p: f32 {
                kind: Filter, range: 0.0..=1.0, off: 0.0,
                capability: "min_p", model_default: true
            }
            /// Keeps the most typical tokens that hold this much probability. 1 is off.
            typical_p: f32 {
                kind: Filter, range: 0.001..=1.0, off: 1.0,
                capability: "typical_p", model_default: true
            }
            /// Counts prompt and generated tokens, as transformers does. 1 is off.
            repetition_penalty: f32 {
                kind: Penalty, range: 0.001..=1000.0, off: 1.0,
                capability: "penalties", model_default: true
            }
            /// Counts generated tokens only, as OpenAI does. 0 is off.
            frequency_penalty: f32 {
                kind: Penalty, range: -2.0..=2.0, off: 0.0,
                capability: "penalties", model_default: false
            }
            /// Counts generated tokens only, as OpenAI does. 0 is off.
            presence_penalty: f32 {
                kind: Penalty, range: -2.0..=2.0, off: 0.0,
                capability: "penalties", model_default: false
            }
        }
    };
}

/// A row of the table. A whole number is checked as an `f32`, so its range must end below 2^24.
pub struct Parameter {
    pub name: &'static str,
    pub kind: ParameterKind,
    pub range: RangeInclusive<f32>,
    /// The value at which it does nothing, which every backend honours.
    pub off: f32,
    /// What a backend must list in its [`crate::Capabilities`] to get any other value.
    pub capability: &'static str,
    /// Whether a request that samples takes it from `generation_config.json` when it is unset.
    pub model_default: bool,
    pub get: fn(&SamplingOptions) -> Option<f32>,
    pub set: fn(&mut Sampling, f32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParameterKind {
    /// Narrows the tokens to sample from. Setting one asks for sampling, and it is off whenever
    /// decoding is greedy.
    Filter,
    /// Changes the logits, so it applies to greedy decoding too.
    Penalty,
}

macro_rules! declare {
    ({} $($(#[$doc:meta])* $name:ident: $type:ident {
        kind: $kind:ident, range: $range:expr, off: $off:literal,
        capability: $capability:literal, model_default: $model_default:literal
    })*) => {
        pub const PARAMETERS: &[Parameter] = &[$(Parameter {
            name: stringify!($name),
            kind: ParameterKind::$kind,
            range: $range,
            off: $off,
            capability: $capability,
            model_default: $model_default,
            get: |options| options.$name.map(|value| value as f32),
            set: |sampling, value| sampling.$name = value as $type,
        }),*];

        /// Resolved options, applied in transformers' order: bias and penalties, temperature,
        /// top-k, then the other filters. The default is greedy with everything off.
        #[derive(Clone, Copy, Debug, PartialEq, Serialize)]
        pub struct Sampling {
            /// 0 is greedy, and then every filter is off. No other request has a `top_p` of 0.
            pub temperature: f32,
            /// 0 is off.
            pub top_k: u32,
            $($(#[$doc])* pub $name: $type,)*
            /// The client's, or a fresh random one.
            pub seed: u64,
        }

        impl Default for Sampling {
            fn default() -> Self {
                Self { temperature: 0.0, top_k: 0, $($name: $off as $type,)* seed: 0 }
            }
        }

        /// The options as a request or `generation_config.json` gives them, before any check.
        #[derive(Clone, Copy, Debug, Default, Deserialize)]
        #[serde(default)]
        pub struct SamplingOptions {
            /// Asks for sampling outright. A request that asks in no way is served greedily by a
            /// backend that cannot sample.
            #[serde(skip)]
            pub do_sample: bool,
            pub temperature: Option<f32>,
            /// 0 and -1 are off.
            pub top_k: Option<i64>,
            $($(#[$doc])* pub $name: Option<$type>,)*
            #[serde(skip)]
            pub seed: Option<u64>,
        }
    };
}

sampling_parameters!(declare {});

impl Sampling {
    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }
}

impl SamplingOptions {
    /// The name of the first filter that is set to narrow the choice of tokens.
    pub fn active_filter(&self) -> Option<&'static str> {
        if self.top_k.is_some_and(|count| count > 0) {
            return Some("top_k");
        }
        let narrows = |filter: &&Parameter| {
            let is_on = |value| value != filter.off && filter.range.contains(&value);
            filter.kind == ParameterKind::Filter && (filter.get)(self).is_some_and(is_on)
        };
        PARAMETERS.iter().find(narrows).map(|filter| filter.name)
    }

    /// The keys of `generation_config.json` that are read.
    pub fn model_default_names() -> impl Iterator<Item = &'static str> {
        let rows = PARAMETERS.iter().filter(|row| row.model_default);
        let names = ["temperature", "top_k"].into_iter();
        names.chain(rows.map(|row| row.name))
    }
}
