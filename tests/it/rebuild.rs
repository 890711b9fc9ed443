//! `tallyhook rebuild`.

use crate::support::*;

async fn with_histories(settings: &str, customers: u64) -> (App, [History; 2]) {
    let app = App::start(&(source("paddle") + settings)).await;
    let histories = [Processor::STRIPE, Processor::PADDLE].map(|processor| {
        Generator { full_size: false, ..Generator::new(processor) }.play(0..customers)
    });
    for (history, name) in histories.iter().zip(["stripe", "paddle"]) {
        let mut all = bodies(&history.events);
        fastrand::Rng::with_seed(1).shuffle(&mut all);
        send_all(&app.server, name, all).await;
    }
    app.drain().await;
    (app, histories)
}

const ROWS: &str = "SELECT source, kind, id, as_of, undecided, settled, state, data FROM stored_objects ORDER BY 1, 2, 3";
const TOTALS: &str = "SELECT payment_id, kind, sum(amount) FROM ledger GROUP BY 1, 2 HAVING sum(amount) <> 0 ORDER BY 1, 2";

#[tokio::test]
async fn state_and_ledger_come_back_from_the_events_alone_and_nobody_is_told() {
    let (app, _) = with_histories("", 40).await;
    let (rows, totals) = (app.sql(ROWS).await, app.sql(TOTALS).await);
    assert_has(
        &app.run(&["rebuild", "--dry-run"]).await.success(),
        "0 objects would change, 0 ledger entries",
    );
    app.witness("*, tallyhook.shop_order.*").await;
    // A first listener has everybody looked at again, and may hear of an order's user from that.
    app.until("SELECT must_recheck FROM stored_policy", "f").await;
    app.settle().await;
    let told = "SELECT type, event_id, message ->> 'origin' FROM messages ORDER BY 1, 2, 3";
    let messages = app.sql(told).await;
    // With the transaction that wrote each, so that a row which was wrong for a moment shows.
    let written = "SELECT xmin, holder_id, place FROM holdings ORDER BY source, holder_id, holder_kind, place";
    let holdings = app.sql(written).await;
    app.sql("ALTER TABLE ledger DISABLE TRIGGER never_emptied; TRUNCATE stored_objects, stored_balance, ledger").await;

    assert_has(&app.run(&["rebuild", "--dry-run"]).await.failure(), ": missing");
    app.check("SELECT count(*) FROM objects", "0").await;
    app.run(&["rebuild", "--source", "paddle"]).await.success();
    app.check("SELECT DISTINCT source FROM objects", "paddle").await;
    app.run(&["rebuild"]).await.success();
    assert_same_lines(&app.sql(ROWS).await, &rows);
    assert_same_lines(&app.sql(TOTALS).await, &totals);
    app.settle().await;
    assert_same_lines(&app.sql(told).await, &messages);
    assert_same_lines(&app.sql(written).await, &holdings);
    app.check("SELECT count(*) FROM drift", "0").await;
}

