//! Whose an object or an event is: erasure and timelines across kinds, shapes and failures.

use crate::support::*;

fn lemon(kind: &str, id: u32, customer: u32) -> Value {
    let attributes = json!({"status": "paid", "customer_id": customer, "user_email": format!("c{customer}@example.com"), "updated_at": "2026-01-01T00:00:00Z"});
    json!({"meta": {"event_name": format!("{kind}_created")}, "data": {"type": format!("{kind}s"), "id": id.to_string(), "attributes": attributes}})
}

async fn apply(app: &App, provider: &str, events: impl IntoIterator<Item = Value>) {
    send_all(&app.server, provider, encode(events)).await;
    app.drain().await;
}

/// Customer 901 has order 12, and customers 906 and 12 have objects numbered 901 and 12.
async fn shared_numbers() -> App {
    let app = App::start(&source("lemonsqueezy")).await;
    let events = [
        lemon("order", 12, 901),
        lemon("order", 901, 906),
        lemon("subscription", 12, 12),
        lemon("order", 5, 906),
    ];
    apply(&app, "lemonsqueezy", events).await;
    app
}

/// An order is also an invoice and a payment, which must fare as it does.
const KEPT_ROWS: &str =
    "SELECT DISTINCT CASE WHEN kind IN ('invoice', 'payment') THEN 'order' ELSE kind END, id
    FROM objects WHERE data IS NOT NULL AND kind <> 'customer' ORDER BY 1, 2";
const KEPT_EVENTS: &str =
    "SELECT type, object_id FROM events WHERE payload IS NOT NULL ORDER BY 1, 2";

#[tokio::test]
async fn erasing_a_number_spares_other_kinds_then_and_later() {
    let app = shared_numbers().await;
    app.check("SELECT erase('lemonsqueezy', '901', dry_run => true)", "4").await;
    app.check(
        "SELECT count(*) FROM erasures UNION SELECT count(*) FROM objects WHERE data IS NULL",
        "0",
    )
    .await;

    app.check("SELECT erase('lemonsqueezy', '901')", "4").await;
    apply(
        &app,
        "lemonsqueezy",
        [lemon("subscription", 901, 906), lemon("order", 13, 901), lemon("subscription", 13, 906)],
    )
    .await;
    // This is what a worker of format 1 does with the numbers that it takes for the erased.
    app.sql("SELECT scrub('lemonsqueezy', id) FROM unnest('{901,12,13,906}'::text[]) id").await;
    app.run(&["rebuild"]).await.success();
    app.check("SELECT id FROM customers WHERE email IS NOT NULL ORDER BY 1", "12\n906").await;
    app.check(KEPT_ROWS, "order|5\norder|901\nsubscription|12\nsubscription|13\nsubscription|901")
        .await;
    app.check(
        "SELECT count(payload), count(*) FILTER (WHERE payload::text LIKE '%c901@%') FROM events",
        "5|0",
    )
    .await;
}

#[tokio::test]
async fn erase_asks_for_the_kind_where_it_would_have_to_guess() {
    let app = shared_numbers().await;
    let refusal = async |arguments| {
        app.try_sql(&format!("SELECT erase('lemonsqueezy', {arguments})")).await.unwrap_err()
    };
    assert_has(
        &refusal("'5'").await,
        "no customer with the id 5 is known, but it is the number of: order",
    );
    assert_has(&refusal("'5', 'orders'").await, "no orders has the id 5");
    assert_has(&refusal("'901', dry_run => NULL").await, "dry_run must be true or false");
    app.check(
        "SELECT erase('lemonsqueezy', '5', 'customer'), erase('lemonsqueezy', '12', 'Order')",
        "0|3",
    )
    .await;
    app.check(KEPT_ROWS, "order|5\norder|901\nsubscription|12").await;
    app.check(KEPT_EVENTS, "order_created|5\norder_created|901\nsubscription_created|12").await;
}

#[tokio::test]
async fn look_ups_keep_the_kinds_of_one_number_apart() {
    let app = shared_numbers().await;
    let shown =
        |arguments| format!("SELECT type, object_id FROM timeline({arguments}) ORDER BY 1, 2");
    app.check(&shown("'901'"), "order_created|12").await;
    app.check("SELECT type, object_id FROM timeline_of('901', 'order')", "order_created|901").await;
    app.check(&shown("'12'"), "subscription_created|12").await;
    app.check(&shown("'5'"), "order_created|5").await;

    // These orders have no total, so their money is in doubt from the start.
    let uncertain = "SELECT kind, id FROM objects WHERE uncertain ORDER BY 1, 2";
    let before = app.sql(uncertain).await;
    app.handler(Inside, "broken", "license_key_created", "RAISE 'no'").await;
    app.witness("changed.discount").await;
    apply(&app, "lemonsqueezy", [lemon("license_key", 12, 7)]).await;
    apply(&app, "lemonsqueezy", [lemon("discount", 12, 8)]).await;
    app.check(uncertain, &before).await;
    app.check("SELECT message #>> '{object,uncertain}' FROM seen", "false").await;
}

