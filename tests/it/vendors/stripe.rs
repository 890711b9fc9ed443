//! Stripe, as its own sources describe it.

use crate::support::*;

#[tokio::test]
async fn a_dispute_gives_access_back_only_once_it_is_won() {
    let app = shop("").await;
    app.apply(&[&adas_order(json!({})), &order_charge()]).await;
    for (second, (status, can)) in (1..).zip([
        ("warning_needs_response", "t"),
        ("under_review", "f"),
        ("appeal_needs_response", "f"),
        ("appeal_under_review", "f"),
        ("not_invented_yet", "f"),
        ("won", "t"),
    ]) {
        app.apply(&[&order_dispute(second, status)]).await;
        assert_eq!(app.sql("SELECT can('ada', 'lifetime')").await, can, "{status}");
    }
    app.check("SELECT count(*) FROM dead_letters", "0").await;
}

#[tokio::test]
async fn an_appeal_follows_a_review_of_the_same_second() {
    let [review, appeal] = ["under_review", "appeal_needs_response"]
        .map(|status| with(order_dispute(1, status), json!({"id": status})));
    let app = App::start("").await;
    app.apply(&[&appeal, &review]).await;
    app.check("SELECT status, uncertain FROM disputes", "appeal_needs_response|f").await;
}

#[tokio::test]
async fn an_error_with_the_status_200_is_not_an_order_with_no_lines() {
    let (app, api) = App::with_api("").await;
    app.sql(PLANS).await;
    put_lines(&api, "cs_1", &[("prod_life", 1, 1000)]);
    let busy = || Twist::Answer(json!({"message": "Busy"}));
    api.twist(move |call| call.path.ends_with("line_items").then(busy));
    app.apply(&[&adas_order(json!({"metadata": {}}))]).await;
    app.until("SELECT last_error LIKE '%no list%' FROM fetches", "t").await;
    api.twist(|_| None);
    app.until("SELECT can('ada', 'lifetime')", "t").await;
}

/// A thin event that does not name its twin.
fn thin(name: &str) -> Value {
    json!({
        "id": format!("evt_thin_{name}"), "object": "v2.core.event", "type": format!("v1.{name}"), "livemode": false,
        "created": chrono::Utc::now(), "related_object": {"id": "sub_1", "type": "subscription"},
    })
}

#[tokio::test]
async fn a_change_is_told_once_though_its_thin_event_does_not_name_the_other() {
    const TOLD: &str = "SELECT message ->> 'type' FROM seen ORDER BY n";
    let twins = [
        thin("customer.subscription.updated"),
        subscription_is("evt_1", now() - EPOCH - 5, "active"),
    ];
    for order in [&[0, 1][..], &[1, 0], &[0]] {
        let (app, api) = App::with_api("").await;
        app.witness("*customer.subscription.*").await;
        app.sql("SELECT add_queue('thin', 'v1.*')").await;
        put(&api, "", "events", twins[1].clone());
        app.apply(&Vec::from_iter(order.iter().map(|at| &twins[*at]))).await;
        app.reconcile().await;
        // Only a thin event tells of this.
        app.apply(&[&thin("customer.subscription.past_due")]).await;
        app.settle().await;
        app.check(TOLD, "customer.subscription.updated\nv1.customer.subscription.past_due").await;
        assert_eq!(app.consume("thin").await.len(), 2);
    }

    // With no key, nothing would bring the twin.
    let app = App::start("").await;
    app.witness("*customer.subscription.*").await;
    app.apply(&[&twins[0]]).await;
    app.until(TOLD, "v1.customer.subscription.updated").await;
}
