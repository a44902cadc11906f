//! One connection. When it ends, its response is dropped, which cancels the generation behind it.

use std::io;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Sleep, sleep};
use tower::ServiceExt;

use super::Phase;
use super::state::closing;

/// Bounds a request's head, and what is encoded ahead of a slow reader.
const BUFFER_BYTES: usize = 64 << 10;
const LINGER_TIME: Duration = Duration::from_secs(2);

/// `routes` is asked anew for each request, since a connection may outlast the model's loading.
pub(super) async fn serve(
    mut stream: TcpStream,
    routes: impl Fn() -> Router,
    timeout: Duration,
    mut phase: watch::Receiver<Phase>,
) {
    let _ = stream.set_nodelay(true);
    let socket = WriteTimeout {
        stream: &mut stream,
        timeout,
        stalled: None,
    };
    let had_a_request = AtomicBool::new(false);
    let service = service_fn(|request| {
        had_a_request.store(true, Relaxed);
        routes().oneshot(request)
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(timeout)
        .max_buf_size(BUFFER_BYTES)
        // Events are small: copying them into one buffer is cheaper than a vectored write.
        .writev(false)
        .serve_connection(TokioIo::new(socket), service);
    let result = async {
        let mut connection = pin!(connection);
        tokio::select! {
            biased;
            result = connection.as_mut() => return result,
            () = closing(&mut phase) => connection.as_mut().graceful_shutdown(),
        }
        // hyper would wait for the rest of a first request's head, which may never come.
        if !had_a_request.load(Relaxed) {
            return Ok(());
        }
        connection.await
    };
    let result = result.await;
    drop(phase);
    match result {
        Ok(()) => linger(stream).await,
        Err(error) => tracing::debug!("A connection ended: {error:?}"),
    }
}

/// Closing on unread bytes resets the connection, and a client that is still sending a refused
/// body would see the reset instead of the refusal.
async fn linger(mut stream: TcpStream) {
    let mut nowhere = tokio::io::sink();
    let _ = tokio::time::timeout(LINGER_TIME, tokio::io::copy(&mut stream, &mut nowhere)).await;
}

/// A socket whose writes fail once the client has read nothing for `timeout`.
struct WriteTimeout<'a> {
    stream: &'a mut TcpStream,
    timeout: Duration,
    /// Exists only while a write is blocked, so that a client that keeps up costs no timer.
    stalled: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for WriteTimeout<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for WriteTimeout<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut *self.stream).poll_write(context, bytes);
        if written.is_ready() {
            self.stalled = None;
            return written;
        }
        let timeout = self.timeout;
        let stalled = self.stalled.get_or_insert_with(|| Box::pin(sleep(timeout)));
        ready!(stalled.as_mut().poll(context));
        // Resets the connection, so that the kernel frees the unsent bytes too.
        let _ = socket2::SockRef::from(&*self.stream).set_linger(Some(Duration::ZERO));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    /// hyper stops reading, and so misses a client's leaving, once it holds bytes from beyond the
    /// request: a stray line end, or the next request. But it flushes whenever it is woken.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self
            .stream
            .poll_peek(context, &mut ReadBuf::new(&mut [0]))?
            == Poll::Ready(0)
        {
            return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
        }
        Pin::new(&mut *self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(context)
    }
}
