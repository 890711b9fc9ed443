//! The sweeps and the backfill.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio_util::sync::CancellationToken;

use crate::support::*;

/// Within the overlap that each event sweep reads again.
fn recent(processor: Processor) -> Generator {
    let start = chrono::Utc::now() - Duration::from_mins(20);
    Generator { start, full_size: false, ..Generator::new(processor) }
}

async fn heals_dropped_webhooks(processor: Processor) {
    let (name, api) = (processor.name(), FakeApi::start(processor).unwrap());
    let since = format!("sources.{name}.since = '2020-01-01T00:00:00Z'\n");
    let app = App::start(&(source(name) + &since + &api_settings(name, &api))).await;
    app.until("SELECT count(last_reconciled_at) FROM health", "1").await;
    app.witness("became.*").await;
    let (mut history, mut rng) = (recent(processor).play(0..120), fastrand::Rng::with_seed(5));

    // For some subscriptions, the last change raises no event at all.
    let about = |event: &Event| {
        event.body["data"]["object"]["id"]
            .as_str()
            .or(event.body["data"]["id"].as_str())
            .map(String::from)
    };
    for ((_, id), _) in
        history.truth.rows.iter().filter(|((kind, _), _)| kind == "subscription").step_by(4)
    {
        let last = history.events.iter().rposition(|event| about(event).as_ref() == Some(id));
        history.events.remove(last.unwrap());
    }
    api.load("", &history);
    let (lost, mut delivered): (Vec<Event>, Vec<Event>) =
        history.events.iter().cloned().partition(|_| rng.f64() < 0.3);
    rng.shuffle(&mut delivered);
    send_all(&app.server, name, bodies(&delivered)).await;
    app.drain().await;
    assert!(!audit::state(&history.truth, &app.pool, name).await.unwrap().misses.is_empty());

    let summary = parse(&app.run(&["reconcile", "--json"]).await.success());
    assert_eq!(summary[0]["recovered"], lost.len());
    app.until("SELECT count(*) FROM fetches", "0").await;
    assert_eq!(app.audit(name, &history).await, 0);
    app.check("SELECT count(*) > 0 FROM drift", "t").await;

    let written = "SELECT (SELECT count(*) FROM events), (SELECT count(*) FROM drift), (SELECT count(*) FROM ledger),
        (SELECT sum(version) FROM objects), count(*) FROM seen";
    let before = app.sql(written).await;
    send_all(&app.server, name, bodies(&lost)).await;
    app.run(&["reconcile"]).await.success();
    app.check(written, &before).await;
    let told_twice = "SELECT message ->> 'type', message #>> '{object,id}' FROM seen
        WHERE (message -> 'first_time')::boolean OR message ->> 'type' LIKE '%.paid' GROUP BY 1, 2 HAVING count(*) > 1";
    app.check(told_twice, "").await;
}

#[tokio::test]
async fn one_reconcile_heals_stripe_and_a_second_writes_nothing() {
    heals_dropped_webhooks(Processor::STRIPE).await;
}

#[tokio::test]
async fn one_reconcile_heals_paddle_and_a_second_writes_nothing() {
    heals_dropped_webhooks(Processor::PADDLE).await;
}

