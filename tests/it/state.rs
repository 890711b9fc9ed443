//! Billing state is right in any arrival order.

use crate::support::*;

fn orders(size: usize) -> Vec<Vec<usize>> {
    let insertions = |order: Vec<usize>| {
        (0..size).map(move |at| [&order[..at], &[size - 1], &order[at..]].concat())
    };
    if size == 0 {
        vec![Vec::new()]
    } else {
        orders(size - 1).into_iter().flat_map(insertions).collect()
    }
}

/// Plays each scenario in every order, with duplicates, both one at a time and all at once.
pub async fn hold_in_every_order(scenarios: &[Value]) {
    let app = App::start("").await;
    app.sql("SELECT set_policy(test_mode => true)").await;
    let mut plays = Vec::new();
    for scenario in scenarios {
        for order in orders(scenario["events"].as_array().unwrap().len()) {
            for at_once in [false, true] {
                let play =
                    parse(&scenario.to_string().replace("TEST", &format!("T{}x", plays.len())));
                let events = order.iter().chain(&order).map(|&at| play["events"][at].clone());
                plays.push((encode(events), at_once, order.clone(), play));
            }
        }
    }
    for step in 0..plays.iter().map(|play| play.0.len()).max().unwrap() {
        let due = plays.iter().flat_map(|(events, at_once, ..)| match at_once {
            true => events.get(..).filter(|_| step == 0),
            false => events.get(step..=step),
        });
        send_all(&app.server, "stripe", due.flatten().cloned().collect()).await;
        app.drain().await;
    }
    app.check("SELECT last_error FROM dead_letters", "").await;
    for (_, at_once, order, play) in &plays {
        for expected in play["expect"].as_array().unwrap() {
            let (found, wanted) = look_up(&app, expected).await;
            assert_eq!(found, wanted, "{}: order {order:?}, at once: {at_once}", play["why"]);
        }
    }
}

async fn look_up(app: &App, expected: &Value) -> (Value, Value) {
    if let Some(payment) = expected["ledger"].as_str() {
        let totals = format!(
            "SELECT coalesce(json_object_agg(kind, sum), '{{}}') FROM (
                SELECT kind, sum(amount) FROM ledger WHERE payment_id = '{payment}' GROUP BY 1) t WHERE sum <> 0"
        );
        return (parse(&app.sql(&totals).await), expected["totals"].clone());
    }
    let (column, value) = expected["where"].as_object().unwrap().iter().next().unwrap();
    let select = format!(
        "SET TIME ZONE 'UTC'; SELECT coalesce(json_agg(r), '[]') FROM {} r WHERE {column} = '{}' AND to_jsonb(r) @> '{}'",
        expected["relation"].as_str().unwrap(),
        value.as_str().unwrap(),
        expected["where"]
    );
    let mut rows = parse(&app.sql(&select).await);
    for row in rows.as_array_mut().unwrap() {
        row.as_object_mut().unwrap().retain(|key, _| expected["rows"][0].get(key).is_some());
    }
    (rows, expected["rows"].clone())
}

#[tokio::test]
async fn every_scenario_holds_in_every_order() {
    let files = project_file("tests/data/scenarios").read_dir().unwrap();
    let read = |file: std::io::Result<std::fs::DirEntry>| {
        parse(&std::fs::read_to_string(file.unwrap().path()).unwrap())
    };
    let scenarios: Vec<Value> = files.map(read).collect();
    assert_eq!(scenarios.len(), 23);
    hold_in_every_order(&scenarios).await;
}

#[tokio::test]
async fn lifecycles_break_ties_and_reverse_across_seconds() {
    // Statuses with a space between share a second, and a comma starts the next.
    let lifecycles = [
        ("subscription", "incomplete incomplete_expired"),
        ("subscription", "active, past_due, unpaid, active"),
        ("subscription", "trialing, paused, active canceled"),
        ("invoice", "draft open uncollectible paid"),
        ("invoice", "open uncollectible void"),
        ("invoice", "open paid, open"),
        ("payment_intent", "requires_action processing succeeded"),
        ("payment_intent", "processing, requires_payment_method"),
        ("payment_intent", "requires_confirmation requires_capture canceled"),
        ("refund", "pending succeeded failed"),
        ("refund", "succeeded, requires_action canceled"),
        ("dispute", "warning_needs_response warning_under_review warning_closed"),
        ("dispute", "needs_response under_review lost won"),
        ("payout", "pending in_transit paid failed"),
        ("credit_note", "issued void"),
        ("invoice_payment", "open paid"),
    ];
    let scenario = |(kind, story): &(&str, &str)| {
        let steps = story
            .split(", ")
            .zip(0..)
            .flat_map(|(tied, second)| tied.split(' ').map(move |status| (status, second)));
        let events = steps.map(|(status, second)| {
            let object = json!({"object": kind, "id": "o_TEST", "status": status, "amount": 1, "currency": "usd"});
            event(&format!("evt_TEST{status}{second}"), &format!("{kind}.updated"), second, object)
        });
        let rows = json!([{"status": story.rsplit(' ').next(), "uncertain": false}]);
        json!({"why": story, "events": Vec::from_iter(events), "expect": [{"relation": "objects", "where": {"id": "o_TEST"}, "rows": rows}]})
    };
    hold_in_every_order(&Vec::from_iter(lifecycles.iter().map(scenario))).await;
}

