//! Reading the processor's own balance: Stripe's from its API, and Paddle's from its events.

use crate::support::*;

fn history(seeds: std::ops::Range<u64>, counts_failed_refunds: bool) -> History {
    let start = chrono::Utc::now() - Duration::from_mins(20);
    let generator = Generator {
        start,
        full_size: false,
        counts_failed_refunds,
        ..Generator::new(Processor::STRIPE)
    };
    let mut history = generator.play(seeds);
    history.pay_out();
    history
}

async fn assert_exact(app: &App, account: &str, history: &History) {
    app.drain().await;
    let audit = audit::books(history, &app.pool, "stripe", account).await.unwrap();
    assert!(audit.rows > 0 && audit.misses.is_empty(), "{audit:#?}");
}

async fn ends_exact(counts_failed_refunds: bool) {
    let (app, api) = App::with_balance("").await;
    let second_replica = app.replica(&[]).await;
    app.witness("*").await;
    let (mut history, mut rng) =
        (history(0..160, counts_failed_refunds), fastrand::Rng::with_seed(3));
    history.lose_money_events(0.15, &mut rng);
    api.load("", &history);
    rng.shuffle(&mut history.events);
    send_all(&second_replica, "stripe", bodies(&history.events)).await;
    app.drain().await;

    assert!(app.reconcile().await["payments_fetched"].as_u64() > Some(10));
    assert_exact(&app, "", &history).await;
    app.check("SELECT count(*) > 1, count(*) FILTER (WHERE status = 'failed') FROM payouts WHERE ties_out", "t|1").await;
    app.check("SELECT count(exchange_rate) > 10 FROM balance_entries", "t").await;
    app.check(
        "SELECT id FROM balance_entries WHERE category IN ('payment', 'refund', 'dispute') AND (payment_id || customer_id) IS NULL",
        "",
    )
    .await;
    // The balance is no news, and holds nothing that an erasure would have to find.
    app.check("SELECT count(*) FROM seen WHERE message ->> 'type' LIKE '%balance%'", "0").await;
    app.check("SELECT count(*) FROM drift WHERE kind = 'balance_transaction'", "0").await;
    app.check("SELECT count(*) FROM events WHERE type = 'fetched.balance_transaction' AND payload::text LIKE '%@%'", "0").await;

    app.until("SELECT count(*) FROM fetches", "0").await;
    let again = app.reconcile().await;
    assert_eq!((&again["differences"], &again["payments_fetched"]), (&json!(0), &json!(0)));
    assert_has(
        &app.run(&["rebuild", "--dry-run"]).await.success(),
        "0 objects would change, 0 ledger entries",
    );
    app.sql("TRUNCATE stored_balance").await;
    app.run(&["rebuild"]).await.success();
    assert_exact(&app, "", &history).await;
}

#[tokio::test]
async fn lost_money_events_are_found_if_a_charge_stops_counting_a_failed_refund() {
    ends_exact(false).await;
}

#[tokio::test]
async fn lost_money_events_are_found_if_a_charge_goes_on_counting_a_failed_refund() {
    ends_exact(true).await;
}

#[tokio::test]
async fn the_balance_is_read_only_when_asked_for_and_check_tries_its_permissions() {
    let (app, api) = App::with_api("").await;
    for command in ["reconcile", "backfill", "check"] {
        app.run(&[command]).await.success();
    }
    assert_eq!(calls_to(&api, "/v1/balance_transactions") + calls_to(&api, "/v1/payouts"), 0);

    app.configure(&balance_settings(&api));
    assert_has(&app.run(&["check"]).await.success(), "and the balance");
    api.twist(|call| (call.path == "/v1/payouts").then_some(Twist::Refuse(403, &[])));
    for command in ["check", "reconcile"] {
        assert_has(
            &app.run(&[command]).await.failure(),
            "lacks a permission (403) for GET /v1/payouts",
        );
    }
    app.configure("sources.stripe.reconcile.balance = true");
    assert_has(&app.run(&["check"]).await.failure(), "`reconcile.balance` needs an `api_key`");
    app.configure(&(source("paddle") + "sources.paddle.reconcile.balance = true"));
    assert_has(
        &app.run(&["check"]).await.failure(),
        "provider paddle cannot honour `reconcile.balance`",
    );
}

