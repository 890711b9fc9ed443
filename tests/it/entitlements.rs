//! Stripe's own Entitlements.

use crate::support::*;

fn summary(second: i64, keys: &[&str], has_more: bool) -> Value {
    let data = Vec::from_iter(
        keys.iter().map(|key| json!({"id": format!("ent_{key}"), "lookup_key": key})),
    );
    let object = json!({
        "object": "entitlements.active_entitlement_summary", "customer": "cus_1",
        "entitlements": {"data": data, "has_more": has_more},
    });
    event(
        &format!("evt_{second}"),
        "entitlements.active_entitlement_summary.updated",
        second,
        object,
    )
}

#[tokio::test]
async fn stripes_own_entitlements_count_and_a_late_summary_is_stale() {
    let app = shop("").await;
    let can = "SELECT can('ada', 'sso'), can('ada', 'audit')";
    app.apply(&[&summary(2, &["sso"], false), &summary(1, &["sso", "audit"], false)]).await;
    app.check("SELECT outcome FROM events ORDER BY event_id", "stale\napplied").await;
    app.check(can, "f|f").await;
    app.sql("SELECT link_user('ada', 'stripe', 'cus_1')").await;
    app.check(can, "t|f").await;
    app.apply(&[&summary(3, &["audit"], true)]).await;
    app.check(can, "t|t").await;
    app.check("SELECT uncertain FROM objects", "t").await;
    app.apply(&[&summary(4, &[], false)]).await;
    app.check(can, "f|f").await;
    app.check("SELECT count(*) FROM grants", "0").await;
}

#[tokio::test]
async fn a_summary_that_is_cut_short_is_fetched_whole() {
    let (app, api) = App::with_api("").await;
    app.sql(&format!("{PLANS}; SELECT link_user('ada', 'stripe', 'cus_1')")).await;
    for (number, customer) in (0..150).map(|number| (number, "cus_1")).chain([(150, "cus_2")]) {
        let one = json!({"id": format!("ent_{number}"), "lookup_key": format!("f{number}"), "customer": customer});
        put(&api, "", "entitlements/active_entitlements", one);
    }
    app.apply(&[&summary(1, &["f0", "gone"], true)]).await;
    app.until("SELECT uncertain FROM objects", "f").await;
    app.check("SELECT count(*), can('ada', 'gone') FROM generate_series(0, 150) n WHERE can('ada', 'f' || n)", "150|f").await;
}

#[tokio::test]
async fn summaries_that_format_1_ignored_are_read_after_the_upgrade() {
    let mut app = shop("").await;
    app.sql(&format!(
        "SELECT link_user('ada', 'stripe', 'cus_1');
         INSERT INTO events (source, event_id, type, occurred_at, payload, status, outcome, processed_at)
         SELECT 'stripe', e ->> 'id', e ->> 'type', now(), e, 'processed', 'ignored', now() FROM json_array_elements('{}') e;
         INSERT INTO processed_events (source, event_id) SELECT source, event_id FROM events",
        json!([summary(2, &["sso"], false), summary(1, &["audit"], false)])
    ))
    .await;
    app.restart("").await;
    app.until("SELECT can('ada', 'sso'), can('ada', 'audit')", "t|f").await;
}
