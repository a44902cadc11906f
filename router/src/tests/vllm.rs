//! vLLM's request fields and routes. The shapes are those of its 0.36 release.

use serde_json::{Value, json};
use tgi_trtllm_bridge::{Prefill, Token};

use super::harness::{
    CHAT, COMPLETIONS, CONTEXT, Harness, body, joined, merged, on_every_api, updates,
};
use super::vocabularies::{BOS, EOS, Kind, VOCAB_SIZE, bytes};

#[test]
fn allowed_tokens_and_bad_words_reach_the_backend_from_every_api() {
    let harness = Harness::new(Kind::ByteLevel);
    let options = json!({"allowed_token_ids": [EOS], "bad_words": [" no"]});
    for (path, request) in on_every_api(&options) {
        harness.whole(path, &request);
        let request = harness.submitted().pop().unwrap();
        assert_eq!(request.allowed_token_ids, [EOS], "{path}");
        assert_eq!(request.bad_words, [bytes(" no"), bytes("no")], "{path}");
    }
    let message = harness.refusal(CHAT, merged(&options, json!({"guided_regex": "a"})));
    assert!(message.starts_with("`allowed_token_ids` cannot be combined"));
}

#[test]
fn a_priority_reaches_the_backend_from_every_api_or_is_refused_by_name() {
    let harness = Harness::new(Kind::ByteLevel);
    let without = Harness::with(Kind::ByteLevel, |_, ready| {
        ready.capabilities.options.remove("priority");
    });
    for priority in [i64::MIN, -1, 0, 7] {
        for (path, request) in on_every_api(&json!({"priority": priority})) {
            harness.whole(path, &request);
            assert_eq!(
                harness.submitted().pop().unwrap().priority,
                priority,
                "{path}"
            );
            let (status, answer) = without.post(path, &request);
            assert_eq!(status.is_client_error(), priority != 0, "{path}");
            assert_eq!(answer.to_string().contains("`priority`"), priority != 0);
        }
    }
    assert!(
        harness
            .refusal(CHAT, json!({"priority": 0.7}))
            .starts_with("`priority`")
    );
    for (priority, status) in [(0.5, 200), (0.0, 200), (0.9, 400), (1.0, 400)] {
        let request = json!({"text_input": "go", "priority": priority});
        assert_eq!(harness.post("/v2/models/m/generate", &request).0, status);
    }
}

#[test]
fn what_this_server_lacks_is_refused_by_every_api_unless_it_asks_for_nothing() {
    let harness = Harness::new(Kind::ByteLevel);
    for (field, value, nothing) in [
        ("logits_processors", json!(["a.B"]), json!([])),
        ("logprob_token_ids", json!([1, 2]), json!([])),
        ("prompt_embeds", json!("AAAA"), json!(null)),
        ("repetition_detection", json!({"min_count": 2}), json!(null)),
        ("watermarking", json!(true), json!(false)),
        ("vllm_xargs", json!({"a": 1}), json!({})),
        ("kv_transfer_params", json!({"a": true}), json!({})),
        ("ec_transfer_params", json!({"a": true}), json!({})),
        ("mm_processor_kwargs", json!({"size": 1}), json!({})),
        ("media_io_kwargs", json!({"image": {}}), json!(null)),
        ("return_weight_versions", json!(true), json!(false)),
    ] {
        for (path, request) in on_every_api(&json!({field: value})) {
            let (status, error) = harness.post(path, &request);
            let is_named = error.to_string().contains(&format!("`{field}`"));
            assert!(status.is_client_error() && is_named, "{path}: {error}");
        }
        for (path, request) in on_every_api(&json!({field: nothing})) {
            harness.whole(path, &request);
        }
    }
}

