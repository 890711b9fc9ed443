//! `tallyhook check`.

use axum::http::{StatusCode, Uri};
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

#[tokio::test]
async fn it_says_ok_only_of_what_it_has_tested() {
    let (app, _api) = App::with_api("").await;
    app.witness("*").await;
    let said = app.run(&["check"]).await.success();
    for line in ["?     handler witness", "?     source stripe: no webhook has come yet"] {
        assert_has(&said, line);
    }
    app.sql("DROP FUNCTION witness").await;
    assert_has(&app.run(&["check"]).await.failure(), "FAIL  handler witness");
    app.configure(&format!("database.url = '{}_gone'", app.url));
    assert_has(&app.run(&["check"]).await.failure(), "does not exist");
}

#[tokio::test]
async fn it_fails_exactly_when_migrate_would() {
    let database = Database::new("").await;
    let role = format!("plain_{}", fastrand::u64(..));
    database.sql(&format!("CREATE ROLE {role} LOGIN PASSWORD 'p'")).await;
    database.configure(&format!("database.url = '{}?user={role}&password=p'", database.url));
    for (change, complaint) in [
        ("SELECT".to_owned(), Some("may not create a schema")),
        (format!("CREATE SCHEMA tallyhook; GRANT USAGE ON SCHEMA tallyhook TO {role}"), Some("may not create tables")),
        (format!("ALTER SCHEMA tallyhook OWNER TO {role}; SET LOCAL ROLE {role}; CREATE TABLE tallyhook.events ()"), Some("did not make")),
        ("DROP TABLE tallyhook.events".into(), None),
        ("UPDATE tallyhook.definitions SET checksum = ''; ALTER VIEW tallyhook.health OWNER TO postgres".into(), Some("does not own")),
    ] {
        database.sql(&change).await;
        let checked = database.run(&["check"]).await;
        assert_eq!((checked.ok, database.run(&["migrate"]).await.ok), (complaint.is_none(), complaint.is_none()), "{}", checked.out);
        assert_has(&checked.out, complaint.unwrap_or("will apply migrations"));
    }
}

#[tokio::test]
async fn it_finds_a_pattern_that_cannot_match_in_each_kind_of_recipient() {
    let destination = format!(
        "destinations.app = {{ url = 'http://127.0.0.1:1/', secrets = '{SECRET}', on = ['became.invoice.payed'] }}"
    );
    let database = Database::migrated(&(source("lemonsqueezy") + &destination)).await;
    database.sql("INSERT INTO sources VALUES ('stripe', 'stripe', now())").await;
    database.witness("invoice.paid, became.charge.refunded").await;
    database.sql("SELECT add_queue('any', 'became.subscription.cancelled'), add_queue('ours', 'became.subscription.cancelled', source => 'stripe')").await;
    let said = database.run(&["check"]).await.failure();
    for line in [
        "FAIL  handler witness: `became.charge.refunded` can never match",
        "FAIL  queue ours: `became.subscription.cancelled` can never match; did you mean `became.subscription.canceled`?",
        "FAIL  destination app: `became.invoice.payed` can never match; did you mean `became.invoice.paid`?",
        "checks failed: 3",
    ] {
        assert_has(&said, line);
    }
}