#[tokio::test]
async fn with_payloads_gone_rows_come_back_from_their_data() {
    let (app, _) = with_histories("", 40).await;
    let (rows, entries) = (app.sql(ROWS).await, app.sql("SELECT count(*) FROM ledger").await);
    for share in ["id % 3 = 0", "true"] {
        app.sql(&format!(
            "SELECT drop_payloads(ARRAY(SELECT id FROM events WHERE {share}), false)"
        ))
        .await;
        app.run(&["rebuild", "--dry-run"]).await.success();
        app.sql(r#"UPDATE stored_objects SET state = state - 'items' || '{"status": "odd"}' WHERE kind = 'subscription'"#).await;
        assert_has(&app.run(&["rebuild"]).await.success(), r#"status "odd" -> "#);
        assert_same_lines(&app.sql(ROWS).await, &rows);
    }
    app.check("SELECT count(*) FROM ledger", &entries).await;
}

#[tokio::test]
async fn a_correction_posts_only_the_difference_dated_when_the_money_moved() {
    let app = App::start("").await;
    app.apply(&[&event("e1", "charge.succeeded", 3, charge(json!({}))), &refund(86_400, 100)])
        .await;
    // As if an earlier release had misread the amount.
    app.sql("UPDATE events SET payload = replace(payload::text, ':100,', ':130,')::json").await;
    let report = parse(&app.run(&["rebuild", "--json"]).await.success());
    assert_eq!(
        (&report[0]["objects_changed"], &report[0]["ledger_entries"]),
        (&json!(1), &json!(1))
    );
    let last = "SELECT kind, amount, event_id, effective_at = '2026-01-02Z' FROM ledger ORDER BY id OFFSET 2";
    app.check(last, "refund|-30|evt_re_86400|t").await;
    app.run(&["rebuild", "--dry-run"]).await.success();
}

#[tokio::test]
async fn a_payment_with_many_refunds_is_corrected_too() {
    let app = App::start("").await;
    app.store((1..=450).map(|number| refund(number, 2)).chain([event(
        "e",
        "charge.succeeded",
        0,
        charge(json!({})),
    )]))
    .await;
    app.drain().await;
    app.run(&["rebuild", "--dry-run"]).await.success();
    app.sql(
        "UPDATE events SET payload = replace(payload::text, ':2,', ':1,')::json WHERE id % 10 = 0",
    )
    .await;
    app.run(&["rebuild"]).await.success();
    app.apply(&[&refund(451, 5)]).await;
    app.check("SELECT sum(amount) FROM ledger", "140").await;
}

#[tokio::test]
async fn a_refund_that_comes_back_to_a_large_payment_is_not_counted_twice() {
    let app = App::start("").await;
    app.store((1..=150).map(|number| refund(number, 2))).await;
    app.drain().await;
    app.sql("DELETE FROM stored_objects WHERE id = 're_99'").await;
    assert_has(&app.run(&["rebuild"]).await.success(), " 1 objects changed, 0 ledger entries");
}

#[tokio::test]
async fn the_erased_stay_erased() {
    let app = App::start("").await;
    let customer = json!({"object": "customer", "id": "cus_1", "email": "a@example.com"});
    app.apply(&[&event("e1", "customer.created", 0, customer)]).await;
    // As if a worker had written the payload while the erasure was under way.
    app.sql(
        "CREATE TABLE kept AS SELECT payload FROM events; SELECT erase('stripe', 'cus_1');
        DELETE FROM erasure_checks; UPDATE events SET payload = (TABLE kept)",
    )
    .await;
    assert_has(&app.run(&["rebuild"]).await.success(), "0 objects changed");
    app.check("SELECT count(*), count(email), count(data) FROM customers", "1|0|0").await;
}

#[tokio::test]
async fn changing_a_sources_mode_does_not_book_its_past_again() {
    let (app, _) = with_histories("", 3).await;
    app.configure(&(source("paddle") + "sources.paddle.livemode = false"));
    app.run(&["rebuild", "--dry-run"]).await.success();
}

#[tokio::test]
async fn it_waits_for_a_busy_object_and_resumes_after_an_interruption() {
    let app = App::start("worker.handler_timeout = '5m'").await;
    app.store((1000..1500).map(signup)).await;
    app.drain().await;
    app.handler(Inside, "stuck", "customer.updated", RECORD).await;
    let gate = app.hold("LOCK seen").await;
    app.send(&with(signup(1450), json!({"id": "later", "type": "customer.updated"}))).await;
    app.until(
        "SELECT count(*) FROM our_locks WHERE NOT granted AND relation = 'seen'::regclass",
        "1",
    )
    .await;

    let mut rebuild = app.command(&["rebuild"]).spawn().unwrap();
    app.until("SELECT after_id FROM rebuilds", "cus_1399").await;
    rebuild.kill().await.unwrap();
    gate.rollback().await.unwrap();
    assert_has(&app.run(&["rebuild"]).await.success(), " 100 objects read");
    assert_has(&app.run(&["rebuild"]).await.success(), " 500 objects read");
}

#[tokio::test]
async fn beside_live_traffic_it_finds_nothing_to_change() {
    let app = App::start("").await;
    let history = Generator { full_size: false, ..Generator::new(Processor::STRIPE) }.play(0..100);
    let mut all = bodies(&history.events);
    fastrand::Rng::with_seed(2).shuffle(&mut all);
    let rebuild_for_ever = async {
        loop {
            assert_has(
                &app.run(&["rebuild"]).await.success(),
                " 0 objects changed, 0 ledger entries",
            );
        }
    };
    tokio::select! {
        () = async { send_all(&app.server, "stripe", all).await; app.drain().await } => {}
        _ = rebuild_for_ever => {}
    }
    app.audit("stripe", &history).await;
}

#[tokio::test]
async fn a_misread_row_is_corrected_though_a_worker_reaches_it_before_the_rebuild() {
    let app = App::start("").await;
    let product =
        |created: i64| json!({"object": "product", "id": "gold", "created": EPOCH + created});
    app.apply(&[
        &event("e2", "product.deleted", 5, product(0)),
        &event("e3", "product.created", 9, product(9)),
    ])
    .await;
    // As format 1 left it. The late event is applied long before the rebuild next looks.
    app.sql("UPDATE stored_objects SET state = state || '{\"deleted\": true}', format = 1, memory = memory - 'format'").await;
    app.apply(&[&event("e1", "product.created", 0, product(0))]).await;
    app.until("SELECT deleted, (SELECT rebuilding FROM health) FROM products", "f|0").await;
}

#[tokio::test]
async fn a_row_that_is_due_and_turns_out_to_be_right_is_due_no_longer() {
    let app = App::start("").await;
    app.apply(&[&signup(1)]).await;
    app.sql("UPDATE stored_objects SET format = 1").await;
    app.until("SELECT rebuilding FROM health", "0").await;
}
