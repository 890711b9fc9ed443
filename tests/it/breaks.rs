//! Where the ledger differs from the balance: what is healed, what is no break, and what is an alert.

use crate::support::*;

const BREAKS: &str =
    "SELECT payment_id, kind, currency, ours, theirs FROM ledger_breaks ORDER BY 1, 2";
const TOTALS: &str =
    "SELECT kind, sum(amount) FROM ledger GROUP BY 1 HAVING sum(amount) <> 0 ORDER BY 1";

fn paid(changes: Value) -> Value {
    event("evt_paid", "charge.succeeded", 0, charge(changes))
}

fn refund_object(number: i64, amount: i64, changes: Value) -> Value {
    with(refund(number, amount)["data"]["object"].take(), changes)
}

#[tokio::test]
async fn a_silent_refund_of_a_payment_from_before_since_is_found_and_only_it_is_announced() {
    let (app, api) = App::with_balance("sources.stripe.since = '2026-01-01T00:00:00Z'").await;
    app.witness("became.*").await;
    let long_ago = json!({"created": EPOCH - 100_000});
    put(&api, "", "charges", with(charge(json!({"amount_refunded": 700})), long_ago.clone()));
    put(&api, "", "refunds", refund_object(1, 400, long_ago));
    put(&api, "", "refunds", refund_object(2, 300, json!({})));
    put_transactions(&api, [transaction("txn_2", "re_2", "refund", -300, 0)]);
    app.reconcile().await;
    app.check(
        &format!("SELECT kind, amount, extract(epoch FROM effective_at)::int - {EPOCH} FROM ledger ORDER BY 2"),
        "refund|-400|-100000\nrefund|-300|2\npayment|1000|-100000",
    )
    .await;
    app.check(BREAKS, "").await;
    app.check(
        "SELECT message ->> 'type', message #>> '{object,id}' FROM seen",
        "became.refund.succeeded|re_2",
    )
    .await;
    app.check("SELECT payment_id, customer_id FROM balance_entries", "ch_1|cus_1").await;
    assert_eq!(app.reconcile().await["payments_fetched"], 0);
}

#[tokio::test]
async fn a_failed_refund_is_not_booked_again_under_either_reading_of_amount_refunded() {
    for counted in [0, 400] {
        let (app, api) = App::with_balance("").await;
        let failed = refund_object(10, 400, json!({"status": "failed"}));
        let shows = |refunded: i64| charge(json!({"amount_refunded": refunded}));
        app.apply(&[
            &event("evt_1", "charge.refunded", 10, shows(400)),
            &event("evt_2", "refund.failed", 20, failed.clone()),
            &event("evt_3", "charge.updated", 30, shows(counted)),
        ])
        .await;
        put(&api, "", "charges", shows(counted));
        put(&api, "", "refunds", failed);
        put_transactions(
            &api,
            [
                transaction("txn_1", "ch_1", "charge", 1000, 59),
                transaction("txn_2", "re_10", "refund", -400, 0),
                transaction("txn_3", "re_10", "refund_failure", 400, 0),
            ],
        );
        app.reconcile().await;
        app.check(TOTALS, "payment|1000").await;

        // What the fetch has shown holds for later snapshots, and leaves room for a real refund.
        let later = now() - EPOCH + 5;
        app.apply(&[&event("evt_4", "charge.updated", later, shows(counted))]).await;
        app.check(TOTALS, "payment|1000").await;
        app.apply(&[&event("evt_5", "charge.refunded", later + 1, shows(counted + 400))]).await;
        app.run(&["rebuild"]).await.success();
        app.check(TOTALS, "payment|1000\nrefund|-400").await;
    }
}

#[tokio::test]
async fn the_balance_tells_the_rest_of_a_hold_from_a_refund() {
    for (credited, category, totals) in [
        (1000, "partial_capture_reversal", "payment|600"),
        (600, "refund", "payment|600\nrefund|-400"),
    ] {
        let (app, api) = App::with_balance("").await;
        let changes =
            json!({"amount_captured": 600, "amount_refunded": 400, "balance_transaction": "txn_1"});
        put(&api, "", "charges", charge(changes));
        put(&api, "", "refunds", refund_object(1, 400, json!({})));
        put_transactions(
            &api,
            [
                transaction("txn_1", "ch_1", "charge", credited, 47),
                transaction("txn_2", "re_1", category, -400, 0),
            ],
        );
        app.reconcile().await;
        app.check(TOTALS, totals).await;
        app.check(BREAKS, "").await;
    }
}

