//! The other ways in and out, on whole customers' histories: routes, pages, commands and erasure.

use std::time::Instant;

use tallyhook::internal::{FakeApi, Generator, Processor};

use crate::Bench;
use crate::client::{self, CONNECTIONS, quantile};
use crate::rates::PLANS;
use crate::stand::{PROGRAM, Stand, TOKEN, seconds};

const PAGES: [&str; 21] = [
    "/",
    "/events",
    "/events/5",
    "/events?q=CUSTOMER",
    "/events?type=none",
    "/events?status=dead",
    "/events?from=2020-01-01&until=2020-01-02",
    "/events?type=paid&from=2020-01-01",
    "/events?q=USER@example.com",
    "/objects?q=USER@example.com",
    "/books?month=MONTH",
    "/dead-letters",
    "/plans",
    "/recipients",
    "/objects",
    "/objects?q=CUSTOMER",
    "/objects?q=USER",
    "/objects?q=none@example.com",
    "/object?source=stripe&id=CUSTOMER",
    "/audit",
    "/metrics",
];
const REQUESTS: usize = 20_000;
const ERASED: usize = 30;

impl Bench {
    pub async fn interfaces(&mut self) {
        for customers in [1000, 10_000] {
            let (mut stand, api) =
                (Stand::new(&self.postgres).await, FakeApi::start(Processor::STRIPE).unwrap());
            stand.serve("all").await;
            stand.run(&format!("{PLANS}; SELECT tallyhook.add_queue('app', 'tallyhook.*')")).await;
            for first in (0..customers).step_by(1000) {
                let history = Generator::new(Processor::STRIPE).play(first..first + 1000);
                let signed = history.events.iter().map(|event| self.traffic.sign(event.bytes()));
                stand.end_to_end(&Vec::from_iter(signed)).await;
                api.load("", &history);
            }
            stand.run("VACUUM ANALYZE").await;
            let events = stand.number("SELECT count(*) FROM tallyhook.events").await;
            let mut add = |name: &str, value| {
                self.report.add(&name.replace(" N", &format!(" {customers} customers")), value)
            };
            add("Events of N", events);

            let pick = "SELECT user_id, customer_id FROM tallyhook.grants WHERE (user_id || customer_id) IS NOT NULL";
            let people: Vec<(String, String)> =
                sqlx::query_as(pick).fetch_all(&mut stand.database).await.unwrap();
            let access = people.iter().map(|(user, _)| format!("/v1/users/{user}/access?for=pro"));
            let (rate, slowest) = time_requests(&stand, access).await;
            add("`GET /access`, N, requests/s", rate);
            add("`GET /access`, N, p99, ms", slowest);
            let objects = people.iter().map(|(_, id)| format!("/v1/objects/stripe/{id}"));
            add("`GET /objects`, N, requests/s", time_requests(&stand, objects).await.0);
            for (page, milliseconds) in time_pages(&mut stand).await {
                add(&format!("Page `{page}`, N, ms"), milliseconds);
            }

            add(
                "`rebuild`, N, events/s",
                events / seconds(&mut stand.configured(PROGRAM, &["rebuild"])).await,
            );
            add("`reconcile`, N, s", seconds(&mut stand.with_key(&api, "reconcile")).await);
            let mut times = Vec::new();
            for (_, customer) in people.iter().step_by(people.len() / ERASED) {
                let started = Instant::now();
                stand.run(&format!("SELECT tallyhook.erase('stripe', '{customer}')")).await;
                times.push(started.elapsed().as_secs_f64() * 1000.0);
            }
            add("`erase`, N, ms", quantile(times, 0.5));

            let mut empty = Stand::named(&self.postgres, "imported").await;
            empty.serve("all").await;
            let started = Instant::now();
            seconds(&mut empty.with_key(&api, "backfill")).await;
            empty.drain().await;
            let elapsed = started.elapsed().as_secs_f64();
            add(
                "`backfill`, N, objects/s",
                empty.number("SELECT count(*) FROM tallyhook.events").await / elapsed,
            );
        }
    }
}

/// Each of the console's pages, with its milliseconds when it is opened again.
pub async fn time_pages(stand: &mut Stand) -> Vec<(&'static str, f64)> {
    let pick = "SELECT user_id, customer_id, (SELECT to_char(max(effective_at), 'YYYY-MM') FROM tallyhook.ledger)
        FROM tallyhook.claimed WHERE (user_id || customer_id) IS NOT NULL LIMIT 1";
    let (user, customer, month): (String, String, String) =
        sqlx::query_as(pick).fetch_one(&mut stand.database).await.unwrap();
    let mut times = Vec::new();
    for page in PAGES {
        let path =
            page.replace("CUSTOMER", &customer).replace("USER", &user).replace("MONTH", &month);
        stand.page_milliseconds(&path).await;
        times.push((page, stand.page_milliseconds(&path).await));
    }
    times
}

/// Requests a second, and the 99th percentile of their milliseconds.
pub async fn time_requests(
    stand: &Stand,
    paths: impl Iterator<Item = String> + Clone,
) -> (f64, f64) {
    let get = |path| {
        format!("GET {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {TOKEN}\r\n\r\n")
    };
    let (requests, started) = (paths.cycle().take(REQUESTS).map(get), Instant::now());
    let times = client::send(&[stand.servers[0].admin], CONNECTIONS, None, requests).await;
    (REQUESTS as f64 / started.elapsed().as_secs_f64(), quantile(times, 0.99))
}
