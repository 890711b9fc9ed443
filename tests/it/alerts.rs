//! The view `alerts`, and all that shows it.

use crate::support::*;

const NAMES: &str = "SELECT string_agg(concat_ws(' ', name, source, recipient), ', ' ORDER BY name, source) FROM alerts HAVING count(*) > 0";

#[tokio::test]
async fn an_alert_is_raised_and_cleared_once_across_replicas_and_shows_everywhere() {
    let slack = Receiver::start(Reply::OK).await;
    let app =
        App::start(&format!("destinations.slack = {{ url = '{}', format = 'slack' }}", slack.url))
            .await;
    let _other = app.replica(&[]).await;
    app.witness("tallyhook.alert.*").await;
    app.run(&["status", "--check"]).await.success();
    app.apply(&[&json!("unreadable"), &json!("nor this")]).await;
    app.check(NAMES, "dead_letters stripe").await;
    let checked = app.run(&["status", "--check"]).await;
    assert_has(&checked.out, "Open dead letters: 2");
    assert_has(&checked.failure(), "alerts raised: 1");
    assert_eq!(
        parse(&app.run(&["status", "--json"]).await.success())["alerts"][0]["name"],
        "dead_letters"
    );
    assert_has(&app.admin("/").await.1, "Open dead letters: 2");
    assert_has(
        &app.admin("/metrics").await.1,
        r#"tallyhook_alert{name="dead_letters",source="stripe",recipient=""} 1"#,
    );

    slack.await_count(1).await;
    app.run(&["dead-letters", "resolve", "--all"]).await.success();
    app.run(&["status", "--check"]).await.success();
    let posted = slack.await_count(2).await;
    assert!(
        parse(&posted[0].body)["text"]
            .as_str()
            .unwrap()
            .starts_with("Alert: dead_letters (stripe). Open dead letters: ")
    );
    assert_eq!(parse(&posted[1].body)["text"], "Cleared: dead_letters (stripe)");
    let told = "SELECT string_agg(concat(message ->> 'type', ' ', message #>> '{object,name}'), ', ' ORDER BY n) FROM seen";
    app.until(told, "tallyhook.alert.raised dead_letters, tallyhook.alert.cleared dead_letters")
        .await;
    app.check("SELECT announcing FROM stored_policy", "f").await;
}

#[tokio::test]
async fn each_alert_waits_for_its_threshold_and_clears_with_its_cause() {
    let app = shop("").await;
    // The trouble before has been put right, and this one shows only once its threshold is lowered.
    let raised = async |name: &str, threshold: &str, expected: &str| {
        app.check(NAMES, "").await;
        app.sql(&format!("SELECT set_alert('{name}', {threshold})")).await;
        app.until(NAMES, expected).await;
    };
    let at_once = "duration => '0'";

    raised("silence", at_once, "silence stripe").await;
    app.sql("SELECT set_alert('silence', enabled => false)").await;

    app.sql("INSERT INTO events (source, event_id, type) VALUES ('unserved', 'e', 't')").await;
    raised("backlog", at_once, "backlog unserved").await;
    app.sql("DELETE FROM events; SELECT set_alert('backlog', duration => '1 hour')").await;

    let sender = Sender::to(app.server.public, "stripe").unwrap();
    sender.send(&*scheme("stripe", "whsec_rolled").unwrap(), "{}".into()).await;
    app.until("SELECT what FROM tallies", "wrong_signature").await;
    raised("rejections", "at_least => 1", "rejections stripe").await;
    app.sql("UPDATE tallies SET minute = minute - interval '12 minutes'").await;

    app.sql("SELECT add_queue('mail', 'customer.created')").await;
    app.apply(&[&signup(1)]).await;
    raised("recipient_behind", at_once, "recipient_behind queue:mail").await;
    app.consume("mail").await;

    let intent = |id: &str| {
        event(
            id,
            "payment_intent.succeeded",
            0,
            json!({"object": "payment_intent", "id": id, "status": "succeeded"}),
        )
    };
    app.apply(&[&intent("pi_0")]).await;
    raised("missing_events", at_once, "missing_events stripe").await;
    app.apply(&[&order_charge(), &intent("pi_1")]).await;

    app.apply(&[&subscription_is("e1", 0, "active")]).await;
    raised("unclaimed", at_once, "unclaimed stripe").await;
    app.sql("SELECT link_user('ada', 'stripe', 'cus_1')").await;
    app.settle().await;

    app.sql("SELECT set_alert('mixed_modes', at_least => 2)").await;
    app.apply(&[&with(subscription_is("e2", 0, "canceled"), json!({"livemode": true}))]).await;
    app.until("SELECT count FROM tallies WHERE what = 'live'", "1").await;
    raised("mixed_modes", "at_least => 1", "mixed_modes stripe").await;
    app.sql("UPDATE tallies SET minute = minute - interval '25 hours' WHERE what = 'live'").await;
    app.check(NAMES, "").await;
}

