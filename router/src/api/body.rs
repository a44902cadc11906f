//! Reads JSON bodies as clients send them, and names the field when one is wrong.

use std::fmt;
use std::marker::PhantomData;
use std::sync::LazyLock;

use axum::extract::{FromRequest, Request};
use bytes::Bytes;
use serde::de::{self, DeserializeOwned, Unexpected};
use serde::{Deserialize, Deserializer};
use serde_json::error::Category;
use utoipa::ToSchema;

use super::{Api, Failure};
use crate::workers::Workers;
use crate::{Error, ErrorKind};

/// Sized by the body's bytes. A parsed body can take forty times its size in memory.
static PARSERS: LazyLock<Workers> = LazyLock::new(|| Workers::new(64 << 10, 1 << 20, 2));
/// The parser quotes a wrong value whole, and that could be megabytes.
const MAX_QUOTED_CHARS: usize = 300;

/// A JSON body of any content type, refused in API `A`: `JsonBody(body, _)`.
pub(crate) struct JsonBody<T, A>(pub(crate) T, pub(crate) PhantomData<A>);

impl<S: Sync, T: DeserializeOwned + Send + 'static, A: Api> FromRequest<S> for JsonBody<T, A> {
    type Rejection = Failure<A>;

    async fn from_request(request: Request, _: &S) -> Result<Self, Self::Rejection> {
        Ok(Self::parse(read(request).await?).await?)
    }
}

impl<T: DeserializeOwned + Send + 'static, A> JsonBody<T, A> {
    pub(super) async fn parse(bytes: Bytes) -> Result<Self, Error> {
        Ok(Self(parse(bytes).await?, PhantomData))
    }
}

/// The serving layer has already bounded the body's size and time.
pub(super) async fn read(request: Request) -> Result<Bytes, Error> {
    let bytes = axum::body::to_bytes(request.into_body(), usize::MAX).await;
    let unreadable = |cause| format!("the body could not be read: {cause}");
    bytes.map_err(|cause| Error::new(ErrorKind::Malformed, unreadable(cause)))
}

pub(super) async fn parse<T: DeserializeOwned + Send + 'static>(bytes: Bytes) -> Result<T, Error> {
    PARSERS.run(bytes.len(), move || parse_now(&bytes)).await
}

pub(super) fn parse_now<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    if !bytes.trim_ascii_start().starts_with(b"{") {
        let message = "the body must be a JSON object";
        return Err(Error::new(ErrorKind::Malformed, message));
    }
    serde_json::from_slice(bytes).map_err(|error| explain::<T>(bytes, &error))
}

fn explain<T: DeserializeOwned>(bytes: &[u8], error: &serde_json::Error) -> Error {
    let cause = shorten(&error.to_string());
    if cause.starts_with("recursion limit exceeded") {
        let message = "the body is nested too deeply: the limit is 127 levels";
        return Error::new(ErrorKind::Invalid, message);
    }
    if error.classify() != Category::Data {
        let message = format!("the body is not valid JSON: {cause}");
        return Error::new(ErrorKind::Malformed, message);
    }
    // Tracking the path costs an allocation for each key, so only a failed body pays for it.
    let mut deserializer = serde_json::Deserializer::from_slice(bytes);
    let tracked = serde_path_to_error::deserialize::<_, T>(&mut deserializer).err();
    let path = tracked.map(|error| shorten(&error.path().to_string()));
    let path = path.filter(|path| path != ".");
    let missing = cause.strip_prefix("missing field `");
    match (path, missing.and_then(|rest| rest.split('`').next())) {
        (Some(path), Some(field)) => Error::invalid(format!("{path}.{field}"), "is required"),
        (None, Some(field)) => Error::invalid(field.to_owned(), "is required"),
        (Some(path), None) => Error::invalid(path, format!("is wrong: {cause}")),
        (None, None) => Error::new(ErrorKind::Invalid, format!("the body is wrong: {cause}")),
    }
}

fn shorten(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

/// A whole number, 0 or more.
// It may be written `5.0`, and one too large for any limit is taken as the largest.
#[derive(Clone, Copy, Debug, ToSchema)]
pub(crate) struct Count(pub(crate) u32);

impl Count {
    pub(crate) fn get(self) -> u32 {
        self.0
    }
}

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let whole = deserializer.deserialize_any(WholeNumber { least: 0 })?;
        Ok(Self(u32::try_from(whole).unwrap_or(u32::MAX)))
    }
}

/// Any 64-bit integer. -1 draws a fresh seed, as none does.
#[derive(Clone, Copy, Debug, ToSchema)]
#[schema(value_type = i64)]
pub(crate) struct Seed(i128);

impl Seed {
    pub(crate) fn get(self) -> Option<u64> {
        (self.0 != -1).then_some(self.0 as u64)
    }
}

impl<'de> Deserialize<'de> for Seed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let least = i64::MIN.into();
        Ok(Self(deserializer.deserialize_any(WholeNumber { least })?))
    }
}

/// A whole number. Lower is served sooner, and the default is 0.
#[derive(Clone, Copy, Debug, ToSchema)]
pub(crate) struct Priority(pub(crate) i64);

impl<'de> Deserialize<'de> for Priority {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let least = i64::MIN.into();
        let whole = deserializer.deserialize_any(WholeNumber { least })?;
        Ok(Self(i64::try_from(whole).unwrap_or(i64::MAX)))
    }
}

struct WholeNumber {
    least: i128,
}

impl de::Visitor<'_> for WholeNumber {
    type Value = i128;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self.least {
            0 => "a whole number, 0 or more",
            _ => "a whole number",
        })
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<i128, E> {
        Ok(number.into())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<i128, E> {
        let whole = Some(number.into()).filter(|&whole| whole >= self.least);
        whole.ok_or_else(|| E::invalid_value(Unexpected::Signed(number), &self))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<i128, E> {
        let whole = (number.fract() == 0.0).then_some(number as i128);
        let whole = whole.filter(|&whole| whole >= self.least);
        whole.ok_or_else(|| E::invalid_value(Unexpected::Float(number), &self))
    }
}

/// One string, or a list of them.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub(crate) enum Strings {
    One(String),
    Many(Vec<String>),
}

impl Strings {
    pub(crate) fn list(strings: Option<Self>) -> Vec<String> {
        match strings {
            Some(Self::One(string)) => vec![string],
            Some(Self::Many(strings)) => strings,
            None => Vec::new(),
        }
    }
}