#[tokio::test]
async fn a_failed_event_is_in_its_customers_and_its_payments_timeline() {
    let app = App::start("").await;
    app.handler(Inside, "broken", "checkout.session.completed", "RAISE 'no'").await;
    app.handler(Inside, "broken_too", "refund.created", "RAISE 'no'").await;
    let checkout = json!({"object": "checkout.session", "id": "cs_1", "customer": "cus_1", "status": "complete"});
    let refund = json!({"object": "refund", "id": "re_1", "charge": "ch_1", "amount": 300, "currency": "usd"});
    app.apply(&[
        &event("paid", "charge.succeeded", 0, charge(json!({}))),
        &event("order", "checkout.session.completed", 1, checkout),
        &event("refund", "refund.created", 2, refund),
        &event(
            "unreadable",
            "charge.succeeded",
            3,
            charge(json!({"id": "ch_2", "amount": "ten", "amount_captured": "ten"})),
        ),
    ])
    .await;
    let dead = |id| format!("SELECT event_id FROM timeline('{id}') WHERE status = 'dead'");
    app.check(&dead("cus_1"), "order\nrefund\nunreadable").await;
    app.check(&dead("ch_1"), "refund").await;
}

#[tokio::test]
async fn a_retrying_event_is_in_its_customers_timeline() {
    let app = App::start("worker.retry_base = '1h'").await;
    app.handler(Inside, "broken", "*", "RAISE 'no'").await;
    app.send(&subscription_is("e1", 0, "active")).await;
    app.until("SELECT count(last_error) FROM events", "1").await;
    app.check("SELECT event_id, status FROM timeline('cus_1')", "e1|pending").await;
}

#[tokio::test]
async fn erasure_finds_the_customer_in_each_processors_shape() {
    let others = "sources.adyen = { provider = 'adyen', secrets = ['6b'] }
        sources.square = { provider = 'square', secrets = ['k'], url = 'https://example.com' }";
    let app = App::start(&(source("paystack") + others)).await;
    let store = async |source, id: &str, payload: Value| {
        app.sql(&format!("INSERT INTO events (source, event_id, type, object_id, payload) VALUES ('{source}', '{id}', '', '{id}', '{payload}')")).await
    };
    let at = "2026-01-01T00:00:00Z";
    for (number, who) in [(1, "leaving"), (2, "staying")] {
        let code = json!({"customer_code": format!("CUS_{who}"), "email": who});
        let charge = json!({"id": 3 - number, "reference": who, "customer": with(code.clone(), json!({"id": number}))});
        let plan =
            json!({"subscription_code": format!("SUB_{who}"), "customer": code, "updatedAt": at});
        apply(
            &app,
            "paystack",
            [
                json!({"event": "charge.success", "data": charge}),
                json!({"event": "subscription.create", "data": plan}),
                json!({"event": "refund.processed", "data": {"transaction_reference": who}}),
            ],
        )
        .await;
        let invoice = json!({"id": format!("inv:{who}"), "updated_at": at, "primary_recipient": {"customer_id": who}});
        let data = json!({"type": "invoice", "id": invoice["id"], "object": {"invoice": invoice}});
        store("square", &format!("inv:{who}"), json!({"data": data})).await;
        for key in ["recurring.shopperReference", "tokenization.shopperReference"] {
            let item = json!({"eventCode": "AUTHORISATION", "success": "true", "pspReference": format!("{who}{key}"), "additionalData": {key: who}});
            store("adyen", &format!("{who}{key}"), item).await;
        }
    }
    app.drain().await;
    app.sql("SELECT erase('paystack', '1'), erase('square', 'leaving'), erase('adyen', 'leaving')")
        .await;
    let kept = |who| {
        format!(
            "SELECT (SELECT count(*) FROM events WHERE payload::text LIKE '%{who}%'), count(*) FROM objects WHERE data::text LIKE '%{who}%'"
        )
    };
    app.check(&kept("leaving"), "0|0").await;
    app.check(&kept("staying"), "6|3").await;
}

#[tokio::test]
async fn events_that_an_earlier_release_finished_are_linked_and_erased() {
    let app = shared_numbers().await;
    let unlink = "UPDATE events SET object_kind = NULL, customer_id = NULL";
    app.sql(&format!("{unlink}; SELECT erase('lemonsqueezy', '901')")).await;
    let _upgraded = app.replica(&[]).await;
    app.until("SELECT count(*) FROM events WHERE object_kind IS NULL", "0").await;
    app.check(KEPT_EVENTS, "order_created|5\norder_created|901\nsubscription_created|12").await;
}

