//! What is stored, and rows that an older or a newer release wrote.

use crate::support::*;

/// Makes every row look as format 1 wrote it, had it not known this field.
async fn as_if_format_1_lacked(database: &Database, field: &str) {
    database
        .sql(&format!(
            "UPDATE stored_objects SET state = state - '{field}', format = 1, memory = memory - 'format'"
        ))
        .await;
}

/// Keeps the background rebuild away, so that workers and sweeps meet the old rows.
const NO_REBUILD: &str = "SELECT pg_advisory_xact_lock(x'74616c72'::int, 0)";

#[tokio::test]
async fn the_stored_json_and_message_ids_are_fixed() {
    let app = App::start("").await;
    app.witness("*.subscription.*").await;
    let paid = charge(json!({"amount_refunded": 200, "metadata": {"order": "7"}}));
    app.apply(&[&subscription_is("e1", 0, "active"), &event("e2", "charge.refunded", 9, paid)])
        .await;
    let stored = app.sql("SELECT json_agg(json_build_array(state, memory, format) ORDER BY id) FROM stored_objects").await;
    let created_at = "2026-01-01T00:00:00Z";
    let expected = json!([
        [
            {"status": "succeeded", "metadata": {"order": "7"}, "customer_id": "cus_1", "currency": "usd", "amount": 1000,
                "amount_captured": 1000, "money": {"payment": {"captured": 1000, "refunded": 200, "released": 0}}},
            {"format": 3, "created_at": created_at, "tied_events": [2], "statuses": ["succeeded"], "data_digest": "3c4cdb2fea193fd288ead9d4eb0855d9",
                "evidence": {"steps": [1, 1, 1000, null], "trend": 200}},
            3,
        ],
        [
            {"status": "active", "customer_id": "cus_1", "items": [{"price_id": "price_1", "product_id": "prod_1", "quantity": 1}],
                "paused": false},
            {"format": 3, "created_at": created_at, "tied_events": [1], "statuses": ["active"], "data_digest": "b8d00bcfb2db72a0ca07ed3d814068a2",
                "evidence": {"steps": [0, 0]}, "standing": "active"},
            3,
        ],
    ]);
    assert_eq!(parse(&stored), expected);
    app.check(
        "SELECT id FROM messages ORDER BY type",
        "msg_c31b354ec14b7f52a565d4abecda369c\nmsg_64672f37114a9ccd77c83a941c567abf",
    )
    .await;
    app.check("SELECT rebuilding FROM health", "0").await;
}

#[tokio::test]
async fn a_new_field_is_neither_news_nor_drift() {
    let (app, api) = App::with_api("").await;
    let no_rebuild = app.hold(NO_REBUILD).await;
    let object = |id, customer| {
        with(subscription(id, "active"), json!({"customer": customer, "trial_end": EPOCH}))
    };
    let objects =
        [object("sub_swept", "cus_1"), object("sub_sent", "cus_1"), object("sub_erased", "cus_2")];
    for (object, id) in objects.iter().zip(["e1", "e2", "e3"]) {
        app.apply(&[&event(id, "customer.subscription.updated", 0, object.clone())]).await;
        put(&api, "", "subscriptions", object.clone());
    }
    app.sql("SELECT erase('stripe', 'cus_2')").await;
    as_if_format_1_lacked(&app, "trial_end").await;
    app.witness("changed.*").await;

    app.apply(&[&event("e4", "customer.subscription.updated", 5, objects[1].clone())]).await;
    assert_has(&app.run(&["reconcile"]).await.success(), "3 objects read, 0 new or different");
    app.apply(&[&event("e5", "customer.subscription.updated", 5, objects[2].clone())]).await;
    app.check(
        "SELECT count(*), (SELECT count(*) FROM drift), (SELECT rebuilding FROM health) FROM seen",
        "0|0|3",
    )
    .await;

    drop(no_rebuild);
    app.until("SELECT count(trial_end), (SELECT rebuilding FROM health) FROM subscriptions", "3|0")
        .await;
    app.check("SELECT count(*), (SELECT count(*) FROM drift) FROM seen", "0|0").await;
}

