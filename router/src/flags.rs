//! Declares a struct whose fields are flags of `tgi-trtllm serve`.
//!
//! Python builds each flag, its variable, its check and its row in `docs/options.md` from `flags()`.

use std::time::Duration;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

/// A field's doc comment is its help, and `#[flag(...)]` holds arguments of Python's `Flag`.
macro_rules! flags {
    (
        $(#[$attribute:meta])*
        pub struct $name:ident {$(
            $(#[doc = $help:literal])+
            #[flag($($key:ident = $value:expr),+ $(,)?)]
            pub $field:ident: $type:ty = $default:expr,
        )+}
    ) => {
        $(#[$attribute])*
        #[derive(serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {$(
            $(#[doc = $help])+
            #[serde(deserialize_with = "crate::flags::FlagValue::read")]
            pub $field: $type,
        )+}

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)+ }
            }
        }

        impl $name {
            /// One JSON object for each field.
            pub fn flags() -> Vec<serde_json::Value> {
                use $crate::flags::FlagValue;
                let defaults = Self::default();
                vec![$(serde_json::json!({
                    "name": stringify!($field),
                    "help": concat!($($help),+).trim(),
                    "type": <$type>::PYTHON_TYPE,
                    "default": defaults.$field.to_json(),
                    $(stringify!($key): $value,)+
                }),)+]
            }
        }
    };
}
pub(crate) use flags;

/// A type that a flag can have.
pub(crate) trait FlagValue: Serialize + DeserializeOwned {
    const PYTHON_TYPE: &str;

    fn to_json(&self) -> Value {
        json!(self)
    }

    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::deserialize(deserializer)
    }
}

macro_rules! plain_values {
    ($($python:literal: $($type:ty),+;)+) => {$($(
        impl FlagValue for $type {
            const PYTHON_TYPE: &str = $python;
        }
    )+)+};
}

plain_values! {
    "bool": bool;
    "int": u16, u32, usize, Option<u16>, Option<u32>;
    "float": f64;
    "str": String, Option<String>;
    "list": Vec<String>;
}

/// In seconds.
impl FlagValue for Duration {
    const PYTHON_TYPE: &str = "float";

    fn to_json(&self) -> Value {
        json!(self.as_secs_f64())
    }

    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // A longer time is as good as for ever, and would overflow a deadline.
        const YEAR: f64 = 365.0 * 86_400.0;
        let seconds = f64::deserialize(deserializer)?;
        Self::try_from_secs_f64(seconds.min(YEAR))
            .map_err(|_| D::Error::custom("a timeout must be 0 or more seconds"))
    }
}
