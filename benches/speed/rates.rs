//! Throughput and latency on a fresh database, beside the peer's.

use std::time::Instant;

use crate::Bench;
use crate::client::{self, CONNECTIONS, quantile};
use crate::stand::Stand;

pub const PEER: &str = "Peer, end to end, events/s";
pub const ADVISED: &str = "A plan and a handler after the commit, events/s";
pub const INSIDE: &str = "A plan and a handler inside the transaction, events/s";
pub const END_TO_END: &str = "No plan and no handler, events/s";
pub const INGEST: &str = "Acknowledged, ingest only, events/s";

pub const EVENTS: usize = 20_000;
/// About as many seconds of work as ours.
pub const PEER_EVENTS: usize = 6000;
/// Sent first and not timed, so that Node has compiled its code and the pools are full.
const WARM_UP: usize = 2000;
const BURST: usize = 8;
const PACED_SECONDS: f64 = 4.0;
pub const PLANS: &str = "SELECT tallyhook.set_policy(test_mode => true);
    SELECT tallyhook.define_plan(name, ARRAY['prod_' || name], '{export}') FROM unnest('{starter,pro,team,lifetime,pass}'::text[]) name";
const SLOW_COMMITS: &str =
    "ALTER DATABASE bench SET commit_delay = 2000; ALTER DATABASE bench SET commit_siblings = 0";

/// Plans, and a handler that inserts a row for every event.
pub fn application(after_commit: bool) -> String {
    format!(
        "{PLANS}; CREATE TABLE IF NOT EXISTS handled (event_id text, type text, user_id text);
         CREATE OR REPLACE FUNCTION note(message jsonb) RETURNS void LANGUAGE plpgsql AS
         $$ BEGIN INSERT INTO handled VALUES (message ->> 'event_id', message ->> 'type', message ->> 'user_id'); END $$;
         SELECT tallyhook.add_handler('note', 'customer.*,invoice.*,charge.*', 'note', after_commit => {after_commit})"
    )
}

impl Bench {
    /// A warm server for each role, or the peer, after `before` has run.
    async fn stand(&mut self, before: &str, roles: &[&str]) -> Stand {
        let mut stand = Stand::new(&self.postgres).await;
        stand.run(before).await;
        self.warm(&mut stand, roles).await;
        stand
    }

    pub async fn warm(&mut self, stand: &mut Stand, roles: &[&str]) {
        for role in roles {
            match *role {
                "peer" => stand.serve_peer().await,
                role => stand.serve(role).await,
            }
        }
        let requests = self.traffic.rewind().take(WARM_UP);
        client::send(&stand.addresses(), CONNECTIONS, None, requests.iter()).await;
        if roles.contains(&"all") {
            stand.drain().await;
        }
    }

    /// Answers a second. The peer answers when its work is done.
    pub async fn answered(&mut self, stand: &Stand, connections: usize, count: usize) -> f64 {
        let (requests, started) = (self.traffic.take(count), Instant::now());
        client::send(&stand.addresses(), connections, None, requests.iter()).await;
        count as f64 / started.elapsed().as_secs_f64()
    }

