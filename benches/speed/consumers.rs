//! Whether queue consumers and a destination keep up, with a short backlog and with a long one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sqlx::{Connection, PgConnection};

use crate::stand::Stand;
use crate::{Bench, ROUNDS, rates};

const EVENTS: usize = 30_000;
const TIMED: usize = 20_000;
const WAITING: usize = 1_000_000;
const CONSUMERS: usize = 4;
const PATTERNS: &str = "customer.*,invoice.*,charge.*";
/// Copies the stored messages, each lap about other objects, until `$COUNT` more wait for `$COLUMN` `sink`.
const FILL: &str = "
    INSERT INTO tallyhook.jobs ($COLUMN, message_id, event_row, subject)
    SELECT 'sink', id, event_row, md5(seed || lap || (head #>> '{object,id}'))::uuid
    FROM generate_series(1, 100) lap, (SELECT random()::text) random(seed),
        LATERAL (SELECT * FROM tallyhook.stored_messages WHERE lap > 0 ORDER BY event_row) m
    LIMIT $COUNT";

impl Bench {
    pub async fn consumers(&mut self) {
        let received = Arc::new(AtomicUsize::new(0));
        let counter = received.clone();
        let receive = async move |_: axum::body::Bytes| _ = counter.fetch_add(1, Ordering::Relaxed);
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(receive)).into_future());

        let mut stands = Vec::new();
        for waiting in [EVENTS, WAITING] {
            let mut stand = Stand::named(&self.postgres, &format!("waiting_{waiting}")).await;
            stand.serve("all").await;
            stand.end_to_end(&self.traffic.rewind().take(2000)).await;
            self.report.add(rates::END_TO_END, stand.end_to_end(&self.traffic.take(EVENTS)).await);
            stand
                .run(&format!(
                    "SELECT tallyhook.add_queue('sink', '{PATTERNS}'); CREATE TABLE done (id text)"
                ))
                .await;
            stand.end_to_end(&self.traffic.take(EVENTS)).await;
            stand.servers.clear();
            stands.push((stand, waiting));
        }
        for _ in 0..ROUNDS {
            for (stand, waiting) in &mut stands {
                top_up(stand, "queue", *waiting).await;
                stand.serve("worker").await;
                let (done, started) = (AtomicUsize::new(0), Instant::now());
                join_all((0..CONSUMERS).map(|_| consume(&stand.url, &done))).await;
                let rate = done.into_inner() as f64 / started.elapsed().as_secs_f64();
                self.report
                    .add(&format!("Four queue consumers, {waiting} waiting, messages/s"), rate);
                stand.servers.clear();

                top_up(stand, "destination", *waiting).await;
                stand.serve_destination(&url).await;
                let (before, started) = (received.load(Ordering::Relaxed), Instant::now());
                while received.load(Ordering::Relaxed) < before + TIMED {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                let rate = TIMED as f64 / started.elapsed().as_secs_f64();
                self.report
                    .add(&format!("One ordered destination, {waiting} waiting, messages/s"), rate);
                stand.servers.clear();
                // The next server would otherwise wait for the leases of this one.
                stand.run("UPDATE tallyhook.jobs SET next_attempt_at = created_at WHERE lease_id IS NOT NULL AND status = 'pending'").await;
            }
        }
    }

    /// One customer for each message.
    pub async fn second_chances(&mut self) {
        let mut stand = Stand::new(&self.postgres).await;
        stand.serve("all").await;
        stand.run(&format!(
            "INSERT INTO tallyhook.stored_objects (id, source, kind, account, livemode, as_of, version, undecided, settled, state, memory, format)
             SELECT 'cus_' || n, 'stripe', 'customer', '', true, now(), 1, false, true, '{{}}', '{{\"format\": 2}}', 2
             FROM generate_series(1, {WAITING}) n;
             SELECT tallyhook.add_queue('sink', 'changed.*')"
        )).await;
        stand.run("VACUUM ANALYZE").await;
        for call in ["catch_up('sink')", "rerun('sink', '-infinity')"] {
            let started = Instant::now();
            assert_eq!(stand.number(&format!("tallyhook.{call}")).await, WAITING as f64);
            self.report.add(
                &format!("`{call}` of {WAITING} messages, s"),
                started.elapsed().as_secs_f64(),
            );
            // A rerun passes over what a catch-up has sent.
            let as_live = r#"UPDATE tallyhook.stored_messages SET head = head || '{"origin": "webhook"}' WHERE head ->> 'origin' = 'catch_up'"#;
            stand.run(as_live).await;
        }
        let started = Instant::now();
        stand.run("TABLE tallyhook.alerts").await;
        self.report.add("`alerts` with those waiting, s", started.elapsed().as_secs_f64());
    }
}

async fn top_up(stand: &mut Stand, column: &str, waiting: usize) {
    let pending = format!(
        "SELECT count(*) FROM tallyhook.jobs WHERE status = 'pending' AND {column} = 'sink'"
    );
    let missing = waiting.saturating_sub(stand.number(&pending).await as usize);
    stand.run(&FILL.replace("$COLUMN", column).replace("$COUNT", &missing.to_string())).await;
    stand.run("VACUUM ANALYZE tallyhook.jobs").await;
    stand.run("CHECKPOINT").await;
}

/// Reads each whole message, and writes a row and acknowledges it in the claim's transaction.
async fn consume(url: &str, done: &AtomicUsize) {
    let mut connection = PgConnection::connect(url).await.unwrap();
    while done.load(Ordering::Relaxed) < TIMED {
        let mut tx = connection.begin().await.unwrap();
        let claim = sqlx::query_as("SELECT receipt, message::text FROM tallyhook.claim('sink')");
        let claimed: Vec<(String, String)> = claim.fetch_all(&mut *tx).await.unwrap();
        for (receipt, _) in &claimed {
            let work =
                sqlx::query("INSERT INTO done SELECT $1 WHERE tallyhook.ack($1)").bind(receipt);
            assert_eq!(work.execute(&mut *tx).await.unwrap().rows_affected(), 1);
        }
        tx.commit().await.unwrap();
        done.fetch_add(claimed.len(), Ordering::Relaxed);
    }
}