#[tokio::test]
async fn money_that_is_in_flight_or_was_converted_or_is_of_the_other_mode_is_no_break() {
    let (app, api) = App::with_balance("").await;
    app.prove_key(&api).await;
    let recent = now() - 600;
    let charges = [
        json!({"id": "ch_recent", "created": recent}),
        json!({"id": "ch_pending", "status": "pending"}),
        json!({"id": "ch_euros", "currency": "eur"}),
        json!({"id": "ch_odd_rate", "currency": "eur"}),
        json!({"id": "ch_no_rate", "currency": "jpy"}),
        json!({"id": "ch_live", "livemode": true}),
    ];
    for changes in charges {
        let (id, livemode) = (format!("evt_{}", changes["id"]), changes["livemode"] == true);
        put(&api, "", "charges", charge(changes.clone()));
        app.apply(&[&with(
            event(&id, "charge.updated", 0, charge(changes)),
            json!({"livemode": livemode}),
        )])
        .await;
    }
    let converted = |id, rate: Value| {
        with(
            transaction(&format!("txn_{id}"), id, "charge", 1083, 61),
            json!({"exchange_rate": rate}),
        )
    };
    put_transactions(
        &api,
        [
            transaction("txn_pending", "ch_pending", "charge", 1000, 8),
            converted("ch_euros", json!(1.08251)),
            converted("ch_odd_rate", json!(1.2)),
            converted("ch_no_rate", Value::Null),
        ],
    );
    app.reconcile().await;
    app.check(BREAKS, "").await;
    assert_eq!(calls_to(&api, "/v1/charges/ch_euros"), 0);
    assert_eq!(app.reconcile().await["payments_fetched"], 0);

    app.sql("UPDATE balance_periods SET read_through = read_through + interval '1 hour'").await;
    app.check(BREAKS, "ch_recent|payment|usd|1000|0").await;
}

#[tokio::test]
async fn an_entry_that_was_listed_too_late_is_fetched_by_its_id() {
    let (app, api) = App::with_balance("").await;
    put_transactions(
        &api,
        [with(transaction("txn_new", "", "fee", -1, 0), json!({"created": now() - 5}))],
    );
    app.reconcile().await;
    put_transactions(&api, [transaction("txn_1", "ch_1", "charge", 1000, 59)]);
    put(&api, "", "charges", charge(json!({"balance_transaction": "txn_1"})));
    app.apply(&[&paid(json!({}))]).await;
    app.check(BREAKS, "ch_1|payment|usd|1000|0").await;
    app.reconcile().await;
    app.check(BREAKS, "").await;
}

