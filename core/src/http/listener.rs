//! The accept loop. `axum::serve` has no header deadline, no connection limit and no drain.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Mutex;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::http::HeaderValue;
use axum::http::header::CONNECTION;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::warn;

const CONNECTIONS_MAX: usize = 1500;
const HEAD_BYTES_MAX: usize = 16 << 10;
/// Above the 60 seconds of most balancers, so that they are the ones to close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
const LINGER: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(500);
const FULL: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 5\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

/// Once `draining`, each answer closes its connection. Once `stopping`, it accepts no more, and
/// returns when the requests in hand are answered. `head_timeout` runs from a request's first
/// byte to the end of its headers.
pub async fn serve(
    listener: TcpListener,
    router: Router,
    head_timeout: Duration,
    draining: CancellationToken,
    stopping: CancellationToken,
) {
    let (connections, refused) = (TaskTracker::new(), TaskTracker::new());
    while let Some(accepted) = stopping.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((stream, _)) if connections.len() < CONNECTIONS_MAX => {
                connections.spawn(converse(
                    stream,
                    router.clone(),
                    head_timeout,
                    draining.clone(),
                    stopping.clone(),
                ));
            }
            Ok((mut stream, _)) if refused.len() < CONNECTIONS_MAX => {
                refused.spawn(async move {
                    if stream.write_all(FULL).await.is_ok() {
                        linger(stream).await;
                    }
                });
            }
            Ok(_) => {}
            Err(error) => {
                warn!(%error, "Cannot accept a connection");
                sleep(TICK).await;
            }
        }
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

#[derive(Clone, Copy)]
enum Phase {
    Idle(Instant),
    Head(Instant),
    Serving,
}

async fn converse(
    mut stream: TcpStream,
    router: Router,
    head_timeout: Duration,
    draining: CancellationToken,
    stopping: CancellationToken,
) {
    stream.set_nodelay(true).ok();
    let phase = Mutex::new(Phase::Idle(Instant::now()));
    let router = TowerToHyperService::new(router);
    let service = service_fn(|request| {
        *phase.lock().unwrap() = Phase::Serving;
        let (answer, phase, draining) = (router.call(request), &phase, &draining);
        async move {
            let Ok(mut response) = answer.await;
            if draining.is_cancelled() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            *phase.lock().unwrap() = Phase::Idle(Instant::now());
            Ok::<_, Infallible>(response)
        }
    });
    {
        let io = TokioIo::new(Watched { stream: &mut stream, phase: &phase });
        let mut connection =
            pin!(http1::Builder::new().max_buf_size(HEAD_BYTES_MAX).serve_connection(io, service));
        while timeout(TICK, &mut connection).await.is_err() {
            match *phase.lock().unwrap() {
                Phase::Idle(since) if since.elapsed() > IDLE_TIMEOUT => return,
                Phase::Idle(since) if stopping.is_cancelled() && since.elapsed() > TICK => return,
                Phase::Head(since) if since.elapsed() > head_timeout => return,
                _ => {}
            }
        }
    }
    stopping.run_until_cancelled(linger(stream)).await;
}

/// Closing with unread bytes resets the connection, and the client may never see the answer.
async fn linger(mut stream: TcpStream) {
    stream.shutdown().await.ok();
    timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await.ok();
}

/// Notes when a request's first byte arrives. hyper's own timer cannot tell that from idling.
struct Watched<'a> {
    stream: &'a mut TcpStream,
    phase: &'a Mutex<Phase>,
}

impl AsyncRead for Watched<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut *self.stream).poll_read(context, buffer))?;
        let mut phase = self.phase.lock().unwrap();
        if let Phase::Idle(_) = *phase {
            *phase = Phase::Head(Instant::now());
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Watched<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.as_mut().poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // What arrived since the answer was made is the rest of a refused body, not a new request.
        let mut phase = self.phase.lock().unwrap();
        if let Phase::Head(_) = *phase {
            *phase = Phase::Idle(Instant::now());
        }
        drop(phase);
        Pin::new(&mut *self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(context)
    }
}
