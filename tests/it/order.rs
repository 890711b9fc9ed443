//! One object's events are applied in the order in which they were stored.

use crate::support::*;

crate::in_both_modes!(
    two_replicas_keep_the_order_of_many_objects,
    batched_and_lone_events_keep_one_order,
);

const STATUSES: [&str; 3] = ["trialing", "active", "past_due"];

/// Each event gives one of `objects` subscriptions a new status.
fn changes(objects: usize, count: usize) -> impl Iterator<Item = Value> {
    (0..count).map(move |number| {
        let object =
            subscription(&format!("sub_{}", number % objects), STATUSES[number / objects % 3]);
        event(&format!("e{number}"), "customer.subscription.updated", number as i64, object)
    })
}

async fn keeps_order(mode: Mode, objects: usize, count: usize, alone: &str) {
    let database = Database::migrated("").await;
    database.handler(mode, "witness", "became.*", RECORD).await;
    database.store(changes(objects, count)).await;
    database.sql(&format!("UPDATE events SET alone = true WHERE {alone}")).await;
    let _replicas = tokio::join!(database.replica(&[]), database.replica(&[]));
    database.drain().await;
    database.settle().await;
    let passed = "SELECT count(*), count(*) FILTER (WHERE at < before) FROM (
        SELECT message ->> 'occurred_at', lag(message ->> 'occurred_at') OVER (PARTITION BY message #>> '{object,id}' ORDER BY n)
        FROM seen) told(at, before)";
    database.check(passed, &format!("{count}|0")).await;
    database.check("SELECT DISTINCT outcome, attempts FROM events", "applied|1").await;
}

async fn two_replicas_keep_the_order_of_many_objects(mode: Mode) {
    keeps_order(mode, 150, 3000, "false").await;
}

#[tokio::test]
async fn two_replicas_keep_the_order_of_one_huge_object() {
    keeps_order(Inside, 1, 2000, "false").await;
}

async fn batched_and_lone_events_keep_one_order(mode: Mode) {
    keeps_order(mode, 3, 450, "id % 7 = 0 OR id > 350").await;
}

#[tokio::test]
async fn the_queue_names_what_each_event_waits_for() {
    let app = App::start("worker.retry_base = '1h'\nworker.handler_timeout = '5m'").await;
    app.witness("became.subscription.trialing").await;
    app.handler(Inside, "broken", "customer.created", "RAISE 'no'").await;
    let gate = app.hold("LOCK seen").await;
    app.store(changes(1, 3).chain([signup(1)])).await;
    app.sql("INSERT INTO sources (source, provider, since) VALUES ('unserved', 'stripe', now());
        INSERT INTO events (source, event_id, type, object_id) VALUES ('unserved', 'a', 't', 'x'), ('unserved', 'b', 't', 'x'), ('unserved', 'c', 't', NULL);
        WITH c AS (UPDATE events SET has_job = true WHERE event_id = 'c' RETURNING id) INSERT INTO jobs (event_row, handlers) SELECT id, '[]' FROM c").await;
    let states = "SELECT string_agg(state, ' ' ORDER BY id), min(failed_handler) FROM queue";
    app.until(states, "leased in_line in_line backing_off new in_line ready|broken").await;
    gate.rollback().await.unwrap();
    app.until(states, "backing_off new in_line ready|broken").await;
}

#[tokio::test]
async fn a_paused_handlers_messages_run_in_order_on_two_replicas() {
    let app = App::start("").await;
    app.witness("became.*").await;
    app.sql("SELECT pause_handler('witness')").await;
    app.store(changes(1, 200)).await;
    app.drain().await;
    let _second = app.replica(&[]).await;
    app.sql("SELECT resume_handler('witness')").await;
    app.until(
        "SELECT count(*), bool_and(message ->> 'event_id' = 'e' || n - 1) FROM seen",
        "200|t",
    )
    .await;
}

#[tokio::test]
async fn events_that_are_held_back_behind_a_job_are_released_when_it_ends() {
    let app = App::start("worker.handler_timeout = '5m'").await;
    app.witness("became.subscription.*").await;
    let gate = app.hold("LOCK seen").await;
    app.store(changes(1, 500)).await;
    app.until("SELECT count(*) >= 300 FROM jobs WHERE is_held", "t").await;
    gate.rollback().await.unwrap();
    app.drain().await;
    app.check(
        "SELECT count(*), bool_and(message ->> 'event_id' = 'e' || before) FROM (
        SELECT message, row_number() OVER (ORDER BY n) - 1 FROM seen) s(message, before)",
        "500|t",
    )
    .await;
}

#[tokio::test]
async fn an_event_waits_for_a_predecessor_that_somebody_has_locked_and_others_do_not() {
    let database = Database::migrated("").await;
    database.store(changes(1, 300).chain((0..20).map(signup))).await;
    let gate = database.hold("SELECT FROM events WHERE event_id = 'e0' FOR UPDATE").await;
    let app = database.serve().await;
    app.until("SELECT count(*) FROM customers", "20").await;
    app.check("SELECT count(*) FROM subscriptions", "0").await;
    gate.rollback().await.unwrap();
    app.drain().await;
    app.check("SELECT DISTINCT outcome FROM events", "applied").await;
}

#[tokio::test]
async fn what_the_previous_release_parked_isolated_or_left_failing_is_adopted() {
    let database = Database::migrated("").await;
    database.store(changes(1, 3).chain([signup(1)])).await;
    database.sql("UPDATE events SET next_attempt_at = 'infinity', alone = id % 2 = 0;
        UPDATE events SET attempts = 2, last_error = 'no', next_attempt_at = now() + '1 hour' WHERE event_id = 'evt_1'").await;
    let app = database.serve().await;
    app.until("SELECT status, version FROM subscriptions", "past_due|3").await;
    app.until(
        "SELECT state, attempts FROM queue JOIN (SELECT event_row AS id FROM jobs) j USING (id)",
        "backing_off|2",
    )
    .await;
    app.sql("SELECT retry_now(id) FROM queue").await;
    app.until("SELECT status, attempts FROM events WHERE event_id = 'evt_1'", "processed|3").await;
}

#[tokio::test]
async fn a_row_that_cannot_be_read_holds_up_no_other_object() {
    let database = Database::migrated("").await;
    database.store((1..4).map(signup)).await;
    database.sql("UPDATE events SET occurred_at = 'infinity' WHERE event_id = 'evt_1'").await;
    let app = database.serve().await;
    app.until(
        "SELECT string_agg(event_id, ' ' ORDER BY id) FROM events WHERE status = 'processed'",
        "evt_2 evt_3",
    )
    .await;
}
