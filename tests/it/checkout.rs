//! Checkout and portal links.

use crate::support::*;

const SESSIONS: &str = "/v1/checkout/sessions";
pub const SOLD: &str = "SELECT set_policy(test_mode => true), define_plan('pro', '{prod_1,lemonsqueezy:1}', '{export}'),
    define_plan('pack', '{price_pack,pri_pack,polar:prod_pack,12}', credits => '{\"tokens\": 500}'),
    define_plan('more', '{prod_more}', limits => '{\"projects\": {\"each\": 10}}')";

pub async fn open(providers: &[&str]) -> (App, Storefront) {
    let front = Storefront::start().await;
    let app =
        App::start(&String::from_iter(providers.iter().map(|provider| front.settings(provider))))
            .await;
    app.sql(SOLD).await;
    (app, front)
}

pub fn order(price: &str) -> Value {
    json!({"price": price, "success_url": "https://shop.example/thanks?id={CHECKOUT_SESSION_ID}"})
}

async fn link(app: &App, user: &str, order: Value) -> Value {
    let (status, link) = call(&app.server, &format!("POST {user}/checkout"), order).await;
    assert_eq!(status, 200, "{link}");
    link
}

/// The status and the code.
async fn refusal(app: &App, request: &str, body: Value) -> String {
    let (status, answer) = call(&app.server, request, body).await;
    assert!(!answer.to_string().contains(WRITE_KEY), "{answer}");
    format!("{status} {}", answer["error"].as_str().unwrap_or_else(|| panic!("{answer}")))
}

async fn portal(app: &App, user: &str) -> String {
    let (_, answer) = call(
        &app.server,
        &format!("POST {user}/portal"),
        json!({"return_url": "https://shop.example/"}),
    )
    .await;
    answer
        .get("url")
        .unwrap_or(&answer["error"])
        .as_str()
        .unwrap()
        .replace("https://portal.example/", "")
}

/// `ada`'s subscription, as of a moment ago.
fn adas_now(second: i64, status: &str, changes: Value) -> Value {
    dated(now() - 100 + second, adas(second, status, changes))
}

#[tokio::test]
async fn parallel_clicks_on_two_replicas_make_one_customer_and_one_link_at_every_processor() {
    for (provider, [price, _]) in PRICES {
        let (app, front) = open(&[provider]).await;
        let other = app.replica(&[]).await;
        let asked = with(order(price), json!({"email": "ada@example.com"}));
        let click = async |at: usize| {
            call([&app.server, &other][at % 2], "POST ada/checkout", asked.clone()).await
        };
        let mut answers = join_all((0..20).map(click)).await;
        answers.push(click(0).await);
        answers.dedup();
        assert!(answers.len() == 1 && answers[0].0 == 200, "{provider}: {answers:?}");
        // Polar makes its customer when they pay.
        assert_eq!(front.shelf().made.len(), if provider == "polar" { 1 } else { 2 }, "{provider}");
        let customer = app.sql("SELECT customer_id FROM user_customers WHERE user_id = 'ada' AND linked AND NOT livemode").await;
        assert_eq!(
            portal(&app, "ada").await,
            if provider == "polar" { "no_customer" } else { &customer }
        );
        assert_ne!(link(&app, "bob", order(price)).await, answers[0].1);
        app.check("SELECT count(*) FROM checkout_turns", "0").await;
    }
}

