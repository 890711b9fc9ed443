//! Deliveries to destinations.

use std::collections::BTreeSet;

use crate::support::*;

#[tokio::test]
async fn each_destination_gets_what_it_asked_for_in_its_format() {
    let [standard, relay, recovered] = [(); 3].map(|()| Receiver::start(Reply::OK));
    let (standard, relay, recovered) = tokio::join!(standard, relay, recovered);
    let settings = standard
        .settings("standard", "on = 'became.*'")
        .replace(SECRET, &format!("whsec_b2xk,{SECRET}"))
        + &relay.settings("relay", "format = 'relay'")
        + &recovered.settings("recovered", "origins = ['recovered']");
    let app = App::start(&settings).await;
    let body = format!("{:#}", subscription_is("e1", 0, "active"));
    send(&app.server, body.clone().into()).await;
    app.until(
        "SELECT destination, status FROM deliveries ORDER BY 1",
        "relay|delivered\nstandard|delivered",
    )
    .await;

    let (message, relayed) = (standard.received().remove(0), relay.received().remove(0));
    assert_eq!(
        parse(&message.body),
        parse(&app.sql("SELECT message FROM messages WHERE type LIKE 'became%'").await)
    );
    assert_eq!(parse(&message.body)["id"], message.headers["webhook-id"]);
    assert_eq!(relayed.body, body);
    for (provider, secret, received) in
        [("svix", "whsec_b2xk", &message), ("svix", SECRET, &message), ("stripe", SECRET, &relayed)]
    {
        let headers = received
            .headers
            .iter()
            .map(|(k, v)| (k.parse().unwrap(), v.parse().unwrap()))
            .collect();
        let signed_at = message.headers["webhook-timestamp"].parse().unwrap();
        let verdict = scheme(provider, secret)
            .unwrap()
            .verify(&headers, received.body.as_bytes(), signed_at)
            .await;
        // This scheme has no tolerance, and it checks the age last.
        assert!(verdict.is_ok() || verdict.unwrap_err().code().ends_with("timestamp"));
    }
}

#[tokio::test]
async fn a_destination_that_is_down_or_hangs_delays_nothing_and_then_gets_everything() {
    let (well, down, hanging) = tokio::join!(
        Receiver::start(Reply::OK),
        Receiver::start(Reply::With(503, &[])),
        Receiver::start(Reply::Hang)
    );
    let on = "on = 'customer.created', retry_base = '200ms', retry_max = '1s', concurrency = 3, timeout = '10m'";
    let app = App::start(
        &(well.settings("well", on)
            + &down.settings("down", on)
            + &hanging.settings("hanging", on)),
    )
    .await;
    send_all(&app.server, "stripe", encode((0..100).map(signup))).await;
    let health = "SELECT destination, pending FROM destination_health ORDER BY 1";
    app.until(health, "down|100\nhanging|100\nwell|0").await;
    app.check("SELECT count(*) FROM customers", "100").await;
    assert_eq!(hanging.received().len(), 3);
    let error = "SELECT left(last_error, 8), length(last_error) < 1100 FROM destination_health WHERE destination = 'down'";
    app.until(error, "HTTP 503|t").await;

    down.reply(Reply::OK);
    hanging.reply(Reply::OK);
    app.until(health, "down|0\nhanging|0\nwell|0").await;
    let ids = |receiver: &Receiver| {
        BTreeSet::from_iter(receiver.received().iter().map(|one| one.headers["webhook-id"].clone()))
    };
    assert_eq!(ids(&well).len(), 100);
    assert!(ids(&down) == ids(&well) && ids(&hanging) == ids(&well));
}

#[tokio::test]
async fn retry_after_is_honoured_until_redeliver() {
    let receiver = Receiver::start(Reply::With(429, &[("retry-after", "7200")])).await;
    let app =
        App::start(&receiver.settings("app", "on = 'customer.created', retry_base = '1ms'")).await;
    app.send(&signup(1)).await;
    app.until("SELECT attempts, next_attempt_at > now() + '119 min' FROM deliveries", "1|t").await;
    receiver.reply(Reply::OK);
    for count in [2, 3] {
        app.sql("SELECT redeliver(id) FROM deliveries").await;
        app.until("SELECT status FROM deliveries", "delivered").await;
        assert_eq!(receiver.received().len(), count);
    }
}