#[tokio::test]
async fn a_backfill_imports_every_kind() {
    for processor in [Processor::STRIPE, Processor::PADDLE] {
        let (name, api) = (processor.name(), FakeApi::start(processor).unwrap());
        let app = App::start(&(source(name) + &api_settings(name, &api))).await;
        app.until("SELECT count(last_reconciled_at) FROM health", "1").await;
        let mut history = recent(processor).play(0..150);
        api.load("", &history);
        app.run(&["backfill"]).await.success();
        // No list shows a deleted customer.
        history.truth.rows.retain(|_, row| row["deleted"] != true);
        // Nor does the API say whether a recent release of an authorisation counts as a refund.
        for id in app.sql("SELECT id FROM payments WHERE amount > amount_captured").await.lines() {
            history.truth.rows.remove(&("payment".into(), id.into()));
            history.truth.ledger.remove(&(id.into(), "refund".into()));
        }
        let audit = audit::state(&history.truth, &app.pool, name).await.unwrap();
        // Only an event says that a checkout failed.
        let misses = Vec::from_iter(
            audit.misses.iter().filter(|miss| !miss.ends_with(r#""processing", not "failed""#)),
        );
        assert!(misses.is_empty(), "{misses:#?}");
    }
}

#[tokio::test]
async fn a_backfill_dates_old_money_and_takes_an_old_release_for_no_refund() {
    let (app, api) = App::with_api("").await;
    put(
        &api,
        "",
        "charges",
        charge(json!({"created": 1_700_000_000, "amount_captured": 600, "amount_refunded": 400})),
    );
    app.run(&["backfill"]).await.success();
    app.check(
        "SELECT kind, amount, extract(epoch FROM effective_at)::int FROM ledger",
        "payment|600|1700000000",
    )
    .await;
}

#[tokio::test]
async fn the_event_sweep_finds_late_events_and_leaves_those_before_since() {
    let since = chrono::Utc::now() - Duration::from_mins(10);
    let (app, api) =
        App::with_api(&format!("sources.stripe.since = '{}'", since.to_rfc3339())).await;
    for (number, age) in [(1, 60), (2, 900)] {
        put(&api, "", "events", with(signup(number), json!({"created": now() - age})));
    }
    app.run(&["reconcile"]).await.success();
    app.check("SELECT event_id, origin FROM events", "evt_1|recovered").await;
}

#[tokio::test]
async fn sweeps_cover_connected_accounts_and_a_404_deletes_nothing() {
    let (app, api) = App::with_api("").await;
    let elsewhere =
        event("e2", "customer.subscription.created", 0, subscription("sub_2", "active"));
    app.apply(&[
        &subscription_is("e1", 0, "active"),
        &with(elsewhere, json!({"account": "acct_1"})),
    ])
    .await;
    put(&api, "acct_1", "subscriptions", subscription("sub_2", "canceled"));
    assert_has(&app.run(&["reconcile"]).await.success(), "1 new or different, 1 not found");
    app.check(
        "SELECT account, status, deleted FROM subscriptions ORDER BY id",
        "NULL|active|f\nacct_1|canceled|f",
    )
    .await;
    app.check(
        "SELECT account, object_id, before ->> 'status', after ->> 'status' FROM drift",
        "acct_1|sub_2|active|canceled",
    )
    .await;
    assert!(api.calls().iter().all(|call| call.headers.contains_key("stripe-version")));
}

#[tokio::test]
async fn passing_refusals_are_retried_and_a_half_done_sweep_is_no_success() {
    let (app, api) = App::with_api("").await;
    (0..150)
        .for_each(|n| put(&api, "", "subscriptions", subscription(&format!("sub_{n}"), "active")));
    let mut refusals =
        vec![Twist::Refuse(429, &[]), Twist::Refuse(400, &[("stripe-should-retry", "true")])];
    api.twist(move |call| match call.parameters.contains_key("starting_after") {
        true => Some(Twist::Refuse(500, &[("stripe-should-retry", "false")])),
        false => refusals.pop(),
    });
    let succeeded_at = app.sql("SELECT last_reconciled_at FROM health").await;
    assert_has(&app.run(&["reconcile"]).await.failure(), "GET /v1/subscriptions answered 500");
    app.check(
        "SELECT last_reconciled_at, reconcile_error LIKE '%500%' FROM health",
        &format!("{succeeded_at}|t"),
    )
    .await;

    api.twist(|_| None);
    assert_has(&app.run(&["reconcile"]).await.success(), "50 objects read");
    app.check(
        "SELECT (SELECT count(*) FROM subscriptions), reconcile_error FROM health",
        "150|NULL",
    )
    .await;
}

#[tokio::test]
async fn a_bad_key_or_a_missing_permission_is_named_and_stops_no_ingest() {
    let api = FakeApi::start(Processor::STRIPE).unwrap();
    let mut app =
        App::start(&api_settings("stripe", &api).replace(FakeApi::KEY, "rk_test_wrong")).await;
    app.until(
        "SELECT reconcile_error LIKE '%`api_key`%', last_reconciled_at FROM health",
        "t|NULL",
    )
    .await;
    assert_has(&app.run(&["check"]).await.failure(), "API key was refused");
    app.apply(&[&signup(1)]).await;
    assert_has(&app.server.log(), "API key was refused");
    assert!(!app.server.log().contains("rk_test_wrong"));

    api.twist(|call| (call.path == "/v1/subscriptions").then_some(Twist::Refuse(403, &[])));
    app.restart(&api_settings("stripe", &api)).await;
    app.until("SELECT reconcile_error LIKE '%permission%/v1/subscriptions%' FROM health", "t")
        .await;
    assert_has(
        &app.run(&["check"]).await.failure(),
        "lacks a permission (403) for GET /v1/subscriptions",
    );
}

#[tokio::test]
async fn the_scheduled_object_sweep_pauses_at_half_the_allowance_and_resumes() {
    let (mut app, api) = App::with_api("").await;
    (0..250)
        .for_each(|n| put(&api, "", "subscriptions", subscription(&format!("sub_{n}"), "active")));
    app.sql("UPDATE api_reads SET reads = 4997; DELETE FROM sweeps").await;
    app.restart(&api_settings("stripe", &api)).await;
    app.until(
        "SELECT reconcile_error LIKE '%paused%', (SELECT count(*) FROM subscriptions) FROM health",
        "t|100",
    )
    .await;
    let listed = calls_to(&api, "/v1/subscriptions");
    app.sql("DELETE FROM api_reads").await;
    app.restart(&api_settings("stripe", &api)).await;
    app.until(
        "SELECT reconcile_error, (SELECT count(*) FROM subscriptions) FROM health",
        "NULL|250",
    )
    .await;
    assert_eq!(calls_to(&api, "/v1/subscriptions"), listed + 2);
}

#[tokio::test]
async fn three_replicas_make_the_api_calls_of_one() {
    let (api, release) = (FakeApi::start(Processor::STRIPE).unwrap(), CancellationToken::new());
    let hold = release.clone();
    put(&api, "", "customers", signup(1)["data"]["object"].clone());
    api.twist(move |_| Some(Twist::HoldReply(hold.clone())));
    let database = Database::new(&api_settings("stripe", &api)).await;
    let replicas = join_all([(); 3].map(|()| database.replica(&[]))).await;
    // A replica that has dealt with an event has started all its stages.
    join_all(replicas.iter().map(|replica| send(replica, signup(1).to_string().into()))).await;
    database.drain().await;
    release.cancel();
    database.until("SELECT count(last_reconciled_at) FROM health", "1").await;
    let tie = |id, status| subscription_is(id, 0, status).to_string().into();
    put(&api, "", "subscriptions", subscription("sub_1", "active"));
    tokio::join!(
        send(&replicas[0], tie("e1", "active")),
        send(&replicas[1], tie("e2", "past_due"))
    );
    database.until("SELECT status FROM events WHERE origin = 'fetched'", "processed").await;
    // A replica that is about to fetch first asks whose its own key is.
    let paths = api.calls().into_iter().map(|call| call.path).filter(|path| path != "/v1/account");
    let paths = Vec::from_iter(paths);
    assert_eq!(
        paths,
        ["/v1/customers/cus_1", "/v1/events", "/v1/subscriptions", "/v1/subscriptions/sub_1"]
    );
}

#[tokio::test]
async fn a_silent_import_does_not_swallow_a_change_whose_webhook_is_late() {
    let (app, api) = App::with_api("sources.stripe.since = '2026-06-01T00:00:00Z'").await;
    app.witness("became.*").await;
    put(&api, "", "checkout/sessions", paid_checkout("cs_1", "order-1"));
    app.run(&["backfill"]).await.success();
    app.check("SELECT status, (SELECT count(*) FROM seen) FROM checkouts", "paid|0").await;
    let late = |id| {
        with(
            event(id, "checkout.session.completed", 0, paid_checkout("cs_1", "order-1")),
            json!({"created": now() - 30}),
        )
    };
    app.apply(&[&late("e1"), &late("e2")]).await;
    app.check(
        "SELECT message ->> 'type', message -> 'first_time' FROM seen",
        "became.checkout.paid|true",
    )
    .await;
}

#[tokio::test]
async fn a_backfill_of_20_000_is_silent_and_small_and_resumes_after_a_kill() {
    let (app, api) = App::with_api("sources.stripe.since = '2026-06-01T00:00:00Z'").await;
    app.witness("became.*").await;
    (0..20_000)
        .for_each(|n| put(&api, "", "subscriptions", subscription(&format!("sub_{n}"), "active")));
    let (mut calls, midway) = (0, Arc::new(AtomicBool::new(false)));
    let reached = midway.clone();
    api.twist(move |_| {
        calls += 1;
        reached.store(calls == 150, Ordering::Relaxed);
        (calls == 150).then(|| Twist::HoldReply(CancellationToken::new()))
    });
    let mut backfill = app.command(&["backfill"]).spawn().unwrap();
    until("the backfill is midway", async || midway.load(Ordering::Relaxed)).await;
    #[cfg(target_os = "linux")]
    assert!(peak_megabytes(backfill.id().unwrap()).unwrap() < 100);
    backfill.kill().await.unwrap();

    let paid = with(paid_checkout("cs_1", "order-1"), json!({"created": now()}));
    put(&api, "", "checkout/sessions", paid.clone());
    app.send(&with(event("e1", "checkout.session.completed", 0, paid), json!({"created": now()})))
        .await;
    app.run(&["backfill"]).await.success();
    app.drain().await;
    assert_eq!(calls_to(&api, "/v1/subscriptions"), 1 + 200 + 1);
    app.check("SELECT count(*), (SELECT count(*) FROM drift WHERE kind = 'subscription') FROM subscriptions", "20000|0").await;
    app.check("SELECT message ->> 'type' FROM seen", "became.checkout.paid").await;
    #[cfg(target_os = "linux")]
    assert!(peak_megabytes(app.server.pid().unwrap()).unwrap() < 100);
}

#[tokio::test]
async fn neither_a_disconnected_account_nor_a_bad_id_fails_the_sweeps() {
    let (app, api) = App::with_api("").await;
    app.apply(&[
        &with(signup(1), json!({"account": "acct_gone"})),
        &subscription_is("e2", 0, "active"),
    ])
    .await;
    api.twist(|call| call.path.ends_with("sub_1").then_some(Twist::Refuse(400, &[])));
    assert_has(&app.run(&["reconcile"]).await.success(), "1 not found");
    let gone = "SELECT reconcile_error, gone_at IS NOT NULL FROM health, accounts";
    app.check(gone, "NULL|t").await;

    put(&api, "acct_gone", "subscriptions", subscription("sub_2", "active"));
    app.run(&["reconcile"]).await.success();
    app.check(gone, "NULL|f").await;
    app.until("SELECT account FROM subscriptions WHERE id = 'sub_2'", "acct_gone").await;
}

#[tokio::test]
async fn connected_accounts_do_not_spend_the_own_allowance() {
    let (app, api) = App::with_api("").await;
    put(&api, "acct_1", "customers", json!({"id": "cus_1"}));
    app.apply(&[&with(signup(1), json!({"account": "acct_1"}))]).await;
    app.run(&["reconcile"]).await.success();
    app.check("SELECT sum(reads), sum(connected_reads) FROM api_reads", "6|2").await;
}

#[tokio::test]
async fn a_difference_that_a_handler_refuses_is_one_dead_letter_however_many_sweeps() {
    let (app, api) = App::with_api("").await;
    app.handler(Inside, "picky", "became.*", "RAISE 'no'").await;
    put(&api, "", "subscriptions", subscription("sub_1", "active"));
    for found in [" 1 new", " 0 new"] {
        assert_has(&app.run(&["reconcile"]).await.success(), found);
        app.drain().await;
    }
    app.check("SELECT count(*) FROM dead_letters", "1").await;

    // Once newer state has overtaken the dead letter, nothing flags the row, so sweeps must look.
    app.sql("SELECT remove_handler('picky'); UPDATE events SET occurred_at = '2020-01-01'").await;
    app.apply(&[&subscription_is("e1", 0, "past_due")]).await;
    app.run(&["reconcile"]).await.success();
    app.until("SELECT status FROM subscriptions", "active").await;
}
