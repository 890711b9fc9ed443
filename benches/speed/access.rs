//! What access costs: a look-up as the users grow, and throughput while it is being announced.

use std::time::{Duration, Instant};

use serde_json::json;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tallyhook::internal::{Generator, Processor};

use crate::client::quantile;
use crate::credits::LIMITS_AND_CREDITS;
use crate::interfaces::time_requests;
use crate::rates::PLANS;
use crate::stand::Stand;
use crate::{Bench, ROUNDS};

const EVENTS: usize = 30_000;
const WARM_UP: usize = 2000;
const PLAYED_USERS: u64 = 1000;
const LOOK_UPS: usize = 5000;
const CONSUMER: &str = "
    CREATE TABLE heard (user_id text, type text);
    CREATE FUNCTION hear(message jsonb) RETURNS void LANGUAGE plpgsql AS
    $$ BEGIN INSERT INTO heard VALUES (message ->> 'user_id', message ->> 'type'); END $$;
    SELECT tallyhook.add_handler('hear', 'tallyhook.*', 'hear')";
/// Copies the played users' rows that a look-up reads, with other ids, `$LAPS` times.
const COPY: &str = "
    CREATE TEMP TABLE laps AS SELECT generate_series(2, $LAPS) AS lap;
    INSERT INTO tallyhook.stored_objects
        (id, source, kind, account, livemode, as_of, version, undecided, settled, state, memory, format, standing)
    SELECT id || lap, source, kind, account, livemode, as_of, version, undecided, true, '{}', '{}', format, standing
    FROM tallyhook.stored_objects, laps WHERE standing IS NOT NULL ORDER BY 1;
    INSERT INTO tallyhook.holdings
    SELECT copy.* FROM tallyhook.holdings h, laps, jsonb_populate_record(h, jsonb_build_object(
        'holder_id', holder_id || lap, 'id', id || lap, 'customer_id', customer_id || lap, 'invoice_id', invoice_id || lap)) copy
    ORDER BY 1;
    INSERT INTO tallyhook.user_claims
    SELECT id || lap, source, kind, key, coalesce(nullif(checkout_id, '') || lap, ''), account, livemode, user_id || '_' || lap
    FROM tallyhook.user_claims, laps WHERE key = 'metadata.user_id' ORDER BY 1;
    CREATE TABLE users AS SELECT DISTINCT ON (user_id) user_id, customer_id FROM tallyhook.claimed WHERE user_id IS NOT NULL;
    ALTER TABLE users ADD PRIMARY KEY (user_id)";
const PURCHASES: usize = 1000;
const ENDING_TOGETHER: usize = 20_000;

impl Bench {
    pub async fn look_ups(&mut self) {
        let mut stands = Vec::new();
        for users in [100_000, 1_000_000] {
            let mut stand = Stand::named(&self.postgres, &format!("users_{users}")).await;
            stand.serve("all").await;
            // Two seeds in a row are one user's customers.
            let seeds = (0..PLAYED_USERS).map(|user| user * 2);
            let history =
                Generator { full_size: false, ..Generator::new(Processor::STRIPE) }.play(seeds);
            let requests =
                Vec::from_iter(history.events.iter().map(|event| self.traffic.sign(event.bytes())));
            stand.end_to_end(&requests).await;
            stand.run(&COPY.replace("$LAPS", &(users / PLAYED_USERS).to_string())).await;
            stand.end_to_end(&self.purchases_of("collector")).await;
            stand.servers.clear();
            stand.run(PLANS).await;
            stand.run(LIMITS_AND_CREDITS).await;
            stand.run("VACUUM ANALYZE").await;
            stand.run("CHECKPOINT").await;
            stands.push((stand, users));
        }
        for _ in 0..ROUNDS {
            for (stand, users) in &stands {
                self.time_look_ups(stand, *users).await;
                self.time_spends(stand, *users).await;
            }
        }
        for (stand, users) in &mut stands {
            stand.serve("ingest").await;
            for _ in 0..ROUNDS {
                let pick = "SELECT '/v1/users/' || user_id || '/access?for=pro' FROM users ORDER BY random() LIMIT 20000";
                let paths: Vec<String> =
                    sqlx::query_scalar(pick).fetch_all(&mut stand.database).await.unwrap();
                let (rate, slowest) = time_requests(stand, paths.into_iter()).await;
                self.report.add(&format!("`GET /access` with {users} users, requests/s"), rate);
                self.report.add(&format!("`GET /access` with {users} users, p99, ms"), slowest);
            }
            stand.servers.clear();
        }
    }