#[test]
fn a_prompt_is_cut_on_either_side_and_a_named_side_spares_bos() {
    let harness = Harness::new(Kind::ByteLevel);
    let long = format!("start{}end", "鲸".repeat(50_000));
    let with_bos = |text| [&[BOS], &bytes(text)[..]].concat();
    for (prompt, side, expected) in [
        (json!("hello"), json!(null), bytes("ello")),
        (json!("hello"), json!("left"), with_bos("llo")),
        (json!("hello"), json!("right"), with_bos("hel")),
        (json!("hi"), json!("right"), with_bos("hi")),
        (json!(long), json!("left"), with_bos("end")),
        (json!(long), json!("right"), with_bos("sta")),
        (json!(bytes("hello")), json!("left"), bytes("ello")),
        (json!(bytes("hello")), json!("right"), bytes("hell")),
    ] {
        let options =
            json!({"prompt": prompt, "truncate_prompt_tokens": 4, "truncation_side": side});
        assert_eq!(*harness.request_for(COMPLETIONS, options).prompt, expected);
    }
    let options = json!({"prompt": long, "truncate_prompt_tokens": -1, "max_tokens": 56});
    let request = harness.request_for(COMPLETIONS, options);
    assert_eq!(request.prompt.len() as u32, CONTEXT - 56);
    assert_eq!(request.max_new_tokens, 56);
}

#[test]
fn the_echo_of_a_cut_prompt_has_only_its_own_text() {
    let harness = Harness::new(Kind::ByteLevel);
    for (prompt, side, text, offsets) in [
        ("hello", json!("right"), "he", [0, 0, 1, 2]),
        ("<s>hello", json!("right"), "<s>h", [0, 0, 3, 4]),
        ("hello", json!(null), "llo", [0, 1, 2, 3]),
    ] {
        let request = json!({"prompt": prompt, "truncate_prompt_tokens": 3, "truncation_side": side,
                             "echo": true, "logprobs": 0});
        let whole = harness.whole(COMPLETIONS, &request);
        for answer in [whole, harness.events(COMPLETIONS, &request).remove(0)] {
            assert_eq!(answer["choices"][0]["text"], text);
            assert_eq!(
                answer["choices"][0]["logprobs"]["text_offset"],
                json!(offsets)
            );
            let tokens = answer["choices"][0]["logprobs"]["tokens"]
                .as_array()
                .unwrap();
            let names: String = tokens[..3].iter().filter_map(Value::as_str).collect();
            assert_eq!(names, text);
        }
    }
}

#[test]
fn the_operator_may_limit_the_tokenizers_routes() {
    let harness = Harness::with(Kind::ByteLevel, |config, _| {
        config.limits.max_tokenize_tokens = 3;
    });
    // With BOS, two letters are three tokens.
    for (text, fits) in [("ab", true), ("abc", false)] {
        let chat = json!({"messages": [{"role": "user", "content": text}]});
        let ids = [vec![BOS], bytes(text)].concat();
        for (path, request) in [
            ("/tokenize", json!({"prompt": text})),
            ("/tokenize", json!({"inputs": text})),
            ("/tokenize", chat.clone()),
            ("/chat_tokenize", chat.clone()),
            ("/detokenize", json!({"tokens": ids})),
        ] {
            let (status, answer) = harness.post(path, &request);
            assert_eq!(status.is_success(), fits, "{path} {request}");
            assert_eq!(answer.to_string().contains("--max-tokenize-tokens"), !fits);
        }
        harness.whole("/v1/messages/count_tokens", &chat);
    }
}

#[test]
fn a_tokenizers_option_is_refused_by_tokenize_and_is_a_variable_in_a_chat() {
    let harness = Harness::new(Kind::ByteLevel);
    let request = body(CHAT, json!({"chat_template_kwargs": {"padding": false}}));
    let (status, error) = harness.post("/tokenize", &request);
    assert_eq!(status, 400);
    assert_eq!(error["error"]["param"], "chat_template_kwargs");
    harness.whole(CHAT, &request);
}

