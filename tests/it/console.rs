//! The console, through HTTP. `outside` drives it with a browser.

use crate::support::*;

pub const MARKUP: &str = "<img src=x onerror=alert(1)>";

/// One customer whose name is markup, and two dead letters whose type and error are.
pub async fn app_with_markup() -> App {
    let app = App::start("admin.read_token = 'reader'").await;
    app.handler(Inside, "picky", "odd.*", &format!("RAISE '{MARKUP}'")).await;
    let customer =
        json!({"object": "customer", "id": "cus_1", "name": MARKUP, "email": "A@example.com"});
    let odd = |id| event(id, &format!("odd.{MARKUP}"), 1, customer.clone());
    let paid = event("e2", "charge.succeeded", 0, charge(json!({})));
    app.apply(&[
        &event("e1", "customer.created", 0, customer.clone()),
        &paid,
        &odd("e3"),
        &odd("e4"),
    ])
    .await;
    app.handler(Inside, "picky", "odd.*", "NULL").await;
    app
}

#[tokio::test]
async fn every_page_needs_a_token_escapes_text_and_shows_sql_that_runs() {
    let app = app_with_markup().await;
    let operator = app.role("operator").await;
    let group = format!(
        "/dead-letters?error={}",
        app.sql("SELECT DISTINCT md5(last_error) FROM dead_letters").await
    );
    for (path, shows) in [
        ("/", "Open dead letters: 2"),
        ("/events", "charge.succeeded"),
        ("/events?q=cus_1&status=dead&type=odd&from=2026-01-01&until=2026-01-02", "&lt;img"),
        ("/events?q=it's%20$1%00", "No event matches"),
        ("/events/1", "first event about this customer"),
        ("/events/3", "&lt;img"),
        ("/dead-letters", "2 with this error"),
        (&group, ">e4<"),
        ("/objects", "cus_1"),
        ("/objects?q=a@EXAMPLE.com", "&lt;img"),
        ("/object?source=stripe&id=cus_1", "10.00 USD"),
        ("/object?source=stripe&id=nobody", "No state is stored"),
        ("/uncertain?source=stripe", "cus_1"),
        ("/recipients", "odd.*"),
        ("/plans", "metadata.user_id"),
        ("/books?month=2026-01&mode=test", "10.00"),
        ("/audit", "add_handler"),
        ("/audit?skip=5000", "add_handler"),
        ("/correct?action=give_credits&user_id=7&name=%3Cimg&amount=5&note=x", "&lt;img"),
        ("/dead-letters/review?action=resolve&all=1", "Resolve 2 dead letters?"),
    ] {
        let (status, page) = get(app.server.admin, path).await;
        assert!(status == 401 && !page.contains(shows), "{path}");
        let (status, page) = app.admin(path).await;
        assert_eq!(status, 200, "{path}: {page}");
        assert_has(&page, shows);
        assert!(!page.contains("<img"), "{path}");

        let queries: Vec<_> = page
            .split("SQL</summary><pre>")
            .skip(1)
            .filter_map(|rest| rest.split("</pre>").next())
            .collect();
        assert!(!queries.is_empty(), "{path}");
        for query in queries {
            app.sql(&format!("SET LOCAL ROLE {operator}; {}", unescape(query))).await;
        }
    }
    assert_eq!(app.admin("/events/99").await.0, 404);
}

#[tokio::test]
async fn empty_pages_say_what_to_do_next() {
    let app = App::start("").await;
    for (path, advice) in [
        ("/", "Nothing is wrong"),
        ("/", "tallyhook send"),
        ("/events", "tallyhook send"),
        ("/objects", "tallyhook backfill"),
        ("/dead-letters", "pending ones"),
    ] {
        assert_has(&app.admin(path).await.1, advice);
    }
}

#[tokio::test]
async fn many_sources_come_in_pages_with_the_failing_ones_first() {
    let app = App::start("").await;
    app.sql(
        "INSERT INTO sources SELECT 'shop_' || n, 'stripe', now() FROM generate_series(100, 599) n",
    )
    .await;
    app.apply(&[&json!("unreadable")]).await;
    let page = async |path: &str| {
        let request = http().get(format!("http://{}{path}", app.server.admin)).bearer_auth(TOKEN);
        request.send().await.unwrap().text().await.unwrap()
    };
    let first = page("/").await;
    for part in ["<h2>stripe</h2>", "<h2>shop_110</h2>", "Sources 1 to 12 of 501", "skip=12"] {
        assert_has(&first, part);
    }
    assert!(!first.contains("<h2>shop_111</h2>"));
    assert_has(&page("/?skip=492").await, "<h2>shop_599</h2>");
}

