//! A mistake in setting up raises an alert, which clears once it is put right.

use crate::support::*;

#[tokio::test]
async fn a_wrong_livemode_is_loud_and_what_it_ignored_is_applied_afterwards() {
    let mut app = shop("sources.stripe.livemode = false").await;
    app.witness("became.*").await;
    send_all(&app.server, "stripe", encode((0..5).map(subscribed).map(live))).await;
    app.await_alerts("ignoring").await;
    app.restart("sources.stripe.livemode = true").await;
    app.until("SELECT count(*), (SELECT count(*) FROM seen) FROM grants", "5|5").await;

    // A live Connect endpoint is sent test events too.
    send_all(&app.server, "stripe", encode((5..10).map(subscribed))).await;
    app.drain().await;
    app.check("TABLE alerts", "").await;
}

#[tokio::test]
async fn thin_events_with_no_key_are_loud_and_are_fetched_once_there_is_one() {
    let (mut app, api) = (App::start("").await, FakeApi::start(Processor::STRIPE).unwrap());
    let related = json!({"id": "sub_1", "type": "subscription", "url": "/v1/subscriptions/sub_1"});
    app.apply(&[&json!({
        "id": "evt_thin", "object": "v2.core.event", "type": "v1.customer.subscription.created",
        "created": "2026-01-01T00:00:00Z", "livemode": false, "related_object": related,
    })])
    .await;
    app.await_alerts("thin_events").await;
    api.twist(|call| {
        (call.path == "/v1/subscriptions").then(|| Twist::Answer(json!({"data": []})))
    });
    put(&api, "", "subscriptions", subscription("sub_1", "active"));
    app.restart(&api_settings("stripe", &api)).await;
    app.until("SELECT status, uncertain FROM subscriptions", "active|f").await;
    app.check("TABLE alerts", "").await;
}

#[tokio::test]
async fn requests_that_go_astray_or_are_all_refused_are_loud_until_one_is_accepted() {
    let app = App::start("").await;
    let post = async |path: &str, signature: Option<&str>| {
        let mut request =
            http().post(format!("http://{}{path}", app.server.public)).body(signup(1).to_string());
        request = signature
            .into_iter()
            .fold(request, |request, value| request.header("stripe-signature", value));
        answer(request).await.0
    };
    for (number, (path, signature, status, alert)) in [
        ("/billing/webhooks/stripe", Some("t=1,v1=00"), 404, "misdirected"),
        ("/webhooks/stripe-live", Some("t=1,v1=00"), 404, "misdirected"),
        ("/webhooks/stripe", Some("t=1,v1=00"), 400, "refusing"),
        ("/webhooks/stripe", None, 400, "refusing"),
    ]
    .into_iter()
    .enumerate()
    {
        for _ in 0..5 {
            assert_eq!(post(path, signature).await, status);
        }
        app.await_alerts(alert).await;
        app.apply(&[&signup(number)]).await;
        app.await_alerts("").await;
    }
    assert_has(&app.server.log(), "/billing/webhooks/stripe");
}

#[tokio::test]
async fn a_mistyped_variable_is_refused_and_a_list_may_be_written_as_in_the_file() {
    let database = Database::migrated("").await;
    let mistyped =
        Ran::of(database.command(&["check"]).env("TALLYHOOK_SOURCES_STRIPE_LIVEMODE", "true"))
            .await;
    assert_has(&mistyped.failure(), "did you mean TALLYHOOK_SOURCES__STRIPE__LIVEMODE?");
    let with_secrets = |list: &str| {
        let mut command = database.command(&["serve"]);
        command.env("TALLYHOOK_SOURCES__STRIPE__SECRETS", list);
        command
    };
    let error = Ran::of(&mut with_secrets("[whsec_unquoted]")).await.failure();
    assert!(
        error.contains("not a list of quoted strings") && !error.contains("whsec_unquoted"),
        "{error}"
    );
    let server =
        Replica::start(&mut with_secrets(&format!(r#" ["whsec_old", '{SECRET}']"#))).await.unwrap();
    send_all(&server, "stripe", encode([signup(1)])).await;
}
