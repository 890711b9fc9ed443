//! A message that a handler failed on is never dropped silently.

use crate::support::*;

/// `welcome` fails on `became.subscription.active` until it is mended.
async fn failing(settings: &str) -> App {
    let app = App::start(settings).await;
    app.handler(Inside, "welcome", "became.subscription.active", "RAISE 'a blip'").await;
    app
}

async fn mend(app: &App) {
    app.handler(Inside, "welcome", "became.subscription.active", RECORD).await;
}

/// Sends an event, and waits until it has been tried.
async fn attempt(app: &App, event: Value) {
    app.send(&event).await;
    app.until("SELECT count(*) FROM queue WHERE state <> 'backing_off'", "0").await;
}

async fn retry(app: &App) {
    app.sql("SELECT retry_now(id) FROM queue").await;
    app.drain().await;
}

const BACK_OFF: &str = "worker.retry_base = '1h'";
const LETTERS: &str = "SELECT event_id, type, coalesce(handler, destination), overtaken FROM dead_letters ORDER BY 1, 3";
const TOLD: &str = "SELECT message ->> 'event_id', message -> 'stale', message ->> 'previous_status', message #>> '{object,status}' FROM seen";

#[tokio::test]
async fn a_passed_retry_leaves_a_letter_for_everybody_who_missed_the_message() {
    let receiver = Receiver::start(Reply::OK).await;
    let app = failing(&(receiver.settings("app", "on = 'became.*.active'") + BACK_OFF)).await;
    attempt(&app, subscription_is("e0", 0, "incomplete")).await;
    attempt(&app, subscription_is("e1", 1, "active")).await;
    attempt(&app, subscription_is("e2", 2, "canceled")).await;
    mend(&app).await;
    retry(&app).await;
    let both = "e1|became.subscription.active|app|t\ne1|became.subscription.active|welcome|t";
    app.check(LETTERS, both).await;
    app.check(
        "SELECT status, uncertain, (SELECT count(*) FROM owed_messages) FROM subscriptions",
        "canceled|f|0",
    )
    .await;

    assert_has(
        &app.run(&["dead-letters", "replay", "--all"]).await.success(),
        "replayed: 0.\nOvertaken, and left open: 2",
    );
    let form =
        http().post(format!("http://{}/dead-letters/close", app.server.admin)).bearer_auth(TOKEN);
    let form = form
        .header("content-type", "application/x-www-form-urlencoded")
        .body("action=replay&all=1");
    let next_page = form.send().await.unwrap().headers()["location"].to_str().unwrap().to_owned();
    assert_has(&app.admin(&next_page).await.1, "Overtaken, and left open: 2");
    app.check(LETTERS, both).await;
    app.sql("SELECT resolve(id, 'gone') FROM dead_letters WHERE destination = 'app'").await;
    app.run(&["dead-letters", "replay", "--all", "--even-if-overtaken"]).await.success();
    app.until(TOLD, "e1|true|incomplete|canceled").await;
    app.check("SELECT status FROM deliveries", "resolved").await;
}

#[tokio::test]
async fn a_passed_replay_does_the_same_unless_it_is_told_to_run() {
    for (flag, letters, told) in [
        ("false", "e1|became.subscription.active|welcome|t", ""),
        ("true", "", "e1|true|NULL|canceled"),
    ] {
        let app = failing("").await;
        app.apply(&[&subscription_is("e1", 1, "active"), &subscription_is("e2", 2, "canceled")])
            .await;
        mend(&app).await;
        app.sql(&format!("SELECT replay(id, even_if_overtaken => {flag}) FROM dead_letters")).await;
        app.drain().await;
        app.check(LETTERS, letters).await;
        app.check(TOLD, told).await;
    }
}

#[tokio::test]
async fn nothing_is_owed_once_a_later_event_has_told_the_same_change() {
    let app = failing(BACK_OFF).await;
    attempt(&app, subscription_is("e1", 1, "active")).await;
    mend(&app).await;
    attempt(&app, subscription_is("e2", 2, "active")).await;
    attempt(&app, subscription_is("e3", 3, "canceled")).await;
    retry(&app).await;
    app.check(TOLD, "e2|false|NULL|active").await;
    app.check(LETTERS, "").await;
}

#[tokio::test]
async fn a_return_to_a_status_is_owed_though_the_status_was_told_before() {
    let app = App::start(BACK_OFF).await;
    mend(&app).await;
    app.apply(&[&subscription_is("e1", 1, "active"), &subscription_is("e2", 2, "past_due")]).await;
    // It is another handler that fails, and that rolls back the whole event.
    app.handler(
        Inside,
        "logger",
        "changed.*",
        "IF message ->> 'event_id' = 'e3' THEN RAISE 'no'; END IF",
    )
    .await;
    attempt(&app, subscription_is("e3", 3, "active")).await;
    attempt(&app, subscription_is("e4", 4, "canceled")).await;
    app.sql("DELETE FROM seen").await;
    app.handler(Inside, "logger", "changed.*", RECORD).await;
    retry(&app).await;
    app.check(LETTERS, "e3|became.subscription.active|welcome|t").await;
    // `changed` shows today's state, so it is safe to run late.
    app.check(TOLD, "e3|true|past_due|canceled").await;
}

#[tokio::test]
async fn a_status_that_a_tied_event_replaced_is_owed_too() {
    let app = App::start(BACK_OFF).await;
    app.handler(Inside, "wait", "became.checkout.processing", "RAISE 'a blip'").await;
    let unpaid = with(paid_checkout("cs_1", "order"), json!({"payment_status": "unpaid"}));
    attempt(&app, event("e1", "checkout.session.completed", 0, unpaid.clone())).await;
    attempt(&app, event("e2", "checkout.session.async_payment_failed", 0, unpaid)).await;
    retry(&app).await;
    app.check(LETTERS, "e1|became.checkout.processing|wait|t").await;
}

#[tokio::test]
async fn a_waiting_message_that_failed_does_not_run_after_a_newer_one() {
    let app = failing(BACK_OFF).await;
    app.sql("SELECT pause_handler('welcome')").await;
    app.apply(&[&subscription_is("e1", 1, "active"), &subscription_is("e2", 2, "canceled")]).await;
    app.sql("SELECT resume_handler('welcome')").await;
    app.until("SELECT count(last_error) FROM waiting_messages", "1").await;
    mend(&app).await;
    app.sql("UPDATE jobs SET next_attempt_at = now()").await;
    app.until(LETTERS, "e1|became.subscription.active|welcome|t").await;
    app.sql("SELECT replay(id, even_if_overtaken => true) FROM dead_letters").await;
    app.until(TOLD, "e1|true|NULL|active").await;
}

#[tokio::test]
async fn a_status_that_the_stored_one_implies_is_announced_once() {
    let app = App::start(&source("paddle")).await;
    app.witness("became.payment.*").await;
    for (status, second) in [("completed", 2), ("paid", 1)] {
        let data = json!({"id": "txn_1", "status": status, "currency_code": "USD", "details": {"totals": {"grand_total": "900"}}});
        let at = format!("2026-01-01T00:00:0{second}Z");
        let event = json!({"event_id": status, "event_type": format!("transaction.{status}"), "occurred_at": at, "data": data});
        send_all(&app.server, "paddle", encode([event])).await;
        app.drain().await;
    }
    let told = "SELECT message ->> 'type', message -> 'first_time' FROM seen ORDER BY n";
    app.check(told, "became.payment.paid|true\nbecame.payment.completed|true").await;
}
