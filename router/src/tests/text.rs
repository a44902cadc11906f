//! Text, stopping and counting, case by case.

use serde_json::{Value, json};
use tgi_trtllm_bridge::{End, Prefill, Token, TokenId, Update};

use super::harness::{CHAT, COMPLETIONS, CONTEXT, Harness, body, joined, updates};
use super::vocabularies::{BOS, EOS, Kind, bytes, word};

fn ending(stretches: &[&[TokenId]]) -> Vec<TokenId> {
    [&stretches.concat()[..], &[EOS]].concat()
}

/// The text of each chunk of a streamed completion.
fn chunks(harness: &Harness, options: Value) -> Vec<String> {
    let events = harness.events(COMPLETIONS, &body(COMPLETIONS, options));
    let text = |event: &Value| event["choices"][0]["text"].as_str().unwrap().into();
    events.iter().map(text).collect()
}

fn choice(harness: &Harness, options: Value) -> Value {
    harness.whole(COMPLETIONS, &body(COMPLETIONS, options))["choices"][0].take()
}

#[test]
fn a_character_comes_whole_with_its_last_byte() {
    for kind in [Kind::ByteLevel, Kind::ByteFallback, Kind::UnusualByteLevel] {
        let harness = Harness::new(kind);
        harness.says(ending(&[&bytes("鲸\n")]));
        assert_eq!(chunks(&harness, json!({})), ["", "", "鲸", "\n", ""]);
    }
}

#[test]
fn a_stray_byte_does_not_spoil_the_letter_after_it() {
    let harness = Harness::new(Kind::ByteFallback);
    harness.says(ending(&[&[0x80], &bytes("𝔸")]));
    assert_eq!(chunks(&harness, json!({})).concat(), "\u{fffd}𝔸");
}

#[test]
fn a_character_that_the_prompt_began_is_finished() {
    let harness = Harness::new(Kind::ByteLevel);
    let letter = bytes("鲸");
    harness.says(ending(&[&letter[2..]]));
    let options = json!({"prompt": [word("ab"), letter[0], letter[1]], "echo": true});
    assert_eq!(choice(&harness, options)["text"], "ab鲸");
}

#[test]
fn sentencepiece_keeps_the_first_space_unless_the_text_starts_there() {
    for kind in [Kind::ByteFallback, Kind::Metaspace] {
        let harness = Harness::new(kind);
        harness.says([word(" ferry"), word(" leaves"), EOS]);
        assert_eq!(chunks(&harness, json!({})), [" ferry", " leaves", ""]);
        assert_eq!(
            choice(&harness, json!({"prompt": [BOS]}))["text"],
            "ferry leaves"
        );
    }
}

#[test]
fn a_chat_answer_has_no_first_space_unless_it_continues_a_message() {
    let prefill = json!([{"role": "user", "content": "go"}, {"role": "assistant", "content": "A"}]);
    for kind in [Kind::ByteFallback, Kind::Metaspace] {
        let harness = Harness::new(kind);
        harness.says([word(" ferry"), word(" leaves"), EOS]);
        for (options, text) in [
            (json!({}), "ferry leaves"),
            (json!({"messages": prefill}), " ferry leaves"),
        ] {
            let events = harness.events(CHAT, &body(CHAT, options));
            assert_eq!(joined(&events, "/choices/0/delta/content"), text);
        }
    }
}

#[test]
fn only_what_could_begin_a_stop_string_is_held_back() {
    let harness = Harness::new(Kind::ByteFallback);
    let (newline, next) = (bytes("\n")[0], word("Next"));
    harness.says([
        newline,
        next,
        word(" at"),
        newline,
        next,
        word(" question"),
        word(":"),
    ]);
    let chunks = chunks(&harness, json!({"stop": "\nNext question:"}));
    assert_eq!(chunks, ["", "", "\nNext at", "", "", "", ""]);
}

#[test]
fn a_stop_string_matches_inside_a_token() {
    let harness = Harness::new(Kind::ByteLevel);
    harness.says([word(" The"), word(" harbour"), word(" at")]);
    let cut = choice(&harness, json!({"stop": ["harb"]}));
    assert_eq!(
        (&cut["text"], &cut["stop_reason"]),
        (&json!(" The "), &json!("harb"))
    );
    let options = json!({"stop": ["harb"], "include_stop_str_in_output": true});
    assert_eq!(choice(&harness, options)["text"], " The harb");
}

