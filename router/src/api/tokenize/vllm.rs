//! vLLM's `/tokenize` and `/detokenize`.

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use serde::{Deserialize, Serialize, Serializer};
use tgi_trtllm_bridge::TokenId;
use tgi_trtllm_chat::Conversation;
use utoipa::ToSchema;

use super::limit::check_count;
use crate::api::openai::{OpenAi, OpenAiError};
use crate::api::{JsonBody, Reply};
use crate::{Error, Generator, Model, Tokenizer};

#[derive(Serialize, ToSchema)]
pub(super) struct TokenIds<'a> {
    count: usize,
    max_model_len: u32,
    tokens: &'a [u32],
    /// Each token as the vocabulary spells it.
    #[schema(value_type = Option<Vec<String>>)]
    token_strs: Option<Names<'a>>,
}

/// Looked up as they are written, since a string for each would take many times the text's size.
struct Names<'a>(&'a [TokenId], &'a Tokenizer);

impl Serialize for Names<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(|&id| self.1.name(id).unwrap_or_default()))
    }
}

/// Arguments of transformers' `apply_chat_template`, whose sender expects them to shape the tokens.
pub(super) fn refuse_tokenizer_options(conversation: &Conversation) -> Result<(), Error> {
    let names = [
        "tokenize",
        "padding",
        "max_length",
        "tokenizer_kwargs",
        "return_dict",
        "return_tensors",
    ];
    match (names.iter()).find(|name| conversation.variables.contains_key(**name)) {
        Some(name) => {
            let problem = format!("cannot set the tokenizer's option `{name}`; leave it out");
            Err(Error::invalid("chat_template_kwargs", problem))
        }
        None => Ok(()),
    }
}

pub(super) async fn tokenize(
    generator: &Generator,
    text: String,
    add_special_tokens: bool,
    with_names: bool,
) -> Reply<OpenAi> {
    let max_model_len = generator.client().backend().limits.max_total_tokens;
    let respond = move |model: &Model, text: String| {
        let tokens = &model.tokenizer().encode(&text, add_special_tokens)?;
        check_count(model, tokens.len())?;
        let answer = TokenIds {
            count: tokens.len(),
            max_model_len,
            tokens,
            token_strs: with_names.then(|| Names(tokens, model.tokenizer())),
        };
        Ok(Json(answer).into_response())
    };
    Ok(generator.tokenizing(text, respond).await?)
}

#[derive(Deserialize, ToSchema)]
pub(super) struct DetokenizeRequest {
    tokens: Vec<u32>,
}

#[derive(Serialize, ToSchema)]
struct DetokenizeResponse {
    /// Special tokens included.
    prompt: String,
}

/// Turn token ids into text
#[utoipa::path(post, path = "/detokenize", tag = "OpenAI", request_body = DetokenizeRequest, responses(
    (status = 200, description = "The text", body = DetokenizeResponse),
    (status = "default", description = "An error", body = OpenAiError),
))]
pub(super) async fn detokenize(
    State(generator): State<Generator>,
    JsonBody(request, _): JsonBody<DetokenizeRequest, OpenAi>,
) -> Reply<OpenAi> {
    check_count(generator.model(), request.tokens.len())?;
    let prompt = generator.detokenize(request.tokens).await?;
    Ok(Json(DetokenizeResponse { prompt }).into_response())
}