    fn purchases_of(&self, user_id: &str) -> Vec<Vec<u8>> {
        let purchase = |number| {
            let checkout = json!({
                "object": "checkout.session", "id": format!("cs_{number}"), "status": "complete", "payment_status": "paid", "mode": "payment",
                "metadata": {"user_id": user_id, "product_id": "prod_lifetime"},
            });
            let event = json!({"id": format!("evt_{number}"), "type": "checkout.session.completed", "created": 1_767_225_600, "livemode": false, "data": {"object": checkout}});
            self.traffic.sign(event.to_string().into())
        };
        (0..PURCHASES).map(purchase).collect()
    }

    /// Each question is asked about random people, each of them once.
    async fn time_look_ups(&mut self, stand: &Stand, users: u64) {
        let mut connection = PgConnection::connect(&stand.url).await.unwrap();
        let page = "SELECT g.* FROM (SELECT user_id FROM users WHERE user_id >= $1 ORDER BY 1 LIMIT 50) u LEFT JOIN tallyhook.grants g USING (user_id)";
        for (name, sql, column, count) in [
            ("`SELECT 1`", "SELECT length($1)", "user_id", LOOK_UPS),
            ("`can`", "SELECT tallyhook.can($1, 'pro')", "user_id", LOOK_UPS),
            ("`limit_of`", "SELECT tallyhook.limit_of($1, 'projects')", "user_id", LOOK_UPS),
            ("`credits`", "SELECT tallyhook.credits($1, 'tokens')", "user_id", LOOK_UPS),
            (
                "`has_access`",
                "SELECT tallyhook.has_access($1, 'prod_pro')",
                "customer_id",
                LOOK_UPS,
            ),
            ("`can` past 1,000 purchases", "SELECT tallyhook.can($1, 'pro')", "'collector'", 50),
            ("50 users joined to `grants`", page, "user_id", 200),
        ] {
            let pick = AssertSqlSafe(format!(
                "SELECT {column} FROM users ORDER BY random() LIMIT {count}"
            ));
            let mut times = Vec::new();
            for id in
                sqlx::query_scalar::<_, String>(pick).fetch_all(&mut connection).await.unwrap()
            {
                let started = Instant::now();
                sqlx::query(sql).bind(id).execute(&mut connection).await.unwrap();
                times.push(started.elapsed().as_secs_f64() * 1000.0);
            }
            self.report
                .add(&format!("{name} with {users} users, ms"), quantile(times.clone(), 0.5));
            self.report.add(&format!("{name} with {users} users, p99, ms"), quantile(times, 0.99));
        }
    }

    /// From the moment at which many gifts end until a queue has a message for each.
    pub async fn expiries(&mut self) {
        let mut stand = Stand::new(&self.postgres).await;
        stand.serve("all").await;
        stand
            .run(&format!("{PLANS}; SELECT tallyhook.add_queue('app', 'tallyhook.access.revoked')"))
            .await;
        stand.run("CREATE TABLE moment AS SELECT now() + '20 seconds' AS at").await;
        stand.run(&format!("SELECT tallyhook.give_plan(n::text, 'pro', at) FROM moment, generate_series(1, {ENDING_TOGETHER}) n")).await;
        stand.drain().await;
        let late = "SELECT extract(epoch FROM clock_timestamp() - at) FROM moment";
        assert!(stand.number(late).await < 0.0, "the gifts took too long to give");
        while stand.number("SELECT pending FROM tallyhook.queues").await < ENDING_TOGETHER as f64 {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        self.report
            .add("20,000 grants that end together are announced in, s", stand.number(late).await);
    }

    pub async fn announcing(&mut self) {
        for (name, is_announcing) in [("No plans", false), ("Plans and a consumer", true)] {
            let mut stand = Stand::new(&self.postgres).await;
            stand.serve("all").await;
            if is_announcing {
                stand.run(&format!("{PLANS}; {CONSUMER}")).await;
            }
            stand.end_to_end(&self.traffic.rewind().take(WARM_UP)).await;
            let rate = stand.end_to_end(&self.traffic.take(EVENTS)).await;
            self.report.add(&format!("{name}, events/s"), rate);
            if is_announcing {
                self.report.add(
                    "Messages for that consumer",
                    stand.number("SELECT count(*) FROM heard").await,
                );
            }
        }
    }
}
