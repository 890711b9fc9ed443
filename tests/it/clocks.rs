//! Time is bounded, and a reply is believed only as far as its own content allows.

use crate::support::*;

#[tokio::test]
async fn an_event_from_the_future_counts_as_of_its_arrival_and_the_next_outranks_it() {
    let app = App::start("").await;
    let began = now();
    app.apply(&[&dated(began + 365 * DAY, subscription_is("e1", 0, "incomplete"))]).await;
    app.check(
        "SELECT as_of <= now() AND occurred_at <= now(), uncertain FROM subscriptions, events",
        "t|t",
    )
    .await;
    app.apply(&[
        &subscription_is("long ago", 0, "trialing"),
        &dated(began - 5, subscription_is("e2", 0, "active")),
    ])
    .await;
    app.check("SELECT status, uncertain FROM subscriptions", "active|f").await;
    app.run(&["rebuild", "--dry-run"]).await.success();
}

#[tokio::test]
async fn a_reply_from_the_future_freezes_nothing() {
    let app = App::start("").await;
    let next_year = chrono::Utc::now() + Duration::from_hours(24 * 365);
    let fetched = json!({"reason": "sweep", "livemode": false, "as_of": next_year, "read_by": next_year, "object": subscription("sub_1", "active")});
    app.sql(&format!(
        "INSERT INTO events (source, event_id, type, object_id, origin, payload)
        VALUES ('stripe', 'f', 'fetched.subscription', 'sub_1', 'fetched', '{fetched}')"
    ))
    .await;
    app.drain().await;
    app.apply(&[&dated(now() + 1, subscription_is("e1", 0, "canceled"))]).await;
    app.check("SELECT status, uncertain FROM subscriptions", "canceled|f").await;
}

#[tokio::test]
async fn a_fast_clock_is_loud_and_blinds_no_later_sweep() {
    let ((app, api), clock) = (App::with_api("").await, FastClock::build().await);
    let fast = Replica::start(clock.set(&mut app.command(&["serve"]))).await.unwrap();
    app.await_alerts("wrong_clock").await;
    Ran::of(clock.set(&mut app.command(&["reconcile"]))).await.success();
    drop(fast);
    app.check("SELECT bool_and((cursor ->> 'through')::timestamptz <= now()) FROM sweeps", "t")
        .await;

    // As a database's fast clock leaves them.
    app.sql("UPDATE sweeps SET cursor = cursor || jsonb_build_object('through', now() + '1 day', 'started_at', now() + '1 day');
        UPDATE sources SET reconcile_tried_at = now() + '1 day', lease_until = now() + '1 day'").await;
    put(&api, "", "events", dated(now() - 7200, order_charge()));
    app.until("SELECT amount FROM ledger", "1000").await;
    app.await_alerts("").await;
}

#[tokio::test]
async fn a_reply_that_lags_undoes_no_payment_and_revives_no_subscription() {
    let (app, api) = App::with_api("").await;
    let invoice = |status| json!({"object": "invoice", "id": "in_1", "status": status, "created": EPOCH, "livemode": false});
    app.apply(&[
        &subscription_is("e1", 0, "canceled"),
        &dated(now() - 10, event("e2", "invoice.paid", 0, invoice("paid"))),
    ])
    .await;
    put(&api, "", "subscriptions", subscription("sub_1", "active"));
    put(&api, "", "invoices", invoice("open"));
    app.run(&["backfill"]).await.success();
    app.check("SELECT status, uncertain FROM objects ORDER BY kind", "paid|f\ncanceled|f").await;
    app.check("SELECT status FROM subscription_history", "canceled").await;
}

#[tokio::test]
async fn an_objects_own_time_outranks_that_of_its_reply_in_either_order() {
    let api = FakeApi::start(Processor::PADDLE).unwrap();
    let app = App::start(&(source("paddle") + &api_settings("paddle", &api))).await;
    let changed = |id, status, minute| json!({"id": id, "status": status, "updated_at": format!("2026-01-01T00:{minute}:00Z")});
    for (second, id, sweeps_first) in [(1800, "sub_1", false), (1801, "sub_2", true)] {
        put(&api, "", "subscriptions", changed(id, "past_due", 10));
        if sweeps_first {
            app.reconcile().await;
        }
        send_all(
            &app.server,
            "paddle",
            encode([paddle_event("subscription.updated", second, changed(id, "active", 30))]),
        )
        .await;
        app.drain().await;
        app.reconcile().await;
    }
    app.check("SELECT DISTINCT status, uncertain FROM subscriptions", "active|f").await;
}

#[tokio::test]
async fn an_outage_past_the_processors_memory_is_loud_until_a_whole_backfill() {
    let (app, api) = App::with_api("").await;
    app.check("TABLE alerts", "").await;
    app.sql("UPDATE sweeps SET cursor = cursor || jsonb_build_object('through', now() - interval '40 days') WHERE sweep = 'events'").await;
    app.reconcile().await;
    app.reconcile().await;
    api.twist(|call| (call.path == "/v1/charges").then_some(Twist::Refuse(403, &[])));
    app.run(&["backfill"]).await.failure();
    app.check("SELECT name, source FROM alerts", "gap|stripe").await;
    api.twist(|_| None);
    app.run(&["backfill"]).await.success();
    app.check("TABLE alerts", "").await;
}
