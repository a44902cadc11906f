//! SageMaker's one route, which takes any of three bodies.

use axum::Router;
use axum::extract::{Request, State};
use axum::response::IntoResponse;
use axum::routing::post;
use serde::Deserialize;
use serde::de::IgnoredAny;
use utoipa::{OpenApi, ToSchema};

use super::openai::{self, OpenAi};
use super::tgi::{self, Tgi};
use super::{JsonBody, Reply, body};
use crate::{Error, ErrorKind, Generator};

#[derive(OpenApi)]
#[openapi(paths(invocations))]
pub(super) struct ApiDoc;

pub(super) fn routes() -> Router<Generator> {
    Router::new().route("/invocations", post(invocations))
}

/// The body of `/`, `/v1/chat/completions` or `/v1/completions`, with all of its fields.
#[derive(Deserialize, ToSchema)]
struct Invocation {
    #[schema(value_type = Option<Value>)]
    inputs: Option<IgnoredAny>,
    #[schema(value_type = Option<Value>)]
    messages: Option<IgnoredAny>,
    #[schema(value_type = Option<Value>)]
    prompt: Option<IgnoredAny>,
}

/// Answer as the route that the body is meant for
#[utoipa::path(post, path = "/invocations", tag = "TGI", request_body = Invocation, responses(
    (status = 200, description = "That route's response", content(
        (Value = "application/json"), (String = "text/event-stream"))),
    (status = "default", description = "That route's error", body = Value),
))]
async fn invocations(generator: State<Generator>, request: Request) -> Reply<Tgi> {
    let bytes = body::read(request).await?;
    let keys: Invocation = body::parse(bytes.clone()).await?;
    if keys.inputs.is_some() {
        tgi::root(generator, JsonBody::parse(bytes).await?).await
    } else if keys.messages.is_some() {
        let reply = async { openai::chat(generator, JsonBody::parse(bytes).await?).await };
        Ok(Reply::<OpenAi>::into_response(reply.await))
    } else if keys.prompt.is_some() {
        let reply = async { openai::complete(generator, JsonBody::parse(bytes).await?).await };
        Ok(Reply::<OpenAi>::into_response(reply.await))
    } else {
        let message = "the body needs `inputs`, `messages` or `prompt`";
        Err(Error::new(ErrorKind::Invalid, message).into())
    }
}
