//! `tallyhook simulate`.

use crate::support::*;

async fn simulate(app: &App, step: &str, user: &str, product: &str) -> Ran {
    let arguments = ["simulate", "--user", user, "--product", product];
    app.run_against_server(&Vec::from_iter(arguments.into_iter().chain(step.split(' ')))).await
}

async fn start(policy: &str) -> App {
    let app = App::start("").await;
    app.sql(&format!(
        "SELECT define_plan('pro', '{{prod_pro,price_life}}', '{{export}}'), set_policy({policy})"
    ))
    .await;
    app.witness(ACCESS_AND_PURCHASES).await;
    app
}

#[tokio::test]
async fn each_step_continues_a_subscribers_story_and_is_done_when_it_returns() {
    let app = start("test_mode => true").await;
    let story = "SELECT string_agg(state, ' ' ORDER BY state), can('42', 'export'), can('42', 'export', now() + '1 year'),
        (SELECT sum(amount) FROM ledger), (SELECT message #>> '{object,state}' FROM seen ORDER BY n DESC LIMIT 1)
        FROM grants WHERE user_id = '42'";
    assert_has(&simulate(&app, "renew", "42", "prod_pro").await.failure(), "`subscribe` first");
    for (step, expected) in [
        ("subscribe --amount 900", Ok("active|t|t|900|active")),
        ("subscribe", Err("already subscribes")),
        ("renew", Ok("active|t|t|1800|active")),
        ("fail-payment", Ok("grace|t|f|1800|grace")),
        ("fail-payment", Ok("grace|t|f|1800|grace")),
        ("renew", Ok("active|t|t|2700|active")),
        ("cancel", Ok("leaving|t|f|2700|leaving")),
        ("renew", Err("no next period")),
        ("subscribe", Ok("active|t|t|2700|active")),
        ("refund", Ok("active|t|t|1800|active")),
        ("cancel", Ok("refunded|f|f|1800|refunded")),
        ("subscribe", Ok("active|t|t|1800|active")),
        ("renew", Ok("active|t|t|2700|active")),
        ("cancel --now", Ok("ended|f|f|2700|ended")),
        ("subscribe", Ok("active ended|t|t|3700|active")),
    ] {
        let ran = simulate(&app, step, "42", "prod_pro").await;
        match expected {
            Ok(row) => assert_eq!(
                (ran.success().is_empty(), app.sql(story).await.as_str()),
                (false, row),
                "{step}"
            ),
            Err(complaint) => assert_has(&ran.failure(), complaint),
        }
        if step == "fail-payment" {
            app.check("SELECT can('42', 'export', now() + '8 days')", "f").await;
        }
    }
    app.check(
        "SELECT status, attempt_count FROM invoices ORDER BY created_at",
        "paid|1\npaid|1\npaid|3\npaid|1\npaid|1",
    )
    .await;
    app.check("SELECT count(*) FILTER (WHERE uncertain), count(*) FILTER (WHERE kind = 'customer') FROM objects", "0|1").await;
    app.check("SELECT count(*), bool_or(livemode) FROM payments WHERE status = 'succeeded' AND invoice_id IS NOT NULL", "5|f").await;
    app.run(&["rebuild", "--dry-run"]).await.success();

    app.sql("SELECT erase('stripe', id) FROM customers").await;
    simulate(&app, "subscribe", "42", "prod_pro").await.success();
    app.check("SELECT can('42', 'export'), count(*) FROM customers", "t|2").await;
}

#[tokio::test]
async fn purchases_are_refunded_one_by_one_and_name_their_user_as_the_policy_says() {
    for (keys, user) in [("{reference}", "Élodie O'Hara"), ("{metadata.account}", "-7")] {
        let app = start(&format!("user_keys => '{keys}', test_mode => true")).await;
        for (step, expected) in [
            ("buy", "paid"),
            ("buy", "paid\npaid"),
            ("refund", "paid\nrefunded"),
            ("refund", "refunded\nrefunded"),
        ] {
            simulate(&app, step, user, "price_life").await.success();
            let quoted = user.replace('\'', "''");
            app.check(&format!("SELECT status FROM purchases WHERE user_id = '{quoted}' AND NOT uncertain ORDER BY paid_at"), expected).await;
        }
        assert_has(&simulate(&app, "refund", user, "price_life").await.failure(), "left to refund");
        app.check("SELECT count(*), (SELECT sum(amount) FROM ledger) FROM seen WHERE message ->> 'type' = 'tallyhook.purchase.paid'", "2|0").await;
    }
}

#[tokio::test]
async fn it_refuses_a_live_only_source_and_warns_where_test_data_gives_no_access() {
    let mut app =
        App::start(&format!("sources.stripe.livemode = true\n{}", source("paddle"))).await;
    assert_has(&simulate(&app, "buy", "1", "p").await.failure(), "takes live events only");
    assert_has(
        &simulate(&app, "buy --source paddle", "1", "p").await.failure(),
        "cannot be simulated",
    );
    app.check("SELECT count(*) FROM events", "0").await;
    app.restart("").await;
    assert_has(&simulate(&app, "buy", "1", "p").await.err, "set_policy(test_mode => true)");
}

#[tokio::test]
async fn seats_trials_years_changes_partial_refunds_and_disputes_take_effect() {
    let app = start("test_mode => true").await;
    app.sql(r#"SELECT define_plan('team', '{prod_team}'), define_plan('pack', '{price_pack}', credits => '{"tokens": 100}')"#).await;
    let story = "SELECT string_agg(concat_ws(' ', plan, quantity, state, (period_end::date - period_start::date) / 28), ', '), credits('42', 'tokens'),
        (SELECT coalesce(sum(amount), 0) FROM ledger WHERE kind <> 'dispute_fee') FROM access('42') WHERE kind = 'subscription'";
    for (step, product, expected) in [
        ("decline", "prod_pro", "NULL|0|0"),
        ("subscribe --seats 3 --trial-days 14", "prod_pro", "pro 3 trial 0|0|0"),
        ("renew", "prod_pro", "pro 3 active 1|0|3000"),
        ("change --quantity 5", "prod_pro", "pro 5 active 1|0|5000"),
        ("change --yearly --amount 9000 --seats 1", "prod_team", "team 1 active 13|0|14000"),
        ("buy --quantity 2", "price_pack", "team 1 active 13|200|16000"),
        ("refund --amount 500", "price_pack", "team 1 active 13|150|15500"),
        ("dispute", "price_pack", "team 1 active 13|0|14000"),
        ("win-dispute", "price_pack", "team 1 active 13|150|15500"),
        ("dispute", "prod_team", "pro 5 leaving 13|150|6500"),
        ("lose-dispute", "prod_team", "pro 5 leaving 13|150|6500"),
    ] {
        simulate(&app, step, "42", product).await.success();
        assert_eq!(app.sql(story).await, expected, "{step}");
    }
    for (step, complaint) in [
        ("refund --amount 1501", "only 1500 is left"),
        ("win-dispute", "no open dispute"),
        ("buy --yearly", "--yearly does not go"),
    ] {
        assert_has(&simulate(&app, step, "42", "price_pack").await.failure(), complaint);
    }
    app.check("SELECT count(*) FROM objects WHERE uncertain", "0").await;
}
