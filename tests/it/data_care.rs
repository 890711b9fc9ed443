//! Retention, erasure and access.

use crate::support::*;

#[tokio::test]
async fn retention_drops_finished_payloads_and_old_events_stay_duplicates() {
    let receiver = Receiver::start(Reply::With(500, &[])).await;
    let settings = receiver.settings("app", "on = 'charge.*', retry_base = '1h'")
        + "retention.payloads = '200ms'";
    let (app, api) = App::with_api(&settings).await;
    app.witness("customer.created").await;
    let old = with(signup(1), json!({"created": now() - 60}));
    app.apply(&[
        &event("owed", "charge.succeeded", 0, charge(json!({}))),
        &event("dead", "charge.succeeded", 0, charge(json!({"id": "ch_2", "amount": "x"}))),
        &old,
    ])
    .await;
    app.until("SELECT event_id FROM events WHERE raw_body(id) IS NULL", "evt_1").await;
    app.check("SELECT event_id FROM messages", "owed").await;

    assert_has(&app.send(&old).await.text, "duplicate");
    put(&api, "", "events", old);
    assert_has(&app.run(&["reconcile"]).await.success(), "1 events listed, 0 recovered");
    app.check("SELECT id, (SELECT count(*) FROM seen) FROM customers", "cus_1|1").await;
}

#[tokio::test]
async fn a_tie_is_still_decided_after_the_rivals_payload_is_gone() {
    let app = App::start("retention.payloads = '100ms'").await;
    app.apply(&[&subscription_is("e2", 0, "active")]).await;
    app.until("SELECT count(payload) FROM events", "0").await;
    app.apply(&[&subscription_is("e1", 0, "incomplete")]).await;
    app.check("SELECT status, uncertain FROM subscriptions", "active|f").await;
}

#[tokio::test]
async fn erasure_leaves_no_trace_of_the_email_even_after_later_events() {
    const EMAIL: &str = "leaving@example.com";
    let receiver = Receiver::start(Reply::With(500, &[])).await;
    let (app, api) = App::with_api(&receiver.settings("app", "on = '*', retry_base = '1h'")).await;
    app.handler(
        Inside,
        "gossip",
        "invoice.paid",
        "RAISE 'no account for %', message #>> '{payload,data,object,customer_email}'",
    )
    .await;
    let customer = json!({"object": "customer", "id": "cus_1", "email": EMAIL, "name": "A\0B"});
    let personal = json!({"metadata": {"email": EMAIL}});
    let refund = json!({"object": "refund", "id": "re_1", "charge": "ch_1", "amount": 300, "currency": "usd", "note": EMAIL});
    let invoice = json!({"object": "invoice", "id": "in_1", "customer": "cus_1", "customer_email": EMAIL, "status": "paid"});
    app.apply(&[
        &event("e1", "customer.created", 0, customer.clone()),
        &event("e2", "charge.succeeded", 0, charge(personal.clone())),
        &event("e3", "refund.created", 0, refund),
        &event("e4", "invoice.paid", 0, invoice.clone()),
        &event("e5", "invoice.upcoming", 0, with(invoice, json!({"id": null}))),
        &event(
            "e6",
            "customer.created",
            0,
            json!({"object": "customer", "id": "cus_2", "email": "staying@example.com"}),
        ),
        &subscription_is("e7", 0, "active"),
    ])
    .await;
    app.sql("SELECT replay(id) FROM dead_letters").await;
    put(&api, "", "subscriptions", with(subscription("sub_1", "past_due"), personal.clone()));
    app.run(&["reconcile"]).await.success();
    app.drain().await;
    let traces = async || {
        let mut dump = tokio::process::Command::new(app.postgres.program("pg_dump"));
        let dump = Ran::of(dump.args(["--schema=tallyhook", &app.url])).await.success();
        assert_has(&dump, "staying@example.com");
        dump.lines()
            .filter(|line| line.contains(EMAIL) || line.contains(&hex::encode(EMAIL)))
            .collect::<Vec<_>>()
            .join("\n")
    };
    assert_ne!(traces().await, "");

    app.sql("SELECT erase('stripe', 'cus_1')").await;
    assert_eq!(traces().await, "");
    app.apply(&[
        &event("e8", "customer.deleted", 9, customer),
        &event("e9", "charge.updated", 9, charge(personal)),
    ])
    .await;
    app.run(&["reconcile"]).await.success();
    assert_eq!(traces().await, "");
    app.check("SELECT deleted, (SELECT sum(amount) FROM ledger), (SELECT status FROM subscriptions) FROM customers WHERE id = 'cus_1'", "t|700|past_due").await;
}

#[tokio::test]
async fn each_level_of_access_can_do_what_it_says_and_no_more() {
    let app = App::start("").await;
    app.apply(&[&subscription_is("e1", 0, "active")]).await;
    let role = format!("Role {}", fastrand::u64(..));
    app.sql(&format!("CREATE ROLE \"{role}\"")).await;
    let actions = [
        "SELECT tallyhook.has_access('cus_1', 'prod_1'), (SELECT count(uncertain) FROM tallyhook.subscriptions)",
        "SELECT payload, tallyhook.raw_body(id), (SELECT count(*) FROM tallyhook.timeline('cus_1')) FROM tallyhook.events, tallyhook.health",
        "SELECT tallyhook.replay(0)",
        "SELECT tallyhook.add_handler('h', '*', 'jsonb_typeof')",
    ];
    for (level, allowed) in [("operator", 3), ("support", 2), ("app", 1), ("none", 0)] {
        app.sql(&format!("SELECT grant_access('{role}', '{level}')")).await;
        for (at, action) in actions.iter().enumerate() {
            let result = app.try_sql(&format!("SET LOCAL ROLE \"{role}\"; {action}")).await;
            let denied = result.is_err_and(|error| error.contains("permission denied"));
            assert_eq!(denied, at >= allowed, "{level}: {action}");
        }
    }
    let open = "SELECT proname FROM pg_proc WHERE pronamespace = 'tallyhook'::regnamespace AND has_function_privilege('public', oid, 'EXECUTE')
        AND (provolatile <> 'i' OR prosecdef)";
    // A view's reader needs its functions. Only this one reads a table, and naming it takes a level.
    app.check(open, "end_of_earlier_passes").await;
}

