//! Server-sent events for every API. This is the per-token path.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderName, HeaderValue, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::StreamExt;
use http_body::Frame;
use serde::Serialize;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::Api;
use crate::{Error, Generation, Step};

/// A stream that was silent for one whole period gets a comment, so that proxies keep it open.
const KEEP_ALIVE: Duration = Duration::from_millis(if cfg!(test) { 100 } else { 10_000 });
const COMMENT: &[u8] = b":\n\n";
/// Events that are ready share a frame, up to about this size.
const FRAME_BYTES: usize = 32 << 10;

/// Writes a generation as one API's events.
pub(crate) trait Encoder: Send + Unpin + 'static {
    type Api: Api;

    /// Before the first step. These events alone do not start the response.
    fn begin(&mut self, _generation: &Generation, _events: &mut Events) {}

    fn step(&mut self, step: Step, generation: &Generation, events: &mut Events);

    /// After the last step, unless the generation failed.
    fn end(&mut self, _generation: &Generation, _events: &mut Events) {}

    fn fail(&mut self, error: &Error, _generation: &Generation, events: &mut Events) {
        let body = Self::Api::error_body(error);
        match Self::Api::ERROR_EVENT {
            Some(name) => events.named(name, &body),
            None => events.data(&body),
        }
    }
}

/// The bytes of the next frame.
#[derive(Default)]
pub(crate) struct Events(Vec<u8>);

impl Events {
    pub(crate) fn data(&mut self, data: &impl Serialize) {
        self.raw("data: ").json(data).raw("\n\n");
    }

    pub(crate) fn named(&mut self, name: &str, data: &impl Serialize) {
        self.raw("event: ").raw(name).raw("\n").data(data);
    }

    /// For an event put together from parts that were rendered once.
    pub(crate) fn raw(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.extend_from_slice(bytes.as_ref());
        self
    }

    pub(crate) fn json(&mut self, value: &(impl Serialize + ?Sized)) -> &mut Self {
        let mut serializer = serde_json::Serializer::with_formatter(&mut self.0, OneLine);
        // Memory takes every write, and the wire types have only strings for keys.
        let written = value.serialize(&mut serializer);
        debug_assert!(written.is_ok());
        self
    }

    pub(crate) fn into_bytes(self) -> Vec<u8> {
        self.0
    }
}

/// Also escapes the characters that JSON allows but Python's `splitlines` takes for line ends.
struct OneLine;

impl serde_json::ser::Formatter for OneLine {
    fn write_string_fragment<W: io::Write + ?Sized>(
        &mut self,
        writer: &mut W,
        fragment: &str,
    ) -> io::Result<()> {
        if fragment.is_ascii() {
            return writer.write_all(fragment.as_bytes());
        }
        fragment.chars().try_for_each(|letter| match letter {
            '\u{85}' | '\u{2028}' | '\u{2029}' => write!(writer, "\\u{:04x}", u32::from(letter)),
            _ => writer.write_all(letter.encode_utf8(&mut [0; 4]).as_bytes()),
        })
    }
}

/// Waits for the generation's first event, or the first keep-alive: a proxy can send a request to
/// another replica only until it has seen the headers. A failure is an event even then.
pub(crate) async fn respond(generation: Generation, mut encoder: impl Encoder) -> Response {
    let mut events = Events::default();
    encoder.begin(&generation, &mut events);
    let mut keep_alive = tokio::time::interval_at(Instant::now() + KEEP_ALIVE, KEEP_ALIVE);
    keep_alive.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut stream = EventStream {
        generation,
        encoder,
        events,
        ended: false,
        keep_alive,
        spoke: false,
    };
    poll_fn(|context| stream.poll_start(context)).await;
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream; charset=utf-8"),
        (header::CACHE_CONTROL, "no-cache"),
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
    (headers, Body::new(stream)).into_response()
}

struct EventStream<E> {
    generation: Generation,
    encoder: E,
    events: Events,
    ended: bool,
    /// Ticks at a fixed rate and is never reset, so that no token pays for setting a timer.
    keep_alive: Interval,
    /// Whether anything was written since the last tick.
    spoke: bool,
}

impl<E: Encoder> EventStream<E> {
    fn poll_start(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let opening = self.events.0.len();
        self.write_ready_steps(context, opening + FRAME_BYTES);
        if self.events.0.len() == opening && !self.ended {
            ready!(self.keep_alive.poll_tick(context));
            self.events.raw(COMMENT);
        }
        Poll::Ready(())
    }

    fn write_ready_steps(&mut self, context: &mut Context<'_>, limit: usize) {
        let (encoder, events) = (&mut self.encoder, &mut self.events);
        while !self.ended && events.0.len() < limit {
            let Poll::Ready(item) = self.generation.poll_next_unpin(context) else {
                return;
            };
            self.ended = !matches!(item, Some(Ok(_)));
            match item {
                Some(Ok(step)) => encoder.step(step, &self.generation, events),
                Some(Err(error)) => encoder.fail(&error, &self.generation, events),
                None => encoder.end(&self.generation, events),
            }
        }
    }
}

impl<E: Encoder> http_body::Body for EventStream<E> {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let stream = self.get_mut();
        let frame = |bytes| Poll::Ready(Some(Ok(Frame::data(bytes))));
        stream.write_ready_steps(context, FRAME_BYTES);
        if !stream.events.0.is_empty() {
            stream.spoke = true;
            // A copy of the exact size costs less than growing a new buffer for each frame.
            let bytes = Bytes::copy_from_slice(&stream.events.0);
            stream.events.0.clear();
            return frame(bytes);
        }
        if stream.ended {
            return Poll::Ready(None);
        }
        while stream.keep_alive.poll_tick(context).is_ready() {
            if !std::mem::take(&mut stream.spoke) {
                return frame(Bytes::from_static(COMMENT));
            }
        }
        Poll::Pending
    }

    fn is_end_stream(&self) -> bool {
        self.ended && self.events.0.is_empty()
    }
}
