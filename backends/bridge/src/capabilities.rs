//! What a backend declares that it can do.

use std::collections::BTreeSet;

use serde::{Deserialize, Deserializer, de};

use crate::PARAMETERS;

/// The capabilities that no row of [`PARAMETERS`] has to name.
const OTHER_NAMES: [&str; 11] = [
    // Sampling, as opposed to greedy decoding alone.
    "sampling",
    "seed",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "min_new_tokens",
    "logprobs",
    "prompt_logprobs",
    "adapter",
    "priority",
    "images",
];

/// The default is plain greedy decoding, so no backend claims an option that is added later.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Capabilities {
    /// Some of [`Self::names`]. Validation refuses an option that needs any other.
    #[serde(deserialize_with = "known_names")]
    pub options: BTreeSet<String>,
    /// The largest `top_k` that is applied exactly; `None` for any.
    pub max_top_k: Option<u32>,
    /// The most alternatives that can be reported for each token.
    pub max_top_n: u32,
    /// Which of its ways to run a model the backend took, if it has several.
    pub model_implementation: Option<String>,
    /// The longest prompt whose log probabilities can be reported; `None` for any.
    pub max_scored_tokens: Option<u32>,
    /// Whether it applies `typical_p` only to a request that has no grammar.
    #[serde(default)]
    pub grammar_excludes_typical_p: bool,
}

impl Capabilities {
    /// Every name that a backend may list.
    pub fn names() -> BTreeSet<&'static str> {
        let rows = PARAMETERS.iter().map(|row| row.capability);
        rows.chain(OTHER_NAMES).collect()
    }

    /// For a backend with no model, whose answer no option could change.
    pub fn all() -> Self {
        Self {
            options: Self::names().into_iter().map(Into::into).collect(),
            max_top_n: 20,
            ..Self::default()
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.options.contains(name)
    }
}

/// A misspelt name would otherwise turn its option off in silence.
fn known_names<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeSet<String>, D::Error> {
    let listed = BTreeSet::<String>::deserialize(deserializer)?;
    let known = Capabilities::names();
    match listed.iter().find(|name| !known.contains(name.as_str())) {
        Some(name) => Err(de::Error::custom(format!(
            "{name:?} is not a capability. The choices: {known:?}"
        ))),
        None => Ok(listed),
    }
}