#[test]
fn every_eos_id_ends_the_answer_and_is_counted_but_not_shown() {
    let ids = [7, 11, word(" at")];
    let harness = Harness::with(Kind::ByteLevel, |config, _| {
        config.eos_token_ids = ids.into()
    });
    for id in ids {
        harness.says([word("ab"), id, word("ba")]);
        let answer = harness.whole("/generate", &body("/generate", json!({"details": true})));
        assert_eq!(answer["generated_text"], "ab");
        assert_eq!(answer["details"]["finish_reason"], "eos_token");
        assert_eq!(answer["details"]["generated_tokens"], 2);
        let events = harness.events(CHAT, &body(CHAT, json!({})));
        assert_eq!(joined(&events, "/choices/0/delta/content"), "ab");
        assert_eq!(joined(&events, "/choices/0/finish_reason"), "stop");
    }
}

#[test]
fn special_tokens_are_skipped_kept_or_stopped_at() {
    let harness = Harness::new(Kind::ByteLevel);
    harness.says([word("ab"), BOS, word("ba"), EOS, word("é")]);
    for (options, text) in [
        (json!({}), "abba"),
        (json!({"skip_special_tokens": false}), "ab<s>ba"),
        (json!({"stop": "<s>"}), "ab"),
        (json!({"stop_token_ids": [word("ba")]}), "ab"),
        (
            json!({"stop_token_ids": [word("ba")], "include_stop_str_in_output": true}),
            "abba",
        ),
        (json!({"ignore_eos": true, "max_tokens": 5}), "abbaé"),
    ] {
        assert_eq!(choice(&harness, options.clone())["text"], text, "{options}");
    }
}

#[test]
fn no_stop_string_counts_before_min_tokens() {
    let harness = Harness::new(Kind::ByteLevel);
    harness.says(ending(&[&bytes("1.2.3.")]));
    assert_eq!(
        choice(&harness, json!({"stop": ".", "min_tokens": 2}))["text"],
        "1.2"
    );
}

#[test]
fn the_length_is_the_room_left_unless_less_is_asked() {
    let harness = Harness::new(Kind::ByteLevel);
    for (path, field) in [
        ("/generate", "max_new_tokens"),
        (CHAT, "max_tokens"),
        (COMPLETIONS, "max_tokens"),
    ] {
        for (asked, given) in [
            (json!(null), CONTEXT - 3),
            (json!(1e12), CONTEXT - 3),
            (json!(7.0), 7),
        ] {
            let request = harness.request_for(path, json!({field: asked}));
            assert_eq!(request.max_new_tokens, given, "{path} {asked}");
        }
    }
}

#[test]
fn prompts_have_one_bos_and_no_stored_padding_or_truncation() {
    let harness = Harness::new(Kind::ByteLevel);
    let prompt = |path, options| harness.request_for(path, options).prompt.to_vec();
    let expected = [&[BOS], &bytes("hello")[..]].concat();
    let messages = json!([{"role": "user", "content": "hello"}]);
    assert_eq!(prompt(CHAT, json!({"messages": messages})), expected);
    assert_eq!(prompt(COMPLETIONS, json!({"prompt": "hello"})), expected);
    assert_eq!(
        prompt(COMPLETIONS, json!({"prompt": bytes("hello")})),
        bytes("hello")
    );
    assert_eq!(prompt("/generate", json!({"truncate": 1})), bytes("o"));
    let long = format!("{}end", "鲸".repeat(50_000));
    let options = json!({"prompt": long, "truncate_prompt_tokens": 3});
    assert_eq!(prompt(COMPLETIONS, options), bytes("end"));
}

#[test]
fn impossible_tokens_have_a_finite_log_probability() {
    let harness = Harness::new(Kind::ByteLevel);
    harness.script(|request| {
        let mut updates = updates(request, &[EOS], &[1]);
        updates[0].tokens[0].logprob = Some(f32::NEG_INFINITY);
        updates[0].tokens[0].top = vec![(0xe9, f32::NAN), (0xea, f32::NEG_INFINITY)];
        updates
    });
    let top = json!([{"bytes:\\xe9": -9999.0, "bytes:\\xea": -9999.0, "</s>": -9999.0}]);
    assert_eq!(
        choice(&harness, json!({"logprobs": 2}))["logprobs"]["top_logprobs"],
        top
    );
    let answer = harness.whole(
        CHAT,
        &body(CHAT, json!({"logprobs": true, "top_logprobs": 2})),
    );
    let entry = &answer["choices"][0]["logprobs"]["content"][0];
    assert_eq!(entry["logprob"], -9999.0);
    let rival = json!({"token": "\u{fffd}", "logprob": -9999.0, "bytes": [0xe9]});
    assert_eq!(entry["top_logprobs"][0], rival);
}

