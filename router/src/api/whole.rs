//! Writes whole answers without holding up streams.

use std::sync::{Arc, LazyLock};

use axum::response::{IntoResponse, Response};

use super::headers::timing_headers;
use crate::workers::Workers;
use crate::{Answer, Error, Model, Tokenizer};

/// Sized by the answer's count of log probabilities: a few thousand take a millisecond to write.
static WRITERS: LazyLock<Workers> = LazyLock::new(|| Workers::new(4096, 1 << 18, 2));

/// Adds TGI's headers to what `write` makes of the answer to a prompt of so many `characters`.
pub(super) async fn respond(
    answer: Answer,
    characters: usize,
    model: &Arc<Model>,
    write: impl FnOnce(&Answer, &Tokenizer) -> Response + Send + 'static,
) -> Result<Response, Error> {
    let choices = answer.choices.iter().chain(&answer.runners_up);
    let tokens = choices.flat_map(|choice| choice.prefill.tokens.iter().chain(&choice.tokens));
    let logprobs: usize = tokens.map(|token| 1 + token.top.len()).sum();
    let model = model.clone();
    let respond = move || {
        let headers = timing_headers(&answer, characters);
        Ok((headers, write(&answer, model.tokenizer())).into_response())
    };
    WRITERS.run(logprobs, respond).await
}
