//! What a user may do: plans, states and history.

use crate::support::*;

#[tokio::test]
async fn a_user_can_use_the_plan_features_and_product_of_their_subscription() {
    let app = App::start("").await;
    app.apply(&[&adas(0, "active", json!({}))]).await;
    app.check(
        "SELECT user_id, plan, state, kind, id FROM grants",
        "ada|NULL|active|subscription|sub_1",
    )
    .await;
    app.check("SELECT can('ada', 'prod_1'), has_access('cus_1', 'prod_1'), has_access('cus_1', 'prod_1', livemode => false)", "f|f|t").await;

    app.sql(PLANS).await;
    for name in ["pro", "export", "prod_1", "price_1", "stripe:prod_1"] {
        app.check(&format!("SELECT can('ada', '{name}'), can('bob', '{name}')"), "t|f").await;
    }
    app.check(
        "SELECT can('ada', 'lifetime'), can('ada', 'paddle:prod_1'), can('Ada', 'pro')",
        "f|f|f",
    )
    .await;
    app.check(
        "SELECT * FROM access('ada')",
        "ada|pro|{export}|prod_1|price_1|1|active|NULL|f|stripe|NULL|f|cus_1|subscription|sub_1|NULL|NULL|NULL|renews",
    )
    .await;

    app.sql(
        "SELECT define_plan('pro', '{paddle:prod_1}'), define_plan('any', '{\" stripe:price_1\"}')",
    )
    .await;
    app.check("SELECT plan FROM access('ada')", "any").await;
    app.sql("SELECT remove_plan('any')").await;
    app.check("SELECT plan IS NULL FROM access('ada')", "t").await;
    app.sql(PLANS).await;
    app.sql(PLANS).await;
    app.check(
        "SELECT string_agg(action, ' ' ORDER BY id) FROM audit_log",
        "set_policy define_plan define_plan define_plan define_plan remove_plan define_plan",
    )
    .await;
}

#[tokio::test]
async fn each_status_has_its_state_and_its_end() {
    let app = shop("").await;
    let period = |day: i64| json!({"current_period_end": EPOCH + day * DAY});
    let pause = json!({"pause_collection": {"behavior": "void"}});
    // The day of the event, and the state and the day on which access ends.
    let steps = [
        (0, "incomplete", json!({}), "pending|NULL|f"),
        (1, "trialing", json!({}), "trial|NULL|t"),
        (2, "paused", json!({}), "paused|NULL|f"),
        (3, "active", json!({"cancel_at": EPOCH + 20 * DAY}), "leaving|20|t"),
        (4, "active", with(period(30), json!({"cancel_at_period_end": true})), "leaving|30|t"),
        (5, "active", with(period(30), pause.clone()), "paused|30|t"),
        (31, "active", with(period(60), pause), "paused|30|f"),
        (32, "active", period(60), "active|NULL|t"),
        (60, "past_due", period(90), "grace|67|t"),
        (61, "past_due", json!({"cancel_at": EPOCH + 63 * DAY}), "grace|63|t"),
        (62, "unpaid", json!({}), "ended|NULL|f"),
        (90, "past_due", period(120), "grace|67|f"),
        (91, "active", json!({}), "active|NULL|t"),
        (92, "past_due", json!({}), "grace|99|t"),
        (93, "canceled", period(120), "ended|NULL|f"),
    ];
    for (day, status, changes, expected) in steps {
        app.apply(&[&adas(day * DAY, status, changes)]).await;
        let select = format!(
            "SELECT state, extract(day FROM until - {}), can('ada', 'pro', {}) FROM grants",
            at(0),
            at(day * DAY)
        );
        assert_eq!(app.sql(&select).await, expected, "day {day}");
    }
}

#[tokio::test]
async fn grace_is_the_plans_or_the_policys_and_ends_to_the_second() {
    let app = shop("").await;
    app.apply(&[&adas(0, "past_due", json!({}))]).await;
    let around = |second| {
        format!("SELECT can('ada', 'pro', {}), can('ada', 'pro', {})", at(second - 1), at(second))
    };
    app.check(&around(7 * DAY), "t|f").await;
    app.sql("SELECT set_policy(grace => '2 days')").await;
    app.check(&around(2 * DAY), "t|f").await;
    app.sql("SELECT define_plan('pro', '{prod_1}', grace => '1 hour')").await;
    app.check(&around(3600), "t|f").await;
    app.check(
        "SELECT user_keys, grace, test_mode FROM policy",
        "{metadata.user_id,reference}|2 days|t",
    )
    .await;
}

