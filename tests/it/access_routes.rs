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
    assert_eq!(
        ask(&app, "/v1/users/a%2Fb/access").await,
        json!({"access": [], "limits": {}, "credits": {}})
    );
    assert_eq!(
        ask(&app, "/v1/users/ada/access?for=pro&wait=200ms").await,
        json!({"access": [], "limits": {}, "credits": {}, "allowed": false, "result": "pending"})
    );
    let event = adas(0, "active", json!({}));
    let (answer, _) =
        tokio::join!(ask(&app, "/v1/users/ada/access?for=export&wait=60s"), app.send(&event));
    let rows = parse(&app.sql("SELECT json_agg(a) FROM access('ada') a").await);
    assert_eq!(
        answer,
        json!({"access": rows, "limits": {}, "credits": {}, "allowed": true, "result": "reached"})
    );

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
async fn requests_that_share_a_query_get_their_own_answers_and_one_that_fails_fails_alone() {
    let app = shop("").await;
    app.sql("SELECT give_plan(n::text, 'pro') FROM generate_series(0, 198, 2) n").await;
    app.sql(
        "CREATE OR REPLACE FUNCTION tallyhook.credit_names(of_user text) RETURNS SETOF text LANGUAGE plpgsql AS
         $$ BEGIN PERFORM pg_sleep(0.002), 1 / (of_user::integer - 150); END $$",
    )
    .await;
    let paths = Vec::from_iter((0..200).map(|user| format!("/v1/users/{user}/access?for=pro")));
    let answers = join_all(paths.iter().map(|path| app.admin(path))).await;
    for (user, (status, body)) in answers.iter().enumerate() {
        let answer = parse(body);
        let found = json!([status, answer["allowed"], answer["access"][0]["user_id"]]);
        let expected = match user {
            150 => json!([503, null, null]),
            _ if user % 2 == 0 => json!([200, true, user.to_string()]),
            _ => json!([200, false, null]),
        };
        assert_eq!(found, expected);
    }
}

#[tokio::test]
async fn each_token_opens_only_its_own_routes_on_either_listener() {
    let tokens = format!("admin.app_token = '{APP_TOKEN}'\nadmin.read_token = 'reader'\n");
    let mut app = App::start(&tokens).await;
    let status = async |address, request: &str, token: &str| {
        let (method, path) = request.split_once(' ').unwrap();
        answer(
            http()
                .request(method.parse().unwrap(), format!("http://{address}{path}"))
                .bearer_auth(token),
        )
        .await
        .0
    };
    assert_eq!(status(app.server.public, "GET /v1/users/ada/access", APP_TOKEN).await, 404);
    assert_eq!(
        [
            status(app.server.admin, "GET /events", TOKEN).await,
            status(app.server.admin, "GET /events", APP_TOKEN).await
        ],
        [200, 401]
    );
    app.restart(&(tokens + "server.api = true")).await;
    for address in [app.server.public, app.server.admin] {
        for (request, expected) in [
            ("GET /v1/users/ada/access", [200, 200, 401]),
            ("GET /v1/objects/stripe/cs_1", [200, 200, 401]),
            ("GET /v1/openapi.json", [200, 200, 200]),
            ("PUT /v1/users/team/members/ada", [200, 403, 401]),
            ("POST /v1/users/ada/portal", [400, 403, 401]),
        ] {
            assert_eq!(
                join_all(
                    [APP_TOKEN, "reader", "wrong"].map(|token| status(address, request, token))
                )
                .await,
                expected,
                "{request}"
            );
        }
    }
    for request in ["GET /", "GET /events", "GET /metrics", "GET /sign-in"] {
        assert_eq!(status(app.server.public, request, TOKEN).await, 404);
    }
    app.apply(&[&signup(1)]).await;
}

#[tokio::test]
async fn limits_credits_members_and_links_need_no_database() {
    let app = App::start("").await;
    app.sql(r#"SELECT define_plan('free', '{}', limits => '{"projects": 3}', allowance => '{"tokens": 100}'), set_policy(default_plan => 'free', test_mode => true),
        define_plan('pro', '{prod_1}', limits => '{"projects": "unlimited", "gigabytes": 2.5}', per_seat => true)"#).await;
    app.apply(&[&subscription_is("evt_1", 0, "active")]).await;
    let spend = |amount: Value, key| json!({"name": "tokens", "amount": amount, "key": key});
    for (request, body, status, expected) in [
        (
            "GET ada/access",
            json!({}),
            200,
            json!({"limits": {"projects": 3, "gigabytes": 0}, "credits": {"tokens": 100}}),
        ),
        ("POST ada/spend", spend(json!(30), "job"), 200, json!({"spent": true, "balance": 70})),
        ("POST ada/spend", spend(json!(30), "job"), 200, json!({"spent": true, "balance": 70})),
        ("POST ada/spend", spend(json!(71), "big"), 200, json!({"spent": false, "balance": 70})),
        ("POST ada/spend", spend(json!(31), "job"), 400, json!({"error": "bad_request"})),
        (
            "POST ada/spend",
            spend(json!(1.5), "half"),
            400,
            json!({"message": "amount must be a whole number from 1 to 10^15, and is 1.5"}),
        ),
        ("POST ada/spend", json!(["tokens", 1, null]), 400, json!({"error": "bad_request"})),
        ("POST ada/spend", json!({"name": "x".repeat(20_000)}), 413, json!({"error": "too_large"})),
        ("GET ada/spend", json!({}), 405, json!({"error": "wrong_method"})),
        ("PUT ada/spends/job", json!({"amount": 130}), 200, json!({"balance": -30})),
        ("PUT bob/spends/job", json!({"amount": 0}), 404, json!({"error": "not_found"})),
        ("PUT team/links/stripe/cus_1", json!({}), 200, json!({})),
        (
            "GET team/customers",
            json!({}),
            200,
            json!({"customers": [{"source": "stripe", "account": null, "livemode": null, "customer_id": "cus_1", "linked": true}]}),
        ),
        ("PUT team/members/ada", json!({}), 200, json!({"seated": true})),
        ("PUT team/members/bob", json!({}), 200, json!({"seated": false})),
        ("PUT ada/members/eve", json!({}), 400, json!({"error": "bad_request"})),
        (
            "GET ada/access?for=pro",
            json!({}),
            200,
            json!({"allowed": true, "limits": {"projects": "unlimited", "gigabytes": 2.5}}),
        ),
        ("DELETE team/members/ada", json!({}), 200, json!({})),
        ("GET bob/access?for=pro", json!({}), 200, json!({"allowed": true})),
        ("DELETE bob/links/stripe/cus_1", json!({}), 404, json!({"error": "not_found"})),
        ("DELETE team/links/stripe/cus_1", json!({}), 200, json!({})),
        ("GET bob/access?for=pro", json!({}), 200, json!({"allowed": false})),
    ] {
        let answer = call(&app.server, request, body).await;
        assert_eq!(answer, (status, with(answer.1.clone(), expected)), "{request}");
    }
    app.check("SELECT action, actor LIKE '% via api', details ->> 'user_id' FROM audit_log WHERE action LIKE '%link%'", "link_user|t|team\nunlink_user|t|team").await;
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
