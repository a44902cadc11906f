//! `/tokenize` and `/chat_tokenize`.

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Tgi, TgiError};
use crate::dialects::openai::ChatRequest;
use crate::dialects::{JsonBody, Reply};
use crate::tokenizer::Span;
use crate::{Error, Generator, Model};

#[derive(Deserialize, ToSchema)]
pub(super) struct TokenizeRequest {
    inputs: String,
    /// True by default.
    add_special_tokens: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct TextToken {
    id: u32,
    text: String,
    /// Offsets into the text, in bytes.
    start: usize,
    stop: usize,
}

#[derive(Serialize, ToSchema)]
struct ChatTokenizeResponse {
    tokenize_response: Vec<TextToken>,
    templated_text: String,
}

/// Split a text into tokens
#[utoipa::path(post, path = "/tokenize", tag = "TGI", request_body = TokenizeRequest, responses(
    (status = 200, description = "The tokens", body = Vec<TextToken>),
    (status = "default", description = "An error", body = TgiError),
))]
pub(super) async fn tokenize(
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
pub(super) async fn chat_tokenize(
    State(generator): State<Generator>,
    JsonBody(mut request, _): JsonBody<ChatRequest, Tgi>,
) -> Reply<Tgi> {
    let (options, conversation) = (request.take_options()?, request.take_conversation()?);
    let text = generator.render(conversation, options.grammar.as_ref());
    let add_special_tokens = options.add_special_tokens.unwrap_or(false);
    let respond = move |model: &Model, text: String| {
        let response = ChatTokenizeResponse {
            tokenize_response: tokens(model, &text, add_special_tokens)?,
            templated_text: text,
        };
        Ok(Json(response).into_response())
    };
    Ok(generator.tokenizing(text.await?, respond).await?)
}

fn tokens(model: &Model, text: &str, add_special_tokens: bool) -> Result<Vec<TextToken>, Error> {
    let token = |Span { id, start, stop }| {
        let bytes = text.as_bytes().get(start..stop).unwrap_or_default();
        TextToken {
            id,
            text: String::from_utf8_lossy(bytes).into(),
            start,
            stop,
        }
    };
    let spans = model.tokenizer().spans(text, add_special_tokens)?;
    Ok(spans.into_iter().map(token).collect())
}
