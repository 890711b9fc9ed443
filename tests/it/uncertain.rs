//! A row says `uncertain` while an event that could change it has not been applied.

use crate::support::*;

/// The view, `health`, the API and a message must all agree.
async fn check_everywhere(app: &App, expected: bool) {
    let (flag, count) = if expected { ("t", 1) } else { ("f", 0) };
    app.check(
        "SELECT s.uncertain, h.uncertain FROM subscriptions s, health h",
        &format!("{flag}|{count}"),
    )
    .await;
    assert_eq!(
        parse(&app.admin("/v1/objects/stripe/sub_1").await.1)["object"]["uncertain"],
        expected
    );
    let id = format!("late_{}", fastrand::u64(..));
    app.send(&event(&id, "customer.subscription.created", -1, subscription("sub_1", "incomplete")))
        .await;
    let told = format!(
        "SELECT (message #> '{{object,uncertain}}')::boolean FROM seen WHERE message ->> 'event_id' = '{id}'"
    );
    app.until(&told, flag).await;
}

async fn with_subscription(settings: &str) -> App {
    let app = App::start(settings).await;
    app.witness("customer.subscription.created").await;
    app.apply(&[&subscription_is("e1", 0, "active")]).await;
    app
}

fn thin(id: &str, twin: &str) -> Value {
    json!({
        "id": id, "object": "v2.core.event", "type": "v1.customer.subscription.updated", "livemode": false,
        "created": "2026-01-01T00:00:05.500Z", "snapshot_event": twin, "related_object": {"id": "sub_1", "type": "subscription"},
    })
}

#[tokio::test]
async fn while_a_newer_event_is_retrying_dead_or_replayed() {
    let app = with_subscription("worker.retry_base = '1h'\nworker.max_attempts = 2").await;
    check_everywhere(&app, false).await;
    app.handler(Inside, "bye", "became.subscription.canceled", "RAISE 'no'").await;
    app.send(&subscription_is("e2", 5, "canceled")).await;
    app.until("SELECT state FROM queue", "backing_off").await;
    check_everywhere(&app, true).await;
    app.sql("SELECT retry_now(id) FROM queue").await;
    app.drain().await;
    check_everywhere(&app, true).await;

    app.handler(Inside, "bye", "became.subscription.canceled", RECORD).await;
    app.check(
        "SELECT replay(id) IS NULL FROM dead_letters; SELECT uncertain FROM subscriptions",
        "f\nt",
    )
    .await;
    app.drain().await;
    app.check(
        "SELECT message #> '{object,uncertain}' FROM seen WHERE message ->> 'event_id' = 'e2'",
        "false",
    )
    .await;
    check_everywhere(&app, false).await;
}

#[tokio::test]
async fn behind_a_thin_event_until_its_twin_or_newer_state_comes() {
    for answer in [subscription_is("twin", 5, "past_due"), subscription_is("newer", 6, "past_due")]
    {
        let app = with_subscription("").await;
        app.apply(&[&thin("e2", "twin")]).await;
        check_everywhere(&app, true).await;
        app.apply(&[&answer]).await;
        check_everywhere(&app, false).await;
    }
}

#[tokio::test]
async fn not_behind_a_thin_event_whose_twin_came_first() {
    let app = with_subscription("").await;
    app.apply(&[&subscription_is("twin", 5, "past_due"), &thin("e2", "twin")]).await;
    check_everywhere(&app, false).await;
}

#[tokio::test]
async fn when_a_tie_cannot_be_decided_because_a_payload_is_gone() {
    let app = App::start("").await;
    let change = |id, status, previous: Value| {
        let mut event = event(
            id,
            "customer.subscription.updated",
            0,
            with(subscription("sub_1", status), json!({"cancel_at_period_end": true})),
        );
        event["data"]["previous_attributes"] = previous;
        event
    };
    app.apply(&[&change("e1", "past_due", json!({"cancel_at_period_end": false}))]).await;
    app.sql("SELECT erase('stripe', 'cus_1')").await;
    app.apply(&[&change("e2", "unpaid", json!({"status": "past_due"}))]).await;
    app.check("SELECT status, uncertain FROM subscriptions", "unpaid|t").await;
}
