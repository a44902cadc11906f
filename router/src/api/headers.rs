//! The headers in which TGI reports a request's size and time.

use std::sync::LazyLock;

use axum::http::{HeaderMap, HeaderValue};

use crate::Answer;

/// Hugging Face's hosting sets this variable to label the hardware.
static COMPUTE_TYPE: LazyLock<HeaderValue> = LazyLock::new(|| {
    let label = std::env::var("COMPUTE_TYPE").ok();
    let label = label.and_then(|label| label.parse().ok());
    label.unwrap_or(HeaderValue::from_static("gpu+optimized"))
});

pub(super) fn stream_headers(characters: usize) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert("x-compute-type", COMPUTE_TYPE.clone());
    headers.insert("x-compute-characters", characters.into());
    headers
}

pub(super) fn timing_headers(answer: &Answer, characters: usize) -> HeaderMap {
    let (timings, usage) = (answer.timings, answer.usage);
    let mut headers = stream_headers(characters);
    headers.insert("x-prompt-tokens", usage.prompt_tokens.into());
    headers.insert("x-generated-tokens", usage.generated_tokens.into());
    if let Ok(seconds) = format!("{:.6}", timings.total.as_secs_f64()).parse() {
        headers.insert("x-compute-time", seconds);
    }
    let counts = answer.choices.iter().map(|one| one.end.generated_tokens);
    let steps = counts.max().unwrap_or(0).max(1);
    for (name, duration) in [
        ("x-total-time", timings.total),
        ("x-validation-time", timings.validation),
        ("x-queue-time", timings.queue),
        ("x-inference-time", timings.inference),
        ("x-time-per-token", timings.inference / steps),
    ] {
        headers.insert(name, (duration.as_millis() as u64).into());
    }
    headers
}