#[test]
fn wrong_tokens_are_reported_in_vllms_terms() {
    let harness = Harness::new(Kind::ByteLevel);
    let message = harness.refusal(CHAT, json!({"logit_bias": {"a": 1, "7": 1, "b": 1}}));
    assert!(message.ends_with("not `a`, `b`"), "{message}");
    let message = harness.refusal(COMPLETIONS, json!({"prompt": [VOCAB_SIZE]}));
    assert!(message.contains("out of vocabulary"), "{message}");
}

#[test]
fn what_was_not_asked_for_is_null_in_a_whole_answer_and_absent_from_a_chunk() {
    let harness = Harness::new(Kind::ByteLevel);
    for (path, place) in [(CHAT, ""), (COMPLETIONS, "/choices/0")] {
        let request = body(path, json!({}));
        let (whole, events) = (
            harness.whole(path, &request),
            harness.events(path, &request),
        );
        let fields = ["prompt_logprobs", "prompt_token_ids"].map(|name| format!("{place}/{name}"));
        for field in fields
            .iter()
            .map(String::as_str)
            .chain(["/choices/0/token_ids"])
        {
            assert_eq!(whole.pointer(field), Some(&Value::Null), "{field}");
            assert_eq!(events[0].pointer(field), None, "{field}");
        }
    }
}

#[test]
fn a_refusal_beside_blank_content_is_the_messages_text() {
    let harness = Harness::new(Kind::ByteLevel);
    for content in [json!(""), json!([]), json!(null)] {
        let user = json!({"role": "user", "content": "go"});
        let refusal = json!({"role": "assistant", "content": content, "refusal": "No."});
        let request = harness.request_for(CHAT, json!({"messages": [user, refusal, user]}));
        assert_eq!(request.prompt[1..], bytes("goNo.go"));
    }
}

/// At every position the likeliest tokens are `o`, `x` and `y`.
fn scoring() -> Harness {
    let harness = Harness::new(Kind::ByteLevel);
    harness.script(|request| {
        let top = bytes("oxy").into_iter().zip([-0.5, -1.0, -2.0]);
        let top: Vec<_> = top.take(request.top_n as usize).collect();
        let scored = |&id| Token {
            id,
            logprob: Some(if id == u32::from(b'o') { -0.5 } else { -4.0 }),
            top: top.clone(),
        };
        let mut updates = updates(request, &[EOS], &[1]);
        updates[0].tokens[0] = scored(&EOS);
        updates[0].prefill = Some(Box::new(Prefill {
            logprobs: request.prompt[1..].iter().map(scored).collect(),
            ..Prefill::default()
        }));
        updates
    });
    harness
}

#[test]
fn the_prompt_and_the_answer_each_get_the_likeliest_tokens_that_they_ask_for() {
    let harness = scoring();
    let entry = |text, logprob: f32, rank: Option<u32>| json!({"logprob": logprob, "rank": rank, "decoded_token": text});
    let (o, x) = (entry("o", -0.5, Some(1)), entry("x", -1.0, Some(2)));
    let expected = json!([
        null,
        {"103": entry("g", -4.0, None), "111": o, "120": x},
        {"111": o, "120": x},
    ]);
    for count in [1, 3] {
        let options = json!({"prompt_logprobs": 2, "logprobs": true, "top_logprobs": count});
        let chat = harness.whole(CHAT, &body(CHAT, options));
        assert_eq!(chat["prompt_logprobs"], expected);
        let top = &chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"];
        assert_eq!(top.as_array().unwrap().len(), count);

        let options = json!({"prompt_logprobs": 2, "logprobs": count});
        let choice = &harness.whole(COMPLETIONS, &body(COMPLETIONS, options))["choices"][0];
        assert_eq!(choice["prompt_logprobs"], expected);
        let top = choice["logprobs"]["top_logprobs"].as_array().unwrap();
        assert_eq!(
            (top.len(), top[0].as_object().unwrap().len()),
            (1, count + 1)
        );
    }
    for options in [
        json!({"prompt_logprobs": 21}),
        json!({"prompt_logprobs": 1, "stream": true}),
    ] {
        for path in [CHAT, COMPLETIONS] {
            assert!(
                harness
                    .refusal(path, options.clone())
                    .starts_with("`prompt_logprobs`")
            );
        }
    }
}

