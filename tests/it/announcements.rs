//! The `tallyhook.*` messages.

use crate::support::*;

const ACCESS: &str = "plan,quantity,state";

async fn witnessed(settings: &str) -> App {
    let app = shop(settings).await;
    app.witness(ACCESS_AND_PURCHASES).await;
    app
}

#[tokio::test]
async fn two_subscriptions_to_one_plan_give_one_granted_and_one_revoked() {
    let app = witnessed("").await;
    let second = json!({"id": "sub_2", "customer": "cus_2"});
    let steps = [
        (adas(0, "incomplete", json!({})), ""),
        (adas(1, "active", json!({})), "access.granted|ada|pro 1 active"),
        (adas(2, "active", json!({"description": "no news"})), ""),
        (adas(3, "trialing", second.clone()), "access.changed|ada|pro 2 active"),
        (adas(4, "canceled", json!({})), "access.changed|ada|pro 1 trial"),
        (adas(5, "canceled", second), "access.revoked|ada|pro 0 ended"),
    ];
    for (event, expected) in steps {
        app.apply(&[&event]).await;
        assert_eq!(app.news(ACCESS).await, expected, "{}", event["id"]);
    }
    let first =
        parse(&app.sql("SELECT message - 'id' FROM messages WHERE type LIKE '%granted'").await);
    let expected = json!({
        "type": "tallyhook.access.granted", "source": "stripe", "account": null, "livemode": false,
        "event_id": "evt_sub_1_1_active", "origin": "webhook", "occurred_at": "2026-01-01T00:00:01Z", "stale": false,
        "previous_status": null, "first_time": true, "preexisting": false, "user_id": "ada", "payload": null,
        "object": {"kind": "access", "plan": "pro", "quantity": 1, "state": "active", "until": null},
    });
    assert_eq!(first, expected);
}

#[tokio::test]
async fn links_gifts_and_the_clock_are_announced() {
    let app = witnessed("").await;
    app.apply(&[&adas(0, "active", json!({})), &adas_order(json!({"customer": "cus_1"}))]).await;
    app.news(ACCESS).await;
    app.sql("SELECT link_user('bob', 'stripe', 'cus_1')").await;
    assert_eq!(
        app.news("plan").await,
        "purchase.changed|bob|-\naccess.revoked|ada|lifetime\naccess.revoked|ada|pro\naccess.granted|bob|lifetime\naccess.granted|bob|pro"
    );
    app.sql("SELECT give_plan('cy', 'pro', now() + '3 seconds')").await;
    app.apply(&[&adas(1, "active", json!({"cancel_at": now() + 3}))]).await;
    app.until("SELECT count(*) FROM seen WHERE message ->> 'origin' = 'clock'", "2").await;
    let mut news = Vec::from_iter(app.news(ACCESS).await.lines().map(String::from));
    news.sort();
    let expected = [
        "changed|bob|pro 1 leaving",
        "granted|cy|pro 1 given",
        "revoked|bob|pro 0 ended",
        "revoked|cy|pro 0 ended",
    ];
    assert_eq!(news, expected.map(|line| format!("access.{line}")));
}

#[tokio::test]
async fn plans_policy_rebuilds_and_a_new_consumer_send_nothing_but_later_changes_are_sent() {
    let app = App::start("").await;
    app.handler(Inside, "star", "*", "ASSERT message ->> 'type' NOT LIKE 'tallyhook.%'").await;
    app.apply(&[&adas(0, "active", json!({})), &adas_order(json!({}))]).await;
    app.check("SELECT count(*) FROM notices", "0").await;
    app.witness(ACCESS_AND_PURCHASES).await;
    app.sql(PLANS).await;
    app.sql("SELECT define_plan('gone', '{prod_1}'); SELECT remove_plan('gone')").await;
    app.run(&["rebuild"]).await.success();
    app.apply(&[&adas(1, "active", json!({}))]).await;
    assert_eq!(app.news(ACCESS).await, "");

    app.apply(&[&order_refund(1, 1000)]).await;
    assert_eq!(app.news("status").await, "purchase.changed|ada|refunded\naccess.revoked|ada|-");
    app.apply(&[&adas(2, "canceled", json!({}))]).await;
    assert_eq!(app.news(ACCESS).await, "access.revoked|ada|pro 0 ended");
    app.check("SELECT count(*) FROM dead_letters", "0").await;
}

