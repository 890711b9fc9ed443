//! One object's events are applied in the order in which they were stored.

use crate::support::*;

crate::in_both_modes!(
    two_replicas_keep_the_order_of_many_objects,
    batched_and_isolated_events_keep_one_order,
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

async fn keeps_order(mode: Mode, objects: usize, count: usize, isolated: &str) {
    let database = Database::migrated("").await;
    database.handler(mode, "witness", "became.*", RECORD).await;
    database.store(changes(objects, count)).await;
    database.sql(&format!("UPDATE events SET alone = true WHERE {isolated}")).await;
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

async fn batched_and_isolated_events_keep_one_order(mode: Mode) {
    keeps_order(mode, 3, 450, "id % 7 = 0 OR id > 350").await;
}

#[tokio::test]
async fn the_queue_names_what_each_event_waits_for_and_the_line_is_woken() {
    let app = App::start("worker.retry_base = '1h'\nworker.handler_timeout = '5m'").await;
    app.witness("became.subscription.trialing").await;
    app.handler(Inside, "broken", "customer.created", "RAISE 'no'").await;
    let gate = app.hold("LOCK seen").await;
    app.store(changes(1, 3).chain([signup(1)])).await;
    app.sql("INSERT INTO events (source, event_id, type, alone) VALUES ('unserved', 'a', 't', false), ('unserved', 'b', 't', true)").await;
    let states = "SELECT string_agg(state, ' ' ORDER BY id), min(failed_handler) FROM queue";
    app.until(states, "leased in_line in_line backing_off new ready|broken").await;

    // Were nobody to wake them, they would now sleep for ever.
    app.until("SELECT next_attempt_at > now() + '10 s' FROM events WHERE event_id = 'e2'", "t")
        .await;
    app.sql("UPDATE events SET next_attempt_at = 'infinity' WHERE event_id IN ('e1', 'e2')").await;
    gate.rollback().await.unwrap();
    app.until(states, "backing_off new ready|broken").await;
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
async fn an_event_whose_worker_vanished_is_woken_like_any_other() {
    let app = App::start("worker.handler_timeout = '5m'").await;
    app.witness("became.subscription.trialing").await;
    let gate = app.hold("LOCK seen").await;
    app.store(changes(1, 2)).await;
    app.until("SELECT string_agg(state, ' ' ORDER BY id) FROM queue", "leased in_line").await;
    app.sql("UPDATE events SET alone = true, attempts = 1, leased = true, next_attempt_at = now() WHERE event_id = 'e1'").await;
    app.until("SELECT state FROM queue WHERE event_id = 'e1'", "in_line").await;
    app.sql("UPDATE events SET next_attempt_at = 'infinity' WHERE event_id = 'e1'").await;
    gate.rollback().await.unwrap();
    app.drain().await;
}

#[tokio::test]
async fn a_parked_event_is_found_when_the_one_before_it_leaves_without_waking_it() {
    let database = Database::migrated("").await;
    database.store(changes(1, 3)).await;
    database.sql("UPDATE events SET next_attempt_at = 'infinity'; DELETE FROM events WHERE event_id = 'e0'").await;
    let app = database.serve().await;
    app.until("SELECT status, version FROM subscriptions", "past_due|2").await;
}

#[tokio::test]
async fn a_batch_wakes_the_next_in_line_though_it_has_just_parked_it() {
    let database = Database::migrated("").await;
    database.store(changes(1, 161)).await;
    database.sql("UPDATE events SET next_attempt_at = now() + '1 hour' WHERE id BETWEEN 2 AND 101;
        CREATE TABLE public.stranded (id bigint);
        CREATE FUNCTION public.note_stranded() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO public.stranded SELECT id FROM tallyhook.events
            WHERE id = NEW.id AND next_attempt_at > now() + '1 minute' AND id = (SELECT min(id) FROM tallyhook.events WHERE status = 'pending');
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER at_commit AFTER UPDATE ON events INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION public.note_stranded()").await;
    let app = database.serve().await;
    app.drain().await;
    app.check("SELECT count(*) FROM stranded", "0").await;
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