#[test]
fn tokens_can_be_named_by_their_ids() {
    let (harness, eos) = (scoring(), format!("token_id:{EOS}"));
    let both = |path, options| {
        let request = merged(
            &body(path, options),
            json!({"return_tokens_as_token_ids": true}),
        );
        let answers = [
            harness.whole(path, &request),
            harness.events(path, &request).pop().unwrap(),
        ];
        answers.map(|answer| answer["choices"][0]["logprobs"].clone())
    };
    for logprobs in both(CHAT, json!({"logprobs": true, "top_logprobs": 1})) {
        assert_eq!(logprobs["content"][0]["token"], eos);
        assert_eq!(
            logprobs["content"][0]["top_logprobs"][0]["token"],
            "token_id:111"
        );
    }
    for logprobs in both(COMPLETIONS, json!({"logprobs": 1})) {
        assert_eq!(logprobs["tokens"], json!([eos]));
        assert_eq!(
            logprobs["top_logprobs"],
            json!([{"token_id:111": -0.5, &eos: -4.0}])
        );
    }
}

#[test]
fn a_chats_prompt_ids_are_beside_the_choices_too() {
    let harness = Harness::new(Kind::ByteLevel);
    let options =
        json!({"return_token_ids": true, "stream_options": {"continuous_usage_stats": true}});
    let request = body(CHAT, options);
    for answer in [
        harness.whole(CHAT, &request),
        harness.events(CHAT, &request).remove(0),
    ] {
        assert_eq!(answer["prompt_token_ids"], json!([BOS, b'g', b'o']));
        assert_eq!(
            answer["choices"][0]["prompt_token_ids"],
            answer["prompt_token_ids"]
        );
        assert_eq!(answer["usage"]["prompt_tokens"], 3);
    }
}

#[test]
fn reasoning_can_be_limited_or_left_out() {
    let harness = Harness::with(Kind::ByteLevel, |config, _| {
        let template = "{{ messages[0].content }}<think>";
        config.chat_templates = [("default".into(), template.into())].into();
    });
    harness.script(|request| {
        let closed = request.prompt.ends_with(&bytes("</think>\n\n"));
        let text = if closed { "Hm" } else { "123456</think>Yes" };
        updates(request, &[bytes(text), vec![EOS]].concat(), &[1])
    });
    for (options, reasoning, content) in [
        (json!({"thinking_token_budget": 3}), "123", "Hm"),
        (json!({"thinking_token_budget": -1}), "123456", "Yes"),
        (json!({"include_reasoning": false}), "", "Yes"),
    ] {
        let request = body(CHAT, options);
        let (whole, events) = (
            [harness.whole(CHAT, &request)],
            harness.events(CHAT, &request),
        );
        for (answers, part) in [(&whole[..], "message"), (&events, "delta")] {
            let text = |field| joined(answers, &format!("/choices/0/{part}/{field}"));
            assert_eq!([text("reasoning"), text("content")], [reasoning, content]);
        }
    }
    let harness = Harness::new(Kind::ByteLevel);
    for (field, value) in [
        ("thinking_token_budget", json!(3)),
        ("include_reasoning", json!(false)),
    ] {
        let message = harness.refusal(COMPLETIONS, json!({field: value}));
        assert!(message.starts_with(&format!("`{field}` is for chats")));
    }
}

