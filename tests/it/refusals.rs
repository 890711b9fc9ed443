//! What a key may not read is skipped, counted and shown, and holds up nothing else.

use crate::support::*;

fn refuse(api: &FakeApi, status: u16, start: &'static str) {
    const NO_RETRY: &[(&str, &str)] = &[("stripe-should-retry", "false")];
    api.twist(move |call| call.path.starts_with(start).then_some(Twist::Refuse(status, NO_RETRY)));
}

fn open_invoice(id: &str, status: &str) -> Value {
    json!({"object": "invoice", "id": id, "status": status, "created": EPOCH, "livemode": false})
}

#[tokio::test]
async fn a_backfill_goes_past_a_refused_list_and_fails_until_it_has_read_it() {
    let (app, api) = App::with_api("").await;
    put(&api, "", "subscriptions", subscription("sub_1", "active"));
    put(&api, "", "charges", charge(json!({})));
    for (status, stored) in [(403, "payment"), (503, "payment")] {
        refuse(&api, status, "/v1/subscriptions");
        let ran = app.run(&["backfill", "--json"]).await;
        let summary = parse(&ran.out)[0].take();
        assert_eq!((&summary["finished"], &summary["lists_skipped"]), (&json!(false), &json!(1)));
        assert_has(&ran.failure(), "GET /v1/subscriptions");
        app.check("SELECT kind FROM objects", stored).await;
    }
    api.twist(|_| None);
    app.run(&["backfill"]).await.success();
    app.check("SELECT kind FROM objects ORDER BY 1", "payment\nsubscription").await;
}

#[tokio::test]
async fn a_backfill_that_succeeds_has_what_each_order_sold() {
    let (app, api) = App::with_api("").await;
    app.sql(PLANS).await;
    for order in (0..30).map(|number| format!("cs_{number}")) {
        put(&api, "", "checkout/sessions", paid_checkout(&order, &order));
        put_lines(&api, &order, &[("prod_life", 1, 1000)]);
    }
    refuse(&api, 403, "/v1/checkout/sessions/cs_7/");
    assert_has(&app.run(&["backfill"]).await.failure(), "1 objects and 0 lists skipped");
    let owners = "SELECT count(*) FROM grants WHERE plan = 'lifetime'";
    app.check(owners, "29").await;
    api.twist(|_| None);
    app.run(&["backfill"]).await.success();
    app.check(owners, "30").await;
    assert_eq!(calls_to(&api, "/v1/checkout/sessions/cs_8/line_items"), 1);
}

#[tokio::test]
async fn neither_a_list_nor_some_objects_keep_a_sweep_from_the_rest() {
    let (app, api) = App::with_api("").await;
    for id in ["in_a1", "in_a2", "in_a3", "in_a4", "in_z"] {
        app.apply(&[&event(id, "invoice.finalized", 0, open_invoice(id, "open"))]).await;
        put(&api, "", "invoices", open_invoice(id, "paid"));
    }
    api.twist(|call| {
        let is_refused = ["/v1/events", "/v1/subscriptions", "/v1/invoices/in_a"]
            .iter()
            .any(|start| call.path.starts_with(start));
        is_refused.then_some(Twist::Refuse(403, &[]))
    });
    assert_has(&app.run(&["reconcile"]).await.failure(), "4 objects and 2 lists skipped");
    app.check("SELECT id FROM invoices WHERE status = 'paid'", "in_z").await;
    assert_has(&app.sql("SELECT reconcile_error FROM health").await, "GET /v1/events");
}

#[tokio::test]
async fn a_scheduled_sweep_begins_again_though_a_list_fails_for_good() {
    let api = FakeApi::start(Processor::PADDLE).unwrap();
    api.twist(|call| call.path.starts_with("/subscriptions").then_some(Twist::Refuse(400, &[])));
    let often = api_settings("paddle", &api)
        .replace("grace =", "events_every = '50ms', objects_every = '50ms', grace =");
    let app = App::start(&(source("paddle") + &often)).await;
    let began = "SELECT cursor ->> 'started_at' FROM sweeps WHERE sweep = 'objects'";
    until("a sweep began", async || !app.sql(began).await.is_empty()).await;
    let first = app.sql(began).await;
    until("another began", async || app.sql(began).await != first).await;
    assert_has(
        &app.sql("SELECT reconcile_error FROM health WHERE source = 'paddle'").await,
        "lists skipped: 1",
    );
}

#[tokio::test]
async fn a_list_that_would_never_end_fails_by_name() {
    let (app, api) = App::with_api("").await;
    (0..101).for_each(|number| {
        put(&api, "", "subscriptions", subscription(&format!("sub_{number}"), "active"))
    });
    api.twist(|_| Some(Twist::Repeat));
    assert_has(
        &app.run(&["reconcile"]).await.failure(),
        "the list /v1/subscriptions failed: it gives the same cursor twice",
    );
    api.twist(|call| {
        (call.path == "/v1/events").then(|| Twist::Answer(json!({"data": [], "has_more": true})))
    });
    assert_has(&app.run(&["reconcile"]).await.failure(), "GET /v1/events failed");
}
