//! A load client that costs little, since it shares the machine with what it measures.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub const CONNECTIONS: usize = 64;

/// Sends every request, and returns how long each took. With a `pace`, in requests a second, that
/// includes any wait for a free connection.
pub async fn send(
    addresses: &[SocketAddr],
    connections: usize,
    pace: Option<f64>,
    requests: impl Iterator<Item = impl AsRef<[u8]>>,
) -> Vec<f64> {
    let (queue, started) = (RefCell::new(requests.enumerate()), Instant::now());
    let converse = async |address: SocketAddr| {
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (mut milliseconds, mut reply) = (Vec::new(), Vec::new());
        loop {
            let Some((number, request)) = queue.borrow_mut().next() else { return milliseconds };
            let mut from = Instant::now();
            if let Some(pace) = pace {
                let due = started + Duration::from_secs_f64(number as f64 / pace);
                tokio::time::sleep_until(due.into()).await;
                // The timer's own lateness is not the server's.
                from = if due < from { due } else { Instant::now() };
            }
            stream.write_all(request.as_ref()).await.unwrap();
            reply.clear();
            while !is_whole(&reply) {
                assert!(stream.read_buf(&mut reply).await.unwrap() > 0, "the server hung up");
            }
            assert!(reply.starts_with(b"HTTP/1.1 200"), "{}", String::from_utf8_lossy(&reply));
            milliseconds.push(from.elapsed().as_secs_f64() * 1000.0);
        }
    };
    join_all(addresses.iter().copied().cycle().take(connections).map(converse)).await.concat()
}

/// Each reply is JSON, whose strings hold no braces.
fn is_whole(reply: &[u8]) -> bool {
    let count = |brace| reply.iter().filter(|byte| **byte == brace).count();
    reply.ends_with(b"}") && count(b'{') == count(b'}')
}

pub fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}
