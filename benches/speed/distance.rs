//! A database that is a millisecond away, as a managed one is.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::Bench;
use crate::client::{self, CONNECTIONS};
use crate::rates::{EVENTS, PEER_EVENTS, application};
use crate::stand::Stand;

const DELAY: Duration = Duration::from_millis(1);
const LONE_EVENTS: usize = 60;
/// Each lone event is done before the next comes.
const LONE_PER_SECOND: f64 = 20.0;

impl Bench {
    pub async fn distance(&mut self) {
        if self.has_peer {
            let (stand, _) = self.distant_stand("peer").await;
            let rate = self.answered(&stand, CONNECTIONS, PEER_EVENTS).await;
            self.report.add("Peer, 1 ms from the database, events/s", rate);
        }
        let (mut stand, round_trips) = self.distant_stand("all").await;
        stand.run(&application(true)).await;
        let rate = stand.end_to_end(&self.traffic.take(EVENTS)).await;
        self.report.add("1 ms from the database, events/s", rate);

        let mut count_sending = async |count: usize| {
            let (requests, before) = (self.traffic.take(count), round_trips.load(Relaxed));
            let period = Duration::from_secs_f64(LONE_EVENTS as f64 / LONE_PER_SECOND);
            let addresses = stand.addresses();
            let sending = client::send(&addresses, 1, Some(LONE_PER_SECOND), requests.iter());
            tokio::join!(sending, tokio::time::sleep(period));
            (round_trips.load(Relaxed) - before) as f64 / LONE_EVENTS as f64
        };
        // This prepares the statements.
        count_sending(LONE_EVENTS).await;
        let (busy, idle) = (count_sending(LONE_EVENTS).await, count_sending(0).await);
        self.report.add("Round trips for one event with a handler", busy - idle);
        self.report.add("Round trips a second while idle", idle * LONE_PER_SECOND);
        stand.confirm("handled", EVENTS + 2 * LONE_EVENTS).await;
    }

    async fn distant_stand(&mut self, role: &str) -> (Stand, Arc<AtomicUsize>) {
        let mut stand = Stand::new(&self.postgres).await;
        let (port, round_trips) = start_link(self.postgres.port);
        stand.url = stand.url.replace(&format!(":{}/", self.postgres.port), &format!(":{port}/"));
        self.warm(&mut stand, &[role]).await;
        (stand, round_trips)
    }
}

/// Returns its port, and the count of times that a client has spoken after hearing from Postgres.
/// It uses threads, since tokio's timers round up to whole milliseconds.
fn start_link(postgres_port: u16) -> (u16, Arc<AtomicUsize>) {
    let (listener, count) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<AtomicUsize>::default());
    let link = (listener.local_addr().unwrap().port(), count.clone());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(("127.0.0.1", postgres_port)).unwrap();
            client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
            let count = count.clone();
            thread::spawn(move || carry(&client, &server, &count));
        }
    });
    link
}

fn carry(mut client: &TcpStream, mut server: &TcpStream, round_trips: &AtomicUsize) {
    let (answers, delayed) = mpsc::channel::<(Instant, Vec<u8>)>();
    let was_answered = &AtomicBool::new(true);
    thread::scope(|scope| {
        scope.spawn(move || {
            read_all(client, |bytes| {
                round_trips.fetch_add(was_answered.swap(false, Relaxed).into(), Relaxed);
                server.write_all(bytes).ok();
            });
            server.shutdown(Shutdown::Both).ok();
        });
        scope.spawn(move || {
            read_all(server, |bytes| drop(answers.send((Instant::now() + DELAY, bytes.into()))));
        });
        for (due, bytes) in delayed {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            was_answered.store(true, Relaxed);
            client.write_all(&bytes).ok();
        }
        client.shutdown(Shutdown::Both).ok();
    });
}

fn read_all(mut stream: &TcpStream, mut take: impl FnMut(&[u8])) {
    let mut buffer = vec![0; 256 << 10];
    while let Ok(count @ 1..) = stream.read(&mut buffer) {
        take(&buffer[..count]);
    }
}
