//! `tallyhook report`.

use crate::support::*;

async fn report(app: &App, flags: &[&str]) -> String {
    app.run(&[&["report", "--month", "2026-01"], flags].concat()).await.success()
}

#[tokio::test]
async fn a_month_adds_up_in_each_currency_with_each_fee_counted_once() {
    let (app, api) = App::with_balance("").await;
    let disputed = transaction("txn_3", "dp_1", "dispute", -300, 1500);
    let dispute = json!({"object": "dispute", "id": "dp_1", "charge": "ch_1", "amount": 300, "currency": "usd",
        "status": "lost", "balance_transactions": [disputed]});
    app.apply(&[
        &event("evt_1", "charge.succeeded", 0, charge(json!({}))),
        &refund(1, 200),
        &event("evt_2", "charge.dispute.closed", 0, dispute),
    ])
    .await;
    let topup = |currency: &str| {
        with(
            transaction(&format!("txn_{currency}"), "tu_1", "topup", 1200, 0),
            json!({"currency": currency}),
        )
    };
    put_transactions(
        &api,
        [
            transaction("txn_1", "ch_1", "charge", 1000, 59),
            transaction("txn_2", "re_1", "refund", -200, 0),
            disputed,
            transaction("txn_4", "", "fee", -70, 0),
            transaction("txn_5", "po_1", "payout", -500, 0),
            topup("jpy"),
            topup("kwd"),
            topup("isk"),
        ],
    );
    app.reconcile().await;
    assert_eq!(
        report(&app, &["--test", "--csv"]).await,
        "source,account,currency,gross,refunds,disputes,fees,tax,other,net,payouts,notes
stripe,,isk,0.00,0.00,0.00,0.00,unknown,12.00,12.00,0.00,
stripe,,jpy,0,0,0,0,unknown,1200,1200,0,
stripe,,kwd,0.000,0.000,0.000,0.000,unknown,1.200,1.200,0.000,
stripe,,usd,10.00,2.00,3.00,16.29,unknown,0.00,-11.29,5.00,
"
    );
    assert_has(&report(&app, &["--test"]).await, "-11.29");
    assert_has(&report(&app, &[]).await, "Some money may be missing");

    // Support may close a month.
    let (role, tail) = (app.role("support").await, app.url.split_once('@').unwrap().1);
    app.configure(&format!("database.url = 'postgres://{role}:p@{tail}'"));
    let dollars = &parse(&report(&app, &["--test", "--json"]).await)["totals"][3];
    assert_eq!([&dollars["fees"], &dollars["net"], &dollars["breaks"]], [1629, -1129, 0]);
    let entries = parse(&report(&app, &["--test", "--json", "--entries"]).await);
    let in_dollars = entries.as_array().unwrap().iter().filter(|one| one["currency"] == "usd");
    assert_eq!(in_dollars.map(|one| one["net"].as_i64().unwrap()).sum::<i64>(), -1129 - 500);
}

#[tokio::test]
async fn what_is_not_known_is_never_zero() {
    let app = App::start(
        &(source("paddle") + &source("paystack") + "sources.paddle.since = '2026-01-01T00:00:00Z'"),
    )
    .await;
    app.apply(&[&with(
        event("evt_1", "charge.succeeded", 0, charge(json!({}))),
        json!({"livemode": true}),
    )])
    .await;
    let sales = [("txn_1", "paid", 1), ("txn_2", "completed", 2)];
    let sale = |(id, status, at)| {
        paddle_event(&format!("transaction.{status}"), at, paddle_sale(id, status))
    };
    send_all(&app.server, "paddle", encode(sales.map(sale))).await;
    app.drain().await;

    let csv = report(&app, &["--csv"]).await;
    for line in [
        "paddle,,eur,120.00,0.00,0.00,unknown,20.00,0.00,unknown,0.00,Entries whose fee is not known: 1.",
        "paddle,,usd,132.00,0.00,0.00,7.10,22.00,0.00,102.90,0.00,\n",
        "stripe,,usd,10.00,0.00,0.00,unknown,unknown,unknown,unknown,unknown,\"The balance has not been read",
        "paystack,,,unknown,unknown,unknown,unknown,unknown,unknown,unknown,unknown,\"No ledger is kept",
    ] {
        assert_has(&csv, line);
    }
    let earlier = app.run(&["report", "--month", "2025-12", "--entries"]).await;
    assert_has(&earlier.err, "stripe: The balance has not been read");
    assert_has(&earlier.err, "paddle: It has been heard only from 2026-01-01");
    assert_has(&report(&app, &[]).await, "paystack: No ledger is kept");
    let json = parse(&report(&app, &["--json"]).await);
    assert_eq!(json["sources_without_ledger"], json!(["paystack"]));
    let stripe = &json["totals"][2];
    assert_eq!(
        json!([stripe["gross"], stripe["fees"], stripe["net"], stripe["breaks"]]),
        json!([1000, null, null, null])
    );
    assert_has(
        &report(&app, &["--csv", "--entries"]).await,
        "2026-01-01T00:00:00+00:00,stripe,,ledger:1,payment,usd,10.00,unknown,unknown,unknown,ch_1,cus_1,,payment\n",
    );
}

