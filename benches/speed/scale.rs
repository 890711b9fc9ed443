//! Whether speed holds with a long history, a long queue and an old snapshot.

use std::iter::{from_fn, repeat_with};
use std::time::{Duration, Instant};

use sqlx::{Connection, PgConnection};

use crate::client::{self, CONNECTIONS, quantile};
use crate::interfaces::time_pages;
use crate::stand::{Stand, run};
use crate::{Bench, ROUNDS};

const EVENTS: usize = 30_000;
const SNAPSHOT_AGE: Duration = Duration::from_mins(3);

impl Bench {
    async fn fill(&mut self, stand: &Stand, count: usize) {
        let requests = repeat_with(|| self.traffic.request()).take(count);
        client::send(&stand.addresses(), CONNECTIONS, None, requests).await;
    }

    /// The two databases are filled and timed by turns, so that a machine's moods hit both alike.
    pub async fn history(&mut self) {
        let mut stands = Vec::new();
        for (name, size) in [("short", 100_000), ("bench", 1_000_000)] {
            let mut stand = Stand::named(&self.postgres, name).await;
            stand.serve("all").await;
            stands.push((stand, size));
        }
        for _ in 0..ROUNDS {
            for (stand, size) in &mut stands {
                self.fill(stand, *size / ROUNDS).await;
                stand.drain().await;
            }
        }
        for (stand, _) in &mut stands {
            // A history of years has been vacuumed; one of three minutes has not.
            stand.run("VACUUM ANALYZE").await;
            stand.run("CHECKPOINT").await;
        }
        for _ in 0..ROUNDS {
            for (stand, size) in &stands {
                self.reads(stand, *size).await;
            }
        }
        for (stand, size) in &mut stands {
            for (page, milliseconds) in time_pages(stand).await {
                self.report.add(&format!("Page `{page}` after {size} events, ms"), milliseconds);
            }
        }
        for round in 1..=ROUNDS {
            for (stand, size) in &mut stands {
                let rate = stand.end_to_end(&self.traffic.take(EVENTS)).await;
                self.report.add(&format!("End to end after {size} events, events/s"), rate);
                stand.confirm("tallyhook.processed_events", *size + round * EVENTS).await;
            }
        }
    }

    async fn reads(&mut self, stand: &Stand, size: usize) {
        let mut connection = PgConnection::connect(&stand.url).await.unwrap();
        let pick = "SELECT customer_id FROM tallyhook.subscriptions ORDER BY random() LIMIT 500";
        let customers: Vec<String> =
            sqlx::query_scalar(pick).fetch_all(&mut connection).await.unwrap();
        for (name, sql) in [
            ("has_access", "SELECT tallyhook.has_access($1, 'prod_pro')"),
            ("health", "SELECT * FROM tallyhook.health WHERE $1 <> ''"),
        ] {
            let mut times = Vec::new();
            for customer in customers.iter().cycle().take(3000) {
                let started = Instant::now();
                sqlx::query(sql).bind(customer).execute(&mut connection).await.unwrap();
                times.push(started.elapsed().as_secs_f64() * 1000.0);
            }
            self.report.add(&format!("`{name}` after {size} events, ms"), quantile(times, 0.5));
        }
    }

    pub async fn backlog(&mut self) {
        for size in [50_000, 500_000, 50_000, 50_000] {
            let mut stand = Stand::new(&self.postgres).await;
            stand.serve("ingest").await;
            self.fill(&stand, size).await;
            stand.run("CHECKPOINT").await;
            let started = Instant::now();
            stand.serve("worker").await;
            stand.drain().await;
            self.report.add(
                &format!("Draining {size}, events/s"),
                size as f64 / started.elapsed().as_secs_f64(),
            );
            stand.confirm("tallyhook.processed_events", size).await;
        }
    }

    /// Full load for three minutes, with and without a snapshot that keeps vacuum from its work.
    pub async fn snapshot(&mut self) {
        for (name, sql) in [("no", ""), ("an", "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")] {
            let mut stand = Stand::new(&self.postgres).await;
            stand.serve("all").await;
            let mut holder = PgConnection::connect(&stand.url).await.unwrap();
            run(&mut holder, sql).await;
            let (started, mut sent) = (Instant::now(), 0);
            // In bursts, so that the workers keep up and their rate is what is measured.
            for _ in from_fn(|| (started.elapsed() < SNAPSHOT_AGE).then_some(())) {
                self.fill(&stand, EVENTS).await;
                stand.drain().await;
                sent += EVENTS;
            }
            let rate = sent as f64 / started.elapsed().as_secs_f64();
            self.report.add(&format!("Three minutes with {name} old snapshot, events/s"), rate);
            stand.confirm("tallyhook.processed_events", sent).await;
        }
    }
}
