//! A stream joins to the whole answer, and both are what the tokenizers crate decodes.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, TestRunner};
use serde_json::json;
use tgi_trtllm_bridge::TokenId;

use super::harness::{CHAT, COMPLETIONS, Harness, body, joined, merged, updates};
use super::vocabularies::{BOS, EOS, Kind, Reference, VOCAB_SIZE, bytes, word};

#[derive(Debug)]
struct Case {
    tokens: Vec<TokenId>,
    sizes: Vec<usize>,
    /// Stop strings that may or may not appear.
    strings: Vec<String>,
    /// Stop strings cut from the answer: a place and a length, and whether the end is spoilt.
    excerpts: Vec<(Index, usize, bool)>,
}

fn cases() -> impl Strategy<Value = Case> {
    let letter = select(&["a", "b", " ", "\n", "é", "鲸", "𝔸", "\u{85}", "\""][..]);
    let stretch = prop_oneof![
        16 => (256..BOS).prop_map(|id| vec![id]),
        16 => letter.prop_map(bytes),
        3 => (1..4usize).prop_map(|length| bytes("𝔸")[..length].to_vec()),
        3 => (0..256u32).prop_map(|byte| vec![byte]),
        2 => Just(vec![BOS]),
        2 => Just(vec![VOCAB_SIZE - 1]),
        1 => Just(vec![EOS]),
    ];
    let tokens = prop::collection::vec(stretch, 1..16).prop_map(|stretches| stretches.concat());
    let sizes = (prop::collection::vec(0..5usize, 0..4), 1..5usize);
    let strings = prop::collection::vec("[ab \n鲸]{1,4}", 0..3);
    let excerpts = prop::collection::vec((any::<Index>(), 1..9usize, any::<bool>()), 0..3);
    (tokens, sizes, strings, excerpts).prop_map(|(tokens, (sizes, last), strings, excerpts)| Case {
        tokens,
        sizes: [sizes, vec![last]].concat(),
        strings,
        excerpts,
    })
}

struct Expected {
    stop: Vec<String>,
    /// The text before the stop string, and that string.
    text: String,
    matched: String,
    reason: &'static str,
}

fn expected(case: &Case, prompt: &[TokenId], reference: &Reference) -> Expected {
    let drawn = case.tokens.split(|&id| id == EOS).next().unwrap();
    let full = reference.decode(&[prompt, drawn].concat());
    let text = full.strip_prefix(&reference.decode(prompt)).unwrap();
    let letters: Vec<_> = text.chars().collect();
    let mut stop = case.strings.clone();
    for (place, length, spoilt) in case.excerpts.iter().filter(|_| !letters.is_empty()) {
        let excerpt = letters[place.index(letters.len())..].iter().take(*length);
        stop.push(excerpt.chain(spoilt.then_some(&'§')).collect());
    }
    let found = |string: &String| text.find(string).map(|at| (at + string.len(), at));
    let (end, start, reason) = match stop.iter().filter_map(found).min() {
        Some((end, start)) => (end, start, "stop_sequence"),
        None if case.tokens.contains(&EOS) => (text.len(), text.len(), "eos_token"),
        None => (text.len(), text.len(), "length"),
    };
    Expected {
        text: text[..start].into(),
        matched: text[start..end].into(),
        reason,
        stop,
    }
}

fn check_openai(harness: &Harness, path: &str, request: serde_json::Value, expected: &Expected) {
    let request = merged(
        &request,
        json!({"stop": expected.stop, "stream_options": {"include_usage": true}}),
    );
    let (whole, events) = (
        harness.whole(path, &request),
        harness.events(path, &request),
    );
    let (in_whole, in_chunk) = match path {
        CHAT => ("/choices/0/message/content", "/choices/0/delta/content"),
        _ => ("/choices/0/text", "/choices/0/text"),
    };
    assert_eq!(whole.pointer(in_whole).unwrap(), &expected.text);
    assert_eq!(joined(&events, in_chunk), expected.text);
    let reason = if expected.reason == "length" {
        "length"
    } else {
        "stop"
    };
    assert_eq!(whole["choices"][0]["finish_reason"], reason);
    assert_eq!(joined(&events, "/choices/0/finish_reason"), reason);
    assert_eq!(events.last().unwrap()["usage"], whole["usage"]);
}

fn check_tgi(harness: &Harness, count: usize, expected: &Expected) {
    let options = json!({"max_new_tokens": count, "stop": expected.stop, "details": true});
    let request = body("/generate", options);
    let whole = harness.whole("/generate", &request);
    let mut events = harness.events("/generate", &request);
    let (last, details) = (events.last().unwrap(), &whole["details"]);
    assert_eq!(last["generated_text"], whole["generated_text"]);
    let reason = match events.len() == count {
        true => "length",
        false => expected.reason,
    };
    assert_eq!(details["finish_reason"], reason);
    assert_eq!(last["details"]["finish_reason"], reason);
    assert_eq!(details["generated_tokens"], events.len());
    let tokens: Vec<_> = events.iter().map(|event| &event["token"]).collect();
    assert_eq!(details["tokens"], json!(tokens));

    // A character left unfinished before a last, special token has no event to come in.
    let ends_special = last["token"]["special"] == true;
    let cut = |text: &str| match ends_special {
        true => text.trim_end_matches('\u{fffd}').to_owned(),
        false => text.to_owned(),
    };
    events.retain(|event| event["token"]["special"] == false);
    let text = joined(&events, "/token/text");
    assert_eq!(whole["generated_text"], text);
    assert_eq!(
        cut(&text),
        cut(&format!("{}{}", expected.text, expected.matched))
    );
}

#[test]
fn streamed_and_whole_answers_are_the_decoded_tokens_up_to_the_first_stop() {
    for kind in Kind::ALL {
        let (harness, reference) = (Harness::new(kind), Reference::new(kind));
        let config = Config {
            failure_persistence: None,
            ..Config::default()
        };
        let check = |case: Case| {
            let (tokens, sizes) = (case.tokens.clone(), case.sizes.clone());
            harness.script(move |request| updates(request, &tokens, &sizes));
            let count = case.tokens.len();
            let after_go = expected(&case, &bytes("go"), &reference);
            check_tgi(&harness, count, &after_go);
            let request = body(CHAT, json!({"max_tokens": count}));
            check_openai(&harness, CHAT, request, &expected(&case, &[], &reference));

            let prompt = [BOS, word(" The"), word(" at"), BOS];
            let request = json!({"prompt": prompt, "max_tokens": count});
            let after_words = expected(&case, &prompt, &reference);
            check_openai(&harness, COMPLETIONS, request, &after_words);
            Ok(())
        };
        let outcome = TestRunner::new(config).run(&cases(), check);
        outcome.unwrap_or_else(|failure| panic!("{kind:?}: {failure}"));
    }
}
