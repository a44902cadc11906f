//! TGI's `/tokenize`, and its `/chat_tokenize`, which takes OpenAI's chat request.

use std::borrow::Cow;

use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::post;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use utoipa::{OpenApi, ToSchema};

use super::openai::ChatRequest;
use super::tgi::{Tgi, TgiError};
use super::{JsonBody, Reply};
use crate::tokenizer::Span;
use crate::{Error, Generator, Model};

#[derive(OpenApi)]
#[openapi(paths(tokenize, chat_tokenize))]
pub(super) struct ApiDoc;

pub(super) fn routes() -> Router<Generator> {
    Router::new()
        .route("/tokenize", post(tokenize))
        .route("/chat_tokenize", post(chat_tokenize))
}

#[derive(Deserialize, ToSchema)]
struct TokenizeRequest {
    inputs: String,
    /// True by default.
    add_special_tokens: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct TextToken<'a> {
    id: u32,
    text: Cow<'a, str>,
    /// Offsets into the text, in bytes.
    start: usize,
    stop: usize,
}

#[derive(Serialize, ToSchema)]
struct ChatTokenizeResponse<'a> {
    tokenize_response: Vec<TextToken<'a>>,
    templated_text: &'a str,
}

/// Split a text into tokens
#[utoipa::path(post, path = "/tokenize", tag = "TGI", request_body = TokenizeRequest, responses(
    (status = 200, description = "The tokens", body = Vec<TextToken>),
    (status = "default", description = "An error", body = TgiError),
))]
async fn tokenize(
    State(generator): State<Generator>,
    JsonBody(request, _): JsonBody<TokenizeRequest, Tgi>,
) -> Reply<Tgi> {
    let add_special_tokens = request.add_special_tokens.unwrap_or(true);
    let respond = move |model: &Model, text: String| {
        Ok(Json(tokens(model, &text, add_special_tokens)?).into_response())
    };
    Ok(generator.tokenizing(request.inputs, respond).await?)
}

/// Show the prompt and the tokens that a chat becomes
#[utoipa::path(post, path = "/chat_tokenize", tag = "TGI", request_body = ChatRequest, responses(
    (status = 200, description = "The prompt and its tokens", body = ChatTokenizeResponse),
    (status = "default", description = "An error", body = TgiError),
))]
async fn chat_tokenize(
    State(generator): State<Generator>,
    JsonBody(mut request, _): JsonBody<ChatRequest, Tgi>,
) -> Reply<Tgi> {
    let (options, conversation) = (request.take_options()?, request.take_conversation()?);
    let text = generator.render(conversation, options.grammar.as_ref());
    let add_special_tokens = options.add_special_tokens.unwrap_or(false);
    let respond = move |model: &Model, text: String| {
        let response = ChatTokenizeResponse {
            tokenize_response: tokens(model, &text, add_special_tokens)?,
            templated_text: &text,
        };
        Ok(Json(response).into_response())
    };
    Ok(generator.tokenizing(text.await?, respond).await?)
}

fn tokens<'a>(
    model: &Model,
    text: &'a str,
    add_special_tokens: bool,
) -> Result<Vec<TextToken<'a>>, Error> {
    let token = |Span { id, start, stop }| {
        let bytes = text.as_bytes().get(start..stop).unwrap_or_default();
        TextToken {
            id,
            text: String::from_utf8_lossy(bytes),
            start,
            stop,
        }
    };
    let spans = model.tokenizer().spans(text, add_special_tokens)?;
    Ok(spans.into_iter().map(token).collect())
}