#[tokio::test]
async fn a_change_of_plan_does_not_swallow_news_that_was_waiting() {
    let app = witnessed("").await;
    app.sql("SELECT give_plan('ada', 'pro'); SELECT define_plan('other', '{prod_2}')").await;
    assert_eq!(app.news(ACCESS).await, "access.granted|ada|pro 1 given");
}

#[tokio::test]
async fn an_import_sends_nothing() {
    let since = "sources.stripe.since = '2026-06-01T00:00:00Z'\n";
    let mut app = witnessed(since).await;
    let api = FakeApi::start(Processor::STRIPE).unwrap();
    put(&api, "", "subscriptions", adas(0, "active", json!({}))["data"]["object"].clone());
    put(
        &api,
        "",
        "checkout/sessions",
        adas_order(json!({"metadata": {}}))["data"]["object"].clone(),
    );
    put_lines(&api, "cs_1", &[("prod_life", 1, 1000)]);
    app.restart(&(api_settings("stripe", &api) + since)).await;
    app.run(&["backfill"]).await.success();
    app.until("SELECT count(plan) FROM access('ada')", "2").await;
    assert_eq!(app.news(ACCESS).await, "");
}

#[tokio::test]
async fn ordinary_messages_carry_the_user() {
    let app = shop("").await;
    app.witness("changed.*").await;
    let own_key = charge(json!({"id": "ch_2", "metadata": {"user_id": "bob"}}));
    app.apply(&[
        &adas(0, "active", json!({})),
        &adas_order(json!({})),
        &order_charge(),
        &refund(1, 5),
        &signup(9),
    ])
    .await;
    app.apply(&[&event("evt_ch_2", "charge.succeeded", 0, own_key)]).await;
    app.check(
        "SELECT string_agg(concat(message ->> 'user_id', '/', message #>> '{object,user_id}'), ' ' ORDER BY n) FROM seen",
        "ada/ada ada/ada ada/ada ada/ada / bob/bob",
    )
    .await;
}

const FAILS_FOR_ADA: &str = "IF message ->> 'user_id' = 'ada' AND message ->> 'type' LIKE '%granted' AND EXISTS (SELECT FROM broken) THEN
    RAISE 'not now'; END IF; INSERT INTO seen (message) VALUES (message)";

#[tokio::test]
async fn a_failing_message_holds_back_only_its_own_users_later_ones() {
    let app = shop("worker.max_attempts = 1000").await;
    app.sql("CREATE TABLE broken AS SELECT 1").await;
    app.handler(Inside, "witness", ACCESS_AND_PURCHASES, FAILS_FOR_ADA).await;
    app.sql("SELECT give_plan('ada', 'pro')").await;
    app.until("SELECT attempts > 0 FROM waiting_messages", "t").await;
    app.sql("SELECT take_plan('ada', 'pro'), give_plan('bob', 'pro')").await;
    app.until("SELECT message ->> 'user_id' FROM seen", "bob").await;
    app.sql("DELETE FROM broken").await;
    assert_eq!(
        app.news("plan").await,
        "access.granted|ada|pro\naccess.revoked|ada|pro\naccess.granted|bob|pro"
    );
}

