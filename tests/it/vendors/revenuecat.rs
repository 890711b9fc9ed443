//! RevenueCat, as its own sources describe it.

use crate::support::stores::*;
use crate::support::*;

const MONEY: &str = "SELECT kind, currency, sum(amount) FROM ledger GROUP BY 1, 2 HAVING sum(amount) <> 0 ORDER BY 1";
const ANONYMOUS: &str = "$RCAnonymousID:1";

fn bought(day: f64, changes: Value) -> Value {
    revenuecat("INITIAL_PURCHASE", day, day, changes)
}

fn lifetime(name: &str, day: f64, changes: Value) -> Value {
    let fields = json!({"expiration_at_ms": null, "transaction_id": "GPA.7", "original_transaction_id": "GPA.7", "product_id": "x", "entitlement_ids": ["forever"]});
    revenuecat(name, day, -9.0, with(fields, changes))
}

#[tokio::test]
async fn the_cancellation_that_comes_with_a_billing_issue_does_not_erase_its_grace() {
    let story = [
        (bought(-32.0, json!({})), ""),
        (
            revenuecat(
                "BILLING_ISSUE",
                -2.0,
                -32.0,
                json!({"grace_period_expiration_at_ms": millis(5.0)}),
            ),
            "pro grace 5",
        ),
        (
            revenuecat("CANCELLATION", -1.999, -32.0, json!({"cancel_reason": "BILLING_ERROR"})),
            "pro grace 5",
        ),
    ];
    Stores::play(&story, "SELECT can('ada', 'extras'), can('ada', 'pro:monthly'), count(*) FROM subscriptions WHERE NOT uncertain", "t|t|1").await;
}

#[tokio::test]
async fn a_pause_and_a_change_of_product_wait_and_an_extension_renews_nothing() {
    let story = [
        (
            bought(-10.0, json!({"period_type": "TRIAL", "price_in_purchased_currency": 0})),
            "pro trial",
        ),
        (revenuecat("RENEWAL", -5.0, -5.0, json!({})), "pro active"),
        (
            revenuecat("PRODUCT_CHANGE", -4.0, -5.0, json!({"new_product_id": "other"})),
            "pro active",
        ),
        (revenuecat("SUBSCRIPTION_PAUSED", -3.0, -5.0, json!({})), "pro leaving 25"),
        (
            revenuecat(
                "SUBSCRIPTION_EXTENDED",
                -2.0,
                -5.0,
                json!({"expiration_at_ms": millis(40.0)}),
            ),
            "pro leaving 40",
        ),
        (revenuecat("PAYWALL_IMPRESSION", -1.0, -5.0, json!({})), "pro leaving 40"),
    ];
    Stores::play(&story, MONEY, "payment|eur|999").await;
}

#[tokio::test]
async fn a_change_at_google_that_names_no_new_product_ends_the_old_one_at_once() {
    let story = [
        (bought(-10.0, json!({})), "pro active"),
        (revenuecat("PRODUCT_CHANGE", -4.0, -10.0, json!({"new_product_id": null})), ""),
    ];
    Stores::play(&story, MONEY, "payment|eur|999").await;
}

#[tokio::test]
async fn a_refund_with_no_price_is_whole_and_a_later_renewal_gives_access_again() {
    let refund = |price: Value| json!({"cancel_reason": "CUSTOMER_SUPPORT", "price": price, "price_in_purchased_currency": price});
    let story = [
        (lifetime("NON_RENEWING_PURCHASE", -9.0, json!({})), "life owned"),
        (lifetime("CANCELLATION", -8.0, refund(json!(null))), ""),
        (bought(-7.0, json!({})), "pro active"),
        (revenuecat("CANCELLATION", -6.0, -7.0, refund(json!(-4.0))), ""),
        (revenuecat("RENEWAL", -5.0, -5.0, json!({})), "pro active"),
    ];
    Stores::play(&story, MONEY, "payment|eur|2997\nrefund|eur|-1399").await;
}