#[test]
fn the_prefill_and_the_end_may_come_in_updates_of_their_own() {
    let harness = Harness::new(Kind::ByteLevel);
    harness.script(|request| {
        let mut script = updates(request, &bytes("xa"), &[0, 0, 1]);
        script[0].prefill = Some(Box::new(Prefill {
            cached_tokens: 2,
            logprobs: vec![Token::new(103, Some(-1.0)), Token::new(111, Some(-2.0))],
            ..Prefill::default()
        }));
        script.push(Update {
            end: Some(End::Length),
            ..Update::default()
        });
        script
    });
    let options = json!({"stop": "ab", "echo": true, "logprobs": 0, "n": 2});
    let answer = harness.whole(COMPLETIONS, &body(COMPLETIONS, options));
    let choice = &answer["choices"][1];
    assert_eq!(
        (&choice["text"], &choice["finish_reason"]),
        (&json!("goxa"), &json!("length"))
    );
    assert_eq!(
        choice["logprobs"]["token_logprobs"],
        json!([null, -1.0, -2.0, -0.5, -0.5])
    );
    assert_eq!(choice["logprobs"]["text_offset"], json!([0, 0, 1, 2, 3]));
    assert_eq!(answer["usage"]["prompt_tokens_details"]["cached_tokens"], 2);
    let events = harness.events("/generate", &body("/generate", json!({})));
    assert_eq!(events.last().unwrap()["generated_text"], "xa");
}

#[test]
fn echoed_tokens_are_placed_in_the_text_as_it_was_sent() {
    let offsets = |harness: Harness, prompt| {
        let options = json!({"prompt": prompt, "echo": true, "logprobs": 0, "max_tokens": 0});
        choice(&harness, options)["logprobs"]["text_offset"].take()
    };
    let bytewise = Harness::new(Kind::ByteLevel);
    assert_eq!(offsets(bytewise, "a鲸 b"), json!([0, 0, 1, 1, 1, 2, 3]));

    let unknown = json!({"id": 0, "content": "<unk>", "special": true, "single_word": false,
                         "lstrip": false, "rstrip": false, "normalized": false});
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"});
    let tokenizer = json!({
        "added_tokens": [unknown],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": metaspace,
        "decoder": metaspace,
        "model": {"type": "WordLevel", "vocab": {"<unk>": 0, "▁the": 1, "▁sea": 2}, "unk_token": "<unk>"},
    });
    let forgetful = Harness::with(Kind::Metaspace, |config, _| {
        config.tokenizer_json = tokenizer.to_string();
    });
    assert_eq!(offsets(forgetful, "The 鲸鱼 sea sea"), json!([0, 3, 6, 10]));
}

#[test]
fn best_of_keeps_the_highest_mean_log_probability() {
    let harness = Harness::new(Kind::ByteLevel);
    // The second has the best mean, and the first the best sum.
    let mut samples = [("a", -1.0), ("bbbbb", -0.5), ("cc", -3.0)]
        .into_iter()
        .cycle();
    harness.script(move |request| {
        let (text, logprob) = samples.next().unwrap();
        let mut updates = updates(request, &ending(&[&bytes(text)]), &[9]);
        updates[0]
            .tokens
            .iter_mut()
            .for_each(|token| token.logprob = Some(logprob));
        updates
    });
    let options = json!({"best_of": 3, "do_sample": true, "details": true});
    let answer = harness.whole("/generate", &body("/generate", options));
    assert_eq!(answer["generated_text"], "bbbbb");
    let losers = answer["details"]["best_of_sequences"].as_array().unwrap();
    assert_eq!(joined(losers, "/generated_text"), "acc");
    let answer = harness.whole(
        COMPLETIONS,
        &body(COMPLETIONS, json!({"best_of": 3, "n": 2})),
    );
    assert_eq!(
        joined(answer["choices"].as_array().unwrap(), "/text"),
        "bbbbba"
    );
    assert_eq!(answer["usage"]["completion_tokens"], 11);
}