#[tokio::test]
async fn a_dead_message_is_not_replayed_over_later_news() {
    let app = shop("worker.max_attempts = 1\nretention.payloads = '200ms'").await;
    app.sql("CREATE TABLE broken AS SELECT 1").await;
    app.handler(Inside, "witness", ACCESS_AND_PURCHASES, FAILS_FOR_ADA).await;
    app.sql("SELECT give_plan('ada', 'pro'), give_plan('ada', 'lifetime')").await;
    app.until("SELECT count(*) FROM dead_letters", "2").await;
    app.sql("DELETE FROM broken; SELECT take_plan('ada', 'pro')").await;
    assert_eq!(app.news("plan").await, "access.revoked|ada|pro");
    app.until("SELECT count(*) FROM messages", "2").await;
    let id = app.sql("SELECT id FROM dead_letters WHERE overtaken").await;
    assert_has(&app.run(&["dead-letters", "show", &id]).await.success(), r#""user_id": "ada""#);
    let hash = app.sql("SELECT DISTINCT md5(last_error) FROM dead_letters").await;
    assert_has(
        &app.admin(&format!("/dead-letters?error={hash}")).await.1,
        "tallyhook.access.granted",
    );
    app.sql("SELECT replay(id) FROM dead_letters").await;
    assert_eq!(app.news("plan").await, "access.granted|ada|lifetime");
    app.sql("SELECT replay(id, even_if_overtaken => true) FROM dead_letters").await;
    app.until("SELECT message -> 'stale' FROM seen", "true").await;
}

#[tokio::test]
async fn a_destination_gets_a_users_messages_in_order_and_retention_drops_them() {
    let receiver = Receiver::start(Reply::With(500, &[])).await;
    let settings = "retention.payloads = '1s'\n";
    let app =
        shop(&(String::from(settings) + &receiver.settings("crm", "on = ['tallyhook.access.*'], max_attempts = 1000, retry_base = '20ms', retry_max = '50ms'")))
            .await;
    app.until("SELECT announcing FROM stored_policy", "t").await;
    for (count, call) in ["give_plan", "take_plan", "give_plan"].iter().enumerate() {
        app.sql(&format!("SELECT {call}('ada', 'pro')")).await;
        app.until("SELECT count(*) FROM deliveries", &(count + 1).to_string()).await;
    }
    receiver.reply(Reply::OK);
    app.until("SELECT count(*) FROM messages", "0").await;
    let mut types =
        Vec::from_iter(receiver.received().iter().map(|one| parse(&one.body)["type"].to_string()));
    types.dedup();
    assert_eq!(
        types.join(" ").replace("tallyhook.access.", ""),
        r#""granted" "revoked" "granted""#
    );
}

#[tokio::test]
async fn one_user_with_many_orders_hears_of_each_once_across_replicas() {
    let app = witnessed("").await;
    let _other = app.replica(&[]).await;
    let order = |number| {
        adas_order(json!({"id": format!("cs_{number}"), "payment_intent": format!("pi_{number}")}))
    };
    app.store((0..1500).map(order)).await;
    app.settle().await;
    app.check(
        "SELECT count(*), count(DISTINCT message #>> '{object,id}') FROM seen WHERE message ->> 'type' LIKE '%.paid'",
        "1500|1500",
    )
    .await;
    app.check("SELECT message #>> '{object,quantity}' FROM seen WHERE message ->> 'type' LIKE '%.access.%' ORDER BY n DESC LIMIT 1", "1500").await;
}

#[tokio::test]
async fn a_purchase_that_was_announced_from_the_metadata_is_corrected_by_the_real_lines() {
    let app = witnessed("").await;
    app.apply(&[&adas_order(json!({"invoice": "in_1"}))]).await;
    app.news("id").await;
    let line = |product: &str, quantity: i64| json!({"amount": 500, "quantity": quantity, "price": {"id": "price", "product": product}});
    let invoice = json!({
        "object": "invoice", "id": "in_1", "status": "paid", "lines": {"data": [line("prod_pack", 5), line("prod_addon", 1)]},
    });
    app.apply(&[&event("evt_in_1", "invoice.paid", 1, invoice)]).await;
    assert_eq!(
        app.news("product_id,quantity").await,
        "purchase.changed|ada|prod_addon 1\npurchase.paid|ada|prod_pack 5\naccess.revoked|ada|- 0"
    );
}

#[tokio::test]
async fn what_arrives_while_the_first_plan_is_being_defined_is_revoked_later() {
    let app = App::start("").await;
    app.handler(Inside, "witness", "nothing", RECORD).await;
    let adding = app
        .hold(
            "SELECT set_policy(test_mode => true), define_plan('pro', '{prod_1}'),
        add_handler('witness', 'tallyhook.access.*', 'witness')",
        )
        .await;
    app.apply(&[&adas(0, "active", json!({}))]).await;
    adding.commit().await.unwrap();
    app.until("SELECT must_recheck FROM stored_policy", "f").await;
    app.apply(&[&adas(1, "canceled", json!({}))]).await;
    assert_eq!(app.news("plan").await, "access.revoked|ada|pro");
}

#[tokio::test]
async fn a_redelivery_does_not_undo_later_news() {
    let receiver = Receiver::start(Reply::OK).await;
    let app = shop(&receiver.settings("crm", "on = ['tallyhook.access.*']")).await;
    app.until("SELECT announcing FROM stored_policy", "t").await;
    for (count, call) in [(1, "give_plan"), (2, "take_plan")] {
        app.sql(&format!("SELECT {call}('ada', 'pro')")).await;
        app.until("SELECT count(delivered_at) FROM deliveries", &count.to_string()).await;
    }
    app.sql("SELECT redeliver(id) FROM deliveries ORDER BY id").await;
    assert_has(&receiver.await_count(3).await[2].body, "access.revoked");
    app.check("SELECT count(*) FROM audit_log WHERE action = 'redeliver'", "1").await;
}
