//! The console's page about one person.

use crate::support::*;

async fn about(app: &App, who: &str) -> String {
    let query = url::form_urlencoded::Serializer::new(String::new()).append_pair("q", who).finish();
    app.page_text(&format!("/objects?{query}")).await
}

async fn with_plan() -> App {
    let app = App::start("").await;
    app.sql("SELECT define_plan('pro', '{prod_1}', '{export}'), set_policy(test_mode => true)")
        .await;
    app
}

fn subscribed(user: &str, second: i64, status: &str) -> Value {
    let subscription = with(subscription("sub_1", status), json!({"metadata": {"user_id": user}}));
    event(&format!("e{second}"), "customer.subscription.updated", second, subscription)
}

#[tokio::test]
async fn a_user_id_says_what_they_may_use_until_when_and_why_not() {
    let app = with_plan().await;
    app.handler(Inside, "broken", "customer.subscription.*", "RAISE 'mailer down'").await;
    app.apply(&[&subscribed("42", 0, "active")]).await;
    for who in ["42", "cus_1"] {
        let text = about(&app, who).await;
        assert!(text.contains(" dead broken") && text.contains("mailer down"), "{text}");
    }
    app.sql("SELECT remove_handler('broken'), replay(id) FROM dead_letters").await;
    app.drain().await;
    let text = about(&app, "\u{200b}42 ").await;
    assert!(text.contains("yes pro : export 42") && !text.contains("mailer down Until"), "{text}");

    app.sql("SELECT set_policy(test_mode => false), give_plan('7', 'pro', '2100-01-01Z')").await;
    assert_has(&about(&app, "42").await, "no pro : export 42 It is test data");
    assert_has(&about(&app, "7").await, "yes pro : export 7 Until 2100-01-01 00:00:00 UTC.");
    app.apply(&[&subscribed("42", 1, "past_due")]).await;
    assert_has(
        &about(&app, "42").await,
        "Its payment is failing. Access ended at 2026-01-08 00:00:01 UTC.",
    );
    assert_has(&about(&app, "43").await, "No customer or order has that");
}

#[tokio::test]
async fn any_email_finds_its_buyer_and_namesakes_can_be_told_apart() {
    let app = with_plan().await;
    let customer = |id: &str, name: &str| json!({"object": "customer", "id": id, "name": name, "email": "twin@example.com"});
    let guest = json!({"customer_details": {"email": "ÉLODIE@Example.fr"}, "payment_intent": "pi_1", "metadata": {"product_id": "prod_1"}});
    let payment = charge(
        json!({"customer": null, "payment_intent": "pi_1", "receipt_email": "receipt@example.com", "amount": 7500, "amount_captured": 7500}),
    );
    let invoice = json!({"object": "invoice", "id": "in_1", "customer": "cus_3", "customer_email": "invoice@example.com"});
    app.store([
        event("e1", "checkout.session.completed", 0, with(paid_checkout("cs_1", "order-1"), guest)),
        event("e2", "charge.succeeded", 0, payment),
        event("e3", "invoice.created", 0, invoice),
        event("e4", "customer.created", 0, customer("cus_1", "Old")),
        event("e5", "customer.deleted", 1, customer("cus_1", "Old")),
        event("e6", "customer.created", 2, customer("cus_2", "New")),
    ])
    .await;
    app.drain().await;
    for who in ["élodie@example.FR", "receipt@example.com", "order-1"] {
        let text = about(&app, who).await;
        assert!(
            text.contains("Nothing says which user") && text.contains("75.00 USD"),
            "{who}: {text}"
        );
    }
    assert_has(&about(&app, "àlodie@example.fr").await, "No customer or order has that");
    assert_has(&about(&app, "invoice@example.com").await, "customer cus_3");
    let twins = about(&app, "twin@example.com").await;
    assert!(
        twins.contains("cus_1 deleted test Old") && twins.contains("cus_2 test New"),
        "{twins}"
    );
    app.sql("SELECT erase('stripe', 'cs_1')").await;
    assert_has(&about(&app, "élodie@example.fr").await, "No customer or order has that");
}