#[test]
fn a_request_wins_over_the_operators_template_variables() {
    let harness = Harness::with(Kind::ByteLevel, |config, _| {
        let template =
            "{{ messages[0].content }} {{ 'on' if enable_thinking else 'off' }} {{ mood }}";
        config.chat_templates = [("default".into(), template.into())].into();
        let defaults = json!({"enable_thinking": true, "mood": "calm"});
        config.chat_template_kwargs = serde_json::from_value(defaults).unwrap();
    });
    for (options, expected) in [
        (json!({}), "go on calm"),
        (
            json!({"chat_template_kwargs": {"mood": "glad"}}),
            "go on glad",
        ),
        (json!({"reasoning_effort": "none"}), "go off calm"),
    ] {
        assert_eq!(*harness.request_for(CHAT, options).prompt, bytes(expected));
    }
}

#[test]
fn the_servers_seed_repeats_its_series_of_seeds() {
    let series = |seed| {
        let harness = Harness::with(Kind::ByteLevel, |config, _| config.seed = seed);
        [(); 2].map(|()| harness.request_for(CHAT, json!({})).sampling.seed)
    };
    let [first, second] = series(Some(1));
    assert_eq!(series(Some(1)), [first, second]);
    assert_ne!(first, second);
    assert!(!series(Some(2)).contains(&second));
    assert_ne!(series(None), series(None));
}

#[test]
fn text_and_chats_become_ids_and_ids_text() {
    let harness = Harness::new(Kind::ByteLevel);
    let ids = json!([BOS, b' ', b'o']);
    let expected = json!({"count": 3, "max_model_len": CONTEXT, "tokens": ids, "token_strs": null});
    assert_eq!(
        harness.whole("/tokenize", &json!({"prompt": " o"})),
        expected
    );
    let chat = json!({"messages": [{"role": "user", "content": " o"}], "return_token_strs": true});
    let named = merged(&expected, json!({"token_strs": ["<s>", "Ġ", "o"]}));
    assert_eq!(harness.whole("/tokenize", &chat), named);
    let text = harness.whole("/detokenize", &json!({"tokens": ids}));
    assert_eq!(text, json!({"prompt": "<s> o"}));
    for tokens in [json!([VOCAB_SIZE]), json!(vec![0; (1 << 20) + 1])] {
        let (status, error) = harness.post("/detokenize", &json!({"tokens": tokens}));
        assert_eq!(
            (status.as_u16(), &error["error"]["param"]),
            (400, &json!("tokens"))
        );
    }
}

#[test]
fn a_field_of_one_api_is_refused_by_name() {
    let harness = Harness::new(Kind::ByteLevel);
    for (path, field, options) in [
        (
            CHAT,
            "web_search_options",
            json!({"web_search_options": {}}),
        ),
        (CHAT, "length_penalty", json!({"length_penalty": 0})),
        (
            CHAT,
            "structured_outputs.whitespace_pattern",
            json!({"structured_outputs": {"whitespace_pattern": " "}}),
        ),
        (
            "/v1/responses",
            "enable_response_messages",
            json!({"input": "go", "enable_response_messages": true}),
        ),
        (
            "/v1/responses",
            "previous_input_messages",
            json!({"input": "go", "previous_input_messages": [{}]}),
        ),
    ] {
        let (status, error) = harness.post(path, &merged(&body(CHAT, json!({})), options));
        assert!(status == 400 && error["error"]["param"] == field, "{error}");
    }
}

#[test]
fn responses_can_keep_a_stop_string_and_special_tokens() {
    let harness = Harness::new(Kind::ByteLevel);
    harness.says([bytes("a"), vec![BOS], bytes("b.c")].concat());
    let keeping = json!({"include_stop_str_in_output": true, "skip_special_tokens": false});
    for (options, text) in [(json!({}), "ab"), (keeping, "a<s>b.")] {
        let request = merged(&json!({"input": "go", "stop": "."}), options);
        let response = harness.whole("/v1/responses", &request);
        assert_eq!(response["output"][0]["content"][0]["text"], text);
    }
}
