//! A generate request, and the prompt it stands for.

use serde::Deserialize;
use serde_json::{Map, Value};
use tgi_trtllm_bridge::Grammar;
use utoipa::IntoParams;

use crate::api::sampling::sampling_request;
use crate::api::structured::{any_object, json_schema};
use crate::api::{Count, Seed, Strings};
use crate::{Error, Input, Logprobs, Options, Prompt};

const GUIDE_FIELD: &str = "guided_decoding_guide";
/// The models of TensorRT-LLM's Triton repository, which all stand for the base model.
const BASE_NAMES: [&str; 3] = ["ensemble", "tensorrt_llm", "tensorrt_llm_bls"];
/// Inputs of TensorRT-LLM's `ensemble` that this server refuses, unless they ask for nothing.
const UNSUPPORTED: [&str; 11] = [
    "decoder_text_input",
    "embedding_bias_words",
    "image_input",
    "lora_config",
    "lora_task_id",
    "lora_weights",
    "no_repeat_ngram_size",
    "prompt_embedding_table",
    "return_context_logits",
    "return_generation_logits",
    "return_perf_metrics",
];

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(crate) struct ModelPath {
    /// `ensemble`, the model, or one of its adapters. A server without adapters takes any name.
    pub(super) name: String,
    #[param(ignore)]
    pub(super) version: Option<String>,
}

impl ModelPath {
    /// What another API would have in `model`.
    pub(crate) fn model(&self) -> Option<String> {
        (!BASE_NAMES.contains(&self.name.as_str())).then(|| self.name.clone())
    }
}

sampling_request! {
    /// Each field may also be inside `parameters`, and a list of one stands for its element.
    /// Decoding is greedy unless `temperature` is neither 0 nor 1, `top_k` or `top_p` is set, or
    /// another filter narrows the choice.
    #[schema(examples(json!({"text_input": "The ferry leaves at", "max_tokens": 20})))]
    pub(super) struct TritonRequest {
        pub(super) text_input: String,
        /// Repeated in the answer.
        pub(super) id: Option<String>,
        /// By default, and at most, the room left in the context.
        max_tokens: Option<Count>,
        /// The older name of `min_tokens`.
        min_length: Option<Count>,
        /// If false, `generate_stream` sends one event with the whole answer.
        pub(super) stream: Option<bool>,
        /// The text ends before the first of these to appear.
        stop_words: Option<Strings>,
        /// A token that ends the answer as EOS does; -1 ignores EOS.
        end_id: Option<i64>,
        /// True by default.
        pub(super) exclude_input_in_output: Option<bool>,
        /// The older name of `seed`.
        random_seed: Option<Seed>,
        num_return_sequences: Option<Count>,
        /// Refused unless 1.
        beam_width: Option<Count>,
        /// They are given anyway, if the backend has them; this makes it an error if not.
        return_log_probs: Option<bool>,
        /// `json`, `json_schema` or `regex`.
        guided_decoding_guide_type: Option<String>,
        guided_decoding_guide: Option<Value>,
    }
}

impl TritonRequest {
    pub(super) fn from_fields(mut fields: Map<String, Value>) -> Result<Self, Error> {
        let parameters = match fields.remove("parameters") {
            Some(Value::Object(parameters)) => parameters,
            None | Some(Value::Null) => Map::new(),
            Some(_) => return Err(Error::invalid("parameters", "must be an object")),
        };
        // Clients write an empty string for an input that they do not use. An empty salt is kept,
        // because dropping it would put the request in the common cache.
        let is_given = |(name, value): &(String, Value)| {
            !value.is_null() && (value != "" || name == "text_input" || name == "cache_salt")
        };
        let all = parameters.into_iter().chain(fields);
        let mut fields: Map<_, _> = all
            .map(|(name, value)| (name, scalar(value)))
            .filter(is_given)
            .collect();
        // `scalar` has unwrapped a list of one id.
        for name in ["stop_token_ids", "allowed_token_ids"] {
            if let Some(id @ Value::Number(_)) = fields.get_mut(name) {
                *id = vec![id.take()].into();
            }
        }
        // TensorRT-LLM's default, which asks for nothing.
        fields.retain(|name, value| name != "priority" || *value != 0.5);
        // On TensorRT-LLM's scale 1.0 goes first, and as a whole number it would go after 0.
        if fields
            .get("priority")
            .is_some_and(|value| value.is_f64() && *value != 0.0)
        {
            let problem = "must be an integer, and lower is served sooner; TensorRT-LLM's scale \
                from 0 to 1 is not supported";
            return Err(Error::invalid("priority", problem));
        }
        let asks = |value: &Value| {
            value != false && value != 0 && value.as_array().is_none_or(|list| !list.is_empty())
        };
        if let Some(name) = UNSUPPORTED
            .into_iter()
            .find(|name| fields.get(*name).is_some_and(asks))
        {
            return Err(Error::unsupported(name));
        }
        if !fields.contains_key("text_input") {
            return Err(Error::invalid("text_input", "is required"));
        }
        serde_path_to_error::deserialize(Value::Object(fields)).map_err(|error| {
            let problem = format!("is wrong: {:.300}", error.inner().to_string());
            Error::invalid(error.path().to_string(), problem)
        })
    }

