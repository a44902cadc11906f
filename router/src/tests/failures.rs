//! Requests that end early: failed, cancelled, or turned away.

use std::time::Duration;

use http_body_util::BodyExt;
use serde_json::json;
use tgi_trtllm_bridge::{Command, End, Update};

use super::harness::{CHAT, COMPLETIONS, Harness, body, joined, updates};
use super::vocabularies::{EOS, Kind, bytes};
use crate::{ErrorKind, Input, Options, Prompt};

fn assert_cancelled(harness: &Harness, sequences: usize) {
    let commands: Vec<_> = (0..2 * sequences).map(|_| harness.next_command()).collect();
    let cancels = &commands[sequences..];
    assert!(
        cancels
            .iter()
            .all(|command| matches!(command, Command::Cancel(_)))
    );
    assert_eq!(harness.generator.admission().admitted(), 0);
}

#[test]
fn a_failure_ends_a_stream_with_the_apis_error() {
    let harness = Harness::new(Kind::ByteLevel);
    harness.script(|request| {
        let mut updates = updates(request, &bytes("hi"), &[2]);
        updates[0].end = Some(End::Failed("out of memory".into()));
        updates
    });
    for (path, status, text) in [
        ("/generate", 424, "/token/text"),
        (COMPLETIONS, 500, "/choices/0/text"),
        (CHAT, 500, "/choices/0/delta/content"),
    ] {
        let request = body(path, json!({}));
        let (found, error) = harness.post(path, &request);
        assert_eq!(found, status);
        assert_eq!(error["error_type"], "generation");
        assert!(error.to_string().contains("out of memory"));
        let events = harness.events(path, &request);
        assert_eq!(joined(&events, text), "hi");
        assert_eq!(events.last(), Some(&error));
    }
}

#[test]
fn one_failed_sample_cancels_its_siblings() {
    let harness = Harness::new(Kind::ByteLevel);
    let mut ends = [None, Some(End::Failed("bad luck".into()))].into_iter();
    harness.script(move |_| {
        vec![Update {
            end: ends.next().flatten(),
            ..Update::default()
        }]
    });
    assert_eq!(harness.post(CHAT, &body(CHAT, json!({"n": 2}))).0, 500);
    let commands = [(); 3].map(|()| harness.next_command());
    assert!(matches!(commands[2], Command::Cancel(1)));
}

#[test]
fn a_stop_string_cancels_the_sequence() {
    let harness = Harness::new(Kind::ByteLevel);
    harness.says(bytes("a.b"));
    harness.whole(CHAT, &body(CHAT, json!({"stop": "."})));
    assert_cancelled(&harness, 1);
}

#[test]
fn a_client_that_leaves_cancels_every_sequence() {
    let harness = Harness::new(Kind::ByteLevel);
    harness.says(bytes("never ends"));
    for stream in [false, true] {
        let request = json!({"prompt": ["a", "b"], "n": 2, "stream": stream}).to_string();
        harness.runtime.block_on(async {
            let sent = harness.send(COMPLETIONS, request);
            drop(tokio::time::timeout(Duration::from_millis(10), sent).await);
        });
        assert_cancelled(&harness, 4);
    }
}

#[test]
fn samples_and_prompts_count_against_the_limit() {
    let harness = Harness::new(Kind::ByteLevel);
    harness.says([]);
    let request = json!({"prompt": ["a", "b", "c"], "n": 5, "stream": true}).to_string();
    let held = harness.runtime.block_on(harness.send(COMPLETIONS, request));
    assert_eq!(held.status(), 200);
    let (status, error) = harness.post(CHAT, &body(CHAT, json!({"n": 2})));
    assert_eq!(
        (status.as_u16(), &error["error_type"]),
        (429, &json!("overloaded"))
    );
}

#[test]
fn a_silent_stream_is_kept_alive() {
    let harness = Harness::new(Kind::ByteLevel);
    harness.says([]);
    harness.runtime.block_on(async {
        let request = body(CHAT, json!({"stream": true})).to_string();
        let mut stream = harness.send(CHAT, request).await.into_body();
        // The first comes with the headers.
        for _ in 0..2 {
            let frame = stream.frame().await.unwrap().unwrap();
            assert_eq!(frame.into_data().unwrap(), ":\n\n");
        }
    });
}

#[test]
fn the_generator_works_without_http_until_its_backend_dies() {
    let harness = Harness::new(Kind::ByteLevel);
    harness.says([bytes("hi"), vec![EOS]].concat());
    let prompt = Prompt::new(Input::text("go"), Options::default());
    let answer = || {
        harness
            .runtime
            .block_on(harness.generator.answer(prompt.clone()))
    };
    assert_eq!(answer().unwrap().choices[0].text, "hi");
    harness.generator.client().abandon("the device is lost");
    let error = answer().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("the device is lost"));
}
