//! What options become on their way to the backend, and which are refused.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::json;
use tgi_trtllm_bridge::{Grammar, Sampling};

use super::harness::{CHAT, COMPLETIONS, Harness, body};
use super::vocabularies::{Kind, VOCAB_SIZE};

#[test]
fn only_a_request_that_samples_takes_the_models_defaults() {
    let harness = Harness::with(Kind::ByteLevel, |config, _| {
        let file = json!({"do_sample": true, "temperature": 0.7, "top_k": 20, "top_p": 0.8,
                          "repetition_penalty": 1.1, "min_p": 7.0, "pad_token_id": 0});
        config.sampling_defaults = serde_json::from_value(file).unwrap();
    });
    let greedy = Sampling::default();
    let model = Sampling {
        temperature: 0.7,
        top_k: 20,
        top_p: 0.8,
        repetition_penalty: 1.1,
        ..greedy
    };
    for (path, options, expected) in [
        ("/generate", json!({}), greedy),
        (
            "/generate",
            json!({"temperature": 1.0, "top_p": 1.0, "top_k": null}),
            greedy,
        ),
        (
            "/generate",
            json!({"do_sample": true, "temperature": 0}),
            greedy,
        ),
        ("/generate", json!({"do_sample": true}), model),
        (
            "/generate",
            json!({"do_sample": false, "typical_p": 0.5}),
            Sampling {
                typical_p: 0.5,
                ..model
            },
        ),
        (CHAT, json!({}), model),
        (CHAT, json!({"temperature": 0, "top_p": 0.3}), greedy),
        (CHAT, json!({"temperature": 1e-30}), greedy),
        (CHAT, json!({"top_p": 0}), greedy),
        (
            CHAT,
            json!({"temperature": 0, "presence_penalty": 1}),
            Sampling {
                presence_penalty: 1.0,
                ..greedy
            },
        ),
        (
            COMPLETIONS,
            json!({"top_k": -1, "top_p": 1}),
            Sampling {
                top_k: 0,
                top_p: 1.0,
                ..model
            },
        ),
    ] {
        let sampling = harness.request_for(path, options.clone()).sampling;
        assert_eq!(
            Sampling {
                seed: 0,
                ..sampling
            },
            expected,
            "{path} {options}"
        );
    }
}

#[test]
fn seeds_are_fresh_unless_given_and_differ_between_samples() {
    let harness = Harness::new(Kind::ByteLevel);
    let seeds = |options| {
        harness.whole(CHAT, &body(CHAT, options));
        let requests = harness.submitted().into_iter();
        requests
            .map(|request| request.sampling.seed)
            .collect::<Vec<_>>()
    };
    let given = seeds(json!({"seed": 1, "n": 3}));
    assert_eq!(given[0], 1);
    assert_eq!(given, seeds(json!({"seed": 1, "n": 3})));
    assert_eq!(seeds(json!({"seed": u64::MAX})), [u64::MAX]);
    let others = [
        json!({"seed": 2, "n": 3}),
        json!({"n": 3}),
        json!({"n": 3, "seed": -1}),
    ];
    let all: HashSet<_> = others.into_iter().flat_map(seeds).chain(given).collect();
    assert_eq!(all.len(), 12);
}

