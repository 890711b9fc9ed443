//! `rerun` and `catch_up`.

use crate::support::*;

fn types(messages: &[Value]) -> String {
    let mut types =
        Vec::from_iter(messages.iter().map(|message| message["type"].as_str().unwrap()));
    types.sort_unstable();
    types.join(" ")
}

#[tokio::test]
async fn a_rerun_repeats_what_a_recipient_wants_under_new_ids_and_in_order() {
    let receiver = Receiver::start(Reply::OK).await;
    let app = App::start(&receiver.settings("crm", "on = ['became.*', 'customer.created']")).await;
    app.witness("became.*").await;
    app.apply(&[
        &signup(1),
        &subscription_is("e1", 1, "trialing"),
        &subscription_is("e2", 2, "active"),
    ])
    .await;
    let first = receiver.await_count(3).await;
    app.check(
        "SELECT rerun('witness', '-infinity', dry_run => true), rerun('witness', now())",
        "2|0",
    )
    .await;
    app.sql("DELETE FROM seen").await;
    for _ in 0..2 {
        app.check("SELECT rerun('witness', now() - interval '1 hour')", "2").await;
    }
    let repeats = "SELECT string_agg(message #>> '{payload,id}', ' ' ORDER BY n), count(DISTINCT message ->> 'id'),
        count(DISTINCT message ->> 'rerun_of') FROM seen";
    app.until(repeats, "e1 e2 e1 e2|4|2").await;

    let said =
        app.run(&["rerun", "crm", "--since", "7d", "--pattern", "customer.*"]).await.success();
    assert_has(&said, "Messages queued: 1.");
    let again = receiver.await_count(4).await.remove(3);
    let original =
        first.iter().find(|one| parse(&one.body)["id"] == parse(&again.body)["rerun_of"]).unwrap();
    assert_ne!(original.headers["webhook-id"], again.headers["webhook-id"]);
    assert_eq!(parse(&original.body)["payload"], signup(1));
    app.check("SELECT actor LIKE '% via cli', details -> 'messages' FROM audit_log WHERE details ? 'destination'", "t|1").await;
    assert_has(&app.run(&["rerun", "crm", "--since", "soon"]).await.failure(), "use 7d");

    app.sql("SELECT add_queue('crm', '*', livemode => true)").await;
    assert_has(
        &app.try_sql("SELECT rerun('crm', '-infinity')").await.unwrap_err(),
        "several recipients",
    );
    app.check("SELECT rerun('queue:crm', '-infinity')", "0").await;
}

#[tokio::test]
async fn a_catch_up_describes_each_object_as_its_own_last_message_did() {
    let app = App::start(
        &(source("paddle")
            + "sources.paddle.livemode = false\nsources.paddle.since = '2025-01-01T00:00:00Z'"),
    )
    .await;
    app.witness("changed.*").await;
    for processor in [Processor::STRIPE, Processor::PADDLE] {
        let history = Generator { full_size: false, ..Generator::new(processor) }.play(0..20);
        send_all(&app.server, processor.name(), bodies(&history.events)).await;
    }
    app.drain().await;
    app.sql("SELECT add_queue('new', 'changed.*, became.invoice.paid')").await;
    let expected = app.sql("SELECT count(*) + count(*) FILTER (WHERE kind = 'invoice' AND status IN ('paid', 'completed')) FROM objects").await;
    app.check("SELECT catch_up('new', dry_run => true)", &expected).await;
    assert_eq!(
        parse(&app.run(&["catch-up", "new", "--json"]).await.success())["messages"].to_string(),
        expected
    );

    let last = "SELECT json_object_agg(concat(message #>> '{object,kind}', message #>> '{object,id}'), message -> 'object' ORDER BY n) FROM seen";
    let (last, messages) = (parse(&app.sql(last).await), app.consume("new").await);
    assert_eq!(messages.len().to_string(), expected);
    for message in messages {
        let fields =
            json!([message["origin"], message["first_time"], message["stale"], message["payload"]]);
        assert_eq!(fields, json!(["catch_up", true, false, null]));
        let object = message["object"].as_object().unwrap();
        let live = &last
            [format!("{}{}", object["kind"].as_str().unwrap(), object["id"].as_str().unwrap())];
        assert!(
            object.keys().eq(live.as_object().unwrap().keys())
                || object["kind"] == "invoice_payment",
            "{object:?} {live}"
        );
        for field in ["version", "status", "items", "metadata", "amount"] {
            assert_eq!(object.get(field), live.get(field));
        }
    }
    app.check("SELECT count(*) FROM audit_log WHERE action = 'catch_up'", "1").await;
}