#[tokio::test]
async fn a_redirect_is_a_failure_and_an_exhausted_delivery_replays() {
    let receiver = Receiver::start(Reply::With(307, &[("location", "/elsewhere")])).await;
    let app = App::start(
        &receiver.settings("app", "on = 'customer.created', retry_base = '1ms', max_attempts = 2"),
    )
    .await;
    app.send(&signup(1)).await;
    app.until("SELECT destination, attempts, last_error LIKE '%redirects are not followed' FROM dead_letters", "app|2|t").await;
    app.check("SELECT status, dead FROM deliveries, destination_health", "dead|1").await;
    assert_eq!(receiver.received().len(), 2);
    receiver.reply(Reply::OK);
    app.sql("SELECT replay(id) FROM dead_letters").await;
    app.until("SELECT status FROM deliveries", "delivered").await;
}

#[tokio::test]
async fn a_sender_that_lost_its_lease_cannot_overwrite_its_successor() {
    let receiver = Receiver::start(Reply::Hang).await;
    let app = App::start(
        &receiver.settings("app", "on = 'customer.created', max_attempts = 1, concurrency = 1"),
    )
    .await;
    app.send(&signup(1)).await;
    receiver.await_count(1).await;
    app.sql("UPDATE jobs SET lease_id = 1, next_attempt_at = 'infinity'").await;
    receiver.reply(Reply::With(500, &[]));
    // With one at a time, the next delivery's end proves that the first has ended.
    app.send(&signup(2)).await;
    app.until("SELECT event_id FROM dead_letters", "evt_2").await;
    app.check("SELECT status FROM deliveries ORDER BY id", "pending\ndead").await;
}

#[tokio::test]
async fn a_delivery_whose_destination_left_the_config_waits_and_says_why() {
    let receiver = Receiver::start(Reply::With(500, &[])).await;
    let settings = receiver.settings("app", "on = 'customer.created', retry_base = '1h'");
    let mut app = App::start(&settings).await;
    app.send(&signup(1)).await;
    app.until("SELECT last_error LIKE 'HTTP 500%' FROM deliveries", "t").await;
    app.restart("").await;
    app.sql("SELECT redeliver(id) FROM deliveries").await;
    app.until(
        "SELECT pending, last_error FROM destination_health",
        "1|waiting: no running worker has this destination in its config",
    )
    .await;
    assert_has(&app.run(&["check"]).await.failure(), "destination app");

    receiver.reply(Reply::OK);
    app.configure(&settings);
    let _newer = app.replica(&[]).await;
    app.until("SELECT status FROM deliveries", "delivered").await;
}

#[tokio::test]
async fn a_paddle_relay_has_a_notification_id_and_one_secret_to_each_attempt() {
    let relay = Receiver::start(Reply::With(401, &[])).await;
    let destination =
        relay.settings("old", "format = 'relay', sources = ['paddle'], retry_base = '10ms'");
    let two_secrets = destination.replace(&format!("'{SECRET}'"), "['new', 'old']");
    let app = App::start(&(source("paddle") + &two_secrets)).await;
    let listed = json!({"event_id": "evt_01", "event_type": "product.created", "occurred_at": "2026-01-01T00:00:00Z", "data": {"id": "pro_1"}});
    send_all(&app.server, "paddle", encode([listed.clone()])).await;

    for (received, secret) in relay.await_count(3).await.iter().zip(["new", "old", "new"]) {
        assert_eq!(
            parse(&received.body),
            with(listed.clone(), json!({"notification_id": "ntf_01"}))
        );
        let signature = &received.headers["paddle-signature"];
        let signed_at = signature["ts=".len()..].split(';').next().unwrap().parse().unwrap();
        let expected = scheme("paddle", secret)
            .unwrap()
            .sign("", received.body.clone().into(), signed_at)
            .unwrap();
        assert!(expected.headers.iter().any(|(_, value)| value == signature), "{signature}");
    }
}