#[tokio::test]
async fn the_first_page_shows_trouble_before_and_after_it_is_an_alert() {
    let app = App::start("").await;
    app.witness("customer.*").await;
    app.sql("SELECT pause_handler('witness')").await;
    app.store((0..25).map(signup)).await;
    app.drain().await;
    let shows = async |parts: &[&str]| {
        until(parts[0], async || {
            app.page_text("/")
                .await
                .split_once(parts[0])
                .is_some_and(|(_, rest)| rest.contains(parts[1]))
        })
        .await
    };
    shows(&["needs a look", "paused handler:witness 20"]).await;
    assert_has(&app.page_text("/").await, "Messages waiting: 25");

    let (sender, rolled) = (
        Sender::to(app.server.public, "stripe").unwrap(),
        scheme("stripe", "whsec_rolled").unwrap(),
    );
    sender.send_all(&*rolled, encode((0..2).map(signup)), 1).await;
    shows(&["rejecting stripe", "(wrong_signature), and none has been accepted since"]).await;
    sender.send_all(&*rolled, encode((0..60).map(signup)), 4).await;
    shows(&["Something is wrong: 2 alerts", "rejections stripe 20"]).await;
}

#[tokio::test]
async fn events_are_found_by_period_and_by_part_of_a_type_and_paged_both_ways() {
    let app = App::start("").await;
    let paid = event(
        "rare",
        "charge.succeeded",
        -DAY,
        charge(json!({"amount": 7500, "amount_captured": 7500})),
    );
    app.store([paid].into_iter().chain((0..120).map(signup))).await;
    app.drain().await;
    for query in [
        "type=RGE.Succ",
        "until=2025-12-31",
        "from=2025-12-31+00:00&until=2025-12-31T00:00",
        "from=2025-12-31+00:00:00+UTC&until=2025-12-31+00:00:00+UTC",
        "q=%E2%80%8Brare+",
    ] {
        let text = app.page_text(&format!("/events?{query}")).await;
        assert!(
            text.contains("1 event,") && text.contains("ch_1 cus_1 75.00 USD"),
            "{query}: {text}"
        );
    }
    let (mut address, mut firsts) = ("?type=customer".to_owned(), Vec::new());
    for link in ["Older events", "Older events", "Newer events", "Newer events", ""] {
        let page = app.admin(&format!("/events{address}")).await.1;
        assert_has(&text_of(&page), "120 events");
        firsts.push(link_named(&page, "customer.created").unwrap());
        address = link_named(&page, link).unwrap_or_default();
    }
    assert_eq!(firsts, [121, 71, 21, 71, 121].map(|id| format!("/events/{id}")));
}

#[tokio::test]
async fn an_events_page_says_what_it_changed_and_shows_its_request_as_it_came() {
    let app = App::start("").await;
    app.apply(&[
        &subscription_is("e1", 0, "active"),
        &subscription_is("e2", 9, "past_due"),
        &subscription_is("e3", 5, "unpaid"),
    ])
    .await;
    app.apply(&[&event("e4", "charge.succeeded", 0, charge(json!({}))), &refund(1, 250)]).await;
    let odd = r#"{"z":1.10,"id":"e6","type":"customer.created","created":1,"data":{"object":{"object":"customer","id":"cus_1","name":"2026-01-01T00:00:00Z","n":12345678901234567890123}}}"#;
    for body in [odd, "not <b>JSON"] {
        send(&app.server, body.into()).await;
    }
    app.drain().await;
    for (id, shows) in [
        (2, "What it changed status active → past_due It booked no money"),
        (3, "stored state was already newer"),
        (5, "refund test -2.50 USD ch_1"),
        (6, odd),
        (6, "name 2026-01-01T00:00:00Z"),
        (7, "not <b>JSON"),
    ] {
        assert_has(&app.page_text(&format!("/events/{id}")).await, shows);
    }
}