#[tokio::test]
async fn a_catch_up_sends_access_and_purchases_to_one_recipient_alone() {
    let receiver = Receiver::start(Reply::OK).await;
    let app = App::start(&receiver.settings("crm", "on = ['tallyhook.access.*']")).await;
    app.apply(&[&adas(0, "active", json!({})), &adas_order(json!({}))]).await;
    app.settle().await;
    app.sql(PLANS).await;
    app.witness(ACCESS_AND_PURCHASES).await;
    app.sql("SELECT add_queue('all', '*, tallyhook.*'), add_queue('live', '*, tallyhook.*', livemode => true)").await;
    app.check(
        "SELECT catch_up('witness'), catch_up('crm'), catch_up('live'), catch_up('all', '*.paid')",
        "3|2|0|2",
    )
    .await;
    app.settle().await;
    let told = "SELECT message ->> 'type', message ->> 'user_id', message -> 'object' ->> 'plan' FROM seen ORDER BY 1, 3";
    app.check(told, "tallyhook.access.granted|ada|lifetime\ntallyhook.access.granted|ada|pro\ntallyhook.purchase.paid|ada|NULL").await;
    assert_eq!(types(&app.consume("all").await), "became.checkout.paid tallyhook.purchase.paid");
    assert_eq!(parse(&receiver.await_count(2).await[0].body)["origin"], "catch_up");
    app.check("SELECT rerun('crm', '-infinity', dry_run => true)", "0").await;
}

#[tokio::test]
async fn a_catch_up_that_an_event_has_passed_is_stale_and_erasure_reaches_it() {
    let app = App::start("").await;
    let mut personal = signup(1);
    personal["data"]["object"]["email"] = json!("ada@example.com");
    app.apply(&[&personal, &subscription_is("e1", 1, "active")]).await;
    app.sql("SELECT add_queue('new', 'changed.*'), catch_up('new')").await;
    app.apply(&[&subscription_is("e2", 2, "canceled")]).await;
    app.sql("SELECT erase('stripe', 'cus_1')").await;
    let messages = app.consume("new").await;
    let told = Vec::from_iter(
        messages.iter().map(|message| json!([message["object"]["status"], message["stale"]])),
    );
    assert_eq!(json!(told), json!([[null, false], ["active", true], ["canceled", false]]));
    assert!(!json!(messages).to_string().contains("ada@"));
}

#[tokio::test]
async fn a_rerun_of_old_news_is_stale_and_overtakes_no_newer_dead_letter() {
    let app = shop("worker.max_attempts = 1").await;
    app.sql("SELECT add_queue('subs', E'became.*,\n tallyhook.access.*')").await;
    app.apply(&[&adas(1, "active", json!({}))]).await;
    app.settle().await;
    assert_eq!(
        types(&app.consume("subs").await),
        "became.subscription.active tallyhook.access.granted"
    );
    app.check("SELECT rerun('subs', '-infinity')", "2").await;
    assert!(app.consume("subs").await.iter().all(|message| message["stale"] == false));
    app.apply(&[&adas(2, "canceled", json!({}))]).await;
    app.settle().await;
    app.check("SELECT nack(receipt) FROM claim('subs')", "t\nt").await;
    app.check("SELECT rerun('subs', '-infinity', pattern => '*.active, *.granted')", "2").await;
    assert!(app.consume("subs").await.iter().all(|message| message["stale"] == true));
    app.check("SELECT overtaken FROM dead_letters", "f\nf").await;
}

#[tokio::test]
async fn erasure_reaches_what_was_noted_about_a_catch_ups_dead_letter() {
    let app = App::start("worker.max_attempts = 1").await;
    app.apply(&[&signup(1)]).await;
    app.sql("SELECT add_queue('new', 'changed.*'), catch_up('new'); SELECT nack(receipt, 'no ada@example.com') FROM claim('new');
        SELECT resolve(id, 'wrote to ada@example.com') FROM dead_letters").await;
    let mentions = "SELECT count(*) FROM audit_log a WHERE a::text LIKE '%ada@%'";
    app.check(mentions, "1").await;
    app.sql("SELECT erase('stripe', 'cus_1')").await;
    app.check(mentions, "0").await;
}
