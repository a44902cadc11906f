//! Every API takes the same sampling options, and means the same by them.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tgi_trtllm_bridge::{Capabilities, PARAMETERS, ParameterKind, Request, Sampling};

use super::harness::{CHAT, COMPLETIONS, Harness, body, merged};
use super::vocabularies::{EOS, Kind};
use crate::RawPrompt;
use crate::api::library;

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const TRITON: &str = "/v2/models/ensemble/generate";
const LIBRARY: &str = "the Python library";
const APIS: [&str; 7] = [
    "/generate",
    CHAT,
    COMPLETIONS,
    RESPONSES,
    MESSAGES,
    TRITON,
    LIBRARY,
];

/// What reaches the backend, or the error.
fn submit(harness: &Harness, api: &str, options: Value) -> Result<Request, String> {
    harness.says([5, 5, 5, 7, EOS]);
    let request = match api {
        RESPONSES => merged(&json!({"input": "go"}), options),
        TRITON => merged(&json!({"text_input": "go"}), options),
        MESSAGES | LIBRARY => body(CHAT, options),
        _ => body(api, options),
    };
    if api == LIBRARY {
        let request = library::Request {
            body: request.to_string(),
            prompt: Some(RawPrompt::Text("go".into())),
            prompt_logprobs: false,
        };
        let answer = harness.runtime.block_on(request.answer(&harness.generator));
        answer.map_err(|error| error.to_string())?;
    } else if let (status, error) = harness.post(api, &request)
        && !status.is_success()
    {
        assert!(status.is_client_error(), "{api} {error}");
        return Err(error.to_string());
    }
    Ok(harness.submitted().pop().unwrap())
}

fn assert_refused(harness: &Harness, api: &str, name: &str, value: Value) {
    let options = merged(&json!({"temperature": 0.5}), json!({name: value}));
    let error = submit(harness, api, options).unwrap_err();
    let named = error.replace("`parameters.", "`");
    assert!(named.contains(&format!("`{name}`")), "{api} {error}");
}

/// A value inside the range that is not `off`. It is whole if the range has room for that.
fn active_value(range: &std::ops::RangeInclusive<f32>) -> Value {
    match *range.end() >= 2.0 {
        true => json!(2),
        false => json!(0.5),
    }
}

#[test]
fn every_api_gives_the_backend_the_same_request() {
    let harness = Harness::new(Kind::ByteLevel);
    let options = json!({
        "temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.25, "typical_p": 0.125,
        "repetition_penalty": 1.5, "frequency_penalty": -1, "presence_penalty": 2, "seed": 11,
        "logit_bias": {"9": -3}, "min_tokens": 2, "stop_token_ids": [7], "ignore_eos": true,
        "cache_salt": "tenant",
    });
    let mut sampling = Sampling::default();
    (sampling.temperature, sampling.top_k, sampling.seed) = (0.5, 7, 11);
    (sampling.top_p, sampling.min_p, sampling.typical_p) = (0.75, 0.25, 0.125);
    sampling.repetition_penalty = 1.5;
    (sampling.frequency_penalty, sampling.presence_penalty) = (-1.0, 2.0);
    for api in APIS {
        let request = submit(&harness, api, options.clone()).unwrap();
        assert_eq!(request.sampling, sampling, "{api}");
        assert_eq!(request.logit_bias, [(9, -3.0)], "{api}");
        assert_eq!(request.min_new_tokens, 2, "{api}");
        assert_eq!(request.stop_token_ids, [7], "{api}");
        assert_ne!(request.cache_namespace, 0, "{api}");
    }
}

#[test]
fn a_salt_names_the_same_cache_on_every_api_and_an_empty_one_is_never_shared() {
    let harness = Harness::new(Kind::ByteLevel);
    let namespaces = |salt: Value| {
        let request = |api| submit(&harness, api, json!({"cache_salt": salt})).unwrap();
        BTreeSet::from(APIS.map(|api| request(api).cache_namespace))
    };
    let found = [Value::Null, json!("a"), json!("b"), json!("")].map(namespaces);
    assert_eq!(found[0], [0].into());
    assert_eq!(found.each_ref().map(BTreeSet::len), [1, 1, 1, APIS.len()]);
    assert_eq!(
        BTreeSet::from_iter(found.iter().flatten()).len(),
        3 + APIS.len()
    );
}

#[test]
fn every_declared_parameter_is_honoured_and_checked_on_every_api() {
    let harness = Harness::new(Kind::ByteLevel);
    for (parameter, api) in PARAMETERS.iter().flat_map(|row| APIS.map(|api| (row, api))) {
        let (name, value) = (parameter.name, active_value(&parameter.range));
        let sampling = submit(&harness, api, json!({name: value}))
            .unwrap()
            .sampling;
        let received = serde_json::to_value(sampling).unwrap();
        assert_eq!(received[name].as_f64(), value.as_f64(), "{api} {name}");
        // TGI and Triton are greedy by default, and there a filter alone asks for sampling.
        let greedy =
            ["/generate", TRITON].contains(&api) && parameter.kind != ParameterKind::Filter;
        assert_eq!(sampling.is_greedy(), greedy, "{api} {name}");
        assert_refused(
            &harness,
            api,
            name,
            json!(*parameter.range.end() as u32 + 1),
        );
        assert_refused(&harness, api, name, json!("high"));
    }
}

#[test]
fn an_option_that_the_backend_does_not_list_is_refused_by_name_on_every_api() {
    let rows = PARAMETERS.iter().filter(|row| row.capability != "sampling");
    let rows = rows.map(|row| (row.capability, row.name, active_value(&row.range)));
    for (capability, name, value) in rows.chain([
        ("sampling", "temperature", json!(0.5)),
        ("seed", "seed", json!(1)),
        ("logit_bias", "logit_bias", json!({"9": 1})),
        ("min_new_tokens", "min_tokens", json!(2)),
    ]) {
        let harness = Harness::with(Kind::ByteLevel, |_, backend| {
            assert!(backend.capabilities.options.remove(capability));
        });
        for api in APIS {
            assert_refused(&harness, api, name, value.clone());
        }
    }
}

#[test]
fn an_apis_own_name_for_an_option_is_read_and_named_in_errors() {
    let harness = Harness::new(Kind::ByteLevel);
    let both = json!({"min_new_tokens": 3, "min_tokens": 2});
    let request = submit(&harness, "/generate", both).unwrap();
    assert_eq!(request.min_new_tokens, 3);
    let error = harness.refusal(
        "/generate",
        json!({"min_new_tokens": 3, "max_new_tokens": 2}),
    );
    assert!(error.contains("`min_new_tokens` must"), "{error}");

    let request = submit(
        &harness,
        TRITON,
        json!({"stop_token_ids": [8], "end_id": 7}),
    );
    assert_eq!(request.unwrap().stop_token_ids, [EOS, 8, 7]);
    assert_refused(&harness, TRITON, "end_id", json!(1 << 30));
    assert_refused(&harness, TRITON, "stop_token_ids", json!([1 << 30]));
}

#[test]
fn a_backend_cannot_list_an_unknown_capability() {
    let declare = |name| {
        let fields = json!({"options": [name], "max_top_k": null, "max_top_n": 0});
        serde_json::from_value::<Capabilities>(fields).map_err(|error| error.to_string())
    };
    assert!(declare("min_p").unwrap().has("min_p"));
    assert!(declare("minp").unwrap_err().contains("\"minp\" is not a"));
}