#[tokio::test]
async fn erasure_reaches_dead_and_ignored_events_and_spares_their_neighbours() {
    let app = App::start(&(source("gocardless") + "sources.stripe.livemode = false")).await;
    app.handler(Inside, "broken", "*.created", "RAISE 'no'").await;
    let dispute = |id| json!({"object": "dispute", "id": id, "charge": "ch_1"});
    let other_mode = |id| {
        with(event(id, "charge.succeeded", 0, charge(json!({"id": id}))), json!({"livemode": true}))
    };
    app.apply(&[
        &event("e1", "charge.created", 0, charge(json!({}))),
        &event("e2", "dispute.created", 0, dispute("dp_1")),
        &other_mode("e3"),
    ])
    .await;
    let mandate = |id| json!({"id": id, "resource_type": "mandates", "action": "created", "links": {"customer": format!("CU{id}")}});
    send_all(&app.server, "gocardless", encode([json!({"events": [mandate("x"), mandate("y")]})]))
        .await;
    app.drain().await;
    app.sql("SELECT erase('stripe', 'cus_1'), erase('gocardless', 'CUx')").await;
    app.apply(&[&event("e4", "dispute.updated", 0, dispute("dp_2")), &other_mode("e5")]).await;
    app.check("SELECT event_id FROM events WHERE payload IS NOT NULL", "y").await;
}

#[tokio::test]
async fn an_uncommitted_erasure_stops_no_worker_and_catches_what_they_write_meanwhile() {
    let app = App::start("worker.max_attempts = 1").await;
    let customer = |id, second| {
        event(
            id,
            "customer.updated",
            second,
            json!({"object": "customer", "id": "cus_1", "email": "a@example.com"}),
        )
    };
    app.apply(&[&customer("e1", 0)]).await;
    let mut erasure = app.pool.begin().await.unwrap();
    sqlx::query("SELECT erase('stripe', 'cus_1')").execute(&mut *erasure).await.unwrap();
    // The first must wait for the erased row. The second is new, so the erasure has missed it.
    let personal = charge(json!({"metadata": {"email": "a@example.com"}}));
    send_all(
        &app.server,
        "stripe",
        encode([customer("e2", 5), event("e3", "charge.succeeded", 0, personal), signup(2)]),
    )
    .await;
    app.until("SELECT event_id FROM events WHERE status = 'pending'", "e2").await;
    erasure.commit().await.unwrap();
    app.until("SELECT event_id FROM events WHERE payload IS NOT NULL", "evt_2").await;
    app.until("SELECT id FROM objects WHERE data IS NOT NULL OR metadata <> '{}'", "cus_2").await;
    app.check("SELECT DISTINCT status, attempts FROM events", "processed|1").await;
}

#[tokio::test]
async fn a_redelivery_that_races_an_erasure_keeps_its_message() {
    let receiver = Receiver::start(Reply::OK).await;
    let app = App::start(&receiver.settings("app", "on = 'customer.created'")).await;
    app.send(&signup(1)).await;
    app.until("SELECT status FROM deliveries", "delivered").await;
    let mut redelivery = app.pool.begin().await.unwrap();
    sqlx::query("SELECT redeliver(id) FROM deliveries").execute(&mut *redelivery).await.unwrap();
    let commit = async {
        app.until("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'", "1").await;
        redelivery.commit().await.unwrap();
    };
    tokio::join!(app.sql("SELECT erase('stripe', 'cus_1')"), commit);
    receiver.await_count(2).await;
}

#[tokio::test]
async fn erasure_spares_a_customer_whose_dead_event_mentions_the_erased() {
    let app = App::start("").await;
    app.handler(Inside, "broken", "customer.updated", "RAISE 'no'").await;
    let referred = json!({"object": "customer", "id": "cus_2", "metadata": {"customer": "cus_1"}});
    app.apply(&[&signup(1), &signup(2), &event("e3", "customer.updated", 5, referred)]).await;
    app.sql("SELECT erase('stripe', 'cus_1')").await;
    app.check("SELECT id FROM erasures", "cus_1").await;
    app.check("SELECT id FROM objects WHERE data IS NOT NULL", "cus_2").await;
}

#[tokio::test]
async fn two_handlers_may_erase_at_once() {
    let app = App::start("worker.max_attempts = 1\nworker.handler_timeout = '20s'").await;
    // Out of step, so that two who kept stepping aside would never meet in a deadlock.
    let erase = "PERFORM pg_advisory_xact_lock_shared(1);
        PERFORM pg_sleep(0.75) WHERE message #>> '{object,id}' = 'cus_2';
        PERFORM tallyhook.erase('stripe', message #>> '{object,id}')";
    app.handler(Inside, "forget", "customer.created", erase).await;
    let mut gate = app.pool.begin().await.unwrap();
    sqlx::query("SELECT pg_advisory_xact_lock(1)").execute(&mut *gate).await.unwrap();
    send_all(&app.server, "stripe", encode([signup(1), signup(2)])).await;
    app.until("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'", "2").await;
    gate.commit().await.unwrap();
    app.drain().await;
    app.check("SELECT status, count(*), count(payload) FROM events GROUP BY 1", "processed|2|0")
        .await;
}
