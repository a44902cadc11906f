//! TGI's `/tokenize`, and its `/chat_tokenize`, which takes OpenAI's chat request. vLLM has a
//! `/tokenize` too, with other bodies.

mod limit;
mod vllm;

use std::borrow::Cow;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use futures_util::stream;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tgi_trtllm_chat::Conversation;
use utoipa::{OpenApi, ToSchema};

use self::limit::check_count;
use super::openai::ChatRequest;
use super::tgi::{Tgi, TgiError};
use super::{JsonBody, Reply, body};
use crate::tokenizer::Span;
use crate::{Error, Generator, Model, Options};

const TOKENS_PER_FRAME: usize = 512;

#[derive(OpenApi)]
#[openapi(paths(tokenize, chat_tokenize, vllm::detokenize))]
pub(super) struct ApiDoc;

pub(super) fn routes() -> Router<Generator> {
    Router::new()
        .route("/tokenize", post(tokenize))
        .route("/chat_tokenize", post(chat_tokenize))
        .route("/detokenize", post(vllm::detokenize))
}

#[derive(Deserialize, ToSchema)]
struct TokenizeRequest {
    /// TGI's name for the text. The answer is a list of tokens.
    inputs: Option<String>,
    /// vLLM's name for the text. The answer and any error are vLLM's too.
    prompt: Option<String>,
    /// Makes the body a chat request, which is answered as by vLLM.
    #[schema(value_type = Option<Vec<Object>>)]
    messages: Option<IgnoredAny>,
    /// By default true for a text and false for a chat.
    add_special_tokens: Option<bool>,
    /// Adds `token_strs` to vLLM's answer.
    return_token_strs: Option<bool>,
}

#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "describes the reply in the OpenAPI document")]
enum TokenizeResponse<'a> {
    Tgi(Vec<TextToken<'a>>),
    Vllm(vllm::TokenIds<'a>),
}

#[derive(Serialize, ToSchema)]
struct TextToken<'a> {
    id: u32,
    text: Cow<'a, str>,
    /// Offsets into the text, in bytes.
    start: usize,
    stop: usize,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "describes the reply, which is written in parts")]
struct ChatTokenizeResponse<'a> {
    tokenize_response: Vec<TextToken<'a>>,
    templated_text: &'a str,
}

/// Split a text into tokens
#[utoipa::path(post, path = "/tokenize", tag = "TGI", request_body = TokenizeRequest, responses(
    (status = 200, description = "The tokens", body = TokenizeResponse),
    (status = "default", description = "An error, as TGI's or as OpenAI's", body = Value),
))]
async fn tokenize(State(generator): State<Generator>, request: Request) -> Reply<Tgi> {
    let bytes = body::read(request).await?;
    let request: TokenizeRequest = body::parse(bytes.clone()).await?;
    let add_special_tokens = request.add_special_tokens.unwrap_or(true);
    let with_names = request.return_token_strs == Some(true);
    let text = match (request.inputs, request.messages, request.prompt) {
        (Some(text), ..) => generator.expand_markdown(text).await?,
        (_, Some(_), _) => {
            let reply = async {
                let (options, conversation) = read_chat(body::parse(bytes).await?)?;
                vllm::refuse_tokenizer_options(&conversation)?;
                let (text, special) = render(&generator, options, conversation).await?;
                vllm::tokenize(&generator, text, special, with_names).await
            };
            return Ok(reply.await.into_response());
        }
        (.., Some(text)) => {
            drop(bytes);
            let reply = vllm::tokenize(&generator, text, add_special_tokens, with_names);
            return Ok(reply.await.into_response());
        }
        _ => return Err(Error::invalid("inputs", "is required, or `prompt` or `messages`").into()),
    };
    drop(bytes);
    let respond = move |model: &Model, text: String| {
        Ok(Tokens::of(model, text, add_special_tokens)?.respond("", String::new()))
    };
    Ok(generator.tokenizing(text, respond).await?)
}

/// Show the prompt and the tokens that a chat becomes
#[utoipa::path(post, path = "/chat_tokenize", tag = "TGI", request_body = ChatRequest, responses(
    (status = 200, description = "The prompt and its tokens", body = ChatTokenizeResponse),
    (status = "default", description = "An error", body = TgiError),
))]
async fn chat_tokenize(
    State(generator): State<Generator>,
    JsonBody(request, _): JsonBody<ChatRequest, Tgi>,
) -> Reply<Tgi> {
    let (options, conversation) = read_chat(request)?;
    let (text, add_special_tokens) = render(&generator, options, conversation).await?;
    let respond = move |model: &Model, text: String| {
        let after = format!(r#","templated_text":{}}}"#, Value::from(text.as_str()));
        let tokens = Tokens::of(model, text, add_special_tokens)?;
        Ok(tokens.respond(r#"{"tokenize_response":"#, after))
    };
    Ok(generator.tokenizing(text, respond).await?)
}

fn read_chat(mut request: ChatRequest) -> Result<(Options, Conversation), Error> {
    Ok((request.take_options()?, request.take_conversation()?))
}

/// A chat's prompt, and whether the tokenizer is to add its special tokens.
async fn render(
    generator: &Generator,
    options: Options,
    conversation: Conversation,
) -> Result<(String, bool), Error> {
    let text = generator.render(conversation, options.grammar.as_ref());
    Ok((text.await?, options.add_special_tokens.unwrap_or(false)))
}

/// A text's tokens, kept small: as JSON they can take fifty times the text's size.
struct Tokens {
    text: String,
    /// Id, start and stop. The limit on the text keeps offsets within 32 bits.
    spans: Vec<[u32; 3]>,
}

impl Tokens {
    fn of(model: &Model, text: String, add_special_tokens: bool) -> Result<Self, Error> {
        let pack = |Span { id, start, stop }| [id, start as u32, stop as u32];
        let spans = (model.tokenizer()).map_spans(&text, add_special_tokens, pack)?;
        check_count(model, spans.len())?;
        Ok(Self { text, spans })
    }

    /// The tokens as a JSON array between two texts, written as the client reads it.
    fn respond(self, before: &'static str, after: String) -> Response {
        let starts = (0..self.spans.len()).step_by(TOKENS_PER_FRAME);
        let frames = starts.map(move |start| self.frame(start));
        let whole = [before, "["].map(|text| Ok(text.into())).into_iter();
        let whole = whole
            .chain(frames)
            .chain([Ok("]".into()), Ok(after.into())]);
        let body = Body::from_stream(stream::iter(whole));
        ([(CONTENT_TYPE, "application/json")], body).into_response()
    }

    fn frame(&self, first: usize) -> serde_json::Result<Vec<u8>> {
        let mut frame = Vec::new();
        let spans = self.spans[first..].iter().take(TOKENS_PER_FRAME);
        for (index, &[id, start, stop]) in (first..).zip(spans) {
            if index > 0 {
                frame.push(b',');
            }
            let (start, stop) = (start as usize, stop as usize);
            let bytes = self.text.as_bytes().get(start..stop).unwrap_or_default();
            let text = String::from_utf8_lossy(bytes);
            serde_json::to_writer(
                &mut frame,
                &TextToken {
                    id,
                    text,
                    start,
                    stop,
                },
            )?;
        }
        Ok(frame)
    }
}