#[tokio::test]
async fn a_long_history_is_paged_and_its_totals_are_whole_or_say_that_they_are_not() {
    let app = with_plan().await;
    let payment = |number: i64, currency: &str| {
        let changes = json!({"id": format!("ch_{number}"), "currency": currency, "created": EPOCH + number, "invoice": format!("in_{number}")});
        event(&format!("paid{number}"), "charge.succeeded", number, charge(changes))
    };
    let invoice = event(
        "i",
        "invoice.paid",
        1,
        json!({"object": "invoice", "id": "in_1", "customer": "cus_1", "status": "paid"}),
    );
    let first = [
        subscribed("42", 0, "active"),
        invoice,
        payment(1, "usd"),
        payment(2, "jpy"),
        refund(1, 100),
    ];
    app.store(first.into_iter().chain((3..233).map(|number| payment(number, "eur")))).await;
    app.drain().await;
    let mut failed = with(
        refund(1, 100),
        json!({"id": "failed", "type": "refund.failed", "created": EPOCH + 900}),
    );
    failed["data"]["object"]["status"] = json!("failed");
    app.apply(&[&failed, &refund(2, 250)]).await;
    let text = about(&app, "42").await;
    for part in [
        "2,300.00 EUR",
        "1,000 JPY",
        "10.00 USD 2.50 USD 0.00 USD",
        "As of subscription sub_1",
        "refund that failed or was corrected test 1.00 USD",
        "Rows 1 to 50, and there are more",
    ] {
        assert_has(&text, part);
    }
    assert!(!text.contains("may be missing"));
    assert_has(&app.page_text("/objects?q=42&ledger=200").await, "Rows 201 to 235.");
    assert_has(&app.page_text("/object?source=stripe&id=in_1").await, "10.00 USD 2.50 USD");

    app.handler(Inside, "broken", "refund.*", "RAISE 'no'").await;
    app.apply(&[&refund(3, 700)]).await;
    assert_has(&about(&app, "42").await, "a payment or a refund may be missing");
}

#[tokio::test]
async fn what_belongs_to_somebody_else_is_not_shown_as_theirs() {
    let app = with_plan().await;
    let customer = |id: &str, email: &str| json!({"object": "customer", "id": id, "email": email, "metadata": {"gift_email": "bob@example.com"}});
    app.apply(&[
        &subscribed("42", 0, "active"),
        &event("c1", "customer.created", 0, customer("cus_1", "alice@example.com")),
    ])
    .await;
    assert_has(&about(&app, "bob@example.com").await, "These only mention it");
    app.apply(&[&event("c2", "customer.created", 0, customer("cus_2", "bob@example.com"))]).await;
    assert_has(&about(&app, "bob@example.com").await, "Nothing. They have no subscription");

    app.sql("SELECT link_user('43', 'stripe', 'cus_1'), define_plan('beta', '{prod_beta}'), give_plan('43', 'beta')").await;
    let text = about(&app, "42").await;
    assert!(
        text.contains("no pro : export 43 It belongs to that user") && !text.contains("beta"),
        "{text}"
    );

    app.handler(Inside, "broken", "invoice.*", "RAISE 'no'").await;
    app.apply(&[&event(
        "i",
        "invoice.created",
        0,
        json!({"object": "invoice", "id": "in_9", "customer": "cus_9", "number": "42"}),
    )])
    .await;
    assert_has(&about(&app, "42").await, "invoice.created (it has these words in it");
}

#[tokio::test]
async fn a_dead_message_about_access_shows_with_its_event_and_its_user() {
    let app = with_plan().await;
    app.handler(Inside, "broken", "tallyhook.access.*", "RAISE 'mailer down'").await;
    app.apply(&[&subscribed("42", 0, "active")]).await;
    app.sql("SELECT give_plan('7', 'pro')").await;
    app.until("SELECT count(*) FROM dead_letters", "2").await;
    app.sql("SELECT take_plan('7', 'pro')").await;
    app.until("SELECT count(*) FROM dead_letters", "3").await;
    assert_has(&about(&app, "7").await, "tallyhook.access.revoked dead broken");
    let group = app.sql("SELECT DISTINCT md5(last_error) FROM dead_letters").await;
    assert_has(
        &app.page_text(&format!("/dead-letters?error={group}")).await,
        "tallyhook.access.revoked 7 pro The message {",
    );
    assert_has(&app.page_text("/events").await, "processed message dead");
    assert_has(&app.page_text("/events/1").await, "mailer down");
    assert_has(
        &app.page_text("/dead-letters/review?action=resolve&all=1&source=(none)").await,
        "Resolve 2 dead letters?",
    );
}