#[tokio::test]
async fn shuffled_histories_through_two_replicas_match_the_truth() {
    let app = App::start(&source("paddle")).await;
    let second = app.replica(&[]).await;
    for processor in [Processor::STRIPE, Processor::PADDLE] {
        let history = Generator { full_size: false, ..Generator::new(processor) }.play(0..150);
        let mut all = bodies(&history.events);
        all.extend_from_within(..all.len() / 5);
        // Neighbours stay near each other, so that the replicas contend for the same objects.
        let mut rng = fastrand::Rng::with_seed(4);
        all.chunks_mut(60).for_each(|chunk| rng.shuffle(chunk));
        let half = |skip| all.iter().skip(skip).step_by(2).cloned().collect();
        tokio::join!(
            send_all(&app.server, processor.name(), half(0)),
            send_all(&second, processor.name(), half(1))
        );
        assert!(app.audit(processor.name(), &history).await < 24);
    }
    app.sql("SELECT set_policy(test_mode => true)").await;
    app.check("SELECT DISTINCT source FROM entitlements ORDER BY 1", "paddle\nstripe").await;
}

#[tokio::test]
async fn a_thousand_events_in_one_second_are_processed_and_uncertain() {
    let app = App::start("").await;
    let rename = |n| {
        event(
            &format!("e{n}"),
            "customer.updated",
            0,
            json!({"object": "customer", "id": "cus_1", "name": format!("{n}")}),
        )
    };
    send_all(&app.server, "stripe", encode((0..1000).map(rename))).await;
    app.until("SELECT count(*) FROM processed_events", "1000").await;
    app.check("SELECT uncertain FROM customers", "t").await;
    app.apply(&[&with(rename(1000), json!({"created": EPOCH + 1}))]).await;
    app.check("SELECT name, uncertain FROM customers", "1000|f").await;
}

#[tokio::test]
async fn accounts_and_modes_stay_apart() {
    let app = App::start("").await;
    app.apply(&[
        &subscription_is("e1", 0, "active"),
        &with(subscription_is("e2", 1, "canceled"), json!({"livemode": true})),
        &with(subscription_is("e3", 2, "unpaid"), json!({"account": "acct_1"})),
    ])
    .await;
    app.check(
        "SELECT account, livemode, status FROM subscriptions ORDER BY as_of",
        "NULL|f|active\nNULL|t|canceled\nacct_1|f|unpaid",
    )
    .await;
    app.sql("SELECT set_policy(test_mode => true)").await;
    let access = "SELECT has_access('cus_1', 'prod_1'), has_access('cus_1', 'prod_2'),
        has_access('cus_1', 'prod_1', livemode => true), has_access('cus_1', 'prod_1', source => 'other')";
    app.check(access, "t|f|f|f").await;
}

#[tokio::test]
async fn events_of_the_other_mode_are_stored_and_ignored() {
    let app = App::start("sources.stripe.livemode = true").await;
    app.witness("customer.created").await;
    app.apply(&[&signup(1), &with(signup(2), json!({"livemode": true}))]).await;
    app.check("SELECT outcome FROM events ORDER BY id", "ignored\napplied").await;
    app.check("SELECT id, message ->> 'event_id' FROM customers, seen", "cus_2|evt_2").await;
}

#[tokio::test]
async fn expanded_references_read_like_ids() {
    let app = App::start("").await;
    app.sql("SELECT set_policy(test_mode => true)").await;
    let price = json!({"object": "price", "id": "price_1", "product": {"id": "prod_1"}, "unit_amount": 900, "currency": "EUR", "active": true});
    let expanded =
        json!({"customer": {"id": "cus_1"}, "items": {"data": [{"price": price, "quantity": 2}]}});
    app.apply(&[
        &event("e1", "price.created", 0, price),
        &event(
            "e2",
            "customer.subscription.created",
            0,
            with(subscription("sub_1", "trialing"), expanded),
        ),
    ])
    .await;
    app.check("SELECT product_id, unit_amount, currency, active FROM prices", "prod_1|900|eur|t")
        .await;
    app.check("SELECT customer_id, product_id, quantity FROM entitlements", "cus_1|prod_1|2").await;
}

#[tokio::test]
async fn a_timeline_follows_a_customer_to_the_refund_of_their_payment() {
    let receiver = Receiver::start(Reply::OK).await;
    let app = App::start(&receiver.settings("app", "on = 'refund.*'")).await;
    let refund = json!({"object": "refund", "id": "re_1", "charge": "ch_1", "amount": 300, "currency": "usd", "status": "succeeded"});
    let paid = event("e2", "charge.succeeded", 5, charge(json!({"created": EPOCH + 5})));
    app.apply(&[&event("e3", "refund.created", 9, refund), &paid, &signup(1), &signup(2)]).await;
    app.until(
        "SELECT entry, type, status FROM timeline('cus_1')",
        "event|customer.created|processed\nevent|charge.succeeded|processed\nledger|payment|posted\n\
         event|refund.created|processed\nledger|refund|posted\ndelivery|refund.created|delivered",
    )
    .await;
}

#[tokio::test]
async fn every_public_relation_and_column_has_a_comment() {
    let app = App::start("").await;
    let public = "FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND attnum > 0 AND NOT attisdropped
        WHERE relnamespace = 'tallyhook'::regnamespace AND obj_description(c.oid) IS NOT NULL";
    app.check(&format!("SELECT count(DISTINCT relname) {public}"), "50").await;
    app.check(
        &format!("SELECT relname, attname {public} AND col_description(c.oid, attnum) IS NULL"),
        "",
    )
    .await;
}
