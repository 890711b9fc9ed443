//! What access costs: a look-up as the users grow, and throughput while it is being announced.

use std::time::Instant;

use sqlx::{Connection, PgConnection};
use tallyhook::internal::{Generator, Processor};

use crate::client::quantile;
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
    CREATE FUNCTION renamed(value jsonb, lap int) RETURNS jsonb LANGUAGE sql IMMUTABLE
    RETURN value || jsonb_strip_nulls(jsonb_build_object('customer_id', value ->> 'customer_id' || lap,
        'payment_id', value ->> 'payment_id' || lap, 'payment_intent_id', value ->> 'payment_intent_id' || lap));
    CREATE TEMP TABLE laps AS SELECT generate_series(2, $LAPS) AS lap;
    INSERT INTO tallyhook.stored_objects
        (id, source, kind, account, livemode, as_of, version, undecided, settled, state, memory, format, standing)
    SELECT id || lap, source, kind, account, livemode, as_of, version, undecided, true, renamed(state, lap), memory, format, standing
    FROM tallyhook.stored_objects, laps WHERE standing IS NOT NULL OR payment_intent_id IS NOT NULL ORDER BY 1;
    INSERT INTO tallyhook.user_claims
    SELECT id || lap, source, kind, key, coalesce(nullif(checkout_id, '') || lap, ''), account, livemode, user_id || '_' || lap
    FROM tallyhook.user_claims, laps WHERE key = 'metadata.user_id' ORDER BY 1;
    INSERT INTO tallyhook.sightings
    SELECT subscription_id || lap, at, event_row, source, account, livemode, terms, standing, period_end, is_first, serial,
        previous_terms, previous_standing
    FROM tallyhook.sightings, laps
    WHERE subscription_id IN (SELECT id FROM tallyhook.stored_objects WHERE standing IN ('failing', 'paused')) ORDER BY 1";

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
            stand.servers.clear();
            stand.run(PLANS).await;
            stand.run(&COPY.replace("$LAPS", &(users / PLAYED_USERS).to_string())).await;
            stand.run("VACUUM ANALYZE").await;
            stand.run("CHECKPOINT").await;
            stands.push((stand, users));
        }
        for _ in 0..ROUNDS {
            for (stand, users) in &stands {
                self.time_look_ups(stand, *users).await;
            }
        }
    }

    /// Both functions are asked about the same people, each of them once, in turns.
    async fn time_look_ups(&mut self, stand: &Stand, users: u64) {
        let mut connection = PgConnection::connect(&stand.url).await.unwrap();
        let pick = "SELECT user_id, customer_id FROM (SELECT id FROM tallyhook.holders ORDER BY random() LIMIT $1) picked,
            LATERAL (SELECT * FROM tallyhook.owned WHERE id = picked.id AND user_id IS NOT NULL OFFSET 0) o";
        let people: Vec<(String, String)> =
            sqlx::query_as(pick).bind(LOOK_UPS as i64).fetch_all(&mut connection).await.unwrap();
        let calls = [
            ("can", "SELECT tallyhook.can($1, 'pro')"),
            ("has_access", "SELECT tallyhook.has_access($1, 'prod_pro')"),
        ];
        let mut times = [Vec::new(), Vec::new()];
        for (user_id, customer_id) in &people {
            for (((_, sql), id), times) in calls.iter().zip([user_id, customer_id]).zip(&mut times)
            {
                let started = Instant::now();
                sqlx::query(*sql).bind(id).execute(&mut connection).await.unwrap();
                times.push(started.elapsed().as_secs_f64() * 1000.0);
            }
        }
        for ((name, _), times) in calls.into_iter().zip(times) {
            self.report
                .add(&format!("`{name}` with {users} users, ms"), quantile(times.clone(), 0.5));
            self.report
                .add(&format!("`{name}` with {users} users, p99, ms"), quantile(times, 0.99));
        }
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
