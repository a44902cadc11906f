//! `/generate`, `/generate_stream`, and `/`, which does either.

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;

use super::request::GenerateRequest;
use super::response::GenerateResponse;
use super::stream::{StreamResponse, TokenEvents};
use super::{Tgi, TgiError};
use crate::api::headers::stream_headers;
use crate::api::{JsonBody, Reply, sse, whole};
use crate::{Answer, Generator, Tokenizer};

/// `/` follows the Inference API: it echoes the prompt by default, and answers in an array.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    Named,
    Root,
}

/// Generate a whole answer
#[utoipa::path(post, path = "/generate", tag = "TGI", request_body = GenerateRequest, responses(
    (status = 200, description = "The answer", body = GenerateResponse),
    (status = "default", description = "An error", body = TgiError),
))]
pub(super) async fn generate(
    State(generator): State<Generator>,
    JsonBody(request, _): JsonBody<GenerateRequest, Tgi>,
) -> Reply<Tgi> {
    collected(&generator, request, Route::Named).await
}

/// Stream an answer, token by token
#[utoipa::path(post, path = "/generate_stream", tag = "TGI", request_body = GenerateRequest, responses(
    (status = 200, description = "Events", body = StreamResponse, content_type = "text/event-stream"),
    (status = "default", description = "An error", body = TgiError),
))]
pub(super) async fn generate_stream(
    State(generator): State<Generator>,
    JsonBody(request, _): JsonBody<GenerateRequest, Tgi>,
) -> Reply<Tgi> {
    streamed(&generator, request, Route::Named).await
}

/// Generate or stream, as `stream` says
#[utoipa::path(post, path = "/", tag = "TGI", request_body = GenerateRequest, responses(
    (status = 200, description = "An array of one answer, or events", content(
        (Vec<GenerateResponse> = "application/json"), (StreamResponse = "text/event-stream"))),
    (status = "default", description = "An error", body = TgiError),
))]
pub(in crate::api) async fn root(
    State(generator): State<Generator>,
    JsonBody(request, _): JsonBody<GenerateRequest, Tgi>,
) -> Reply<Tgi> {
    match request.stream {
        Some(true) => streamed(&generator, request, Route::Root).await,
        _ => collected(&generator, request, Route::Root).await,
    }
}

async fn collected(generator: &Generator, request: GenerateRequest, route: Route) -> Reply<Tgi> {
    let (prompt, layout) = request.into_prompt(false, route == Route::Root)?;
    let answer = generator.answer(prompt).await?;
    let characters = layout.characters;
    let write = move |answer: &Answer, tokenizer: &Tokenizer| {
        let response = GenerateResponse::new(answer, &layout, tokenizer);
        match route {
            Route::Named => Json(response).into_response(),
            Route::Root => Json([response]).into_response(),
        }
    };
    Ok(whole::respond(answer, characters, generator.model(), write).await?)
}

async fn streamed(generator: &Generator, request: GenerateRequest, route: Route) -> Reply<Tgi> {
    let (prompt, layout) = request.into_prompt(true, route == Route::Root)?;
    let generation = generator.stream(prompt).await?;
    let headers = stream_headers(layout.characters);
    let encoder = TokenEvents::new(generator.model().clone(), layout);
    Ok((headers, sse::respond(generation, encoder).await).into_response())
}