#[tokio::test]
async fn a_kill_or_a_lost_reply_at_stripe_makes_nothing_twice() {
    let (mut app, front) = open(&["stripe"]).await;
    for (path, email) in [("/v1/customers", "first@example.com"), (SESSIONS, "second@example.com")]
    {
        front.hold(Some(path));
        let has_arrived = until("the processor has it", async || !front.posts_to(path).is_empty());
        tokio::select! {
            answer = call(&app.server, "POST ada/checkout", with(order("price_1"), json!({"email": email}))) => panic!("{answer:?}"),
            () = has_arrived => {}
        }
        app.check("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND xact_start < now() - interval '2 seconds'", "0").await;
        app.restart(&front.settings("stripe")).await;
    }
    front.hold(None);
    link(&app, "ada", with(order("price_1"), json!({"email": "second@example.com"}))).await;
    for path in ["/v1/customers", SESSIONS] {
        front.shelf().fault = Some((path, 504, true));
        assert_eq!(
            refusal(&app, "POST bob/checkout", order("price_1")).await,
            "502 processor_unavailable"
        );
    }
    front.shelf().fault = None;
    link(&app, "bob", order("price_1")).await;
    assert_eq!([front.count("cus_"), front.count("cs_")], [2, 2]);
    app.check("SELECT count(email) FROM made_customers", "0").await;
}

#[tokio::test]
async fn a_processor_that_is_slow_down_or_refusing_says_which_and_holds_nothing_up() {
    let (mut app, front) = open(&["stripe"]).await;
    // Stripe would repeat a 400 or a 500 for as long as the idempotency key is the same.
    for (status, expected) in [
        (500, "unavailable"),
        (400, "refused"),
        (401, "refused"),
        (403, "refused"),
        (429, "unavailable"),
    ] {
        front.shelf().fault = Some((SESSIONS, status, false));
        assert_eq!(
            refusal(&app, "POST ada/checkout", order("price_1")).await,
            format!("502 processor_{expected}")
        );
    }
    front.shelf().fault = None;
    link(&app, "ada", order("price_1")).await;

    front.hold(Some(SESSIONS));
    let slow =
        join_all((0..30).map(async |user| {
            refusal(&app, &format!("POST {user}/checkout"), order("price_1")).await
        }));
    let others = async {
        until("all are waiting", async || front.count("cs_") == 31).await;
        app.apply(&[&subscribed(1)]).await;
        assert_eq!(call(&app.server, "GET 1/access?for=pro", Value::Null).await.1["allowed"], true);
    };
    assert!(tokio::join!(slow, others).0.iter().all(|answer| answer == "504 processor_timeout"));
    assert!(!app.server.log().contains(WRITE_KEY));

    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    app.restart(&front.settings("stripe").replace(&front.url, &format!("http://{closed}"))).await;
    assert_eq!(
        refusal(&app, "POST ada/checkout", order("price_1")).await,
        "502 processor_unavailable"
    );
}

#[tokio::test]
async fn a_plan_is_sold_once_and_an_add_on_or_a_pack_again() {
    let (app, front) = open(&["stripe", "paddle"]).await;
    let monthly = link(&app, "ada", order("stripe:price_1")).await;
    let yearly = link(&app, "ada", order("stripe:price_yearly")).await;
    assert_eq!(front.shelf().made[monthly["id"].as_str().unwrap()]["status"], "expired");
    // It is paid, and no webhook has come yet.
    front.set_status(&yearly["id"], "complete");
    for price in ["stripe:price_yearly", "stripe:price_1", "paddle:pri_1"] {
        assert_eq!(
            refusal(&app, "POST ada/checkout", order(price)).await,
            "409 already_subscribed"
        );
    }
    for (second, status) in (0..).zip(["trialing", "active", "past_due", "paused"]) {
        app.apply(&[&adas_now(second, status, json!({}))]).await;
        assert_eq!(
            refusal(&app, "POST ada/checkout", order("paddle:pri_1")).await,
            "409 already_subscribed",
            "{status}"
        );
    }
    app.sql("SELECT add_member('ada', 'bob'), give_plan('bob', 'pro')").await;
    link(&app, "bob", order("stripe:price_1")).await;

    let more = json!({"id": "sub_2", "items": {"data": [{"price": {"id": "price_more", "product": "prod_more"}, "quantity": 1}]}});
    app.apply(&[&adas_now(0, "active", more), &adas_now(9, "canceled", json!({}))]).await;
    for price in ["stripe:price_more", "stripe:price_pack"] {
        let first = link(&app, "ada", order(price)).await;
        front.set_status(&first["id"], "complete");
        assert_ne!(link(&app, "ada", order(price)).await, first);
    }
    assert_ne!(link(&app, "ada", order("stripe:price_yearly")).await, yearly);
    assert_eq!(front.count("cus_"), 2);
}

