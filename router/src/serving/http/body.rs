//! Reads a request's body into memory, within limits of size, content and time.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use bytes::Bytes;
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::json_values::JsonValues;
use crate::serving::ServerConfig;
use crate::{Error, ErrorKind};

/// Bodies up to this size are always read, so that large uploads cannot shut out ordinary ones.
const SMALL_BODY: usize = 64 << 10;
/// All larger bodies together may take this much memory, or four of the largest if that is more.
const SHARED_BYTES: usize = 1 << 30;
/// What a parsed JSON value is taken to hold of that memory while its request waits.
const VALUE_BYTES: usize = 256;

pub(super) struct BodyReader {
    limit: usize,
    timeout: Duration,
    /// One permit a byte.
    memory: Arc<Semaphore>,
}

/// A large body's part of the shared memory. Hold it until the handler returns, since what is
/// parsed from a body outlives its bytes.
pub(super) type Share = Option<OwnedSemaphorePermit>;

#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    share: Share,
}

impl BodyReader {
    pub(super) fn new(config: &ServerConfig) -> Self {
        let limit = config.payload_limit;
        let memory = limit
            .saturating_mul(4)
            .clamp(SHARED_BYTES, Semaphore::MAX_PERMITS);
        Self {
            limit,
            timeout: config.client_timeout,
            memory: Arc::new(Semaphore::new(memory)),
        }
    }

    pub(super) async fn read(&self, request: Request) -> Result<(Request, Share), Error> {
        let (head, body) = request.into_parts();
        let Ok(buffer) = tokio::time::timeout(self.timeout, self.collect(body)).await else {
            let seconds = self.timeout.as_secs_f64();
            let message = format!("The body did not arrive within {seconds} s (--client-timeout)");
            return Err(Error::new(ErrorKind::Timeout, message));
        };
        let Buffer { bytes, mut share } = buffer?;
        let bytes = Bytes::from(bytes);
        if share.is_some() {
            self.reserve(&mut share, count_values(bytes.clone()).await? * VALUE_BYTES)?;
        }
        Ok((Request::from_parts(head, bytes.into()), share))
    }

    /// Memory follows the bytes that have come, not the length that the client announced.
    async fn collect(&self, mut body: Body) -> Result<Buffer, Error> {
        self.check_size(body.size_hint().lower())?;
        let mut buffer = Buffer::default();
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| {
                Error::new(
                    ErrorKind::Malformed,
                    format!("Cannot read the body: {error}"),
                )
            })?;
            let Some(data) = frame.data_ref() else {
                continue;
            };
            let size = buffer.bytes.len() + data.len();
            self.check_size(size as u64)?;
            if size > SMALL_BODY {
                self.reserve(&mut buffer.share, data.len())?;
            }
            buffer.bytes.extend_from_slice(data);
        }
        Ok(buffer)
    }

    fn check_size(&self, size: u64) -> Result<(), Error> {
        let limit = self.limit;
        if size <= limit as u64 {
            return Ok(());
        }
        let message = format!("The body is over the limit of {limit} bytes (--payload-limit)");
        Err(Error::new(ErrorKind::TooLarge, message))
    }

    fn reserve(&self, held: &mut Share, bytes: usize) -> Result<(), Error> {
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX);
        let share = self
            .memory
            .clone()
            .try_acquire_many_owned(bytes)
            .map_err(|_| {
                Error::new(ErrorKind::Overloaded, "Too many large requests are waiting")
            })?;
        match held {
            Some(held) => held.merge(share),
            None => *held = Some(share),
        }
        Ok(())
    }
}

async fn count_values(body: Bytes) -> Result<usize, Error> {
    let values = tokio::task::spawn_blocking(move || JsonValues::in_request(&body)).await;
    let values = values.map_err(|cause| Error::new(ErrorKind::Internal, cause.to_string()))?;
    let too_many = |excess| Error::new(ErrorKind::TooLarge, format!("The body has {excess}"));
    values.check().map_err(too_many)?;
    Ok(values.all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn large_bodies_share_a_budget_and_small_ones_do_not() {
        let mut reader = BodyReader::new(&ServerConfig::default());
        reader.memory = Arc::new(Semaphore::new(3 * SMALL_BODY));
        let read = |size| reader.read(Request::new(vec![b' '; size].into()));
        let held = read(3 * SMALL_BODY).await.unwrap();
        let refusal = read(2 * SMALL_BODY).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Overloaded);
        assert!(read(SMALL_BODY).await.is_ok());
        drop(held);
        assert!(read(2 * SMALL_BODY).await.is_ok());
        let values = reader.read(Request::new(b",   ".repeat(SMALL_BODY / 2).into()));
        assert_eq!(values.await.unwrap_err().kind(), ErrorKind::Overloaded);
    }
}
