//! Asking over HTTP what a user may do, and the success page.

use crate::support::*;

const APP_TOKEN: &str = "a-token-for-the-application";

async fn ask(app: &App, path: &str) -> Value {
    let (status, body) = app.admin(path).await;
    assert_eq!(status, 200, "{body}");
    parse(&body)
}

fn subscription_checkout() -> Value {
    adas_order(
        json!({"mode": "subscription", "subscription": "sub_1", "customer": "cus_1", "metadata": {}}),
    )
}

#[tokio::test]
async fn the_route_lists_access_and_waits_for_it() {
    let app = shop("").await;
    assert_eq!(ask(&app, "/v1/users/a%2Fb/access").await, json!({"access": []}));
    assert_eq!(
        ask(&app, "/v1/users/ada/access?for=pro&wait=200ms").await,
        json!({"access": [], "result": "pending"})
    );
    let event = adas(0, "active", json!({}));
    let (answer, _) =
        tokio::join!(ask(&app, "/v1/users/ada/access?for=export&wait=60s"), app.send(&event));
    let rows = parse(&app.sql("SELECT json_agg(a) FROM access('ada') a").await);
    assert_eq!(answer, json!({"access": rows, "result": "reached"}));

    for (query, expected) in [
        ("%20/access", "`user_id` must be"),
        ("a%00/access", "`user_id` must be"),
        ("ada/access?for=", "`for` must be"),
        ("ada/access?fro=pro", "unknown field `fro`"),
        ("ada/access?wait=1s", "`wait` needs `for`"),
        ("ada/access?for=pro&wait=2m", "`wait` must be at most"),
        ("ada/access?for=pro&checkout=cs_1", "`source` and `checkout` go together"),
        ("ada/access?for=pro&checkout=cs_1&source=shop", "unknown_source"),
    ] {
        let (status, body) = app.admin(&format!("/v1/users/{query}")).await;
        assert_eq!(status / 100, 4);
        assert_has(&body, expected);
    }
}

#[tokio::test]
async fn the_app_token_opens_the_two_routes_and_nothing_else() {
    let app = App::start(&format!("admin.app_token = '{APP_TOKEN}'\n")).await;
    let status = async |path: &str, token: &str| {
        answer(http().get(format!("http://{}{path}", app.server.admin)).bearer_auth(token)).await.0
    };
    for path in ["/v1/users/ada/access", "/v1/objects/stripe/cs_1"] {
        assert_eq!([status(path, APP_TOKEN).await, status(path, "wrong").await], [200, 401]);
    }
    assert_eq!(status("/events", TOKEN).await, 200);
    assert_ne!(status("/events", APP_TOKEN).await, 200);
}

#[tokio::test]
async fn with_no_webhook_at_all_both_routes_fetch_until_the_buyer_has_access() {
    for path in [
        "/v1/objects/stripe/ID?until=paid&wait=60s",
        "/v1/users/ada/access?for=PLAN&wait=60s&source=stripe&checkout=ID",
    ] {
        let (app, api) = App::with_api("").await;
        app.sql(PLANS).await;
        put(&api, "", "checkout/sessions", subscription_checkout()["data"]["object"].clone());
        put(&api, "", "subscriptions", subscription("sub_1", "active"));
        put(
            &api,
            "",
            "checkout/sessions",
            adas_order(json!({"id": "cs_2", "metadata": {}}))["data"]["object"].clone(),
        );
        put_lines(&api, "cs_2", &[("prod_life", 1, 1000)]);
        let buy = async |id, plan| {
            assert_eq!(
                ask(&app, &path.replace("ID", id).replace("PLAN", plan)).await["result"],
                "reached"
            );
            app.check(&format!("SELECT can('ada', '{plan}')"), "t").await;
        };
        tokio::join!(buy("cs_1", "pro"), buy("cs_2", "lifetime"));
    }
}

#[tokio::test]
async fn without_a_key_paid_waits_for_the_subscription_only_where_plans_are_defined() {
    let app = App::start("").await;
    let result =
        async || ask(&app, "/v1/objects/stripe/cs_1?until=paid&wait=100ms").await["result"].clone();
    app.apply(&[&subscription_checkout(), &subscription_is("evt_1", 0, "incomplete")]).await;
    assert_eq!(result().await, "reached");
    app.sql(PLANS).await;
    assert_eq!(result().await, "pending");
    app.apply(&[&subscription_is("evt_2", 1, "active")]).await;
    assert_eq!(result().await, "reached");
}