#[tokio::test]
async fn what_a_later_release_added_is_kept() {
    let app = App::start("").await;
    app.apply(&[&event("e1", "charge.succeeded", 0, charge(json!({})))]).await;
    app.sql(r#"UPDATE stored_objects SET state = state || '{"novel": 1}', memory = memory || '{"novel": 2}';
        INSERT INTO ledger (source, livemode, payment_id, kind, amount, currency, event_id, effective_at)
        VALUES ('stripe', false, 'ch_1', 'novel', -7, 'usd', 'e1', now())"#).await;
    app.apply(&[&event("e2", "charge.refunded", 5, charge(json!({"amount_refunded": 100})))]).await;
    app.run(&["rebuild"]).await.success();
    app.check("SELECT state -> 'novel', memory -> 'novel', version FROM stored_objects", "1|2|2")
        .await;
    app.check("SELECT kind, amount FROM ledger ORDER BY id", "payment|1000\nnovel|-7\nrefund|-100")
        .await;
}

#[tokio::test]
async fn a_row_of_a_newer_format_is_left_alone_and_its_events_wait() {
    let app = App::start("worker.max_attempts = 1").await;
    app.apply(&[&event("e1", "charge.succeeded", 0, charge(json!({})))]).await;
    app.sql(r#"CREATE TABLE was AS SELECT state FROM stored_objects;
        UPDATE stored_objects SET format = 4, memory = memory || '{"format": 4}', state = '{"amount": "a new shape"}'"#).await;
    app.store([event("e2", "charge.updated", 5, charge(json!({}))), refund(1, 100), signup(3)])
        .await;
    until("both have waited", async || {
        app.server.log().matches("a later release has written").count() >= 2
    })
    .await;
    assert_has(&app.run(&["rebuild"]).await.success(), "0 objects changed");
    app.check("SELECT event_id, last_error FROM queue ORDER BY id", "e2|NULL\nevt_re_1|NULL").await;
    app.check("SELECT state FROM stored_objects WHERE id = 'ch_1'", r#"{"amount": "a new shape"}"#)
        .await;

    app.sql("UPDATE stored_objects SET format = 3, memory = memory || '{\"format\": 3}', state = (TABLE was) WHERE id = 'ch_1';
        SELECT retry_now(id) FROM queue").await;
    app.until(
        "SELECT sum(amount), (SELECT count(*) FROM events WHERE attempts = 1) FROM ledger",
        "900|4",
    )
    .await;
}

#[tokio::test]
async fn each_kinds_message_has_the_columns_of_its_view_and_the_same_personal_ones() {
    let app = App::start("").await;
    app.witness("changed.*").await;
    let personal = json!({"email": "a@example.com", "name": "A", "client_reference_id": "r", "metadata": {"k": "v"}, "customer": "cus_1"});
    let objects = [
        "customer",
        "product",
        "price",
        "subscription",
        "invoice",
        "charge",
        "payment_intent",
        "refund",
        "dispute",
        "checkout.session",
    ];
    let events = |round: i64| {
        objects.map(|name| {
            let object = with(
                json!({"object": name, "id": name, "amount": 1, "currency": "usd"}),
                personal.clone(),
            );
            event(&format!("{name}_{round}"), "x.updated", round, object)
        })
    };
    app.store(events(0)).await;
    app.drain().await;
    let unmatched = "SELECT kind, name FROM (SELECT message #>> '{object,kind}', message -> 'object' FROM seen) m(kind, object), LATERAL (
            SELECT jsonb_object_keys(object - 'kind' - 'items' - 'user_id')
            UNION ALL SELECT column_name FROM information_schema.columns WHERE table_schema = 'tallyhook'
                AND table_name = kind || 's' AND column_name NOT IN ('source', 'account', 'livemode', 'data')
        ) c(name) GROUP BY 1, 2 HAVING count(*) <> 2";
    app.check(unmatched, "").await;
    app.check("SELECT count(*) FROM seen", "10").await;

    // `erase` drops fields in SQL, and workers drop them in Rust. A difference would be a change.
    app.sql("SELECT erase('stripe', id) FROM objects; DELETE FROM seen").await;
    app.store(events(1)).await;
    app.drain().await;
    app.check("SELECT count(*) FROM seen", "0").await;
}

#[tokio::test]
async fn a_rebuild_raises_the_version_for_a_deletion_and_not_for_a_new_field() {
    let app = App::start("").await;
    let deleted = event("e2", "customer.deleted", 0, json!({"object": "customer", "id": "cus_2"}));
    app.apply(&[&subscription_is("e1", 0, "active"), &deleted]).await;
    app.sql("UPDATE stored_objects SET state = state - 'paused' - 'deleted', format = 1, memory = memory - 'format'").await;
    app.run(&["rebuild"]).await.success();
    app.until("SELECT id, deleted, version FROM objects ORDER BY id", "cus_2|t|2\nsub_1|f|1").await;
}