#[tokio::test]
async fn reconciliation_that_keeps_failing_is_an_alert_and_a_source_that_left_is_none() {
    let (app, api) = App::with_api("").await;
    api.twist(|_| Some(Twist::Refuse(401, &[])));
    app.run(&["reconcile"]).await.failure();
    app.check(NAMES, "").await;
    app.sql("SELECT set_alert('reconcile_failing', duration => '0');
        INSERT INTO sources (source, provider, since) VALUES ('gone', 'stripe', now());
        INSERT INTO served_sources VALUES ('gone', now() - interval '9 days', now() - interval '8 days')").await;
    app.until(NAMES, "reconcile_failing stripe").await;
    api.twist(|_| None);
    app.run(&["reconcile"]).await.success();
    app.check(NAMES, "").await;
}

#[tokio::test]
async fn an_alert_destination_that_fails_causes_no_storm() {
    let slack = Receiver::start(Reply::With(500, &[])).await;
    let app = App::start(&format!("destinations.slack = {{ url = '{}', format = 'slack', max_attempts = 2, retry_base = '5s' }}", slack.url)).await;
    app.sql("SELECT set_alert('recipient_behind', duration => '0')").await;
    app.apply(&[&json!("unreadable")]).await;
    app.until("SELECT count(*) FROM dead_letters WHERE destination = 'slack'", "1").await;
    app.sql("SELECT announce_alerts()").await;
    app.check("SELECT count(*), (SELECT count(*) FROM announcements) FROM messages", "1|0").await;
    app.check(NAMES, "dead_letters stripe").await;
}

#[tokio::test]
async fn a_processors_text_stays_text_in_a_slack_line() {
    let slack = Receiver::start(Reply::OK).await;
    let app = App::start(&format!(
        "destinations.slack = {{ url = '{}', format = 'slack', on = ['changed.*'] }}",
        slack.url
    ))
    .await;
    app.apply(&[&adas(
        0,
        "active",
        json!({"metadata": {"user_id": "<!channel>\n<https://x.test|a&b>"}}),
    )])
    .await;
    let body = parse(&slack.await_count(1).await[0].body);
    let expected = r"changed.subscription (stripe): sub_1, active, user &lt;!channel&gt;\n&lt;https://x.test|a&amp;b&gt;, test mode";
    assert_eq!((&body["text"], &body["mrkdwn"]), (&json!(expected), &json!(false)));
}

#[tokio::test]
async fn status_checks_under_the_level_support() {
    let database = Database::migrated("").await;
    let (role, host) = (database.role("support").await, database.url.split_once('@').unwrap().1);
    database
        .sql("INSERT INTO sources (source, provider, since) VALUES ('stripe', 'stripe', now())")
        .await;
    database.configure(&format!("database.url = 'postgres://{role}:p@{host}'"));
    assert_has(&database.run(&["status", "--check"]).await.success(), "stripe");
}

/// Past that cost, `TABLE tallyhook.alerts` in psql waits for seconds of compiling.
#[tokio::test]
async fn the_view_of_alerts_is_too_cheap_for_postgres_to_compile() {
    let database = Database::migrated("").await;
    let plan = database.sql("EXPLAIN TABLE alerts").await;
    let cost = plan.split_once("..").unwrap().1.split(' ').next().unwrap();
    database.check(&format!("SELECT {cost} < current_setting('jit_above_cost')::float"), "t").await;
}