#[test]
fn every_spelling_of_structured_output_reaches_the_backend() {
    let harness = Harness::new(Kind::ByteLevel);
    let text = r#"{"type":"object","properties":{"z":{},"schema":{}},"additionalProperties":true}"#;
    let schema: serde_json::Value = serde_json::from_str(text).unwrap();
    let json_schema = |text: &str| Some(Grammar::JsonSchema(text.into()));
    let regex = |source: &str| Some(Grammar::Regex(source.into()));
    for (format, expected) in [
        (json!({"type": "text"}), None),
        (
            json!({"type": "json_object"}),
            json_schema(r#"{"type":"object"}"#),
        ),
        (
            json!({"type": "json_schema", "json_schema": {"name": "p"}}),
            json_schema(r#"{"type":"object"}"#),
        ),
        (
            json!({"type": "json_schema", "json_schema": {"name": "p", "schema": schema}}),
            json_schema(text),
        ),
        (
            json!({"type": "json_schema", "json_schema": schema}),
            json_schema(text),
        ),
        (
            json!({"type": "json_schema", "value": {"schema": schema}}),
            json_schema(text),
        ),
        (
            json!({"type": "json_object", "value": schema}),
            json_schema(text),
        ),
        (
            json!({"type": "json_object", "schema": schema}),
            json_schema(text),
        ),
        (json!({"type": "json", "value": text}), json_schema(text)),
        (json!({"type": "regex", "value": "a+"}), regex("a+")),
    ] {
        for (path, field) in [
            ("/generate", "grammar"),
            (CHAT, "response_format"),
            (COMPLETIONS, "response_format"),
        ] {
            assert_eq!(
                harness.request_for(path, json!({field: format})).grammar,
                expected,
                "{format}"
            );
        }
    }
    for (options, expected) in [
        (json!({"guided_json": schema}), json_schema(text)),
        (json!({"guided_regex": "a+"}), regex("a+")),
        (
            json!({"guided_choice": ["a.b", "c|d"]}),
            regex(r"(a\.b|c\|d)"),
        ),
        (
            json!({"structured_outputs": {"json": text}}),
            json_schema(text),
        ),
        (
            json!({"structured_outputs": {"choice": ["x"]}}),
            regex("(x)"),
        ),
    ] {
        assert_eq!(harness.request_for(CHAT, options).grammar, expected);
    }
}

#[test]
fn what_has_properties_is_an_object_and_on_tgis_routes_has_no_others() {
    let harness = Harness::new(Kind::ByteLevel);
    let sent = |path, field: &str, schema: &serde_json::Value| -> serde_json::Value {
        let format = json!({field: {"type": "json", "value": schema}});
        match harness.request_for(path, format).grammar {
            Some(Grammar::JsonSchema(text)) => serde_json::from_str(&text).unwrap(),
            other => panic!("{other:?}"),
        }
    };
    let inner = json!({"properties": {"b": {}}});
    let schema = json!({"properties": {"a": {"items": inner}}});
    for (path, field, others) in [
        ("/generate", "grammar", json!(false)),
        (CHAT, "response_format", json!(null)),
    ] {
        let meant = sent(path, field, &schema);
        for object in [&meant, &meant["properties"]["a"]["items"]] {
            assert_eq!(object["type"], "object");
            assert_eq!(object["additionalProperties"], others);
        }
    }
    let combined = json!({"allOf": [{"$ref": "#/$defs/b"}, schema], "$defs": {"b": inner}});
    assert_eq!(sent("/generate", "grammar", &combined), combined);
}

#[test]
fn a_grammar_is_checked_once_and_one_that_fails_goes_no_further() {
    let checks = Arc::new(AtomicUsize::new(0));
    let counter = checks.clone();
    let harness = Harness::with(Kind::ByteLevel, |_, backend| {
        backend.grammar_check = Some(Arc::new(move |grammar| {
            counter.fetch_add(1, Relaxed);
            match grammar {
                Grammar::Regex(_) => Ok(Grammar::Ebnf("its own".into())),
                _ => Err("no such type".into()),
            }
        }));
    });
    for _ in 0..3 {
        let request = harness.request_for(CHAT, json!({"guided_regex": "a"}));
        assert_eq!(request.grammar, Some(Grammar::Ebnf("its own".into())));
    }
    assert_eq!(checks.load(Relaxed), 1);
    let message = harness.refusal(CHAT, json!({"guided_json": {}}));
    assert_eq!(message, "`guided_json` cannot be enforced: no such type");
}

#[test]
fn wrong_values_are_refused_by_the_clients_name_for_them() {
    let harness = Harness::new(Kind::ByteLevel);
    let huge_schema = json!({"type": "json", "value": {"title": "x".repeat(1 << 20)}});
    let everywhere = [
        ("temperature", json!(-0.1)),
        ("temperature", json!("hot")),
        ("top_p", json!(1.5)),
        ("top_k", json!(-2)),
        ("typical_p", json!(0)),
        ("repetition_penalty", json!(0)),
        ("frequency_penalty", json!(2.5)),
        ("seed", json!(1.5)),
        ("best_of", json!(0)),
        ("stop", json!(7)),
        ("stop", json!(vec!["x"; 257])),
        ("stop", json!("x".repeat(4097))),
    ];
    let tgi = [
        ("max_new_tokens", json!(0)),
        ("max_new_tokens", json!(-1)),
        ("top_n_tokens", json!(21)),
        ("truncate", json!(0)),
        ("best_of", json!(2)),
        ("grammar", huge_schema.clone()),
        (
            "grammar",
            json!({"type": "regex", "value": "x".repeat(65537)}),
        ),
        ("grammar", json!({"type": "json", "value": "{"})),
        ("watermark", json!(true)),
        ("adapter_id", json!("pirate")),
    ];
    let openai = [
        ("max_tokens", json!(0)),
        ("n", json!(129)),
        ("logit_bias", json!({"7": 101})),
        ("logit_bias", json!({"seven": 1})),
        ("logit_bias", json!({VOCAB_SIZE.to_string(): 1})),
        ("stop_token_ids", json!([VOCAB_SIZE])),
        ("truncate_prompt_tokens", json!(-2)),
        ("response_format", huge_schema),
        ("response_format", json!({"type": "json_schema"})),
        ("guided_grammar", json!("root ::= \"a\"")),
        ("use_beam_search", json!(true)),
        ("bad_words", json!([" "])),
        ("bad_words", json!(["x".repeat(2048)])),
        ("allowed_token_ids", json!([VOCAB_SIZE])),
        ("truncation_side", json!("middle")),
        ("thinking_token_budget", json!(-2)),
    ];
    let chat = [
        ("messages", json!([])),
        ("max_completion_tokens", json!(0)),
        ("top_logprobs", json!(2)),
        ("functions", json!([{"name": "f"}])),
        ("modalities", json!(["audio"])),
    ];
    let completions = [
        ("prompt", json!([])),
        ("prompt", json!([[]])),
        ("prompt", json!([VOCAB_SIZE])),
        ("prompt", json!(vec!["x"; 1025])),
        ("logprobs", json!(21)),
        ("suffix", json!("end")),
    ];
    for (path, cases) in [
        ("/generate", [&everywhere[..], &tgi].concat()),
        (CHAT, [&everywhere[..], &openai, &chat].concat()),
        (
            COMPLETIONS,
            [&everywhere[..], &openai, &completions].concat(),
        ),
    ] {
        for (field, value) in cases {
            let message = harness.refusal(path, json!({field: value}));
            assert!(
                message.contains(&format!("{field}` ")),
                "{path} {field}: {message}"
            );
        }
    }
    for field in ["ignore_eos", "min_tokens"] {
        let value = if field == "ignore_eos" {
            json!(true)
        } else {
            json!(2)
        };
        let message = harness.refusal(CHAT, json!({"guided_regex": "a", field: value}));
        assert!(message.starts_with(&format!("`{field}` cannot be combined")));
    }
}

#[test]
fn a_long_prompt_is_refused_with_its_size_and_the_limit() {
    let harness = Harness::new(Kind::ByteLevel);
    let message = harness.refusal(COMPLETIONS, json!({"prompt": "x".repeat(255)}));
    let expected = "`prompt` has 256 tokens, but this model's maximum context length is 256 \
        tokens, of which a prompt may take 255";
    assert_eq!(message, expected);
    let message = harness.refusal(COMPLETIONS, json!({"prompt": "x".repeat(1 << 20)}));
    assert!(
        message.starts_with("`prompt` has 1048576 bytes"),
        "{message}"
    );
    let request = harness.request_for(COMPLETIONS, json!({"prompt": "x".repeat(254)}));
    assert_eq!(request.max_new_tokens, 1);
}

#[test]
fn a_body_that_cannot_be_read_says_why() {
    let harness = Harness::new(Kind::ByteLevel);
    let nested = |depth| {
        let value = format!("{}{}", "[".repeat(depth), "]".repeat(depth));
        format!(r#"{{"messages": [{{"role": "user", "content": "x"}}], "documents": {value}}}"#)
    };
    for (body, expected) in [
        (String::new(), "must be a JSON object"),
        ("[]".into(), "must be a JSON object"),
        (r#"{"messages": "#.into(), "not valid JSON"),
        ("{}".into(), "`messages` is required"),
        (
            r#"{"messages": [{"content": "x"}]}"#.into(),
            "`messages[0].role` is required",
        ),
        (
            r#"{"messages": [{"role": "user", "content": 1}]}"#.into(),
            "`messages[0].content` is wrong",
        ),
        (
            r#"{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}"#.into(),
            "`image_url`",
        ),
        (
            format!(r#"{{"n": "{}"}}"#, "x".repeat(1 << 20)),
            "`n` is wrong",
        ),
        (nested(127), "the limit is 127 levels"),
        (nested(1_000_000), "the limit is 127 levels"),
    ] {
        let (status, answer) = harness.post_text(CHAT, body);
        assert_eq!(status, 400);
        assert!(
            answer.contains(expected) && answer.len() < 1000,
            "{answer:.1000}"
        );
    }
    assert_eq!(
        harness
            .post_text(CHAT, format!("\u{feff} {}", nested(126)))
            .0,
        200
    );
}
