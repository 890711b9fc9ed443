//! A source is one account: a key for another is loud, stores nothing, and loses nothing.

use crate::support::*;

/// An account that has one recent payment of its own, and calls itself `id`.
fn account(id: &'static str, payment: &str) -> FakeApi {
    let api = FakeApi::start(Processor::STRIPE).unwrap();
    api.twist(move |call| (call.path == "/v1/account").then(|| Twist::Answer(json!({"id": id}))));
    put(
        &api,
        "",
        "events",
        dated(now() - 60, event(payment, "charge.succeeded", 0, charge(json!({"id": payment})))),
    );
    api
}

async fn subscribe(app: &App, api: &FakeApi, count: usize) {
    for event in (0..count).map(subscribed) {
        put(api, "", "subscriptions", event["data"]["object"].clone());
        app.apply(&[&event]).await;
    }
}

const BOOKED: &str = "SELECT string_agg(payment_id, ' ' ORDER BY payment_id) FROM ledger";

#[tokio::test]
async fn another_accounts_key_is_refused_beside_a_replica_that_has_the_right_one() {
    let (ours, theirs) = (account("acct_ours", "ch_ours"), account("acct_theirs", "ch_theirs"));
    let app = App::start(&api_settings("stripe", &ours)).await;
    subscribe(&app, &ours, 1).await;
    app.reconcile().await;
    let cursors = app.sql("TABLE sweeps").await;

    app.configure(&api_settings("stripe", &theirs));
    let mistaken = app.replica(&[]).await;
    app.await_alerts("wrong_account").await;
    for command in ["reconcile", "backfill", "check"] {
        assert_has(
            &app.run(&[command]).await.failure(),
            "reads the account acct_theirs, and the source is acct_ours",
        );
    }
    app.check(BOOKED, "ch_ours").await;
    app.check("TABLE sweeps", &cursors).await;
    app.check("SELECT account FROM sources", "acct_ours").await;

    drop(mistaken);
    app.await_alerts("").await;
    app.sql("SELECT forget_account('stripe')").await;
    app.reconcile().await;
    app.check(BOOKED, "ch_ours ch_theirs").await;
}

#[tokio::test]
async fn a_first_key_that_finds_nothing_gives_way_and_what_it_missed_heals() {
    let (ours, empty) =
        (account("acct_ours", "ch_lost"), FakeApi::start(Processor::STRIPE).unwrap());
    let mut app = shop(&api_settings("stripe", &empty)).await;
    app.until("SELECT count(last_reconciled_at) FROM health", "1").await;
    // Past the overlap, so that only a cursor which goes back finds it.
    put(
        &ours,
        "",
        "events",
        dated(now() - 7200, event("e", "charge.succeeded", 0, charge(json!({})))),
    );
    subscribe(&app, &ours, 3).await;
    put_lines(&ours, "cs_1", &[("prod_life", 1, 1000)]);
    app.apply(&[&adas_order(json!({"metadata": {}}))]).await;
    app.await_alerts("wrong_account").await;
    assert_has(&app.run(&["reconcile"]).await.failure(), "finds none of 4 objects");

    app.restart(&api_settings("stripe", &ours)).await;
    app.until(&format!("SELECT ({BOOKED}), can('ada', 'lifetime')"), "ch_1 ch_lost|t").await;
    app.check("SELECT account FROM sources", "acct_ours").await;
}

#[tokio::test]
async fn a_key_of_the_other_mode_is_refused() {
    let (app, api) = App::with_api("").await;
    subscribe(&app, &api, 1).await;
    app.reconcile().await;
    app.configure(&api_settings("stripe", &api).replace("rk_test", "rk_live"));
    api.twist(|call| {
        (call.path == "/v1/account").then(|| Twist::Answer(json!({"id": FakeApi::ACCOUNT})))
    });
    assert_has(
        &app.run(&["reconcile"]).await.failure(),
        "reads live data, and the source has test data",
    );
}

#[tokio::test]
async fn a_new_account_a_rotated_key_a_connect_platform_and_scanners_raise_no_alert() {
    let (mut app, api) = App::with_api("sources.stripe.livemode = false").await;
    app.sql("SELECT set_alert(name, duration => '0') FROM unnest('{thin_events,unattended}'::text[]) name").await;
    app.reconcile().await;
    app.check("TABLE alerts", "").await;

    // A new key at another address reads the same account.
    let rotated = FakeApi::start(Processor::STRIPE).unwrap();
    subscribe(&app, &api, 3).await;
    app.reconcile().await;
    subscribe(&app, &rotated, 3).await;
    app.restart(&api_settings("stripe", &rotated)).await;
    // The platform's key does not find its sellers' objects as its own.
    for number in 10..15 {
        let event = with(subscribed(number), json!({"account": "acct_seller"}));
        put(&rotated, "acct_seller", "subscriptions", event["data"]["object"].clone());
        app.apply(&[&event]).await;
    }
    app.reconcile().await;
    for path in [
        "/",
        "/.env",
        "/wp-login.php",
        "/webhooks/stripe",
        "/webhooks/github",
        "/api/stripe/webhook",
    ]
    .repeat(6)
    {
        let url = format!("http://{}{path}", app.server.public);
        answer(http().get(&url)).await;
        answer(
            http()
                .post(&url)
                .header("x-hub-signature", "sha1=0")
                .body(r#"{"id": "1", "type": "x"}"#),
        )
        .await;
    }
    app.until("SELECT sum(count) FROM rejections", "12").await;
    app.check("TABLE alerts", "").await;
}

#[tokio::test]
async fn a_first_key_is_not_believed_while_the_webhooks_that_would_tell_wait_for_a_worker() {
    let theirs = account("acct_theirs", "ch_theirs");
    let database = Database::migrated(&api_settings("stripe", &theirs)).await;
    let ingest = database.replica(&["--role", "ingest"]).await;
    send_all(&ingest, "stripe", encode((0..3).map(subscribed))).await;
    assert_has(&database.run(&["reconcile"]).await.failure(), "cannot be checked until");

    let _worker = database.replica(&[]).await;
    database.until("SELECT name FROM alerts", "wrong_account").await;
    database.check("SELECT DISTINCT origin FROM events", "webhook").await;
}
