//! Who may call the server: the API key, and the origins that browsers may call from.

use std::time::Duration;

use axum::extract::Request;
use axum::http::{HeaderValue, Method, Uri, header};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use super::probes::is_probe;
use crate::serving::SetupError;
use crate::{Error, ErrorKind};

/// Pages that describe the server, and those below them. Any other route needs the key, so a new
/// one is guarded from the start.
const PUBLIC_PAGES: [&str; 5] = ["/info", "/v1/models", "/v2", "/docs", "/api-doc"];

pub(super) struct ApiKey(Box<[u8]>);

impl ApiKey {
    pub(super) fn new(key: &str) -> Result<Self, SetupError> {
        // A secret made from a file often ends in a newline, which no header can carry.
        let key = key.trim();
        if key.is_empty() || HeaderValue::from_str(key).is_err() {
            let message = "--api-key is empty or holds a control character. Give one line of text.";
            return Err(SetupError(message.into()));
        }
        Ok(Self(key.as_bytes().into()))
    }

    pub(super) fn check(&self, request: &Request) -> Result<(), Error> {
        let header = |name| request.headers().get(name).map(HeaderValue::as_bytes);
        let bearer = header(header::AUTHORIZATION.as_str()).and_then(bearer_token);
        let mut offered = bearer.into_iter().chain(header("x-api-key"));
        if is_public(request) || offered.any(|key| key.ct_eq(&self.0).into()) {
            return Ok(());
        }
        let message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`";
        Err(Error::new(ErrorKind::Unauthorized, message))
    }
}

fn bearer_token(authorization: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = authorization.split_at_checked("bearer ".len())?;
    scheme
        .eq_ignore_ascii_case(b"bearer ")
        .then(|| token.trim_ascii())
}

fn is_public(request: &Request) -> bool {
    let under = |page| {
        let rest = request.uri().path().strip_prefix(page);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    };
    matches!(*request.method(), Method::GET | Method::HEAD)
        && (is_probe(request) || PUBLIC_PAGES.into_iter().any(under))
}

/// `None` when no origin is allowed.
pub(super) fn cors(origins: &[String]) -> Result<Option<CorsLayer>, SetupError> {
    if origins.is_empty() {
        return Ok(None);
    }
    let allowed = if origins.iter().any(|origin| origin == "*") {
        AllowOrigin::any()
    } else {
        let origins: Result<Vec<_>, _> = origins.iter().map(|text| origin(text)).collect();
        AllowOrigin::list(origins?)
    };
    let layer = CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        // Client libraries add headers of their own, and `*` would not cover `Authorization`.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(Any)
        .max_age(Duration::from_secs(600));
    Ok(Some(layer))
}

/// Browsers send an origin in lower case and with no path, and it must match exactly.
fn origin(text: &str) -> Result<HeaderValue, SetupError> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let whole = |uri: Uri| uri.scheme().is_some() && uri.path() == "/";
    let value = HeaderValue::from_str(&origin).ok();
    value
        .filter(|_| origin.parse().is_ok_and(whole))
        .ok_or_else(|| {
            SetupError(format!(
                "--cors-allow-origin takes * or origins such as https://app.example, not {text:?}."
            ))
        })
}
