//! `/v1/completions`.

mod choice;
mod echo;
mod request;

use std::sync::Arc;

use axum::extract::State;
use axum::response::IntoResponse;

use self::choice::{CompletionChoice, Layout, Stretch};
use self::request::CompletionRequest;
use super::envelope::{Chunks, Completion, Envelope, PromptReport};
use super::{OpenAi, OpenAiError};
use crate::api::headers::stream_headers;
use crate::api::sse::{self, Encoder, Events};
use crate::api::{JsonBody, Reply, whole};
use crate::{Answer, Generation, Generator, Model, Step, Tokenizer};

/// Continue one prompt or several
#[utoipa::path(post, path = "/v1/completions", tag = "OpenAI", request_body = CompletionRequest, responses(
    (status = 200, description = "The answer, or chunks and then `[DONE]`", content(
        (Completion<CompletionChoice> = "application/json"),
        (Completion<CompletionChoice> = "text/event-stream"))),
    (status = "default", description = "An error", body = OpenAiError),
))]
pub(in crate::api) async fn complete(
    State(generator): State<Generator>,
    JsonBody(mut request, _): JsonBody<CompletionRequest, OpenAi>,
) -> Reply<OpenAi> {
    let characters = request.characters();
    let (prompt, layout) = request.take_prompt()?;
    let model = generator.model();
    let envelope = Envelope::new(
        "cmpl-",
        "text_completion",
        generator.name_for(&prompt.options),
    );
    if request.stream == Some(true) {
        let generation = generator.stream(prompt).await?;
        let encoder = CompletionEvents {
            model: model.clone(),
            chunks: Chunks::new(&envelope, request.stream_options),
            layout,
            offsets: vec![0; generation.choices()],
        };
        let events = sse::respond(generation, encoder).await;
        return Ok((stream_headers(characters), events).into_response());
    }

    let answer = generator.answer(prompt).await?;
    let write = move |answer: &Answer, tokenizer: &Tokenizer| {
        let choices = answer.choices.iter().enumerate().map(|(index, choice)| {
            let all = Stretch {
                index,
                prompt: Some((&choice.prompt, &choice.prefill.tokens)),
                text: &choice.text,
                tokens: &choice.tokens,
                end: Some(&choice.end),
                is_whole: true,
            };
            CompletionChoice::new(all, &mut 0, &layout, tokenizer)
        });
        envelope.respond(choices.collect(), answer.usage, PromptReport::default())
    };
    Ok(whole::respond(answer, characters, model, write).await?)
}

struct CompletionEvents {
    model: Arc<Model>,
    chunks: Chunks,
    layout: Layout,
    /// Each choice's `text_offset` so far.
    offsets: Vec<usize>,
}

impl Encoder for CompletionEvents {
    type Api = OpenAi;

    fn step(&mut self, step: Step, generation: &Generation, events: &mut Events) {
        let prefill = step.prefill.as_deref();
        let stretch = Stretch {
            index: step.choice,
            prompt: prefill.map(|found| (&**generation.prompt(step.choice), &*found.tokens)),
            text: &step.content(),
            tokens: step.token.as_slice(),
            end: step.end.as_deref(),
            is_whole: false,
        };
        let offset = &mut self.offsets[step.choice];
        let choice = CompletionChoice::new(stretch, offset, &self.layout, self.model.tokenizer());
        self.chunks.write(&choice, generation.usage(), events);
    }

    fn end(&mut self, generation: &Generation, events: &mut Events) {
        self.chunks.end(generation.usage(), events);
    }
}
