//! One plan that is sold on the web and in two app stores.

use crate::support::stores::*;
use crate::support::*;

fn on_the_web(day: i64, status: &str) -> Value {
    dated(now() + day * DAY, adas(day, status, json!({})))
}

#[tokio::test]
async fn a_user_who_moves_between_three_sellers_has_what_they_pay_for_in_any_order() {
    let month = apple_month(100, -20.0, json!({}));
    let over = with(month.clone(), json!({"expiresDate": millis(-10.0)}));
    let story = [
        (on_the_web(-40, "active"), "pro active"),
        (on_the_web(-21, "canceled"), ""),
        (apple("SUBSCRIBED", -20.0, 1, &month, json!({})), "pro active"),
        (apple("EXPIRED", -10.0, 2, &over, json!({"autoRenewStatus": 0})), ""),
        (revenuecat("INITIAL_PURCHASE", -9.0, -9.0, json!({})), "pro active"),
        (
            revenuecat("CANCELLATION", -1.0, -9.0, json!({"cancel_reason": "UNSUBSCRIBE"})),
            "pro leaving 21",
        ),
    ];
    Stores::play(&story, "SELECT can('ada', 'export'), can('ada', 'export', now() + '22 days'), credits('ada', 'tokens')", "t|f|100").await;
}

#[tokio::test]
async fn paying_at_two_at_once_raises_an_alert_until_one_is_cancelled() {
    let (stores, month) = (Stores::start().await, apple_month(100, -2.0, json!({})));
    stores
        .hear(&[
            &apple("SUBSCRIBED", -2.0, 1, &month, json!({})),
            &revenuecat("INITIAL_PURCHASE", -1.0, -1.0, json!({})),
        ])
        .await;
    stores.await_alerts("duplicate_subscription").await;
    stores
        .hear(&[&apple(
            "DID_CHANGE_RENEWAL_STATUS",
            -0.5,
            1,
            &month,
            json!({"autoRenewStatus": 0}),
        )])
        .await;
    stores.await_alerts("").await;
}

#[tokio::test]
async fn a_subscription_ends_at_its_stated_time_with_a_message_though_no_event_says_so() {
    let stores = Stores::start().await;
    stores.sql("SELECT add_queue('app', 'tallyhook.access.revoked')").await;
    stores.hear(&[&revenuecat("INITIAL_PURCHASE", -1.0, -1.0, json!({}))]).await;
    stores.settle().await;
    stores
        .hear(&[&revenuecat(
            "SUBSCRIPTION_EXTENDED",
            -0.5,
            -1.0,
            json!({"expiration_at_ms": (now() + 2) * 1000}),
        )])
        .await;
    stores.until("SELECT pending FROM queues", "1").await;
    stores.check("SELECT can('ada', 'pro'), reason FROM grants", "f|silent").await;
}

#[tokio::test]
async fn each_stores_first_config_asks_only_for_what_it_needs_and_takes_the_sandbox_too() {
    let database = Database::alone("").await;
    database.run(&["migrate"]).await.success();
    for (provider, needed) in
        [("apple", &["BUNDLE_ID", "APP_ID"][..]), ("revenuecat", &["SECRETS"])]
    {
        let folder = tempfile::tempdir().unwrap();
        let command = |arguments: &[&str]| {
            let mut command = tokio::process::Command::new(PROGRAM);
            command
                .args(arguments)
                .current_dir(&folder)
                .env_clear()
                .env("DATABASE_URL", &database.url);
            command
        };
        Ran::of(&mut command(&["init", "--provider", provider])).await.success();
        assert!(
            !std::fs::read_to_string(folder.path().join("tallyhook.toml"))
                .unwrap()
                .contains("livemode")
        );
        let mut check = command(&["check", "--config", "tallyhook.toml"]);
        for name in needed {
            assert_has(&Ran::of(&mut check).await.failure(), &name.to_lowercase());
            check.env(
                format!("TALLYHOOK_SOURCES__{}__{name}", provider.to_uppercase()),
                "1234567890",
            );
        }
        Ran::of(&mut check).await.success();
    }
}