#[tokio::test]
async fn grace_and_history_are_the_same_in_every_order_and_outlive_retention() {
    let app = shop("retention.payloads = '1s'\n").await;
    let step = |second, from: &str, to| after(json!({"status": from}), adas(second, to, json!({})));
    // It recovers within the second of a failure, so the second run starts later.
    let events = [
        adas(0, "active", json!({})),
        step(10, "active", "past_due"),
        step(10, "past_due", "active"),
        step(20, "active", "past_due"),
        adas(30, "past_due", json!({})),
    ];
    app.apply_side_by_side(&every_order(&events)).await;
    app.until("SELECT count(payload) FROM events", "0").await;
    app.run(&["rebuild"]).await.success();
    app.check(
        &format!("SELECT count(*), state, until - {} FROM grants GROUP BY 2, 3", at(7 * DAY)),
        "120|grace|00:00:20",
    )
    .await;
    let histories = format!(
        "SELECT count(*), told FROM (
             SELECT string_agg(extract(epoch FROM at - {})::int || ' ' || status, ', ' ORDER BY number) AS told
             FROM subscription_history GROUP BY subscription_id) h GROUP BY 2",
        at(0)
    );
    app.check(&histories, "120|0 active, 10 past_due, 10 active, 20 past_due").await;
    app.check(
        "SELECT DISTINCT items, cancel_at, paused FROM subscription_history",
        r#"[{"price_id": "price_1", "quantity": 1, "product_id": "prod_1"}]|NULL|f"#,
    )
    .await;
}

#[tokio::test]
async fn a_recovery_whose_event_was_lost_still_ends_the_run_of_failure() {
    let app = shop("").await;
    let again = after(json!({"status": "active"}), adas(30 * DAY, "past_due", json!({})));
    app.apply(&[&again, &adas(0, "past_due", json!({}))]).await;
    app.check(&format!("SELECT until = {} FROM grants", at(37 * DAY)), "t").await;
}

#[tokio::test]
async fn a_subscription_is_uncertain_three_days_after_its_period() {
    let app = shop("").await;
    for (second, hours, expected) in [(0, 71, "f"), (1, 73, "t")] {
        app.apply(&[&adas(second, "active", json!({"current_period_end": now() - hours * 3600}))])
            .await;
        app.check("SELECT uncertain FROM access('ada')", expected).await;
    }
}

#[tokio::test]
async fn a_gift_gives_access_until_its_end_or_until_it_is_taken() {
    let app = shop("").await;
    app.sql("SELECT set_policy(test_mode => false), give_plan('ada', 'pro', now() + '1 day', 'beta tester')").await;
    app.check("SELECT can('ada', 'export'), can('ada', 'export', now() + '1 day')", "t|f").await;
    app.sql("SELECT give_plan('ada', 'pro')").await;
    app.check(
        "SELECT plan, state, until, kind FROM access('ada', now() + '9 years')",
        "pro|given|NULL|gift",
    )
    .await;
    app.sql("SELECT take_plan('ada', 'pro')").await;
    app.check("SELECT can('ada', 'pro')", "f").await;
    app.check(
        "SELECT action, note FROM audit_log WHERE details ->> 'user_id' = 'ada' ORDER BY id",
        "give_plan|beta tester\ngive_plan|NULL\ntake_plan|NULL",
    )
    .await;
}