/// An API that has this list of endpoints at `path`, and nothing else.
async fn api_with(path: &'static str, endpoints: Value) -> (String, AbortOnDropHandle<()>) {
    let mut nothing = json!({"data": [], "items": [], "access_token": "t", "expires_in": 3600});
    let lists = "events plans subscriptions transaction_details locations customers invoices payments refunds disputes";
    lists.split(' ').for_each(|list| nothing[list] = json!([]));
    let answer = async move |uri: Uri| {
        (StatusCode::OK, axum::Json(if uri.path() == path { endpoints } else { nothing }))
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let serving = tokio::spawn(async {
        axum::serve(listener, axum::Router::new().fallback(answer)).await.unwrap()
    });
    (url, AbortOnDropHandle::new(serving))
}

#[tokio::test]
async fn it_compares_the_endpoints_events_with_what_is_needed() {
    let database = Database::migrated("").await;
    database.sql("SELECT add_queue('trials', 'customer.subscription.trial_will_end')").await;
    let url = "https://example.com/hooks/webhooks/shop/?x=1";
    let stripe = |url: &str, status: &str, event: &str| json!({"data": [{"url": url, "status": status, "enabled_events": [event]}]});
    let two_hosts = json!({"data": [stripe(url, "enabled", "charge.succeeded")["data"][0], stripe("https://staging.example/webhooks/shop", "enabled", "*")["data"][0]]});
    let at_stripe = "/v1/webhook_endpoints";
    for (provider, path, endpoints, has, lacks) in [
        (
            "stripe",
            at_stripe,
            stripe(url, "enabled", "*"),
            "ok    source shop: the endpoint at example.com sends every event",
            "not send",
        ),
        (
            "stripe",
            at_stripe,
            stripe(url, "enabled", "charge.succeeded"),
            "customer.subscription.trial_will_end",
            "charge.succeeded",
        ),
        ("stripe", at_stripe, stripe(url, "disabled", "*"), "is disabled", "every event"),
        (
            "stripe",
            at_stripe,
            stripe("https://example.com/webhooks/shop2", "enabled", "*"),
            "no endpoint",
            "every event",
        ),
        ("stripe", at_stripe, two_hosts, "at example.com does not send", "at example.com sends"),
        (
            "paddle",
            "/notification-settings",
            json!({"data": [{"destination": url, "active": true, "subscribed_events": [{"name": "price.created"}]}]}),
            "transaction.paid",
            "price.created",
        ),
        (
            "paypal",
            "/v1/notifications/webhooks",
            json!({"webhooks": [{"url": url, "event_types": [{"name": "*"}]}]}),
            "every event that is needed",
            "not send",
        ),
        (
            "polar",
            "/v1/webhooks/endpoints",
            json!({"items": [{"url": url, "enabled": true, "events": ["order.paid"]}]}),
            "refund.created",
            "order.paid",
        ),
        (
            "square",
            "/v2/webhooks/subscriptions",
            json!({"subscriptions": [{"notification_url": url, "enabled": true, "event_types": ["refund.created"]}]}),
            "payment.updated",
            "refund.created",
        ),
        (
            "lemonsqueezy",
            "/v1/webhooks",
            json!({"data": [{"attributes": {"url": url, "events": ["order_created"]}}]}),
            "order_refunded",
            "order_created",
        ),
    ] {
        let (api, _serving) = api_with(path, endpoints).await;
        let more = if provider == "square" { "url = 'https://example.com/', " } else { "" };
        database.configure(&format!(
            "sources.shop = {{ provider = '{provider}', secrets = '{SECRET}', {more}api_key = 'id:key', api_url = '{api}', reconcile.requests_per_second = 1000 }}"
        ));
        let said = database.run(&["check"]).await.out;
        assert!(said.contains(has) && !said.contains(lacks), "{provider}: {said}");
    }
}

#[tokio::test]
async fn it_does_not_say_ok_of_an_endpoint_that_lacks_a_type_which_only_a_recipient_knows() {
    let database = Database::migrated("").await;
    let events = Vec::from_iter(
        tallyhook::internal::PROVIDERS
            .iter()
            .filter(|(name, _)| *name == "stripe")
            .flat_map(|(_, one)| one.guide().event_types()),
    );
    let endpoints = json!({"data": [{"url": "https://example.com/webhooks/shop", "status": "enabled", "enabled_events": events}]});
    let (api, _serving) = api_with("/v1/webhook_endpoints", endpoints).await;
    database.configure(&format!("sources.shop = {{ provider = 'stripe', secrets = '{SECRET}', api_key = 'k', api_url = '{api}', reconcile.requests_per_second = 1000 }}"));
    database.sql("SELECT add_queue('usual', 'invoice.*, became.invoice.paid')").await;
    assert_has(&database.run(&["check"]).await.out, "sends every event that is needed");
    database.sql("SELECT add_queue('rare', 'issuing_card.*')").await;
    assert_has(
        &database.run(&["check"]).await.out,
        "?     source shop: the endpoint at example.com sends what tallyhook needs, but not issuing_card.*",
    );
}

#[tokio::test]
async fn it_finds_test_mode_when_live_a_missing_product_and_a_slip_in_a_feature() {
    let (app, api) = App::with_balance("").await;
    put(&api, "", "prices", json!({"object": "price", "id": "price_real", "created": EPOCH}));
    app.sql(
        "SELECT define_plan('a', '{price_real,prod_1}', '{export,tier1,sso,report,reports}'), set_policy(test_mode => true),
            define_plan('b', '{stripe:price_typo}', '{exprot,tier2,ssl,reports}')",
    )
    .await;
    app.apply(&[&subscription_is("e1", 0, "active")]).await;
    let said = app.run(&["check"]).await.out;
    assert_eq!(
        Vec::from_iter(
            said.lines().filter(|line| line.contains(" plan ") || line.contains("policy"))
        ),
        [
            "warn  plan b: `exprot` is not `export`, which another plan has. Is one a slip?",
            "warn  plan b: `price_typo` is no product or price at stripe, in the mode of its key"
        ]
    );
    app.apply(&[&live(signup(1))]).await;
    assert_has(&app.run(&["check"]).await.failure(), "FAIL  policy: `test_mode` is on");
}

#[tokio::test]
async fn migrate_needs_no_secret() {
    let database = Database::new("").await;
    database.configure(
        "sources.shop.provider = 'paddle'\ndestinations.app.url = 'http://127.0.0.1:1/'",
    );
    assert_has(&database.run(&["migrate"]).await.success(), "Migrations applied");
    assert_has(&database.run(&["serve"]).await.failure(), "secrets");
}