#[tokio::test]
async fn every_way_to_a_person_gives_the_answer_of_can() {
    let app = with_plan().await;
    let customer = |second, email: &str| {
        let object = json!({"object": "customer", "id": "cus_2", "email": email, "metadata": {"user_id": "42"}});
        event(&format!("c{second}"), "customer.updated", second, object)
    };
    let invoice = json!({"object": "invoice", "id": "in_1", "customer": "cus_1", "status": "paid"});
    let paid = event("p", "charge.succeeded", 0, charge(json!({"payment_intent": "pi_1"})));
    app.apply(&[
        &subscribed("42", 0, "active"),
        &event("i", "invoice.paid", 0, invoice),
        &paid,
        &refund(1, 100),
    ])
    .await;
    app.apply(&[&customer(0, "old@example.com"), &customer(1, "new@example.com")]).await;
    for who in [
        "42",
        "Ada <new@example.com>",
        "mailto:new@example.com?subject=Hi",
        "OLD@example.com",
        "in_1",
        "ch_1",
        "pi_1",
        "re_1",
        "cus_2",
    ] {
        let text = about(&app, who).await;
        assert!(
            text.contains("yes pro : export 42") && text.contains("10.00 USD 1.00 USD"),
            "{who}: {text}"
        );
    }
    for id in ["in_1", "ch_1", "pi_1", "re_1"] {
        assert_has(
            &app.page_text(&format!("/object?source=stripe&id={id}")).await,
            "yes pro : export 42",
        );
    }
    for who in ["new@example.com", "42"] {
        assert_has(&app.page_text(&format!("/events?q={who}")).await, "customer.updated");
    }

    app.sql("SELECT define_plan('pro', '{prod_other}'), erase('stripe', 'cus_2')").await;
    app.check("SELECT can('42', 'pro')", "f").await;
    let text = about(&app, "42").await;
    assert!(
        text.contains("no prod_1 , which is in no plan")
            && text.contains("unlocks no plan")
            && !text.contains("yes"),
        "{text}"
    );
    assert_has(&about(&app, "old@example.com").await, "No customer or order has that");
}

#[tokio::test]
async fn a_person_has_the_default_plan_their_teams_seats_their_limits_and_their_credits() {
    let app = with_plan().await;
    app.apply(&[&subscribed("acme", 0, "active")]).await;
    app.sql(
        r#"SELECT define_plan('free', '{}', limits => '{"projects": 3}'), set_policy(default_plan => 'free'),
            define_plan('pro', '{prod_1}', limits => '{"projects": 5000}', per_seat => true),
            add_member('acme', 'ada'), add_member('acme', 'bob'), give_credits('bob', 'tokens', 1500)"#,
    )
    .await;
    let (ada, bob) = (about(&app, "ada").await, about(&app, "bob").await);
    for part in [
        "yes pro ada in the team acme",
        "yes free ada Every user has",
        "projects: 5,000",
        "Teams acme",
    ] {
        assert_has(&ada, part);
    }
    for part in
        ["no pro bob in the team acme Their team has no seat", "projects: 3", "tokens: 1,500"]
    {
        assert_has(&bob, part);
    }
}

#[tokio::test]
async fn an_order_number_finds_its_order_and_a_checkout_says_that_its_subscription_is_missing() {
    let app = with_plan().await;
    app.sql("SELECT set_policy(order_keys => '{metadata.order}')").await;
    let subscribing =
        json!({"mode": "subscription", "subscription": "sub_9", "metadata": {"user_id": "7"}});
    app.apply(&[
        &event(
            "e1",
            "charge.succeeded",
            0,
            charge(json!({"customer": null, "metadata": {"order": "A-1001"}})),
        ),
        &event(
            "e2",
            "checkout.session.completed",
            0,
            with(paid_checkout("cs_9", "7"), subscribing),
        ),
    ])
    .await;
    assert_has(&about(&app, "A-1001").await, "A-1001 test paid 10.00 USD");
    assert_has(&about(&app, "cs_9").await, "its subscription has not arrived");
}

#[tokio::test]
async fn what_was_kept_is_unknown_until_the_balance_shows_all_of_it() {
    let (app, api) = App::with_balance("").await;
    app.apply(&[&event("e1", "charge.succeeded", 0, charge(json!({})))]).await;
    assert_has(&about(&app, "cus_1").await, "Kept stripe test unknown unknown unknown");
    put_transactions(&api, [transaction("txn_1", "ch_1", "charge", 1000, 59)]);
    app.reconcile().await;
    assert_has(&about(&app, "cus_1").await, "Kept stripe test 0.59 USD unknown 9.41 USD");
    app.apply(&[&refund(1, 100)]).await;
    assert_has(&about(&app, "cus_1").await, "Kept stripe test unknown unknown unknown");
}