#[tokio::test]
async fn an_anonymous_purchase_follows_its_alias_and_each_transfer_in_turn() {
    let anonymous = json!({"app_user_id": ANONYMOUS, "original_app_user_id": ANONYMOUS});
    let story = [
        (lifetime("NON_RENEWING_PURCHASE", -9.0, anonymous.clone()), ""),
        (
            bought(-8.0, with(anonymous, json!({"aliases": [ANONYMOUS, "ada"]}))),
            "life owned, pro active",
        ),
        (transfer(-7.0, "ada", "bob"), ""),
        (transfer(-6.0, "bob", "$RCAnonymousID:2"), ""),
        (transfer(-5.0, "$RCAnonymousID:2", "ada"), "life owned, pro active"),
        // He has nothing left to pass on.
        (transfer(-4.0, "bob", "cy"), "life owned, pro active"),
    ];
    Stores::play(&story, "SELECT DISTINCT user_id FROM grants", "ada").await;
}

#[tokio::test]
async fn a_transfer_is_announced_to_both_and_outlives_the_erasure_of_its_first_user() {
    let stores = Stores::start().await;
    stores.sql("SELECT add_queue('app', 'tallyhook.access.*')").await;
    stores.hear(&[&lifetime("NON_RENEWING_PURCHASE", -9.0, json!({}))]).await;
    stores.settle().await;
    stores.hear(&[&transfer(-8.0, "ada", "bob")]).await;
    stores.settle().await;
    let told = stores
        .consume("app")
        .await
        .into_iter()
        .map(|message| format!("{} {}", message["type"], message["user_id"]).replace('"', ""));
    let mut told = Vec::from_iter(told);
    told.sort();
    assert_eq!(
        told,
        [
            "tallyhook.access.granted ada",
            "tallyhook.access.granted bob",
            "tallyhook.access.revoked ada"
        ]
    );

    // She deletes her account, signs up again, and restores her purchases.
    stores.hear(&[&bought(-7.0, json!({"app_user_id": "old"}))]).await;
    stores.sql("SELECT erase('revenuecat', 'old')").await;
    stores.hear(&[&transfer(-6.0, "old", "new")]).await;
    assert_eq!(stores.held("new").await, "pro active");
    stores.hear(&[&revenuecat("RENEWAL", -1.0, -1.0, json!({"app_user_id": "new"}))]).await;
    stores.run(&["rebuild"]).await.success();
    assert_eq!(stores.held("new").await, "pro active");
    let holds_old = |table| format!("(SELECT count(*) FROM {table} t WHERE t::text ~ '\\mold\\M')");
    stores
        .check(
            &format!(
                "SELECT {}",
                ["events", "stored_objects", "user_claims", "erasures"].map(holds_old).join(" + ")
            ),
            "0",
        )
        .await;
}

#[tokio::test]
async fn a_sandbox_purchase_gives_access_only_to_a_test_user_and_raises_no_alert() {
    let stores = Stores::start().await;
    stores.sql("SELECT set_policy(test_mode => false), define_plan('google', '{pro:monthly,not_sold_yet:yearly}')").await;
    let of = |user: &str, environment| {
        bought(
            -1.0,
            json!({"app_user_id": user, "environment": environment, "transaction_id": user, "original_transaction_id": user}),
        )
    };
    stores
        .hear(&[&of("ada", "PRODUCTION"), &of("reviewer", "SANDBOX"), &of("cheat", "SANDBOX")])
        .await;
    let who = "SELECT string_agg(name, ' ') FROM unnest('{ada,reviewer,cheat}'::text[]) name WHERE can(name, 'google')";
    stores.check(who, "ada").await;
    stores.sql("SELECT set_policy(test_users => '{reviewer}')").await;
    stores.check(who, "ada reviewer").await;
    stores
        .until("SELECT count(DISTINCT what) FROM tallies WHERE what IN ('live', 'test')", "2")
        .await;
    stores.check("SELECT name FROM alerts", "").await;
    stores.sql("SELECT set_policy(test_users => '{}')").await;
    stores.check(who, "ada").await;
}