#[tokio::test]
async fn a_trial_is_given_once_for_each_user_and_plan_at_any_processor() {
    let (app, front) = open(&PRICES.map(|(provider, _)| provider)).await;
    let trial = |price| with(order(price), json!({"trial_days": 14}));
    link(&app, "ada", trial("stripe:price_1")).await;
    link(&app, "ada", trial("paddle:pri_trial")).await;
    assert_eq!(refusal(&app, "POST ada/checkout", trial("paddle:pri_1")).await, "400 bad_request");
    app.apply(&[&adas_now(0, "trialing", json!({})), &adas_now(1, "canceled", json!({}))]).await;
    for price in ["stripe:price_1", "stripe:price_more", "polar:prod_1", "lemonsqueezy:11"] {
        link(&app, "ada", trial(price)).await;
    }
    let days = Value::from_iter(
        front
            .posts_to(SESSIONS)
            .iter()
            .map(|one| one["subscription_data[trial_period_days]"].clone()),
    );
    assert_eq!(days, json!(["14", null, "14"]));
    assert_eq!(front.posts_to("/v1/checkouts/")[0]["allow_trial"], false);
    assert_eq!(
        front.posts_to("/v1/checkouts")[0]["data"]["attributes"]["checkout_options"]["skip_trial"],
        true
    );
    assert_eq!(
        refusal(&app, "POST ada/checkout", order("paddle:pri_trial")).await,
        "409 trial_used"
    );
}

#[tokio::test]
async fn what_a_session_carries_gives_its_buyer_what_they_bought_with_no_api_key() {
    let (app, front) = open(&["stripe"]).await;
    app.sql("SELECT set_policy(user_keys => '{reference,metadata.account,metadata.user_id}')")
        .await;
    let id =
        link(&app, "a%26b", with(order("price_pack"), json!({"quantity": 3}))).await["id"].clone();
    let sent = front.posts_to(SESSIONS).remove(0);
    for field in
        ["client_reference_id", "metadata[account]", "payment_intent_data[metadata][account]"]
    {
        assert_eq!(sent[field], "a&b", "{sent}");
    }
    let metadata = sent.as_object().unwrap().iter().filter_map(|(name, value)| {
        Some((name.strip_prefix("metadata[")?.trim_end_matches(']'), value.clone()))
    });
    app.apply(&[&adas_order(
        json!({"id": id, "client_reference_id": null, "metadata": Value::from_iter(metadata)}),
    )])
    .await;
    app.check("SELECT credits('a&b', 'tokens')", "1500").await;
    // The webhook says that it is paid, though the API does not yet.
    assert_ne!(
        link(&app, "a%26b", with(order("price_pack"), json!({"quantity": 3}))).await["id"],
        id
    );
}

