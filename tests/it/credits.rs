//! A default plan, limits, allowances, packs and spends.

use sqlx::AssertSqlSafe;

use crate::support::*;

pub const PLANS: &str = r#"
    SELECT define_plan('free', '{}', '{read}', limits => '{"projects": 3}', allowance => '{"tokens": 100}'),
        define_plan('lite', '{prod_lite}', allowance => '{"tokens": 400}'),
        define_plan('pro', '{prod_pro}', '{export}', limits => '{"projects": 50}', allowance => '{"tokens": 1000}'),
        define_plan('pack', '{prod_life}', credits => '{"tokens": 500}'),
        set_policy('{metadata.user_id,reference}', test_mode => true, default_plan => 'free')"#;
const BALANCE: &str = "SELECT credits('ada', 'tokens')";

async fn start() -> App {
    let app = App::start("").await;
    app.sql(PLANS).await;
    app
}

async fn hear(app: &App, events: &[Value]) {
    app.apply(&Vec::from_iter(events)).await;
}

async fn spend(app: &App, amount: i64) {
    app.check(&format!("SELECT spend('ada', 'tokens', {amount})"), "t").await;
}

fn items(items: &[(&str, i64)]) -> Value {
    let item = |(plan, quantity): &(&str, i64)| json!({"id": plan, "price": {"id": format!("price_{plan}"), "product": format!("prod_{plan}")}, "quantity": quantity});
    json!({"items": {"data": Vec::from_iter(items.iter().map(item))}})
}

#[tokio::test]
async fn everybody_has_the_default_plan_and_hears_nothing_of_it() {
    let app = start().await;
    app.witness(ACCESS_AND_PURCHASES).await;
    let ask = "SELECT can('ada', 'free'), can('ada', 'read'), can('ada', 'export'), has_access('cus_9', 'read'), limit_of('ada', 'projects'), credits('ada', 'tokens')";
    app.check(ask, "t|t|f|t|3|100").await;
    app.check("SELECT user_id, plan, state FROM access('ada')", "ada|free|default").await;
    hear(&app, &paid_month(-5)).await;
    app.check(ask, "t|t|t|t|50|1000").await;
    app.sql("SELECT set_policy(default_plan => '')").await;
    app.check("SELECT can('bob', 'read'), limit_of('bob', 'projects'), credits('bob', 'tokens'), default_plan FROM policy", "f|0|0|NULL").await;
    assert_eq!(app.news("plan").await, "access.granted|ada|pro");
}

#[tokio::test]
async fn a_default_plan_that_does_not_exist_fails_check_and_is_an_alert() {
    let app = start().await;
    app.sql("SELECT set_policy(default_plan => 'fre'), set_alert('missing_plan', duration => '0')")
        .await;
    assert_has(&app.run(&["check"]).await.failure(), "the default plan `fre` does not exist");
    app.await_alerts("missing_plan").await;
    app.sql("SELECT set_policy(default_plan => 'free')").await;
    app.await_alerts("").await;
}

