//! A handler that hangs, fails or is slow delays only itself.

use crate::support::*;

fn order(number: usize) -> Value {
    event(
        &format!("order_{number}"),
        "checkout.session.completed",
        0,
        paid_checkout(&format!("cs_{number}"), "r"),
    )
}

/// `seen` is for the healthy handler, and `stuck` is a table that a test may lock.
async fn shop(settings: &str) -> App {
    let app = App::start(&format!("worker.handler_timeout = '10m'\n{settings}")).await;
    app.witness("became.checkout.paid").await;
    app.sql("CREATE TABLE stuck ()").await;
    app
}

const HANG: &str = "INSERT INTO stuck DEFAULT VALUES";
const HANGING: &str =
    "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'stuck'::regclass
    AND pid IN (SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND now() - query_start > '600 ms')";

#[tokio::test]
async fn three_hanging_handlers_leave_a_slot_even_when_all_events_share_a_handler() {
    let app = shop("").await;
    app.handler(Inside, "audit", "*", "NULL").await;
    let _gate = app.hold("LOCK stuck").await;
    for (kind, hanging) in [("customer", "4"), ("product", "6"), ("price", "7")] {
        app.handler(Inside, &format!("sync_{kind}"), &format!("{kind}.created"), HANG).await;
        let created = |number| {
            let id = format!("{kind}_{number}");
            event(&id, &format!("{kind}.created"), 0, json!({"object": kind, "id": id}))
        };
        app.store((0..40).map(created)).await;
        app.until(HANGING, hanging).await;
    }
    app.store((0..5).map(order)).await;
    app.until("SELECT count(*) FROM seen", "5").await;
}

#[tokio::test]
async fn a_healthy_handler_does_not_wait_for_a_backlog_that_fails_or_is_slow() {
    for body in ["PERFORM pg_sleep(0.2); RAISE 'no'", "PERFORM pg_sleep(0.2)"] {
        let app = shop("").await;
        app.handler(Inside, "unwell", "customer.created", body).await;
        app.store((0..3000).map(signup).chain([order(1)])).await;
        app.until("SELECT count(*) FROM seen", "1").await;
        app.check("SELECT count(*) > 2000 FROM events WHERE attempts = 0", "t").await;
    }
}

#[tokio::test]
async fn a_new_event_is_applied_before_a_backlog_has_been_sorted() {
    let app = shop("").await;
    app.store((0..6000).map(signup).chain([subscription_is("new", 0, "active")])).await;
    app.drain().await;
    let later = "SELECT count(*) > 3000 FROM events WHERE processed_at > (SELECT processed_at FROM events WHERE event_id = 'new')";
    app.check(later, "t").await;
}

#[tokio::test]
async fn a_backlog_behind_a_stuck_object_or_its_payment_delays_no_other() {
    let app = shop("").await;
    app.handler(Inside, "sync", "charge.succeeded", HANG).await;
    let gate = app.hold("LOCK stuck").await;
    app.store([event("first", "charge.succeeded", 0, charge(json!({})))]).await;
    app.until(HANGING, "1").await;
    let updates = (1..1000)
        .map(|second| event(&format!("e{second}"), "charge.updated", second, charge(json!({}))));
    app.store(updates.chain((1..=300).map(|number| refund(number, 1))).chain([order(1)])).await;
    app.until("SELECT count(*) FROM seen", "1").await;

    gate.rollback().await.unwrap();
    app.drain().await;
    app.check("SELECT sum(amount), (SELECT max(attempts) FROM events) FROM ledger", "700|1").await;
}

#[tokio::test]
async fn retries_that_hang_leave_their_handler_slots_for_first_attempts() {
    let app = shop("worker.retry_base = '1h'").await;
    app.handler(Inside, "moody", "customer.created", "RAISE 'no'").await;
    app.store((0..12).map(signup)).await;
    app.until("SELECT retrying FROM health", "12").await;
    let _gate = app.hold("LOCK stuck").await;
    app.handler(
        Inside,
        "moody",
        "customer.created",
        &format!("IF message ->> 'event_id' <> 'evt_99' THEN {HANG}; END IF"),
    )
    .await;
    app.sql("SELECT retry_now(id) FROM queue").await;
    app.until(HANGING, "1").await;
    app.send(&signup(99)).await;
    app.until("SELECT id FROM customers", "cus_99").await;
}

#[tokio::test]
async fn a_backlog_for_a_handler_that_is_well_is_applied_in_batches() {
    let database = Database::migrated("").await;
    database.witness("changed.*").await;
    let changes = (1..300).map(|second| subscription_is(&format!("e{second}"), second, "active"));
    database.store((0..300).map(signup).chain(changes)).await;
    let app = database.serve().await;
    app.drain().await;
    let batched = "SELECT DISTINCT left(object_id, 3) FROM events GROUP BY 1, xmin::text HAVING count(*) >= 16 ORDER BY 1";
    app.check(batched, "cus\nsub").await;
}
