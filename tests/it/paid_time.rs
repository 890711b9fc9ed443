//! Access follows what was paid for. `core/src/sample/lives.rs` plays the usual turns at every processor.

use crate::support::*;

const TWO_PLANS: &str = "SELECT define_plan('pro', '{prod_pro}'), define_plan('team', '{prod_team}'), set_policy(test_mode => true)";

/// A name, its events, and for each grant: plan, state, reason, the day of `until`, and what `can` says.
type Case = (&'static str, Vec<Value>, &'static str);

/// Each case ends as it should in four orders of its events, and after a rebuild. Its last message agrees.
async fn hold(cases: Vec<Case>) {
    let app = App::start("").await;
    app.sql(TWO_PLANS).await;
    app.witness("tallyhook.access.*").await;
    let (mut plays, mut rng) = (Vec::new(), fastrand::Rng::with_seed(1));
    for (name, mut events, expected) in cases {
        for order in 0..4 {
            plays.push((name, renamed(plays.len(), &events), expected));
            if order == 0 { events.reverse() } else { rng.shuffle(&mut events) }
        }
    }
    for step in 0..plays.iter().map(|play| play.1.len()).max().unwrap() {
        send_all(
            &app.server,
            "stripe",
            encode(plays.iter().filter_map(|play| play.1.get(step).cloned())),
        )
        .await;
        app.settle().await;
    }
    for _ in ["as applied", "rebuilt"] {
        let mut misses = Vec::new();
        for (number, (name, _, expected)) in plays.iter().enumerate() {
            let found = app.sql(&format!(
                "SELECT string_agg(concat_ws(' ', plan, state, reason, round((extract(epoch FROM until) - {}) / {DAY}), can(user_id, plan)), ', ' ORDER BY plan)
                 FROM grants WHERE user_id = 'ada{number}'", day(0))).await;
            misses.extend(
                (found != *expected).then(|| format!("{name}, order {}: {found}", number % 4)),
            );
        }
        assert!(misses.is_empty(), "{misses:#?}");
        app.run(&["rebuild"]).await.success();
    }
    app.check(UNTOLD, "").await;
}

/// The users whose last message differs from `can`.
const UNTOLD: &str = "SELECT user_id, plan FROM grants WHERE plan IS NOT NULL AND can(user_id, plan) <> coalesce((
    SELECT message ->> 'type' <> 'tallyhook.access.revoked' FROM seen
    WHERE message ->> 'user_id' = user_id AND message #>> '{object,plan}' = plan ORDER BY n DESC LIMIT 1), false)";

fn paid_then(more: impl IntoIterator<Item = Value>) -> Vec<Value> {
    paid_month(-10).into_iter().chain(more).collect()
}

fn cancelling() -> Value {
    standing(-1, "active", "pro", -10, json!({"cancel_at_period_end": true}))
}

fn ending(told: i64, reason: &str) -> Value {
    standing(told, "canceled", "pro", -10, json!({"cancellation_details": {"reason": reason}}))
}

#[tokio::test]
async fn money_that_has_gone_back_takes_its_period() {
    let chargeback = || disputing(-10, -5, "needs_response", 1000);
    hold(vec![
        ("a chargeback", paid_then([chargeback()]), "pro disputed charged_back f"),
        (
            "one that is won",
            paid_then([chargeback(), disputing(-10, -2, "won", 1000)]),
            "pro active renews t",
        ),
        (
            "an inquiry",
            paid_then([disputing(-10, -5, "warning_needs_response", 1000)]),
            "pro active renews t",
        ),
        (
            "a dispute of a part",
            paid_then([disputing(-10, -5, "lost", 400)]),
            "pro active renews t",
        ),
        (
            "one of the month before",
            [paid_month(-40), paid_then([disputing(-40, -5, "lost", 1000)])].concat(),
            "pro active renews t",
        ),
        ("a courtesy refund", paid_then([refunding(-10, -5, 1000)]), "pro active renews t"),
        (
            "a refund and a cancellation",
            paid_then([refunding(-10, -5, 1000), cancelling()]),
            "pro refunded refunded f",
        ),
        (
            "a refund of a part",
            paid_then([refunding(-10, -5, 400), cancelling()]),
            "pro leaving cancelled 20 t",
        ),
    ])
    .await;
}

#[tokio::test]
async fn a_refund_that_fails_is_news_even_before_its_charge_is_known() {
    let link = json!({
        "object": "invoice_payment", "id": "inpay_1", "invoice": "in_-10", "status": "paid",
        "payment": {"type": "charge", "charge": "ch_-10"},
    });
    let failed =
        with(refunding(-10, -5, 1000)["data"]["object"].take(), json!({"status": "failed"}));
    let events = [
        dated(day(-10), event("evt_link", "invoice_payment.paid", 0, link)),
        bill(-10, -10, "paid", json!({})),
        refunding(-10, -5, 1000),
        cancelling(),
    ];
    let app = App::start("").await;
    app.sql(TWO_PLANS).await;
    app.witness("tallyhook.access.*").await;
    app.apply(&events.each_ref()).await;
    assert_eq!(app.news("plan").await, "");
    app.apply(&[&dated(day(-1), event("evt_failed", "refund.failed", 0, failed))]).await;
    app.settle().await;
    app.check(
        "SELECT message ->> 'type', message ->> 'event_id' FROM seen",
        "tallyhook.access.granted|evt_failed",
    )
    .await;
}

#[tokio::test]
async fn a_pause_keeps_each_month_that_is_paid_for() {
    let pause = || json!({"pause_collection": {"behavior": "keep_as_draft"}});
    let paused = |more: &[Value]| {
        let renewed = [
            standing(-20, "active", "pro", -40, pause()),
            standing(-10, "active", "pro", -10, pause()),
        ];
        [&paid_month(-40), &renewed[..], more].concat()
    };
    hold(vec![
        ("a renewal that is not collected", paused(&[]), "pro paused paused -10 f"),
        ("one that is paid", paused(&[bill(-10, -9, "paid", json!({}))]), "pro paused paused 20 t"),
    ])
    .await;
}

#[tokio::test]
async fn a_payment_that_failed_buys_only_grace() {
    let first =
        |told, what| bill(-10, told, what, json!({"billing_reason": "subscription_create"}));
    let debit = |more: &[Value]| {
        [&[standing(-10, "active", "pro", -10, json!({})), first(-10, "open")], more].concat()
    };
    let proration = |plan, amount| {
        with(line(plan, amount, -8, 20), json!({"type": "invoiceitem", "proration": true}))
    };
    let change = json!({"billing_reason": "subscription_update", "lines": {"data": [proration("pro", -900), proration("team", 1900)]}});
    let upgrade = |more: &[Value]| {
        let declined = [
            standing(-8, "active", "team", -10, json!({})),
            bill(-8, -8, "failed", change.clone()),
            standing(-8, "past_due", "team", -10, json!({})),
        ];
        paid_then([&declined, more].concat())
    };
    let given_up = |more: &[Value]| {
        [
            &[
                bill(-10, -10, "failed", json!({})),
                standing(-10, "past_due", "pro", -10, json!({})),
                ending(-4, "payment_failed"),
            ],
            more,
        ]
        .concat()
    };
    hold(vec![
        ("a first debit that is pending", debit(&[]), "pro active renews t"),
        (
            "one that has bounced",
            debit(&[first(-4, "failed")]),
            "pro grace first_payment_failed 3 t",
        ),
        (
            "one that is given up",
            debit(&[first(-4, "failed"), first(-4, "void")]),
            "pro ended first_payment_failed f",
        ),
        (
            "a cancellation after that",
            debit(&[first(-4, "failed"), first(-4, "void"), cancelling()]),
            "pro ended first_payment_failed f",
        ),
        (
            "one that is paid after all",
            debit(&[first(-9, "failed"), first(-1, "paid")]),
            "pro active renews t",
        ),
        (
            "a declined upgrade",
            upgrade(&[]),
            "pro grace change_unpaid 20 t, team pending change_unpaid f",
        ),
        (
            "one that is paid after all",
            upgrade(&[
                bill(-8, -2, "paid", change.clone()),
                standing(-2, "active", "team", -10, json!({})),
            ]),
            "team active renews t",
        ),
        ("a renewal that is given up", given_up(&[]), "pro ended ended f"),
        (
            "one that is paid after that",
            given_up(&[bill(-10, -2, "paid", json!({}))]),
            "pro leaving paid_period 20 t",
        ),
        (
            "an ending by the seller",
            paid_then([ending(-2, "cancellation_requested")]),
            "pro ended ended f",
        ),
    ])
    .await;
}

#[tokio::test]
async fn somebody_with_no_ordinary_payment_is_not_locked_out() {
    let active = || standing(-10, "active", "pro", -10, json!({}));
    let paid = |changes| bill(-10, -10, "paid", changes);
    let on_terms = |due| json!({"billing_reason": "subscription_create", "collection_method": "send_invoice", "due_date": day(due)});
    let year = json!({"lines": {"data": [line("pro", 1000, -70, 295)]}});
    let usage = json!({"lines": {"data": [line("metered", 1000, -40, -10)]}});
    let in_year =
        |told, status| standing(told, status, "pro", -70, json!({"current_period_end": day(295)}));
    let again = paying(-9, json!({"invoice": "in_-10"}));
    hold(vec![
        (
            "a full coupon",
            vec![
                active(),
                paid(json!({"total": 0, "amount_due": 0, "amount_paid": 0})),
                cancelling(),
            ],
            "pro leaving cancelled 20 t",
        ),
        (
            "a balance, and a refund of the rest",
            vec![
                active(),
                paid(json!({"amount_due": 400, "amount_paid": 400})),
                paying(-10, json!({"amount": 400, "amount_captured": 400})),
                refunding(-10, -5, 400),
                cancelling(),
            ],
            "pro leaving cancelled 20 t",
        ),
        (
            "an invoice that is not due",
            vec![active(), bill(-10, -9, "failed", on_terms(20))],
            "pro active renews t",
        ),
        (
            "one that is overdue",
            vec![
                active(),
                bill(-10, -10, "open", on_terms(-2)),
                standing(-2, "past_due", "pro", -10, json!({})),
            ],
            "pro grace payment_failed 5 t",
        ),
        (
            "a transfer",
            vec![active(), paid(json!({"amount_paid": 0, "paid_out_of_band": true})), cancelling()],
            "pro leaving cancelled 20 t",
        ),
        (
            "a forgiven invoice",
            vec![active(), bill(-10, -9, "void", json!({"billing_reason": "subscription_create"}))],
            "pro active renews t",
        ),
        (
            "a double charge that is refunded",
            paid_then([again, refunding(-9, -5, 1000), cancelling()]),
            "pro leaving cancelled 20 t",
        ),
        (
            "a paid year whose usage fails",
            vec![
                in_year(-70, "active"),
                bill(-70, -70, "paid", year),
                bill(-10, -10, "failed", usage),
                in_year(-10, "past_due"),
            ],
            "pro grace payment_failed 295 t",
        ),
        (
            "a year that was paid elsewhere",
            vec![with_fields(in_year(-70, "trialing"), json!({"cancel_at_period_end": true}))],
            "pro leaving cancelled 295 t",
        ),
        (
            "an endpoint that hears only failures",
            vec![
                bill(-10, -10, "failed", json!({"billing_reason": "subscription_create"})),
                standing(-10, "incomplete", "pro", -10, json!({})),
                standing(-9, "active", "pro", -10, json!({})),
            ],
            "pro active renews t",
        ),
    ])
    .await;
}

fn with_fields(mut event: Value, changes: Value) -> Value {
    event["data"]["object"] = with(event["data"]["object"].take(), changes);
    event
}

/// The objects that tie a dispute to its subscription commit in different transactions.
#[tokio::test]
async fn a_chargeback_counts_when_all_its_objects_come_at_once_to_two_replicas() {
    let app = App::start("").await;
    app.sql(TWO_PLANS).await;
    app.witness("tallyhook.access.*").await;
    let (second, events) = (app.replica(&[]).await, paid_then([disputing(-10, -5, "lost", 1000)]));
    let all = Vec::from_iter((0..300).flat_map(|number| renamed(number, &events)));
    let half = |skip| encode(all.iter().skip(skip).step_by(2).cloned());
    tokio::join!(send_all(&app.server, "stripe", half(0)), send_all(&second, "stripe", half(1)));
    app.settle().await;
    app.check("SELECT state, count(*) FROM grants GROUP BY 1", "disputed|300").await;
    app.check(UNTOLD, "").await;
}

#[tokio::test]
async fn a_handler_inside_the_transaction_sees_its_own_event_and_leaves_no_draft() {
    let app = App::start("").await;
    app.sql(TWO_PLANS).await;
    let note = "INSERT INTO seen (message) SELECT jsonb_build_array(tallyhook.can('ada', 'pro'), count(*)) FROM tallyhook.grants";
    app.handler(Inside, "note", "customer.subscription.*, charge.dispute.*", note).await;
    app.apply(&Vec::from_iter(&paid_then([disputing(-10, -5, "lost", 1000)]))).await;
    app.check("SELECT message FROM seen ORDER BY n", "[true, 1]\n[false, 1]").await;
    app.check("SELECT count(*), (SELECT count(*) FROM drafts) FROM holdings", "1|0").await;
}

#[tokio::test]
async fn passes_add_up_and_a_refund_takes_its_own_time_away() {
    let app = shop("").await;
    app.sql("SELECT define_plan('pass', '{prod_life}', lasts => '30 days')").await;
    let later = |id: &str, days| {
        dated(
            EPOCH + days * DAY,
            adas_order(json!({"id": id, "payment_intent": id, "created": EPOCH + days * DAY})),
        )
    };
    app.apply(&[&later("cs_3", 100), &later("cs_2", 1), &adas_order(json!({})), &order_charge()])
        .await;
    let days = |relation: &str| {
        format!(
            "SELECT extract(day FROM period_start - {0}), extract(day FROM until - {0}) FROM {relation} WHERE plan = 'pass' AND state = 'owned' ORDER BY 1",
            at(0)
        )
    };
    let relations = ["grants".into(), format!("access('ada', {})", at(0))];
    for relation in &relations {
        app.check(&days(relation), "0|30\n30|60\n100|130").await;
    }
    app.apply(&[&order_refund(1, 1000)]).await;
    for relation in &relations {
        app.check(&days(relation), "1|31\n100|130").await;
    }
}

#[tokio::test]
async fn silence_is_loud_after_three_days_and_ends_access_after_a_second_renewal() {
    let app = App::start("").await;
    app.sql(TWO_PLANS).await;
    for (number, start) in [-31, -35, -70].into_iter().enumerate() {
        app.apply(&Vec::from_iter(&renamed(number, &paid_month(start)))).await;
    }
    let answers =
        "SELECT can(user_id, plan), uncertain, reason, until FROM grants ORDER BY user_id";
    app.check(answers, "t|f|renews|NULL\nt|t|renews|NULL\nf|t|silent|NULL").await;
    app.check("SELECT name, right(detail, 3) FROM alerts", "overdue|: 2").await;
    app.sql("SELECT erase('stripe', 'cus_2x1')").await;
    app.check("SELECT name, right(detail, 3) FROM alerts", "overdue|: 1").await;
}

#[tokio::test]
async fn with_a_key_a_silent_subscription_is_fetched_before_the_next_sweep() {
    let (app, api) = App::with_api("").await;
    app.sql(TWO_PLANS).await;
    put(&api, "", "subscriptions", paid_month(-1)[0]["data"]["object"].take());
    app.apply(&Vec::from_iter(&paid_month(-31))).await;
    app.until("SELECT period_end > now() FROM grants", "t").await;
}

#[tokio::test]
async fn a_payment_that_gives_no_plan_is_an_alert_until_a_plan_has_it() {
    let app = shop("").await;
    app.sql("SELECT set_alert('unplanned', duration => '0')").await;
    app.apply(&[&standing(-1, "active", "pro", -1, json!({}))]).await;
    app.await_alerts("unplanned").await;
    app.sql("SELECT define_plan('new', '{price_pro}')").await;
    app.await_alerts("").await;
}

#[tokio::test]
async fn a_connected_accounts_sale_gives_only_a_plan_that_names_the_account() {
    let app = shop("").await;
    app.apply(&[&with(adas(0, "active", json!({})), json!({"account": "acct_seller"}))]).await;
    app.check("SELECT can('ada', 'pro'), can('ada', 'prod_1'), has_access('cus_1', 'prod_1'), reason FROM grants", "f|f|f|other_account").await;
    for (account, expected) in [("acct_other", "f"), ("acct_seller", "t"), ("*", "t")] {
        app.sql(&format!("SELECT define_plan('pro', '{{stripe:{account}:prod_1}}')")).await;
        app.check("SELECT can('ada', 'pro')", expected).await;
    }
}

#[tokio::test]
async fn a_view_over_grants_can_be_shared_with_a_role_that_has_no_level() {
    let (app, role) = (shop("").await, format!("reader_{}", fastrand::u64(..)));
    app.apply(&[&adas_order(json!({}))]).await;
    app.sql(&format!(
        "SELECT define_plan('lifetime', '{{prod_life}}', lasts => '900 years'); CREATE ROLE {role};
         CREATE VIEW mine AS SELECT g.*, amount FROM tallyhook.grants g JOIN tallyhook.purchases USING (id); GRANT SELECT ON mine TO {role}"
    ))
    .await;
    app.check(
        &format!("SET LOCAL ROLE {role}; SELECT user_id, plan, until > now() FROM mine"),
        "ada|lifetime|t",
    )
    .await;
    let by_name = format!(
        "SET LOCAL ROLE {role}; SELECT tallyhook.end_of_earlier_passes('ada', '', '', 'lifetime', false, now(), '')"
    );
    assert_has(&app.try_sql(&by_name).await.unwrap_err(), "permission denied for schema");
}

#[tokio::test]
async fn the_last_message_agrees_with_can_after_links_and_plans_change() {
    let app = shop("").await;
    app.witness("tallyhook.access.*").await;
    app.apply(&[&adas(0, "active", json!({}))]).await;
    assert_eq!(app.news("plan").await, "access.granted|ada|pro");
    app.sql("SELECT link_user('bob', 'stripe', 'cus_1'), link_user('eve', 'stripe', 'cus_1')")
        .await;
    assert_eq!(app.news("plan").await, "access.revoked|ada|pro\naccess.granted|eve|pro");

    // An edit that is left open holds up nobody, and nor does a time that Postgres cannot read.
    let edit = app.hold("SELECT tallyhook.define_plan('pro', '{prod_2}')").await;
    let odd = json!({"id": "sub_2", "customer": "cus_2", "cancel_at": "2098-12-31T23:59:60.5Z"});
    app.apply(&[&adas(0, "active", odd)]).await;
    app.until("SELECT message ->> 'user_id' FROM seen", "ada").await;
    edit.commit().await.unwrap();
    let news = app.news("plan").await;
    assert!(news.contains("revoked|ada") && news.contains("revoked|eve"), "{news}");
}
