//! Errors in the format of the client's own API.

use std::marker::PhantomData;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Serialize;

use crate::{Error, ErrorKind};

pub(crate) trait Api: Send + Sync + 'static {
    /// The `event:` name of an error inside a stream, in an API that names its events.
    const ERROR_EVENT: Option<&'static str> = None;

    fn status(kind: ErrorKind) -> StatusCode {
        usual_status(kind)
    }

    fn error_body(error: &Error) -> impl Serialize;

    /// The response carries the error, so that the serving layer can report it.
    fn error_response(error: &Error) -> Response {
        let (status, body) = (Self::status(error.kind()), Json(Self::error_body(error)));
        (status, Extension(error.clone()), body).into_response()
    }
}

pub(crate) fn usual_status(kind: ErrorKind) -> StatusCode {
    use ErrorKind::*;
    match kind {
        Malformed | Invalid | ContextLength | Template => StatusCode::BAD_REQUEST,
        Unauthorized => StatusCode::UNAUTHORIZED,
        NotFound => StatusCode::NOT_FOUND,
        MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
        Timeout => StatusCode::REQUEST_TIMEOUT,
        TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Overloaded => StatusCode::TOO_MANY_REQUESTS,
        Generation | Internal => StatusCode::INTERNAL_SERVER_ERROR,
        Unavailable => StatusCode::SERVICE_UNAVAILABLE,
    }
}

/// What a handler of API `A` returns. `?` turns an [`Error`] into its failure.
pub(crate) type Reply<A> = Result<Response, Failure<A>>;

pub(crate) struct Failure<A>(Error, PhantomData<A>);

impl<A> From<Error> for Failure<A> {
    fn from(error: Error) -> Self {
        Self(error, PhantomData)
    }
}

impl<A: Api> IntoResponse for Failure<A> {
    fn into_response(self) -> Response {
        A::error_response(&self.0)
    }
}
