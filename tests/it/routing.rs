//! Routing belongs to the database, so replicas whose configs differ drop no message.

use crate::support::*;

const SENT: &str = "SELECT string_agg(type, ' ' ORDER BY type) FROM deliveries JOIN messages m ON m.id = message_id WHERE status = 'delivered'";

#[tokio::test]
async fn a_replica_writes_the_messages_of_destinations_and_sources_that_it_lacks() {
    let receiver = Receiver::start(Reply::OK).await;
    let with_destination =
        receiver.settings("app", "on = ['became.subscription.*', 'tallyhook.access.*']");
    let mut app = shop(&with_destination).await;
    app.restart(&source("paddle")).await;
    app.apply(&[&adas(0, "active", json!({}))]).await;
    send_all(
        &app.server,
        "paddle",
        encode([paddle_event(
            "subscription.paused",
            0,
            json!({"id": "sub_2", "status": "paused"}),
        )]),
    )
    .await;
    app.settle().await;
    app.check("SELECT count(*) FROM deliveries WHERE status = 'pending'", "3").await;

    app.restart(&with_destination).await;
    app.until(
        SENT,
        "became.subscription.active became.subscription.paused tallyhook.access.granted",
    )
    .await;
}

#[tokio::test]
async fn while_replicas_disagree_a_destination_gets_what_either_wants_and_then_only_the_survivors()
{
    let receiver = Receiver::start(Reply::OK).await;
    let app = App::start(&receiver.settings("app", "on = 'customer.created'")).await;
    app.configure(&receiver.settings("app", "on = 'changed.customer, customer.created'"));
    drop(app.replica(&[]).await);
    app.apply(&[&signup(1)]).await;
    app.until(SENT, "changed.customer customer.created").await;

    // The other replica may only have been held up.
    let silence = |seconds| {
        format!(
            "UPDATE registered_recipients SET attended_since = now() - interval '1 day',
                 attended_at = now() - interval '1 second' * CASE WHEN pattern <> 'customer.created' THEN {seconds} ELSE 0 END"
        )
    };
    app.sql(&silence(20)).await;
    let last = "SELECT max(attended_at) FROM registered_recipients";
    let before = app.sql(last).await;
    until("the survivor has attended", async || app.sql(last).await != before).await;
    app.check("SELECT count(*) FROM registered_recipients", "2").await;
    app.sql(&silence(60)).await;
    app.until("SELECT pattern FROM registered_recipients", "customer.created").await;
    app.apply(&[&signup(2)]).await;
    app.until(SENT, "changed.customer customer.created customer.created").await;
}

#[tokio::test]
async fn the_first_replica_back_from_an_outage_drops_nothing_that_another_wants() {
    let receiver = Receiver::start(Reply::OK).await;
    let app = App::start(&receiver.settings("app", "on = 'nothing'")).await;
    app.configure(&receiver.settings("app", "on = 'customer.created'"));
    drop(app.replica(&[]).await);
    app.sql(
        "UPDATE registered_recipients SET attended_at = now() - interval '1 hour', attended_since = now() - interval '1 day'",
    )
    .await;
    let is_back = "SELECT attended_at > now() - interval '1 minute' FROM registered_recipients WHERE pattern = 'nothing'";
    app.until(is_back, "t").await;
    app.check("SELECT count(*) FROM registered_recipients", "2").await;
}

#[tokio::test]
async fn a_destination_that_no_replica_has_is_loud_until_it_is_removed() {
    let receiver = Receiver::start(Reply::OK).await;
    let mut app = App::start(&receiver.settings("app", "on = 'customer.created'")).await;
    assert_has(
        &app.try_sql("SELECT remove_destination('app')").await.unwrap_err(),
        "a replica has had the destination app",
    );
    app.sql("SELECT set_alert('unattended', duration => '0')").await;
    app.restart("").await;
    app.apply(&[&signup(1)]).await;
    app.until("SELECT name, recipient FROM alerts", "unattended|destination:app").await;

    app.sql("SELECT remove_destination('app')").await;
    app.apply(&[&signup(2)]).await;
    app.check("SELECT status, (SELECT count(*) FROM alerts) FROM deliveries", "resolved|0").await;
    assert_has(
        &app.try_sql("SELECT remove_destination('app')").await.unwrap_err(),
        "no destination named app",
    );
}