#[tokio::test]
async fn stores_must_be_given_beside_a_direct_source_and_the_others_count_for_nothing() {
    let stores = Stores::start().await;
    stores
        .hear(&[
            &bought(-1.0, json!({"store": "APP_STORE"})),
            &bought(-2.0, json!({"store": "STRIPE"})),
        ])
        .await;
    stores.check("SELECT (SELECT count(*) FROM objects) + count(*) FROM ledger", "0").await;
    for (more, complaint) in [
        ("", "set `stores`"),
        ("sources.revenuecat.stores = ['GOOGLE']", "GOOGLE, which is none of"),
    ] {
        stores.configure(&(source("revenuecat") + more));
        assert_has(&stores.run(&["check"]).await.failure(), complaint);
    }
}

#[tokio::test]
async fn authorization_is_always_needed_and_a_signature_only_with_signing_secrets() {
    let plain = source("revenuecat") + "sources.revenuecat.stores = 'PLAY_STORE'\n";
    let (mut app, body) = (App::start(&plain).await, bought(-1.0, json!({})).to_string());
    let post = async |app: &App, value: Option<String>, signed_at: Option<i64>| {
        let signature = signed_at.map(|at| {
            scheme("stripe", "second")
                .unwrap()
                .sign("", body.clone().into(), at)
                .unwrap()
                .headers
                .remove(0)
                .1
        });
        let headers = [("authorization", value), ("x-revenuecat-webhook-signature", signature)];
        let headers =
            headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        Sender::to(app.server.public, "revenuecat")
            .unwrap()
            .post(Signed { headers, body: body.clone().into() })
            .await
            .status
    };
    for (value, status) in [
        (None, 400),
        (Some("Bearer ".into()), 400),
        (Some(format!("{SECRET}x")), 400),
        (Some(format!("Bearer {SECRET}")), 200),
    ] {
        assert_eq!(post(&app, value, None).await, status);
    }
    app.restart(&(plain + "sources.revenuecat.signing_secrets = ['first', 'second']")).await;
    for (signed_at, status) in [(None, 400), (Some(now() - 3600), 400), (Some(now()), 200)] {
        assert_eq!(post(&app, Some(SECRET.into()), signed_at).await, status);
    }
}

#[tokio::test]
async fn lost_sales_give_access_and_the_report_says_that_their_money_is_missing() {
    let (processor, api) =
        (Processor::named("revenuecat"), FakeApi::start(Processor::named("revenuecat")).unwrap());
    let seller = Seller::start(processor, &api_settings("revenuecat", &api)).await;
    seller.until("SELECT count(last_reconciled_at) FROM health", "1").await;
    let history = Generator {
        start: chrono::Utc::now() - Duration::from_mins(5),
        ..Generator::new(processor)
    }
    .play(0..30);
    api.load("", &history);
    audit::prepare(&mut seller.pool.acquire().await.unwrap()).await.unwrap();
    seller.reconcile().await;
    seller.drain().await;
    for (id, grant) in &history.truth.access.grants {
        // Only an event says that a subscription was refunded.
        let state = grant["state"]
            .as_str()
            .unwrap()
            .replace("refunded", if id.contains(':') { "refunded" } else { "ended" });
        seller
            .check(
                &format!("SELECT user_id, state FROM grants WHERE id = '{id}'"),
                &format!("{}|{state}", grant["user_id"].as_str().unwrap()),
            )
            .await;
    }
    let month = seller
        .sql("SELECT to_char(max(created_at) AT TIME ZONE 'UTC', 'YYYY-MM') FROM unpriced_payments")
        .await;
    assert_has(
        &seller.run(&["report", "--test", "--month", &month]).await.success(),
        "no webhook has stated their amounts",
    );

    // The webhooks come after all.
    let answers =
        seller.sender().send_all(&*seller.endpoint.scheme, bodies(&history.events), 8).await;
    assert!(answers.iter().all(|answer| answer.status == 200));
    assert_eq!(seller.audit("revenuecat", &history).await, 0);
    seller.check("SELECT count(*) FROM unpriced_payments", "0").await;
}

