//! Single reads of the API, thin events, and the waiting page.

use tokio_util::sync::CancellationToken;

use crate::support::*;

fn thin(id: &str, more: Value) -> Value {
    let related = json!({"id": "sub_1", "type": "subscription", "url": "/v1/subscriptions/sub_1"});
    let event = json!({
        "id": id, "object": "v2.core.event", "type": "v1.customer.subscription.updated", "livemode": false,
        "created": "2026-01-01T00:00:00.000Z", "related_object": related,
    });
    with(event, more)
}

#[tokio::test]
async fn an_undecidable_tie_settles_itself_with_one_fetch() {
    let (app, api) = App::with_api("").await;
    put(&api, "", "subscriptions", subscription("sub_1", "active"));
    let tied = |(id, status)| with(subscription_is(id, 0, status), json!({"created": now() + 1}));
    let events = [("e1", "active"), ("e2", "past_due"), ("e3", "unpaid")].map(tied);
    send_all(&app.server, "stripe", encode(events)).await;
    let settled = "SELECT status, uncertain, (SELECT count(*) FROM fetches), (SELECT count(*) > 3 FROM events) FROM subscriptions";
    app.until(settled, "active|f|0|t").await;
    // A slow reply cannot be dated after the tie, and is asked for again.
    let tied = "SELECT count(*) FROM events WHERE origin = 'fetched' AND occurred_at <= (SELECT max(occurred_at) FROM events WHERE origin = 'webhook')";
    let too_early: usize = app.sql(tied).await.parse().unwrap();
    assert_eq!(calls_to(&api, "/v1/subscriptions/sub_1"), 1 + too_early);
}

#[tokio::test]
async fn a_slow_reply_does_not_beat_a_newer_webhook() {
    let (app, api) = App::with_api("").await;
    let release = CancellationToken::new();
    let mut first = Some(Twist::HoldReply(release.clone()));
    api.twist(move |_| first.take());
    put(&api, "", "subscriptions", subscription("sub_1", "active"));
    app.send(&thin("e1", json!({}))).await;
    until("the fetch began", async || calls_to(&api, "/v1/subscriptions/sub_1") == 1).await;

    let changed_at = now() + 1;
    until("the reply is two seconds late", async || now() > changed_at).await;
    put(&api, "", "subscriptions", subscription("sub_1", "past_due"));
    app.witness("became.*").await;
    app.apply(&[&with(subscription_is("e2", 0, "past_due"), json!({"created": changed_at}))]).await;
    release.cancel();
    app.until("SELECT outcome FROM events WHERE origin = 'fetched' ORDER BY id LIMIT 1", "stale")
        .await;
    app.check("SELECT status, (SELECT count(*) FROM seen) FROM subscriptions", "past_due|1").await;
}

#[tokio::test]
async fn a_truncated_item_list_is_completed() {
    let (app, api) = App::with_api("").await;
    let item = |n| json!({"id": format!("si_{n}"), "subscription": "sub_1", "price": {"id": format!("price_{n}"), "product": "prod_1"}});
    (0..12).for_each(|n| put(&api, "", "subscription_items", item(n)));
    let cut = with(
        subscription("sub_1", "active"),
        json!({"items": {"data": Vec::from_iter((0..10).map(item)), "has_more": true}}),
    );
    put(&api, "", "subscriptions", cut.clone());
    app.send(&event("e1", "customer.subscription.created", 0, cut)).await;
    app.until(
        "SELECT uncertain, (SELECT count(*) FROM subscription_items) FROM subscriptions",
        "f|12",
    )
    .await;
}

#[tokio::test]
async fn a_thin_event_is_fetched_in_its_context_and_only_from_the_api() {
    let (app, api) = App::with_api("").await;
    app.prove_key(&api).await;
    let elsewhere = Receiver::start(Reply::OK).await;
    put(&api, "acct_1", "subscriptions", subscription("sub_1", "active"));
    let calls = api.calls().len();
    app.apply(&[
        &thin("ping", json!({"type": "v2.core.event_destination.ping"})),
        &thin("e1", json!({"related_object": {"id": "x_1", "type": "x", "url": elsewhere.url}})),
        &thin("e2", json!({"context": "acct_1"})),
    ])
    .await;
    app.until(
        "SELECT account, status, (SELECT count(*) FROM fetches) FROM subscriptions",
        "acct_1|active|0",
    )
    .await;
    app.check("SELECT outcome FROM events WHERE event_id = 'ping'", "ignored").await;
    assert_eq!((api.calls().len(), elsewhere.received().len()), (calls + 1, 0));
}

