//! Reasoning that is ended at its budget.

use serde_json::{Value, json};
use tgi_trtllm_bridge::Request;

use super::harness::{CONTEXT, Harness, updates};
use super::vocabularies::{EOS, Kind, bytes};

const PROMPT: &str = "go<think>";
const CLOSING: &str = "\n</think>\n\n";

/// The texts of the blocks, the message, and what reached the backend.
fn ask(budget: u32, max_tokens: u32, max_input_tokens: u32) -> (Vec<Value>, Value, Vec<Request>) {
    let harness = Harness::with(Kind::ByteLevel, |config, ready| {
        let template = "{{ messages[0].content }}<think>";
        config.chat_templates = [("default".into(), template.into())].into();
        ready.limits.max_input_tokens = max_input_tokens;
    });
    harness.script(|request| {
        let closed = request.prompt.ends_with(&bytes(CLOSING));
        let text = if closed { "Hm" } else { "123456</think>Yes" };
        updates(request, &[bytes(text), vec![EOS]].concat(), &[4])
    });
    let body = json!({
        "messages": [{"role": "user", "content": "go"}],
        "max_tokens": max_tokens,
        "thinking": {"type": "enabled", "budget_tokens": budget},
    });
    let message = harness.whole("/v1/messages", &body);
    let text = |block: &Value| block[block["type"].as_str().unwrap()].clone();
    let texts = message["content"].as_array().unwrap().iter().map(text);
    (texts.collect(), message, harness.submitted())
}

#[test]
fn the_model_answers_after_what_it_has_thought_so_far() {
    let (texts, message, requests) = ask(3, 50, CONTEXT);
    assert_eq!(texts, ["123", "Hm"]);
    assert_eq!(message["stop_reason"], "end_turn");
    let spent = 3 + CLOSING.len();
    let usage = json!({"input_tokens": PROMPT.len(), "output_tokens": spent + 3});
    assert_eq!(message["usage"], usage);
    assert_eq!(*requests[1].prompt, bytes(&format!("{PROMPT}123{CLOSING}")));
    assert_eq!(requests[1].max_new_tokens as usize, 50 - spent);
}

#[test]
fn reasoning_within_its_budget_is_left_alone() {
    let (texts, _, requests) = ask(15, 50, CONTEXT);
    assert_eq!(texts, ["123456", "Yes"]);
    assert_eq!(requests.len(), 1);
}

#[test]
fn the_limits_on_input_and_output_still_hold() {
    let (texts, ..) = ask(5, 50, (PROMPT.len() + 2 + CLOSING.len()) as u32);
    assert_eq!(texts, ["12", "Hm"]);
    for (max_tokens, max_input_tokens) in [(14, CONTEXT), (50, PROMPT.len() as u32)] {
        let (_, message, requests) = ask(3, max_tokens, max_input_tokens);
        assert_eq!(message["stop_reason"], "max_tokens");
        assert_eq!(requests.len(), 1);
    }
}