#[tokio::test]
async fn erasure_by_user_id_reaches_uncounted_and_anonymous_events() {
    let stores = Stores::start().await;
    let email = json!({"subscriber_attributes": {"$email": {"value": "ada@example.com"}}});
    let anonymous = with(email.clone(), json!({"app_user_id": ANONYMOUS}));
    let uncounted = with(email, json!({"store": "APP_STORE", "aliases": [ANONYMOUS, "ada"]}));
    stores
        .hear(&[&lifetime("NON_RENEWING_PURCHASE", -9.0, anonymous), &bought(-1.0, uncounted)])
        .await;
    let kept = "SELECT count(payload), (SELECT count(data) FROM stored_objects) FROM events";
    stores.check(kept, "2|3").await;
    stores.sql("SELECT erase('revenuecat', 'ada')").await;
    stores.check(kept, "0|0").await;
}

#[tokio::test]
async fn an_erased_user_comes_back_by_a_new_purchase_and_not_by_a_renewal() {
    let stores = Stores::start().await;
    let erase = "SELECT erase('revenuecat', 'ada'); UPDATE erasures SET erased_at = now() - interval '5 days'";
    stores.hear(&[&bought(-9.0, json!({}))]).await;
    stores.sql(erase).await;
    stores
        .hear(&[
            &revenuecat("RENEWAL", -4.0, -4.0, json!({})),
            &lifetime("NON_RENEWING_PURCHASE", -3.0, json!({})),
        ])
        .await;
    assert_eq!(stores.held("ada").await, "");
    let again = json!({"original_transaction_id": "GPA.200", "transaction_id": "GPA.200"});
    stores.hear(&[&bought(-1.0, again)]).await;
    stores.run(&["rebuild"]).await.success();
    stores.check("SELECT can('ada', 'pro'), count(payload) FROM events", "t|0").await;
    stores.sql(erase).await;
    assert_eq!(stores.held("ada").await, "");
}

#[tokio::test]
async fn a_temporary_grant_is_no_sale_and_needs_its_environment() {
    let stores = Stores::start().await;
    let grant = |changes| revenuecat("TEMPORARY_ENTITLEMENT_GRANT", -0.5, -29.0, changes);
    stores.hear(&[&grant(json!({"environment": null}))]).await;
    assert_eq!(stores.held("ada").await, "");
    stores.hear(&[&grant(json!({}))]).await;
    assert_eq!(stores.held("ada").await, "pro leaving 1");
    stores
        .check("SELECT count(paid_at), (SELECT count(*) FROM payments) FROM planned", "0|0")
        .await;
}

#[tokio::test]
async fn each_period_at_stripe_is_a_payment_though_they_share_an_id() {
    let app = App::start(&(source("revenuecat") + "sources.revenuecat.stores = 'STRIPE'\n")).await;
    let ids =
        json!({"store": "STRIPE", "transaction_id": "si_1", "original_transaction_id": "si_1"});
    let trial =
        with(ids.clone(), json!({"period_type": "TRIAL", "price_in_purchased_currency": 0}));
    for event in [
        bought(-61.0, trial),
        revenuecat("RENEWAL", -31.0, -31.0, ids.clone()),
        revenuecat("RENEWAL", -1.0, -1.0, ids),
    ] {
        let sender = Sender::to(app.server.public, "revenuecat").unwrap();
        assert_eq!(
            sender
                .send(&*scheme("revenuecat", SECRET).unwrap(), event.to_string().into())
                .await
                .status,
            200
        );
    }
    app.drain().await;
    app.check(MONEY, "payment|eur|1998").await;
}

#[tokio::test]
async fn a_reversal_that_is_heard_of_after_the_expiry_still_undoes_the_refund() {
    let stores = Stores::start().await;
    let about_the_month = |name, day, changes| revenuecat(name, day, -32.0, changes);
    let refund =
        about_the_month("CANCELLATION", -20.0, json!({"cancel_reason": "CUSTOMER_SUPPORT"}));
    stores.hear(&[&refund, &about_the_month("EXPIRATION", -2.0, json!({}))]).await;
    stores.check("SELECT status FROM subscriptions", "refunded").await;
    stores.hear(&[&about_the_month("REFUND_REVERSED", -10.0, json!({}))]).await;
    stores.check("SELECT status FROM subscriptions", "expired").await;
}