#[tokio::test]
async fn a_wrong_address_gets_a_page_with_the_navigation() {
    let app = App::start("").await;
    let browse = |path: &str| {
        http().get(format!("http://{}{path}", app.server.admin)).header("accept", "text/html")
    };
    for (path, status, says) in [
        ("/events?before=x", 400, "before must be a whole number"),
        ("/events?from=yesterday", 400, "such as 2026-11-30"),
        ("/events/evt_1", 404, "no event with the number"),
        ("/books?month=13", 400, "a month is a year"),
        ("/books?timezone=Mars", 400, "no time zone"),
        ("/object", 400, "needs a source"),
        ("/dead-letters/close", 405, "not meant to be opened"),
        ("/nowhere", 404, "no such page"),
    ] {
        let (found, page) = answer(browse(path).bearer_auth(TOKEN)).await;
        assert!(
            found == status && text_of(&page).contains(says) && page.contains("href=\"/plans\""),
            "{path}: {found} {page}"
        );
    }
    assert_eq!(browse("/events/?q=1").send().await.unwrap().headers()["location"], "/events?q=1");
    assert_eq!(answer(browse("//example.com/")).await.0, 404);
    assert_eq!(answer(browse("/sign-in")).await.0, 200);
    assert_eq!(parse(&app.admin("/v1/nowhere").await.1)["error"], "not_found");
}

#[tokio::test]
async fn a_partial_refund_shows_its_own_amount_and_its_bodys_sql_gives_text() {
    let app = App::start("").await;
    let refunded = event("e2", "charge.refunded", 1, charge(json!({"amount_refunded": 250})));
    app.apply(&[&event("e1", "charge.succeeded", 0, charge(json!({}))), &refunded]).await;
    assert_has(&app.page_text("/events").await, "-2.50 USD of 10.00 USD");
    let page = app.admin("/events/2").await.1;
    assert_has(&text_of(&page), "amount_refunded 0.00 USD → 2.50 USD");
    let query = page.rsplit("<pre>").next().unwrap().split("</pre>").next().unwrap();
    assert_eq!(parse(&app.sql(&unescape(query)).await), refunded);
}

#[tokio::test]
async fn the_books_are_fine_only_once_they_have_been_compared() {
    let (app, api) = App::with_balance(&source("paddle")).await;
    let books = async || app.page_text("/books?month=2026-01").await;
    let earlier =
        with(transaction("txn_0", "tu_1", "topup", 500_000, 0), json!({"created": EPOCH - DAY}));
    app.apply(&[&event("e1", "charge.succeeded", 0, charge(json!({})))]).await;
    put_transactions(
        &api,
        [
            earlier,
            transaction("txn_1", "ch_1", "charge", 1000, 59),
            transaction("txn_2", "po_1", "payout", -500, 0),
        ],
    );
    assert_has(&books().await, "The money does not add up. Test money in 2026-01");
    app.run(&["backfill", "--source", "stripe"]).await.success();
    app.sql("UPDATE sources SET since = '2020-01-01Z' WHERE source = 'paddle'").await;
    let text = books().await;
    assert_has(&text, "The money adds up.");
    assert_has(&text, "stripe USD 5,000.00 10.00 0.00 0.00 0.59 unknown 0.00 9.41 5.00 5,004.41");

    let (accepted, _api) = App::with_balance("").await;
    accepted.apply(&[&event("e1", "charge.succeeded", 0, charge(json!({})))]).await;
    accepted
        .check(
            "SELECT count(*) FROM (SELECT resolve_break(source, payment_id) FROM ledger_breaks) r",
            "1",
        )
        .await;
    assert_has(&accepted.page_text("/books?month=2026-01").await, "were converted or accepted: 1.");

    let mut unreadable = refund(1, 100);
    unreadable["data"]["object"]["amount"] = json!("many");
    app.apply(&[&unreadable]).await;
    app.check("SELECT count(*) FROM (SELECT resolve(id, 'unreadable') FROM dead_letters) r", "1")
        .await;
    assert_has(&books().await, "Some money may be missing");

    let unread = App::start("").await;
    unread.apply(&[&event("e1", "charge.succeeded", 0, charge(json!({})))]).await;
    assert_has(
        &unread.page_text("/books?month=2026-01").await,
        "Not compared with a processor's balance: stripe.",
    );
}