#[tokio::test]
async fn a_month_runs_from_midnight_to_midnight_in_its_zone_and_says_what_was_not_read() {
    let (app, api) = App::with_balance("sources.stripe.since = '2026-03-15T00:00:00Z'").await;
    // Berlin's April begins at 22:00 UTC, since summer time has begun.
    let april = 1_774_994_400;
    let topup = |id, amount, at: i64| {
        with(transaction(id, "tu_1", "topup", amount, 0), json!({"created": at}))
    };
    put_transactions(
        &api,
        [
            topup("txn_1", 1, april - 1),
            topup("txn_2", 20, april),
            topup("txn_3", 300, april + 7200),
        ],
    );
    app.reconcile().await;
    let run = async |month, zone| {
        app.run(&["report", "--test", "--json", "--month", month, "--timezone", zone]).await
    };
    for (month, zone, net) in [
        ("2026-03", "UTC", 21),
        ("2026-03", "europe/berlin", 1),
        ("2026-04", "Europe/Berlin", 320),
        ("2026-03", "CET", 1),
    ] {
        let report = parse(&run(month, zone).await.success());
        assert_eq!(report["totals"][0]["net"], net, "{month} {zone}");
        assert_eq!(report["notes"][0]["code"] == "read_from", month == "2026-03");
    }
    for zone in ["Europe/Berln", "UTC+3", "-03:00", "'; --", ""] {
        assert_has(&run("2026-03", zone).await.failure(), &format!("no time zone named `{zone}`"));
    }
    for month in ["2026-13", "26-11", "2026-11-01", "November"] {
        assert_has(&run(month, "UTC").await.failure(), &format!("'{month}'"));
    }
}

#[tokio::test]
async fn a_processors_text_stays_text_in_a_spreadsheet_and_a_terminal() {
    let (app, api) = App::with_balance("").await;
    let odd = |id, name| {
        with(transaction(id, "", "topup", -5, 0), json!({"type": name, "currency": "@usd"}))
    };
    put_transactions(
        &api,
        [odd("=1+1", "a;=2,\"b\"\n"), odd("00123", "\u{1b}[2J\u{9b}"), odd("t\u{1b}", "-1")],
    );
    app.reconcile().await;
    let csv = report(&app, &["--test", "--csv", "--entries"]).await;
    assert_has(&csv, r#",'=1+1,other,'@usd,-0.05,0.00,0.00,-0.05,,,,"a,=2,""b""\n""#);
    assert_has(&csv, ",'00123,");
    assert_has(&csv, ",'-1\n");
    assert_has(&report(&app, &["--test", "--csv"]).await, "stripe,,'@usd,");
    for format in ["--csv", "--json", "--timezone=UTC"] {
        let text = report(&app, &["--test", "--entries", format]).await;
        assert!(!text.contains(['\u{1b}', '\u{9b}']), "{text}");
    }
}

#[tokio::test]
async fn entries_are_all_listed_in_order_and_a_reader_may_stop_early() {
    let app = App::start(&source("paddle")).await;
    app.sql(
        "INSERT INTO stored_balance SELECT 'txn_' || n, 'paddle', 'payment', '', true, 'payment',
             '2026-01-02'::timestamptz - n / 7 * interval '1 s', n, 1, 0, 'usd', 'payment', 'txn_' || n
         FROM generate_series(1, 9000) n",
    )
    .await;
    let csv = report(&app, &["--csv", "--entries"]).await;
    let lines = Vec::from_iter(csv.lines().skip(1));
    assert!(lines.len() == 9000 && lines.is_sorted_by_key(|line| &line[..25]));
    assert_eq!(
        parse(&report(&app, &["--json", "--entries"]).await).as_array().unwrap().len(),
        9000
    );

    let mut command = app.command(&["report", "--month", "2026-01", "--entries"]);
    let mut child = command.stdout(std::process::Stdio::piped()).spawn().unwrap();
    drop(child.stdout.take());
    assert!(child.wait().await.unwrap().success());
}