    pub(super) fn into_prompt(mut self, model: Option<String>) -> Result<Prompt, Error> {
        if self.max_tokens.is_some_and(|count| count.get() == 0) {
            return Err(Error::invalid("max_tokens", "must be at least 1"));
        }
        if self.beam_width.is_some_and(|width| width.get() > 1) {
            return Err(Error::unsupported("beam_width"));
        }
        let mut shared = self.take_sampling()?;
        let sampling = &mut shared.sampling;
        // In TensorRT-LLM, 0 turns a filter off.
        sampling.top_k = self.top_k.filter(|&count| count != 0);
        sampling.top_p = self.top_p.filter(|&mass| mass != 0.0);
        sampling.seed = self.seed.or(self.random_seed).and_then(Seed::get);
        let samples = sampling.top_k.is_some()
            || sampling.top_p.is_some()
            || sampling.active_filter().is_some()
            || self.temperature.is_some_and(|value| value != 1.0);
        if !samples {
            sampling.temperature = Some(0.0);
        }
        let end_id = self
            .end_id
            .filter(|&id| id != -1)
            .map(u32::try_from)
            .transpose();
        let end_id = end_id.map_err(|_| Error::invalid("end_id", "must be a token id, or -1"))?;
        let mut field_names = vec![
            ("input", "text_input"),
            ("stop", "stop_words"),
            ("n", "num_return_sequences"),
            ("logprobs", "return_log_probs"),
            ("grammar", GUIDE_FIELD),
        ];
        if let Some(id) = end_id {
            if shared.stop_token_ids.is_empty() {
                field_names.push(("stop_token_ids", "end_id"));
            }
            shared.stop_token_ids.push(id);
        } else if self.end_id.is_some() {
            shared.ignore_eos = true;
            field_names.push(("ignore_eos", "end_id"));
        }
        let mut stop = Strings::list(self.stop_words);
        stop.retain(|word| !word.is_empty());
        let min_tokens = self.min_tokens.or(self.min_length).map(Count::get);
        let options = Options {
            model,
            max_new_tokens: self.max_tokens.map(Count::get),
            // TensorRT-LLM counts EOS, so that 1, its default, asks for nothing.
            min_tokens: min_tokens.filter(|&count| count > 1),
            grammar: grammar(
                self.guided_decoding_guide_type.as_deref(),
                self.guided_decoding_guide,
            )?,
            stop,
            n: self.num_return_sequences.map(Count::get),
            logprobs: match self.return_log_probs {
                Some(true) => Logprobs::Required,
                _ => Logprobs::IfAvailable,
            },
            ..shared
        };
        Ok(Prompt {
            input: Input::text(self.text_input),
            options,
            field_names,
        })
    }
}

/// Inputs are tensors, so a value may come wrapped in a list for each dimension.
fn scalar(value: Value) -> Value {
    match value {
        Value::Array(mut items) if items.len() == 1 => scalar(items.remove(0)),
        value => value,
    }
}

fn grammar(kind: Option<&str>, guide: Option<Value>) -> Result<Option<Grammar>, Error> {
    Ok(Some(match (kind, guide) {
        (None, None) => return Ok(None),
        (Some("json"), None) => any_object(),
        (Some("json" | "json_schema"), Some(schema)) => json_schema(schema, GUIDE_FIELD)?,
        (Some("regex"), Some(Value::String(regex))) => Grammar::Regex(regex.into()),
        (Some("json_schema" | "regex"), _) => {
            return Err(Error::invalid(
                GUIDE_FIELD,
                "must hold the schema or the expression",
            ));
        }
        _ => {
            let problem = "must be `json`, `json_schema` or `regex`";
            return Err(Error::invalid("guided_decoding_guide_type", problem));
        }
    }))
}