#[tokio::test]
async fn an_interrupted_sweep_resumes_and_covers_connected_accounts() {
    let (app, api) = App::with_balance("").await;
    let (own, mut connected) = (history(0..70, false), history(500..570, false));
    connected.events.iter_mut().for_each(|event| event.body["account"] = json!("acct_1"));
    for (account, history) in [("", &own), ("acct_1", &connected)] {
        api.load(account, history);
        send_all(&app.server, "stripe", bodies(&history.events)).await;
    }
    app.drain().await;
    let is_later_page = |call: &tallyhook::internal::Call| {
        call.path == "/v1/balance_transactions" && call.parameters.contains_key("starting_after")
    };
    let refusal = || Twist::Refuse(500, &[("stripe-should-retry", "false")]);
    api.twist(move |call| is_later_page(call).then(refusal));
    app.run(&["reconcile"]).await.failure();
    app.drain().await;
    app.check(
        "SELECT account, count(*) FROM balance_entries GROUP BY 1 ORDER BY 1",
        "acct_1|100\nNULL|100",
    )
    .await;

    // Half of a payout's entries say nothing about whether it ties out.
    api.twist(move |call| {
        (is_later_page(call) && call.parameters.contains_key("payout")).then(refusal)
    });
    let before = api.calls().len();
    app.run(&["reconcile"]).await.failure();
    let mut resumed = api.calls().split_off(before).into_iter();
    assert!(is_later_page(&resumed.find(|call| call.path == "/v1/balance_transactions").unwrap()));
    app.drain().await;
    app.check("SELECT count(*) > 1, count(ties_out) FROM payouts", "t|0").await;

    api.twist(|_| None);
    app.reconcile().await;
    assert_exact(&app, "", &own).await;
    assert_exact(&app, "acct_1", &connected).await;
}

#[tokio::test]
async fn a_sweep_starts_at_since_and_a_backfill_reads_it_all() {
    let (app, api) = App::with_balance("sources.stripe.since = '2026-01-01T00:00:00Z'").await;
    let fee = |id, created| with(transaction(id, "", "fee", -250, 20), json!({"created": created}));
    put_transactions(&api, [fee("txn_old", EPOCH - 1), fee("txn_new", EPOCH)]);
    app.reconcile().await;
    let entries =
        "SELECT id, category, gross, fee, tax, net, livemode FROM balance_entries ORDER BY id";
    app.check(entries, "txn_new|fee|0|270|0|-270|f").await;
    app.run(&["backfill"]).await.success();
    app.check(entries, "txn_new|fee|0|270|0|-270|f\ntxn_old|fee|0|270|0|-270|f").await;
}

#[tokio::test]
async fn the_scheduled_sweep_keeps_within_the_allowance() {
    let api = FakeApi::start(Processor::STRIPE).unwrap();
    put_transactions(&api, [transaction("txn_1", "", "fee", -250, 0)]);
    let settings = balance_settings(&api).replace("grace =", "events_every = '100ms', grace =");
    let database = Database::migrated(&settings).await;
    database.sql("INSERT INTO api_reads VALUES ('stripe', current_date, 5000, 0)").await;
    let app = database.serve().await;
    app.until("SELECT reconcile_error LIKE '%so is the balance sweep%' FROM health", "t").await;
    assert_eq!(calls_to(&api, "/v1/balance_transactions"), 0);
    app.sql("DELETE FROM api_reads").await;
    app.until("SELECT id FROM balance_entries", "txn_1").await;
}

#[tokio::test]
async fn a_payout_is_itemised_once_stripe_can_and_says_if_it_is_short() {
    let (app, api) = App::with_balance("").await;
    let payout = |status| {
        json!({"object": "payout", "id": "po_1", "amount": 1000, "currency": "usd", "status": "paid",
            "created": now() - 60, "arrival_date": EPOCH, "reconciliation_status": status})
    };
    let paid_out = |one| with(one, json!({"_payout": "po_1"}));
    put_transactions(
        &api,
        [
            transaction("txn_1", "tu_1", "topup", 900, 0),
            transaction("txn_2", "po_1", "payout", -1000, 0),
        ]
        .map(paid_out),
    );
    let row = "SELECT id, status, amount, arrival_date, entries_net, ties_out FROM payouts";
    for (status, expected) in [("in_progress", "NULL|NULL"), ("completed", "900|f")] {
        put(&api, "", "payouts", payout(status));
        app.reconcile().await;
        app.check(row, &format!("po_1|paid|1000|2026-01-01|{expected}")).await;
    }
    put_transactions(&api, [paid_out(transaction("txn_3", "tu_2", "topup", 100, 0))]);
    app.reconcile().await;
    app.check(row, "po_1|paid|1000|2026-01-01|1000|t").await;
}