#[tokio::test]
async fn what_a_fetch_cannot_heal_is_an_alert_until_it_is_resolved() {
    // The entry is in the ledger before anybody asks for the balance.
    let (mut app, api) = App::with_api("").await;
    app.witness("tallyhook.alert.*").await;
    let phantom = event("evt_2", "charge.succeeded", 0, charge(json!({"id": "ch_2"})));
    app.apply(&[&paid(json!({})), &phantom]).await;
    put(&api, "", "charges", charge(json!({})));
    put_transactions(&api, [transaction("txn_1", "ch_1", "charge", 900, 59)]);
    api.twist(|call| (call.path == "/v1/charges/ch_1").then_some(Twist::Refuse(403, &[])));
    app.restart(&balance_settings(&api)).await;
    app.run(&["reconcile"]).await.failure();
    app.check(BREAKS, "ch_1|payment|usd|1000|900\nch_2|payment|usd|1000|0").await;
    let alert =
        "SELECT right(detail, 3) FROM alerts WHERE name = 'ledger_break' AND source = 'stripe'";
    app.check(alert, ": 1").await;
    api.twist(|_| None);
    app.reconcile().await;
    app.check(alert, ": 2").await;
    let told = "SELECT message ->> 'type' FROM seen WHERE message #>> '{object,name}' = 'ledger_break' ORDER BY n";
    app.until(told, "tallyhook.alert.raised").await;
    let report =
        parse(&app.run(&["report", "--month", "2026-01", "--test", "--json"]).await.success());
    assert_eq!(report["totals"][0]["breaks"], 2);

    let [reader, operator] = [app.role("app").await, app.role("operator").await];
    app.check(&format!("SET LOCAL ROLE {reader}; SELECT count(*) FROM ledger_breaks"), "2").await;
    assert_has(
        &app.try_sql("SELECT resolve_break('stripe', 'ch_3')").await.unwrap_err(),
        "ch_3 has no break",
    );
    app.sql(&format!("SET LOCAL ROLE {operator}; SELECT resolve_break(source, payment_id, 'Asked Stripe') FROM ledger_breaks")).await;
    app.reconcile().await;
    app.check(BREAKS, "").await;
    app.until(told, "tallyhook.alert.raised\ntallyhook.alert.cleared").await;
    app.check("SELECT DISTINCT note FROM audit_log WHERE action = 'resolve_break'", "Asked Stripe")
        .await;
}

#[tokio::test]
async fn a_payment_with_more_refunds_than_one_fetch_lists_is_healed() {
    let (app, api) = App::with_balance("").await;
    let amounts = json!({"amount": 5000, "amount_captured": 5000, "amount_refunded": 1100});
    put(&api, "", "charges", charge(amounts));
    put_transactions(&api, [transaction("txn_0", "ch_1", "charge", 5000, 175)]);
    for number in 1..=1100 {
        put(&api, "", "refunds", refund_object(number, 1, json!({})));
        put_transactions(
            &api,
            [transaction(&format!("txn_{number}"), &format!("re_{number}"), "refund", -1, 0)],
        );
    }
    let summary = app.reconcile().await;
    app.check(TOTALS, "payment|5000\nrefund|-1100").await;
    app.check(BREAKS, "").await;
    assert!(summary["requests"].as_u64() < Some(300), "{summary}");
}

#[tokio::test]
async fn a_debit_that_has_just_failed_is_no_break() {
    let (app, api) = App::with_balance("").await;
    app.apply(&[&event("evt_1", "charge.pending", 0, charge(json!({"status": "pending"})))]).await;
    put_transactions(&api, [transaction("txn_1", "ch_1", "charge", 1000, 8)]);
    app.reconcile().await;
    app.apply(&[&event(
        "evt_2",
        "charge.failed",
        now() - EPOCH,
        charge(json!({"status": "failed"})),
    )])
    .await;
    app.check(BREAKS, "").await;
    app.sql("UPDATE balance_periods SET read_through = read_through + interval '2 hours'").await;
    app.check(BREAKS, "ch_1|payment|usd|0|1000").await;
}

#[tokio::test]
async fn a_payment_that_cannot_be_read_holds_up_no_other() {
    let (app, api) = App::with_balance("").await;
    for (id, second) in [("ch_1", 0), ("ch_2", 60)] {
        put(&api, "", "charges", charge(json!({"id": id})));
        let entry = transaction(&format!("txn_{id}"), id, "charge", 1000, 59);
        put_transactions(&api, [with(entry, json!({"created": EPOCH + second}))]);
    }
    for number in 1..=4 {
        put(&api, "", "refunds", refund_object(number, 1, json!({})));
        put_transactions(
            &api,
            [transaction(&format!("txn_{number}"), &format!("re_{number}"), "refund", -1, 0)],
        );
    }
    let is_bad = |call: &tallyhook::internal::Call| {
        call.parameters.get("charge").is_some_and(|id| id == "ch_1")
    };
    api.twist(move |call| {
        is_bad(call).then_some(Twist::Refuse(500, &[("stripe-should-retry", "false")]))
    });
    app.run(&["reconcile"]).await.failure();
    app.check("SELECT payment_id FROM ledger WHERE kind = 'payment'", "ch_2").await;
}