#[tokio::test]
async fn a_bad_argument_gets_an_error_that_names_it() {
    let app = shop("").await;
    app.apply(&[&adas(0, "active", json!({})), &adas_order(json!({"mode": "subscription"}))]).await;
    let cases = [
        ("can(' ', 'pro')", "user_id must not be null or blank"),
        ("can(NULL, 'pro')", "user_id must not be null or blank"),
        ("can('ada', '')", "name must not be"),
        ("can('ada', 'pro', NULL)", "at must not be null"),
        ("access('')", "user_id must not be"),
        ("access(repeat('x', 256))", "user_id is longer than 255 bytes"),
        ("define_plan('', '{a}')", "name must not be"),
        ("define_plan('x', NULL)", "products must not be null"),
        ("define_plan('x', '{a,\"\"}')", "an entry of products must not be"),
        ("define_plan('x', '{a}', '{NULL}')", "an entry of features must not be"),
        ("define_plan('x', '{a}', grace => '-1 day')", "grace must not be negative"),
        ("define_plan('x', '{a}', lasts => '-1 second')", "lasts must not be negative"),
        ("define_plan('x', '{a}', lasts => '300000 years')", "lasts is longer than"),
        ("remove_plan('gold')", "there is no plan named gold"),
        ("set_policy('{user_id}')", "unknown key user_id in user_keys"),
        ("set_policy('{metadata.}')", "unknown key metadata. in"),
        ("set_policy(grace => '-1 day')", "grace must not be negative"),
        ("link_user('', 'stripe', 'cus_1')", "user_id must not be"),
        ("link_user('ada', 'stripe', ' ')", "id must not be"),
        ("link_user('ada', 'strip', 'cus_1')", "there is no source named strip"),
        ("link_user('ada', 'stripe', 'ch_1', 'payment')", "unknown kind payment"),
        ("link_user('ada', 'stripe', 'sub_1', 'customer')", "kind is customer, but sub_1"),
        (
            "link_user('ada', 'stripe', 'cs_1', 'order')",
            "cs_1 is that of a subscription's checkout",
        ),
        ("unlink_user('stripe', 'cus_1')", "the customer cus_1 has no link"),
        ("give_plan('ada', 'gold')", "there is no plan named gold"),
        ("give_plan('', 'pro')", "user_id must not be"),
        ("take_plan('ada', 'gold')", "there is no plan named gold"),
        ("take_plan('ada', 'pro')", "was not given the plan pro"),
    ];
    for (call, expected) in cases {
        assert_has(&app.try_sql(&format!("SELECT {call}")).await.unwrap_err(), expected);
    }
}

#[tokio::test]
async fn the_app_level_reads_and_links_and_only_an_operator_decides() {
    let app = shop("").await;
    app.witness(ACCESS_AND_PURCHASES).await;
    app.apply(&[&adas(0, "past_due", json!({})), &adas_order(json!({}))]).await;
    let reads = "SELECT can('ada', 'lifetime'), (SELECT count(*) FROM access('ada')), link_user('bob', 'stripe', 'cus_9'),
        unlink_user('stripe', 'cus_9'), (SELECT count(g.*::text) FROM grants g), (SELECT count(p.*::text) FROM purchases p),
        (SELECT count(*) FROM subscription_history), (SELECT count(*) FROM plans, policy)";
    let decisions = [
        "define_plan('x', '{x}')",
        "give_plan('ada', 'x')",
        "take_plan('ada', 'x')",
        "remove_plan('x')",
        "set_policy(grace => '1 day')",
    ];
    for (level, may_decide) in [("app", false), ("support", false), ("operator", true)] {
        let role = app.role(level).await;
        let as_role = async |sql: &str| app.try_sql(&format!("SET LOCAL ROLE {role}; {sql}")).await;
        assert_eq!(as_role(reads).await.as_deref(), Ok("t|1|||2|1|1|2"));
        for decision in decisions {
            assert_eq!(
                as_role(&format!("SELECT {decision}")).await.is_ok(),
                may_decide,
                "{level}: {decision}"
            );
        }
    }
}