#[tokio::test]
async fn paddles_fees_and_tax_come_from_its_events_in_any_order() {
    let adjustment = |id, action, status, more: Value| {
        let totals = json!({"total": "6600", "tax": "1100", "fee": "355", "earnings": "5145", "currency_code": "USD"});
        json!({
            "id": id, "action": action, "status": status, "transaction_id": "txn_1", "customer_id": "ctm_1",
            "currency_code": "EUR", "totals": {"total": "6000"}, "payout_totals": with(totals, more),
            "created_at": "2026-01-02T00:00:00Z",
        })
    };
    let adjusted = [
        adjustment("adj_1", "refund", "approved", json!({})),
        // Paddle keeps its fee, whether or not `fee` contains what it keeps.
        adjustment("adj_2", "refund", "approved", json!({"retained_fee": "355"})),
        adjustment(
            "adj_3",
            "refund",
            "approved",
            json!({"retained_fee": "355", "fee": "0", "earnings": "5500"}),
        ),
        adjustment(
            "adj_4",
            "chargeback",
            "reversed",
            json!({"chargeback_fee": {"amount": "2000"}}),
        ),
        adjustment(
            "adj_5",
            "chargeback_reverse",
            "approved",
            json!({"chargeback_fee": {"amount": "2000"}}),
        ),
        adjustment("adj_6", "refund", "pending_approval", json!({})),
        adjustment("adj_7", "credit", "approved", json!({})),
    ];
    let payout =
        |status| json!({"id": "pay_1", "status": status, "amount": "5000", "currency_code": "USD"});
    let mut events = vec![
        paddle_event("transaction.paid", 1, paddle_sale("txn_1", "paid")),
        paddle_event("transaction.completed", 2, paddle_sale("txn_1", "completed")),
        paddle_event("transaction.paid", 3, paddle_sale("txn_2", "paid")),
        paddle_event("payout.created", 4, payout("unpaid")),
        paddle_event("payout.paid", 5, payout("paid")),
    ];
    events.extend(
        adjusted.into_iter().zip(10..).map(|(one, at)| paddle_event("adjustment.updated", at, one)),
    );
    for _ in 0..2 {
        let app = App::start(&source("paddle")).await;
        for event in &events {
            send_all(&app.server, "paddle", encode([event.clone()])).await;
            app.drain().await;
        }
        let entries = "SELECT id, category, gross, fee, tax, net, currency, payment_id, customer_id FROM balance_entries ORDER BY id";
        let expected = "adj_1|refund|-6600|-355|-1100|-5145|usd|txn_1|ctm_1
adj_2|refund|-6600|0|-1100|-5500|usd|txn_1|ctm_1
adj_3|refund|-6600|0|-1100|-5500|usd|txn_1|ctm_1
adj_4|dispute|-6600|1645|-1100|-7145|usd|txn_1|ctm_1
adj_5|dispute|6600|355|1100|5145|usd|txn_1|ctm_1
pay_1|payout|-5000|0|0|-5000|usd|NULL|NULL
txn_1|payment|13200|710|2200|10290|usd|txn_1|ctm_1
txn_2|payment|12000|NULL|2000|NULL|eur|txn_2|ctm_1";
        app.check(entries, expected).await;
        app.check("SELECT id, status, amount, ties_out FROM payouts", "pay_1|paid|5000|NULL").await;
        app.sql("SELECT erase('paddle', 'ctm_1')").await;
        app.run(&["rebuild"]).await.success();
        app.check(entries, expected).await;
        events.reverse();
    }
}

#[tokio::test]
async fn tax_that_stripe_withholds_is_no_fee_and_paddles_earnings_may_be_negative() {
    let (app, api) = App::with_balance(&source("paddle")).await;
    let parts = json!({"fee_details": [{"type": "stripe_fee", "amount": 500}, {"type": "withheld_tax", "amount": 2000}]});
    put_transactions(&api, [with(transaction("txn_1", "ch_1", "charge", 12_000, 2500), parts)]);
    let mut sale = paddle_sale("txn_2", "completed");
    sale["details"]["payout_totals"] = json!({"grand_total": "60", "tax": "10", "fee": "53", "earnings": "-3", "currency_code": "USD"});
    send_all(&app.server, "paddle", encode([paddle_event("transaction.completed", 1, sale)])).await;
    app.reconcile().await;
    app.drain().await;
    app.check(
        "SELECT gross, fee, tax, net FROM balance_entries ORDER BY id",
        "12000|500|2000|9500\n60|53|10|-3",
    )
    .await;
}