#[tokio::test]
async fn twins_take_effect_once_in_either_order() {
    for order in [[0, 1], [1, 0]] {
        let app = App::start("").await;
        app.witness("*customer.subscription.updated").await;
        let twins =
            [thin("e_thin", json!({"snapshot_event": "e1"})), subscription_is("e1", 0, "active")];
        app.apply(&order.map(|at| &twins[at])).await;
        app.check(
            "SELECT status, version, (SELECT count(*) FROM seen) FROM subscriptions",
            "active|1|1",
        )
        .await;
    }
}

#[tokio::test]
async fn the_waiting_page_is_answered_whichever_replica_applies_the_event() {
    let database = Database::new("admin.read_token = 'reader'").await;
    let (front, worker) = (
        database.replica(&["--role", "ingest"]).await,
        database.replica(&["--role", "worker"]).await,
    );
    let ask = async |query: &str| {
        let url = format!("http://{}/v1/objects/stripe/cs_1?{query}", front.admin);
        parse(&answer(http().get(url).bearer_auth("reader")).await.1)
    };
    assert_eq!(ask("until=paid&wait=50ms").await, json!({"result": "unknown", "object": null}));
    let paid = event("e1", "checkout.session.completed", 0, paid_checkout("cs_1", "order-1"));
    let (reached, _) =
        tokio::join!(ask("until=paid,failed&wait=60s"), send(&front, paid.to_string().into()));
    assert_eq!(
        (&reached["result"], &reached["object"]["reference"]),
        (&json!("reached"), &json!("order-1"))
    );
    assert_eq!(ask("until=failed&wait=50ms").await["result"], "pending");
    assert_eq!(ask("wait=2h").await["error"], "bad_request");
    assert_eq!(get(worker.admin, "/v1/objects/stripe/cs_1").await.0, 401);
    assert_eq!(get(front.public, "/v1/objects/stripe/cs_1").await.0, 404);
}

#[tokio::test]
async fn a_thousand_waiters_share_a_fetch_and_hold_no_connection() {
    let (app, api) = App::with_api("").await;
    let release = CancellationToken::new();
    let hold = release.clone();
    api.twist(move |_| Some(Twist::HoldReply(hold.clone())));
    let checkout =
        with(paid_checkout("cs_1", "order-1"), json!({"metadata": {"product_id": "prod_1"}}));
    put(&api, "", "checkout/sessions", checkout);
    let (client, url) =
        (http(), format!("http://{}/v1/objects/stripe/cs_1?until=paid&wait=60s", app.server.admin));
    let waiters = join_all((0..1000).map(|_| answer(client.get(&url).bearer_auth(TOKEN))));
    let watch = async {
        until("the fetch began", async || calls_to(&api, "/v1/checkout/sessions/cs_1") == 1).await;
        let open = "SELECT count(*) < 20 FROM pg_stat_activity WHERE datname = current_database()";
        app.check(open, "t").await;
        release.cancel();
    };
    let (answers, ()) = tokio::join!(waiters, watch);
    assert!(answers.iter().all(|(_, text)| text.contains("reached")));
    assert!(calls_to(&api, "/v1/checkout/sessions/cs_1") <= 2);
}

#[tokio::test]
async fn a_failing_fetch_shows_in_health_only_while_it_is_needed() {
    let (app, api) = App::with_api("").await;
    api.twist(|_| Some(Twist::Refuse(403, &[])));
    let method = |id, second| {
        event(
            id,
            "payment_method.updated",
            second,
            json!({"object": "payment_method", "id": "pm_1", "customer": id}),
        )
    };
    app.apply(&[&method("e1", 0), &method("e2", 0)]).await;
    app.until("SELECT reconcile_error LIKE '%/v1/payment_methods/pm_1%' FROM health", "t").await;
    app.apply(&[&method("e3", 1)]).await;
    app.until("SELECT reconcile_error FROM health", "NULL").await;
}

#[tokio::test]
async fn a_kind_that_the_key_cannot_read_fails_no_sweep_and_reconcile_retries_its_fetch() {
    let (app, api) = App::with_api("").await;
    app.prove_key(&api).await;
    api.twist(|call| call.path.contains("payment_methods").then_some(Twist::Refuse(403, &[])));
    let method = |id| {
        let method = json!({"object": "payment_method", "id": "pm_1", "customer": id});
        event(id, "payment_method.updated", 0, method)
    };
    app.apply(&[&method("e1"), &method("e2")]).await;
    app.until("SELECT count(last_error) FROM fetches", "1").await;
    app.run(&["reconcile"]).await.success();

    app.until("UPDATE fetches SET due_at = 'infinity' RETURNING 1", "1").await;
    api.twist(|_| None);
    app.run(&["reconcile"]).await.success();
    app.until("SELECT reconcile_error FROM health", "NULL").await;
}