/// Functions keep the plans that they made while the tables were nearly empty.
#[tokio::test]
async fn a_look_up_reads_only_its_own_users_rows_however_the_tables_have_grown() {
    let app = shop("").await;
    let users = |numbers: std::ops::Range<usize>| {
        numbers.flat_map(|number| {
            let (user, intent) = (format!("u{number}"), format!("pi_{number}"));
            let subscription = json!({
                "id": format!("sub_{number}"), "customer": format!("cus_{number}"), "metadata": {"user_id": user, "seats": "u7"},
            });
            let order = json!({"id": format!("cs_{number}"), "client_reference_id": user, "payment_intent": intent});
            let paid = charge(json!({"id": format!("ch_{number}"), "payment_intent": intent, "amount_refunded": 5}));
            [adas(0, "past_due", subscription), adas_order(order), event(&format!("evt_{number}"), "charge.refunded", 0, paid)]
        })
    };
    let mut connection = app.pool.acquire().await.unwrap();
    let mut check = async |look_ups: &[&str]| {
        let rows_read = "SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0))::bigint FROM pg_stat_xact_user_tables;";
        for look_up in look_ups {
            // As in the server's own transactions.
            let settings =
                if look_up.contains("FROM") { "" } else { "SET LOCAL enable_bitmapscan = off;" };
            let sql = sqlx::AssertSqlSafe(format!("{settings} {rows_read} {look_up}; {rows_read}"));
            let rows = sqlx::raw_sql(sql).fetch_all(&mut *connection).await.unwrap();
            let [before, after]: [i64; 2] =
                [&rows[0], &rows[rows.len() - 1]].map(|row| sqlx::Row::get(row, 0));
            let most = "SELECT string_agg(relname, ', ') FROM pg_class WHERE relnamespace = 'tallyhook'::regnamespace
                AND pg_stat_get_xact_tuples_returned(oid) > 200";
            let tables: Option<String> =
                sqlx::query_scalar(most).fetch_one(&mut *connection).await.unwrap();
            assert!(
                (1..200).contains(&(after - before)),
                "{look_up} read {} rows, of {tables:?}",
                after - before
            );
        }
    };
    let functions = [
        "SELECT can('u7', 'nothing')",
        "SELECT access('u7')",
        "SELECT find_user('stripe', '', false, 'payment', 'ch_7')",
        "INSERT INTO notices (source, kind, id) VALUES ('stripe', 'payment', 'ch_7'), ('stripe', 'customer', 'cus_7'),
            ('stripe', 'subscription', 'sub_7'); SELECT announce(9)",
    ];
    for table in ["stored_objects", "user_claims", "sightings", "ledger"] {
        app.sql(&format!("ALTER TABLE {table} SET (autovacuum_enabled = off)")).await;
    }
    app.store(users(7..8)).await;
    app.drain().await;
    app.sql("ANALYZE").await;
    check(&functions).await;
    app.store(users(8..1500)).await;
    app.drain().await;
    check(&functions).await;
    app.sql("ANALYZE").await;
    check(&functions).await;
    check(&[
        "SELECT g FROM grants g WHERE user_id = 'u8'",
        "SELECT g FROM grants g WHERE customer_id = 'cus_7'",
        "SELECT p FROM purchases p WHERE user_id = 'u8'",
        "SELECT p FROM purchases p WHERE order_id = 'cs_7'",
        "SELECT h FROM subscription_history h WHERE subscription_id = 'sub_7'",
    ])
    .await;
}

/// `ACCESS_CUSTOMERS` makes it a longer run.
#[tokio::test]
async fn generated_histories_end_in_the_true_access_in_any_order_and_after_a_rebuild() {
    let customers = std::env::var("ACCESS_CUSTOMERS").map_or(100, |text| text.parse().unwrap());
    let app = App::start(&source("paddle")).await;
    audit::prepare(&mut app.pool.acquire().await.unwrap()).await.unwrap();
    let mut all = History::default();
    for processor in [Processor::STRIPE, Processor::PADDLE] {
        let mut history =
            Generator { full_size: false, ..Generator::new(processor) }.play(0..customers);
        history.events.extend_from_within(..history.events.len() / 10);
        fastrand::Rng::with_seed(15).shuffle(&mut history.events);
        send_all(&app.server, processor.name(), bodies(&history.events)).await;
        all.truth.extend(history.truth);
    }
    println!("{}", app.audit_access(&all).await);
    let states = "SELECT string_agg(DISTINCT state, ' ') FROM grants";
    app.check(states, "active disputed ended grace leaving owned paused refunded trial").await;

    let history = "SELECT md5(string_agg(h::text, '' ORDER BY subscription_id, number)) FROM subscription_history h";
    let before = app.sql(history).await;
    app.sql("TRUNCATE sightings, user_claims").await;
    app.run(&["rebuild"]).await.success();
    app.audit_access(&all).await;
    app.check(history, &before).await;
}
