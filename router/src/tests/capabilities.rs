//! A backend never gets an option that it did not declare.

use serde_json::json;
use tgi_trtllm_bridge::{Capabilities, Sampling};

use super::harness::{CHAT, COMPLETIONS, Harness};
use super::vocabularies::Kind;

fn limited(capabilities: Capabilities) -> Harness {
    Harness::with(Kind::ByteLevel, |config, backend| {
        let defaults = json!({"top_k": 50, "min_p": 0.1, "repetition_penalty": 1.1});
        config.sampling_defaults = serde_json::from_value(defaults).unwrap();
        backend.capabilities = capabilities;
        backend.grammar_check = None;
    })
}

fn bare_sampler() -> Harness {
    limited(Capabilities {
        options: ["sampling".into()].into(),
        max_top_k: Some(10),
        ..Capabilities::default()
    })
}

#[test]
fn what_the_backend_lacks_is_refused_by_name() {
    let harness = bare_sampler();
    for (path, field, value) in [
        (CHAT, "seed", json!(1)),
        (CHAT, "top_k", json!(11)),
        (CHAT, "min_p", json!(0.1)),
        (CHAT, "presence_penalty", json!(1)),
        (CHAT, "logit_bias", json!({"1": 1})),
        (CHAT, "allowed_token_ids", json!([1])),
        (CHAT, "bad_words", json!(["x"])),
        (CHAT, "min_tokens", json!(1)),
        (CHAT, "logprobs", json!(true)),
        (CHAT, "response_format", json!({"type": "json_object"})),
        (COMPLETIONS, "best_of", json!(2)),
        (COMPLETIONS, "logprobs", json!(0)),
        ("/generate", "typical_p", json!(0.5)),
        ("/generate", "repetition_penalty", json!(1.2)),
        ("/generate", "top_n_tokens", json!(1)),
        ("/generate", "decoder_input_details", json!(true)),
    ] {
        let message = harness.refusal(path, json!({field: value}));
        assert!(message.contains(&format!("`{field}`")), "{message}");
    }
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let harness = Harness::with(Kind::ByteLevel, |_, backend| {
        backend.grammar_check = None;
        (
            backend.limits.max_input_tokens,
            backend.limits.max_total_tokens,
        ) = (4000, 4000);
    });
    let message = harness.refusal(CHAT, json!({"tools": tools, "tool_choice": "required"}));
    assert!(
        message.starts_with("`tools` cannot be enforced"),
        "{message}"
    );
}

#[test]
fn values_that_change_nothing_and_defaults_that_cannot_be_honoured_pass() {
    let harness = bare_sampler();
    let options = json!({"min_p": 0, "typical_p": 1, "presence_penalty": 0, "logit_bias": {},
                         "min_tokens": 0, "logprobs": false, "length_penalty": 1, "bad_words": []});
    let sampling = harness.request_for(CHAT, options).sampling;
    let plain = Sampling {
        temperature: 1.0,
        seed: sampling.seed,
        ..Sampling::default()
    };
    assert_eq!(sampling, plain);
    let options = json!({"temperature": 0, "seed": 1, "min_p": 0.5, "top_k": 99});
    assert!(harness.request_for(CHAT, options).sampling.is_greedy());
    assert!(
        !harness
            .request_for("/generate", json!({"details": true}))
            .logprobs
    );
}

#[test]
fn a_greedy_backend_refuses_only_requests_that_ask_to_sample() {
    let harness = limited(Capabilities::default());
    assert!(harness.request_for(CHAT, json!({})).sampling.is_greedy());
    for (path, field, value) in [
        (CHAT, "temperature", json!(0.5)),
        (CHAT, "top_p", json!(0.5)),
        ("/generate", "do_sample", json!(true)),
    ] {
        let message = harness.refusal(path, json!({field: value}));
        assert!(
            message.contains(&format!("`{field}` asks for sampling")),
            "{message}"
        );
    }
}

#[test]
fn a_prompt_that_is_too_long_to_score_is_refused_by_name() {
    let harness = limited(Capabilities {
        max_scored_tokens: Some(3),
        ..Capabilities::all()
    });
    let options = json!({"prompt": [[1], [1, 2, 3, 4]], "prompt_logprobs": 0});
    let message = harness.refusal(COMPLETIONS, options);
    let expected = "`prompt_logprobs` needs a prompt of at most 3 tokens on this backend, not 4";
    assert!(message.starts_with(expected), "{message}");
    let options = json!({"prompt": [1, 2, 3], "prompt_logprobs": 0});
    assert!(harness.request_for(COMPLETIONS, options).prompt_logprobs);
    harness.request_for(COMPLETIONS, json!({"prompt": [1, 2, 3, 4]}));
}

#[test]
fn typical_p_with_a_grammar_is_refused_only_if_asked_of_a_backend_that_cannot() {
    let harness = |excludes| {
        Harness::with(Kind::ByteLevel, |config, backend| {
            config.sampling_defaults.typical_p = Some(0.25);
            backend.capabilities.grammar_excludes_typical_p = excludes;
            backend.limits.max_input_tokens = 4000;
            backend.limits.max_total_tokens = 4000;
        })
    };
    let (able, unable) = (harness(false), harness(true));
    let typical_p =
        |harness: &Harness, options| harness.request_for(CHAT, options).sampling.typical_p;
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    for mut options in [
        json!({"response_format": {"type": "json_object"}}),
        json!({"tools": tools, "tool_choice": "required"}),
    ] {
        assert_eq!(typical_p(&unable, options.clone()), 1.0);
        options["typical_p"] = json!(0.5);
        assert_eq!(typical_p(&able, options.clone()), 0.5);
        let message = unable.refusal(CHAT, options.clone());
        assert!(message.starts_with("`typical_p` cannot be"), "{message}");
        options["temperature"] = json!(0);
        assert_eq!(typical_p(&unable, options), 1.0);
    }
    assert_eq!(typical_p(&unable, json!({"typical_p": 0.5})), 0.5);
}