#[tokio::test]
async fn a_limit_is_the_greatest_plus_each_add_on() {
    let app = start().await;
    app.sql(r#"SELECT define_plan('more', '{prod_more}', limits => '{"projects": {"each": 10}, " gb ": 0.5}', allowance => '{"tokens": {"each": 7}}'),
        define_plan('vip', '{}', limits => '{"projects": "Unlimited"}')"#).await;
    hear(&app, &[standing(-5, "active", "pro", -5, items(&[("pro", 2), ("more", 3)]))]).await;
    let ask = "SELECT limit_of('ada', 'projects'), limit_of('ada', 'gb'), limit_of('ada', 'other'), credits('ada', 'tokens')";
    app.check(ask, "80|0.5|0|1021").await;
    app.sql("SELECT give_plan('ada', 'vip', now() + '1 day')").await;
    app.check(
        "SELECT limit_of('ada', 'projects'), limit_of('ada', 'projects', now() + '2 days')",
        "Infinity|80",
    )
    .await;
}

#[tokio::test]
async fn a_change_of_plan_keeps_what_was_used_even_if_it_starts_a_new_period() {
    let app = start().await;
    hear(&app, &[standing(-20, "active", "pro", -20, json!({}))]).await;
    spend(&app, 800).await;
    for (day, plan, start, left) in [
        (-9, "lite", -20, "0"),
        (-8, "pro", -20, "200"),
        (-7, "lite", -7, "0"),
        (-6, "pro", -6, "200"),
    ] {
        hear(&app, &[standing(day, "active", plan, start, json!({}))]).await;
        app.check(BALANCE, left).await;
    }
    app.check("SELECT credits('ada', 'tokens', now() + '25 days')", "1000").await;
}

#[tokio::test]
async fn a_trial_has_an_allowance_of_its_own_which_a_failed_payment_does_not_renew() {
    let app = start().await;
    let trial = json!({"created": day(-3), "current_period_end": day(1)});
    hear(&app, &[standing(-3, "trialing", "pro", -3, trial)]).await;
    spend(&app, 900).await;
    hear(&app, &[standing(-1, "past_due", "pro", -1, json!({"created": day(-3)}))]).await;
    app.check(BALANCE, "100").await;
    hear(&app, &[standing(0, "active", "pro", -1, json!({"created": day(-3)}))]).await;
    app.check(BALANCE, "1000").await;
}

#[tokio::test]
async fn a_first_payment_that_failed_brings_no_allowance() {
    let app = start().await;
    let first = json!({"billing_reason": "subscription_create"});
    hear(&app, &[standing(-1, "active", "pro", -1, json!({})), bill(-1, 0, "failed", first)]).await;
    app.check("SELECT can('ada', 'pro'), credits('ada', 'tokens')", "t|100").await;
}

#[tokio::test]
async fn an_allowance_that_does_not_divide_the_period_takes_no_notice_of_renewals() {
    let app = start().await;
    app.sql(r#"SELECT define_plan('pro', '{prod_pro}', allowance => '{"tokens": 1000}', every => '1 year')"#).await;
    hear(&app, &[standing(-30, "active", "pro", -30, json!({}))]).await;
    spend(&app, 600).await;
    hear(&app, &[standing(0, "active", "pro", 0, json!({}))]).await;
    app.check(
        "SELECT credits('ada', 'tokens'), credits('ada', 'tokens', now() + '270 days')",
        "400|1000",
    )
    .await;
}

#[tokio::test]
async fn a_given_plan_and_each_pass_count_from_their_own_start() {
    let app = start().await;
    app.sql(
        r#"SELECT give_plan('bob', 'pro'), spend('bob', 'tokens', 10),
        define_plan('pack', '{prod_life}', lasts => '30 days', allowance => '{"tokens": 700}')"#,
    )
    .await;
    app.check("SELECT credits('bob', 'tokens', now() + '27 days'), credits('bob', 'tokens', now() + '32 days')", "990|1000").await;
    let pass = |id: &str| {
        dated(
            day(-1),
            adas_order(
                json!({"id": id, "payment_intent": null, "created": day(-1), "metadata": {"product_id": "prod_life"}}),
            ),
        )
    };
    app.sql("DELETE FROM pack_versions").await;
    hear(&app, &[pass("cs_1"), pass("cs_2")]).await;
    spend(&app, 50).await;
    let later = "SELECT credits('ada', 'tokens', now() + days * interval '1 day') FROM unnest('{0,28,30,60}'::integer[]) days";
    app.check(later, "650\n650\n700\n100").await;
}

#[tokio::test]
async fn a_pack_ends_the_same_in_any_order_of_events_and_after_a_rebuild() {
    let app = start().await;
    let orders = every_order(&[
        adas_order(json!({})),
        order_charge(),
        order_refund(1, 333),
        order_refund(1, 333),
    ]);
    app.apply_side_by_side(&orders).await;
    let all = "SELECT remaining, count(*) FROM credit_grants WHERE kind = 'pack' GROUP BY 1";
    app.check(all, "333|24").await;
    app.sql("SELECT spend('ada' || n, 'tokens', 133) FROM generate_series(0, 23) n").await;
    app.sql("DELETE FROM holdings; UPDATE stored_objects SET format = 2").await;
    app.run(&["rebuild"]).await.success();
    app.until(all, "300|24").await;
}

#[tokio::test]
async fn a_debt_is_paid_off_once() {
    let app = start().await;
    app.sql("SELECT set_policy(default_plan => '')").await;
    hear(&app, &[adas_order(json!({})), order_charge()]).await;
    spend(&app, 400).await;
    hear(&app, &[order_dispute(1, "needs_response")]).await;
    app.check("SELECT credits('ada', 'tokens'), spend('ada', 'tokens', 1)", "-400|f").await;
    hear(&app, &[standing(-5, "active", "pro", -5, json!({}))]).await;
    app.check("SELECT credits('ada', 'tokens'), spend('ada', 'tokens', 601)", "600|f").await;
    spend(&app, 100).await;
    app.check(
        "SELECT credits('ada', 'tokens'), credits('ada', 'tokens', now() + '26 days')",
        "500|1000",
    )
    .await;
    hear(&app, &[order_dispute(2, "won")]).await;
    app.check(BALANCE, "1000").await;
}

#[tokio::test]
async fn a_pack_keeps_what_it_held_whatever_becomes_of_its_plan() {
    let app = start().await;
    app.sql("SELECT set_policy(default_plan => '')").await;
    hear(&app, &[adas_order(json!({}))]).await;
    for edit in [
        r#"define_plan('pack', '{prod_life}', credits => '{"tokens": 900}', lasts => '1 day')"#,
        r#"define_plan('pack', '{prod_new}', credits => '{"tokens": 900}')"#,
        "remove_plan('pack')",
        r#"define_plan('bundle', '{prod_life}', credits => '{"tokens": 70}', lasts => '1 day'), define_plan('fan', '{prod_life}')"#,
    ] {
        app.sql(&format!("SELECT {edit}")).await;
        app.check(BALANCE, "500").await;
    }
    let soon = now() + 2;
    hear(
        &app,
        &[dated(
            soon,
            adas_order(json!({"id": "cs_2", "payment_intent": "pi_2", "created": soon})),
        )],
    )
    .await;
    app.check(
        "SELECT credits('ada', 'tokens'), credits('ada', 'tokens', now() + '2 days')",
        "570|500",
    )
    .await;
}

#[tokio::test]
async fn a_subscription_gives_its_plans_credits_once_and_they_outlast_it() {
    let app = start().await;
    app.sql(r#"SELECT set_policy(default_plan => ''), define_plan('pro', '{prod_pro}', credits => '{"tokens": 50}')"#).await;
    for (day, status, start, left) in [
        (-60, "trialing", -60, "0"),
        (-30, "active", -30, "50"),
        (-1, "active", -1, "50"),
        (0, "canceled", -1, "50"),
    ] {
        hear(&app, &[standing(day, status, "pro", start, json!({}))]).await;
        app.check(BALANCE, left).await;
    }
}

#[tokio::test]
async fn a_key_spends_once_and_an_adjustment_returns_credits_to_where_they_came_from() {
    let app = start().await;
    hear(&app, &[adas_order(json!({}))]).await;
    let repeat = "SELECT spend('ada', 'tokens', 150, key => 'job')";
    app.check(&format!("{repeat}; {repeat}; {BALANCE}"), "t\nt\n450").await;
    assert_has(
        &app.try_sql("SELECT spend('ada', 'tokens', 151, key => 'job')").await.unwrap_err(),
        "was used to spend 150",
    );
    let grants = "SELECT string_agg(concat(kind, ' ', remaining), ', ' ORDER BY kind) FROM credit_grants WHERE user_id = 'ada'";
    for (cost, left) in [
        (650, "allowance 0, overdraft -50, pack 0"),
        (120, "allowance 0, pack 480"),
        (0, "allowance 100, pack 500"),
        (5, "allowance 95, pack 500"),
    ] {
        app.sql(&format!("SELECT adjust_spend('ada', 'job', {cost}); {repeat}")).await;
        app.check(grants, left).await;
    }
    app.check(
        "SELECT amount, first_amount, taken_from #>> '{0,kind}' FROM credit_spends",
        "5|150|allowance",
    )
    .await;
}

#[tokio::test]
async fn concurrent_spends_never_overdraw_at_any_isolation_level() {
    let app = start().await;
    let pool =
        sqlx::postgres::PgPoolOptions::new().max_connections(12).connect(&app.url).await.unwrap();
    for level in ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"] {
        app.sql(&format!("SELECT give_credits('{level}', 'tokens', 5)")).await;
        let try_once = async |number: usize| {
            let mut tx =
                pool.begin_with(AssertSqlSafe(format!("BEGIN ISOLATION LEVEL {level}"))).await?;
            let spend = sqlx::query_scalar("SELECT tallyhook.spend($1, 'tokens', 7)").bind(level);
            let took: bool = spend.fetch_one(&mut *tx).await?;
            match number % 4 {
                0 => tx.rollback().await.map(|()| false),
                _ => tx.commit().await.map(|()| took),
            }
        };
        let spend = async |number| loop {
            match try_once(number).await {
                Err(sqlx::Error::Database(error)) if error.code().unwrap() == "40001" => {}
                took => break took.unwrap(),
            }
        };
        assert_eq!(
            join_all((0..60).map(spend)).await.iter().filter(|took| **took).count(),
            15,
            "{level}"
        );
        app.check(&format!("SELECT credits('{level}', 'tokens')"), "0").await;
    }
}

#[tokio::test]
async fn an_open_spend_holds_up_no_other_user_and_no_event() {
    let app = start().await;
    hear(&app, &[adas_order(json!({})), order_charge()]).await;
    let open = app.hold("SELECT spend('ada', 'tokens', 600)").await;
    app.check("SELECT spend('bob', 'tokens', 1)", "t").await;
    hear(&app, &[order_refund(1, 1000)]).await;
    open.commit().await.unwrap();
    app.check(BALANCE, "-500").await;
}

#[tokio::test]
async fn a_pack_that_changes_hands_or_sources_is_not_filled_again() {
    let app = start().await;
    app.sql("SELECT set_policy(default_plan => '')").await;
    hear(&app, &[adas_order(json!({}))]).await;
    spend(&app, 100).await;
    let open = app.hold("SELECT spend('ada', 'tokens', 300)").await;
    app.sql("SELECT link_user('bob', 'stripe', 'cs_1', 'order')").await;
    let (raced, ()) = tokio::join!(app.try_sql("SELECT spend('bob', 'tokens', 400)"), async {
        app.until("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'", "1").await;
        open.commit().await.unwrap();
    });
    assert_has(&raced.unwrap_err(), "passed from another user");
    app.sql("SELECT rename_source('stripe', 'shop')").await;
    app.check("SELECT credits('ada', 'tokens'), credits('bob', 'tokens')", "0|100").await;
}

#[tokio::test]
async fn erasure_and_retention_take_the_id_off_spends_and_bring_no_credits_back() {
    let app = App::start("retention.payloads = '1s'").await;
    app.sql(PLANS).await;
    hear(&app, &[signup(1), adas_order(json!({"customer": "cus_1"}))]).await;
    app.sql("SELECT give_credits('ada', 'tokens', 9, note => 'for ada'), spend('ada', 'tokens', 300, key => 'ada 1'), add_member('team', 'ada')").await;
    app.until("SELECT count(payload) FROM events", "0").await;
    app.check(BALANCE, "309").await;
    assert_has(&app.try_sql("SELECT forget_user('ada')").await.unwrap_err(), "names this user");
    app.sql("SELECT erase('stripe', 'cus_1'), forget_user('ada')").await;
    app.check("SELECT user_id, key, amount FROM credit_spends", "NULL|NULL|300").await;
    for table in ["spends", "credit_uses", "user_locks", "team_members", "audit_log"] {
        app.check(&format!("SELECT t FROM {table} t WHERE t::text ~ '\\mada\\M'"), "").await;
    }
    app.sql("SELECT link_user('ada', 'stripe', 'cus_1')").await;
    app.check(BALANCE, "309").await;
}

#[tokio::test]
async fn bad_input_is_named_and_changes_nothing() {
    let app = start().await;
    let plan = |terms: &str| format!("define_plan('free', '{{prod_1}}', {terms})");
    let mut cases = Vec::from(["NULL", "0", "-1", "1e30", "1.5", "'NaN'"].map(|amount| {
        (format!("spend('ada', 'tokens', {amount})"), "amount must be a whole number")
    }));
    cases.extend([
        ("spend(' ', 'tokens', 1)".into(), "user_id must not be null or blank"),
        ("spend('ada', '', 1)".into(), "name must not be"),
        ("spend('ada', 'tokens', 1, '')".into(), "key must not be"),
        ("credits('ada', NULL)".into(), "name must not be"),
        ("limit_of('ada', 'projects', NULL)".into(), "at must not be null"),
        ("give_credits('ada', 'tokens', 0)".into(), "amount must be"),
        ("give_credits('ada', 'tokens', 1, now() - interval '1 day')".into(), "until has passed"),
        ("adjust_spend('ada', 'job', -1)".into(), "amount must be"),
        ("adjust_spend('ada', 'job', 1)".into(), "no spend with the key job"),
        (plan("limits => '[3]'"), "limits must be an object"),
        (plan(r#"limits => '{"a": "50"}'"#), "a in limits must be like"),
        (plan(r#"limits => '{"a": null}'"#), "a in limits must be like"),
        (plan(r#"limits => '{"a": -1}'"#), "a in limits must be a number from 0"),
        (plan(r#"limits => '{"a": {"each": 1, "more": 2}}'"#), "a in limits must be like"),
        (plan(r#"limits => '{"a": 1, " a": 2}'"#), "limits has a twice"),
        (plan(r#"limits => '{"": 1}'"#), "an entry of limits must not be"),
        (plan(r#"allowance => '{"a": "unlimited"}'"#), "a in allowance must be like"),
        (plan(r#"allowance => '{"a": 1e16}'"#), "a in allowance must be a whole number"),
        (plan(r#"credits => '{"a": {"each": 1}}'"#), "a in credits must be like"),
        (plan("every => '0'"), "every must be at least"),
        (plan("every => '1 month 1 day'"), "every must be whole months"),
    ]);
    for (call, error) in cases {
        assert_has(&app.try_sql(&format!("SELECT {call}")).await.unwrap_err(), error);
    }
    app.check(BALANCE, "100").await;
}

#[tokio::test]
async fn a_spend_reads_no_more_for_all_that_came_before_it() {
    let app = start().await;
    app.sql("SELECT give_credits('ada', 'tokens', 1e15), give_credits('ada', 'tokens', 1e15)")
        .await;
    app.sql("SELECT spend('ada', 'tokens', 1, n::text) FROM generate_series(1, 1000) n").await;
    assert!(app.rows_read("SELECT spend('ada', 'tokens', 1, 'next')").await < 20);
    app.check(
        "SELECT credits('ada', 'tokens', 'infinity'), credits('ada', 'tokens', '-infinity') > 0",
        "1999999999999199|t",
    )
    .await;
}