    pub async fn peer(&mut self) {
        let mut stand = self.stand("", &["peer"]).await;
        let rate = self.answered(&stand, CONNECTIONS, PEER_EVENTS).await;
        self.report.add(PEER, rate);
        self.report.add("Peer, memory under load, MB", stand.megabytes("VmHWM"));
        let objects = "(SELECT id FROM stripe.subscriptions
            UNION ALL SELECT id FROM stripe.invoices UNION ALL SELECT id FROM stripe.charges) objects";
        stand.confirm(objects, self.traffic.objects_made()).await;
    }

    pub async fn end_to_end(&mut self) {
        let mut stand = self.stand("", &["all"]).await;
        self.report.add(END_TO_END, stand.end_to_end(&self.traffic.take(EVENTS)).await);
        stand.confirm("tallyhook.processed_events", WARM_UP + EVENTS).await;
        stand
            .confirm("tallyhook.objects WHERE kind <> 'refund'", self.traffic.objects_made())
            .await;
    }

    pub async fn ingest(&mut self) {
        let mut stand = self.stand("", &["ingest"]).await;
        let rate = self.answered(&stand, CONNECTIONS, EVENTS).await;
        self.report.add(INGEST, rate);
        stand.confirm("tallyhook.events", WARM_UP + EVENTS).await;
    }

    /// A warm server with the application's plans and handler.
    async fn application_stand(&mut self, after_commit: bool) -> Stand {
        let mut stand = Stand::new(&self.postgres).await;
        stand.serve("all").await;
        stand.run(&application(after_commit)).await;
        stand.end_to_end(&self.traffic.rewind().take(WARM_UP)).await;
        stand
    }

    /// The set-up that the manual advises.
    pub async fn advised(&mut self) {
        let mut stand = self.application_stand(true).await;
        let sizes = ["pg_database_size('bench')", "pg_current_wal_lsn() - '0/0'"];
        let before = [stand.number(sizes[0]).await, stand.number(sizes[1]).await];
        self.report.add(ADVISED, stand.end_to_end(&self.traffic.take(EVENTS)).await);
        for (at, name) in ["Disk, bytes/event", "WAL, bytes/event"].into_iter().enumerate() {
            self.report.add(name, (stand.number(sizes[at]).await - before[at]) / EVENTS as f64);
        }
        self.report.add("Memory under load, MB", stand.megabytes("VmHWM"));
        stand.confirm("handled", WARM_UP + EVENTS).await;
    }

    pub async fn inside(&mut self) {
        let mut stand = self.application_stand(false).await;
        self.report.add(INSIDE, stand.end_to_end(&self.traffic.take(EVENTS)).await);
        stand.confirm("handled", WARM_UP + EVENTS).await;
    }

    /// Postgres parses a payload only for a handler that may read it.
    pub async fn reading_payloads(&mut self) {
        let mut stand = self.application_stand(true).await;
        stand
            .run(&application(true).replace("message ->> 'type'", "message #>> '{payload,type}'"))
            .await;
        let rate = stand.end_to_end(&self.traffic.take(EVENTS)).await;
        self.report.add("A plan and a handler that reads the payload, events/s", rate);
        stand.confirm("handled WHERE type IS NOT NULL", WARM_UP + EVENTS).await;
    }

    /// Each object's events come in a burst, so that both replicas get some of them.
    pub async fn replicas(&mut self) {
        for (name, roles) in [("One replica", &["all"][..]), ("Two replicas", &["all"; 2])] {
            let mut stand = self.stand("", roles).await;
            let rate = stand.end_to_end(&self.traffic.take_bursts(EVENTS, BURST)).await;
            self.report.add(&format!("{name}, {BURST} events for each object, events/s"), rate);
            stand.confirm("tallyhook.processed_events", WARM_UP + EVENTS).await;
        }
    }

    pub async fn latency(&mut self) {
        let pace = self.report.median(PEER).unwrap_or(1200.0) / 2.0;
        for (name, role) in [("Peer, acknowledgement", "peer"), ("Acknowledgement", "all")] {
            if self.has_peer || role != "peer" {
                let stand = self.stand("", &[role]).await;
                let requests = self.traffic.take((pace * PACED_SECONDS) as usize);
                let times =
                    client::send(&stand.addresses(), CONNECTIONS, Some(pace), requests.iter())
                        .await;
                self.report
                    .add(&format!("{name} p99 at half the peer's rate, ms"), quantile(times, 0.99));
            }
        }

        let mut stand = Stand::new(&self.postgres).await;
        stand.serve("all").await;
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        self.report.add("Memory idle, MB", stand.megabytes("VmRSS"));
        let requests = self.traffic.take((100.0 * PACED_SECONDS) as usize);
        client::send(&stand.addresses(), CONNECTIONS, Some(100.0), requests.iter()).await;
        stand.drain().await;
        let p99 = "SELECT percentile_cont(0.99) WITHIN GROUP (ORDER BY extract(epoch FROM processed_at - received_at)) FROM tallyhook.events";
        self.report.add("Received to processed p99 at 100/s, ms", stand.number(p99).await * 1000.0);
    }

    pub async fn variations(&mut self) {
        if self.has_peer {
            for (name, before, connections) in
                [("one connection", "", 1), ("2 ms commits", SLOW_COMMITS, CONNECTIONS)]
            {
                let stand = self.stand(before, &["peer"]).await;
                let rate = self.answered(&stand, connections, 4000).await;
                self.report.add(&format!("Peer, {name}, events/s"), rate);
            }
        }
        let mut stand = self.stand("", &["all"]).await;
        let rate = self.answered(&stand, 1, 4000).await;
        self.report.add("One connection, events/s", rate);
        stand.drain().await;
        drop(stand);
        let mut stand = self.stand(SLOW_COMMITS, &["all"]).await;
        let rate = stand.end_to_end(&self.traffic.take(EVENTS)).await;
        self.report.add("2 ms commits, events/s", rate);
        stand.confirm("tallyhook.processed_events", WARM_UP + EVENTS).await;
    }
}
