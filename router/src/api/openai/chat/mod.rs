//! `/v1/chat/completions`.

mod messages;
mod request;
mod response;
mod stream;
mod tools;

use axum::extract::State;
use axum::response::IntoResponse;

pub(in crate::api) use self::request::ChatRequest;
use self::response::ChatChoice;
use self::stream::{ChatChunkChoice, ChatEvents};
use super::envelope::{Chunks, Completion, Envelope, PromptReport};
use super::{OpenAi, OpenAiError};
use crate::api::headers::stream_headers;
use crate::api::{JsonBody, Reply, sse, whole};
use crate::{Answer, Generator, Tokenizer};

/// Answer a chat
#[utoipa::path(post, path = "/v1/chat/completions", tag = "OpenAI", request_body = ChatRequest, responses(
    (status = 200, description = "The answer, or chunks and then `[DONE]`", content(
        (Completion<ChatChoice> = "application/json"),
        (Completion<ChatChunkChoice> = "text/event-stream"))),
    (status = "default", description = "An error", body = OpenAiError),
))]
pub(in crate::api) async fn chat(
    State(generator): State<Generator>,
    JsonBody(mut request, _): JsonBody<ChatRequest, OpenAi>,
) -> Reply<OpenAi> {
    let characters = request.characters();
    let prompt = request.take_prompt()?;
    let report = request.report();
    let model = generator.model();
    let name = generator.name_for(&prompt.options);
    if request.stream == Some(true) {
        let generation = generator.stream(prompt).await?;
        let envelope = Envelope::new("chatcmpl-", "chat.completion.chunk", name);
        let chunks = Chunks::new(&envelope, request.stream_options);
        let encoder = ChatEvents::new(model.clone(), chunks, report);
        let events = sse::respond(generation, encoder).await;
        return Ok((stream_headers(characters), events).into_response());
    }

    let envelope = Envelope::new("chatcmpl-", "chat.completion", name);
    let answer = generator.answer(prompt).await?;
    let write = move |answer: &Answer, tokenizer: &Tokenizer| {
        let choice = |(index, choice)| ChatChoice::new(index, choice, report, tokenizer);
        let choices = answer.choices.iter().enumerate().map(choice);
        let first = &answer.choices[0];
        let prompt = PromptReport {
            prompt_token_ids: Some(report.token_ids.then_some(&first.prompt)),
            prompt_logprobs: Some(report.prompt(&first.prefill.tokens, tokenizer)),
        };
        envelope.respond(choices.collect(), answer.usage, prompt)
    };
    Ok(whole::respond(answer, characters, model, write).await?)
}