#[tokio::test]
async fn erasure_spares_the_dead_event_of_somebody_who_only_mentions_the_erased() {
    let app = App::start("").await;
    let mention = json!({"customer": "cus_2", "metadata": {"friend": "cus_1"}, "amount": "ten", "amount_captured": "ten"});
    app.apply(&[&signup(1), &event("e2", "charge.succeeded", 0, charge(mention))]).await;
    for whose in ["cus_1", "cus_2"] {
        send(&app.server, format!(r#"{{"customer": "{whose}", "cut off"#).into()).await;
    }
    app.drain().await;
    app.sql("SELECT erase('stripe', 'cus_1')").await;
    app.check("SELECT event_id, status FROM events WHERE payload IS NOT NULL", "e2|dead").await;
    app.check(
        "SELECT count(*), bool_and(encode(bytes, 'escape') LIKE '%cus_2%') FROM bodies",
        "1|t",
    )
    .await;
}

const TRACES: &str = "SELECT (SELECT count(*) FROM events WHERE payload::text LIKE '%order-17%')
    + (SELECT count(*) FROM stored_messages WHERE head::text LIKE '%order-17%')
    + (SELECT count(*) FROM stored_objects o WHERE o::text LIKE '%order-17%')";

fn new_order() -> Value {
    let checkout = json!({"object": "checkout.session", "id": "cs_1", "customer": "cus_1", "status": "complete", "payment_status": "paid", "client_reference_id": "order-17"});
    event("order", "checkout.session.completed", 9, checkout)
}

#[tokio::test]
async fn an_erased_customers_new_order_is_delivered_whole_and_scrubbed_afterwards() {
    let receiver = Receiver::start(Reply::With(500, &[])).await;
    let app =
        App::start(&receiver.settings("shop", "on = 'became.checkout.paid', retry_base = '1h'"))
            .await;
    app.witness("became.checkout.paid").await;
    app.apply(&[&signup(1)]).await;
    app.sql("SELECT erase('stripe', 'cus_1')").await;
    app.apply(&[&new_order()]).await;
    app.check("SELECT message #>> '{object,reference}' FROM seen", "order-17").await;
    app.check("SELECT reference IS NULL FROM checkouts", "t").await;

    app.until(
        "SELECT count(last_error), (SELECT count(*) FROM erasure_checks) FROM deliveries",
        "1|0",
    )
    .await;
    receiver.reply(Reply::With(200, &[]));
    app.sql("UPDATE jobs SET next_attempt_at = now()").await;
    let sent: Value = serde_json::from_str(&receiver.await_count(2).await[1].body).unwrap();
    assert_eq!(sent["object"]["reference"], "order-17");
    app.until(TRACES, "0").await;
}

#[tokio::test]
async fn an_erased_customers_dead_order_can_be_replayed_until_they_are_erased_again() {
    for (action, shipped) in [("replay(id)", "order-17"), ("erase('stripe', 'cus_1')", "")] {
        let app = App::start("").await;
        app.sql("CREATE TABLE public.stock (); SELECT erase('stripe', 'cus_1')").await;
        app.handler(Inside, "ship", "became.checkout.paid", "ASSERT EXISTS (TABLE public.stock)")
            .await;
        app.witness("became.checkout.paid").await;
        app.apply(&[&new_order()]).await;
        app.until("SELECT count(*) FROM erasure_checks", "0").await;
        app.check(TRACES, "1").await;
        app.sql(&format!(
            "INSERT INTO public.stock DEFAULT VALUES; SELECT {action} FROM dead_letters"
        ))
        .await;
        app.until(TRACES, "0").await;
        app.check("SELECT message #>> '{object,reference}' FROM seen", shipped).await;
    }
}

#[tokio::test]
async fn erasure_follows_a_checkout_to_a_guests_payment_and_its_review() {
    let app = App::start("").await;
    let checkout = json!({"object": "checkout.session", "id": "cs_1", "customer": "cus_1", "payment_intent": "pi_1"});
    app.apply(&[
        &event("e1", "checkout.session.completed", 0, checkout),
        &event(
            "e2",
            "charge.succeeded",
            0,
            charge(json!({"customer": null, "payment_intent": "pi_1"})),
        ),
        &event(
            "e3",
            "review.opened",
            0,
            json!({"object": "review", "id": "prv_1", "charge": "ch_1"}),
        ),
    ])
    .await;
    app.check("SELECT erase('stripe', 'cus_1')", "3").await;
    app.check(KEPT_EVENTS, "").await;
}

#[tokio::test]
async fn an_object_that_changed_customer_leaves_each_their_own_events() {
    for (erased, kept) in [("cus_1", "e2|f"), ("cus_2", "e1|t")] {
        let app = App::start("").await;
        let intent =
            |customer| json!({"object": "payment_intent", "id": "pi_1", "customer": customer});
        app.apply(&[
            &event("e1", "payment_intent.created", 0, intent("cus_1")),
            &event("e2", "payment_intent.succeeded", 5, intent("cus_2")),
        ])
        .await;
        app.sql(&format!("SELECT erase('stripe', '{erased}')")).await;
        app.until("SELECT count(*) FROM erasure_checks", "0").await;
        app.check(
            "SELECT event_id, data IS NULL FROM events, objects WHERE payload IS NOT NULL",
            kept,
        )
        .await;
    }
}

/// Stores events as if their webhooks had been verified. Each is a type, an object's id and a payload.
async fn applied(provider: &str, more: &str, events: &[(&str, &str, Value)]) -> App {
    let app = App::start(&format!(
        "sources.p = {{ provider = '{provider}', secrets = ['whsec_AAAA'] {more} }}"
    ))
    .await;
    for (n, (event_type, id, payload)) in events.iter().enumerate() {
        app.sql(&format!("INSERT INTO events (source, event_id, type, object_id, payload) VALUES ('p', '{n}', '{event_type}', '{id}', '{payload}')")).await;
    }
    app.drain().await;
    app
}

async fn kept_after_erasing(app: &App, id: &str, expected: &str) {
    app.sql(&format!("SELECT erase('p', '{id}')")).await;
    app.until("SELECT count(*) FROM erasure_checks", "0").await;
    app.check(KEPT_EVENTS, expected).await;
}

#[tokio::test]
async fn an_unknown_senders_types_tell_its_numbers_apart() {
    let one = |name, id, data| (name, id, json!({"type": name, "data": data}));
    let events = [
        one("customer.created", "901", json!({"id": 901})),
        one("order.created", "901", json!({"id": 901, "customer": {"id": 906}})),
        one("order.created", "12", json!({"id": 12, "customer": {"id": 901}})),
    ];
    kept_after_erasing(
        &applied("standard_webhooks", "", &events).await,
        "901",
        "order.created|901",
    )
    .await;
}

#[tokio::test]
async fn a_razorpay_customer_owns_the_payments_in_their_events_but_not_a_shared_qr_code() {
    let one = |name: &'static str, id, entities: Value| {
        let wrapped = entities
            .as_object()
            .unwrap()
            .iter()
            .map(|(kind, entity)| (kind.clone(), json!({"entity": entity})));
        (
            name,
            id,
            json!({"event": name, "created_at": EPOCH, "payload": Value::from_iter(wrapped)}),
        )
    };
    let credited = |payment| {
        one("qr_code.credited", "qr_1", json!({"qr_code": {"id": "qr_1"}, "payment": payment}))
    };
    let events = [
        one(
            "subscription.charged",
            "sub_1",
            json!({"subscription": {"id": "sub_1", "customer_id": "cust_1"}, "payment": {"id": "pay_1"}}),
        ),
        one("payment.captured", "pay_1", json!({"payment": {"id": "pay_1"}})),
        credited(json!({"id": "pay_2", "customer_id": "cust_1"})),
        credited(json!({"id": "pay_3"})),
    ];
    let app = applied("razorpay", "", &events).await;
    kept_after_erasing(&app, "cust_1", "qr_code.credited|qr_1").await;
    let later = credited(json!({"id": "pay_4", "customer_id": "cust_1"})).2;
    app.sql(&format!("INSERT INTO events (source, event_id, type, object_id, payload) VALUES ('p', 'later', 'qr_code.credited', 'qr_1', '{later}')")).await;
    app.drain().await;
    kept_after_erasing(&app, "cust_1", "qr_code.credited|qr_1").await;
    app.check("SELECT id FROM objects WHERE kind = 'payment' AND data IS NOT NULL", "pay_3").await;
}

#[tokio::test]
async fn square_leads_from_an_invoice_to_its_payment_and_dispute() {
    let one = |kind: &'static str, id, object: Value| {
        (
            kind,
            id,
            json!({"created_at": "2026-01-01T00:00:00Z", "data": {"type": kind, "object": {kind: object}}}),
        )
    };
    let events = [
        one(
            "invoice",
            "I1",
            json!({"id": "I1", "status": "REFUNDED", "order_id": "O1", "primary_recipient": {"customer_id": "C1"}}),
        ),
        one("payment", "P1", json!({"id": "P1", "order_id": "O1"})),
        one("payment", "P2", json!({"id": "P2", "order_id": "O1", "customer_id": "C2"})),
        one(
            "dispute",
            "D1",
            json!({"dispute_id": "D1", "state": "WON", "disputed_payment": {"payment_id": "P1"}}),
        ),
    ];
    let app = applied("square", ", url = 'https://example.com'", &events).await;
    app.check("SELECT status, payment_id FROM disputes", "WON|P1").await;
    kept_after_erasing(&app, "C1", "payment|P2").await;
}