#[tokio::test]
async fn a_portal_opens_only_on_the_users_own_customer() {
    let (app, front) = open(&["stripe", "paddle"]).await;
    let customer = |id: &str, second, fields| {
        event(
            &format!("evt_{id}_{second}"),
            "customer.updated",
            second,
            with(json!({"object": "customer", "id": id}), fields),
        )
    };
    app.apply(&[
        &adas_now(0, "active", json!({})),
        &customer("cus_1", 0, json!({"metadata": {"user_id": "bob"}})),
    ])
    .await;
    assert_eq!([portal(&app, "ada").await, portal(&app, "bob").await], ["no_customer", "cus_1"]);
    app.sql("SELECT link_user('ada', 'stripe', 'cus_1'), link_user('ada', 'stripe', 'cus_0')")
        .await;
    assert_eq!([portal(&app, "ada").await, portal(&app, "bob").await], ["cus_1", "no_customer"]);
    let others = [json!({"livemode": true}), json!({"account": "acct_connected"})];
    for (id, changes) in ["cus_live", "cus_connected"].into_iter().zip(others) {
        app.apply(&[&with(customer(id, 0, json!({"metadata": {"user_id": "eve"}})), changes)])
            .await;
    }
    app.apply(&[&customer(
        "cus_gone",
        0,
        json!({"metadata": {"user_id": "eve"}, "deleted": true}),
    )])
    .await;
    assert_eq!(portal(&app, "eve").await, "no_customer");

    // Paddle names the customer that has an email already. It is the user's only if it was made for them.
    let asked = with(order("paddle:pri_1"), json!({"email": "carol@example.com"}));
    front.shelf().fault = Some(("/customers", 504, true));
    assert_eq!(
        refusal(&app, "POST carol/checkout", asked.clone()).await,
        "502 processor_unavailable"
    );
    front.shelf().fault = None;
    for user in ["eve", "carol"] {
        link(&app, user, asked.clone()).await;
    }
    assert_eq!(
        [portal(&app, "eve").await, portal(&app, "carol").await],
        ["no_customer", "ctm_100"]
    );

    app.sql("SELECT erase('paddle', 'ctm_100')").await;
    let traces = "SELECT (SELECT count(*) FROM audit_log a WHERE a::text LIKE '%carol%') + (SELECT count(*) FROM made_customers WHERE user_id = 'carol')
        + count(*) FROM checkout_links WHERE user_id = 'carol'";
    app.check(traces, "0").await;
}

#[tokio::test]
async fn a_request_that_would_give_its_buyer_nothing_makes_nothing() {
    let (mut app, front) = open(&["stripe", "polar"]).await;
    let stripe = |changes| with(order("stripe:price_1"), changes);
    for (asked, expected) in [
        (order("price_1"), "400 bad_request"),
        (order("stripe:price_unknown"), "400 unknown_price"),
        (order("stripe:price_other"), "400 not_in_plan"),
        (stripe(json!({"source": "shop"})), "404 unknown_source"),
        (stripe(json!({"success_url": "javascript:alert(1)"})), "400 bad_request"),
        (stripe(json!({"quantity": 0})), "400 bad_request"),
        (stripe(json!({"seats": 2})), "400 bad_request"),
        (stripe(json!({"email": "a\u{0}@b"})), "400 bad_request"),
        (stripe(json!({"price": "stripe:price_pack", "trial_days": 7})), "400 bad_request"),
    ] {
        assert_eq!(refusal(&app, "POST ada/checkout", asked.clone()).await, expected, "{asked}");
    }
    app.sql(
        "INSERT INTO source_keys (source, owner, is_proved) VALUES ('stripe', 'acct_ours', true)",
    )
    .await;
    assert_eq!(refusal(&app, "POST ada/checkout", stripe(json!({}))).await, "409 wrong_account");
    assert_has(&app.run(&["check"]).await.failure(), "acct_of_the_write_key");
    assert!(front.shelf().calls.iter().all(|call| call.method == "GET"));
    // A plan says where this one is sold.
    link(&app, "ada", order("prod_pack")).await;

    app.restart("").await;
    assert_eq!(refusal(&app, "POST ada/checkout", order("price_1")).await, "409 no_write_key");
    for (settings, complaint) in [
        (
            "sources.stripe.api_key = 'rk_live_1'\nsources.stripe.write_key = 'rk_test_1'".into(),
            "`write_key` is of the other mode than `api_key`",
        ),
        (
            source("square")
                + "sources.square.url = 'https://a.example'\nsources.square.write_key = 'k'",
            "cannot honour `write_key`",
        ),
    ] {
        app.configure(&settings);
        assert_has(&app.run(&["status"]).await.failure(), complaint);
    }
}
