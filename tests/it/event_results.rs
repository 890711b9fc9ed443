//! The questions that somebody on call asks about one event, by the processor's id for it.

use crate::docs::blocks;
use crate::support::*;

const PAGE: &str = "docs/how-to/look-up-an-event.md";
const RESULT: &str = "SELECT status, arrivals, failures, last_error LIKE '%no stock%', waiting, dead FROM event_results WHERE event_id = 'evt_1'";
const FAILS: &str = "IF EXISTS (SELECT FROM broken) THEN RAISE 'no stock'; END IF; INSERT INTO seen (message) VALUES (message)";

fn payment() -> Value {
    event("evt_1", "charge.succeeded", 0, charge(json!({})))
}

async fn with_a_broken_handler(mode: Mode) -> App {
    let app = App::start("").await;
    app.sql("CREATE TABLE broken AS SELECT 1").await;
    app.handler(mode, "fulfil", "charge.succeeded", FAILS).await;
    app.apply(&[&payment(), &payment(), &payment()]).await;
    app.until("SELECT count(*) FROM dead_letters", "1").await;
    app
}

#[tokio::test]
async fn the_manuals_page_answers_under_the_roles_that_it_names() {
    let app = with_a_broken_handler(AfterCommit).await;
    let (support, operator) = (app.role("support").await, app.role("operator").await);
    let ask = async |role: &str, sql: &str| app.sql(&format!("SET LOCAL ROLE {role}; {sql}")).await;
    let [result, timeline, of_customer, replay, rerun] = &blocks(PAGE, "sql")[..] else {
        panic!("the page has other queries")
    };
    assert_has(&ask(&support, result).await, "processed|3|3|0|1|");
    let entries = Vec::from_iter(
        ask(&support, timeline)
            .await
            .lines()
            .map(|line| line.split('|').nth(1).unwrap().to_owned()),
    );
    let count = |entry: &str| entries.iter().filter(|one| *one == entry).count();
    assert_eq!(
        ["arrival", "attempt", "event", "change", "ledger", "handler"].map(count),
        [3, 3, 1, 1, 1, 1],
        "{entries:?}"
    );
    app.apply(&[&with(signup(1), json!({"id": "evt_cus"})), &refund(1, 100)]).await;
    assert_eq!(ask(&support, of_customer).await.lines().count(), 3);

    app.sql("DELETE FROM broken").await;
    ask(&operator, replay).await;
    app.until(RESULT, "processed|3|3|t|0|0").await;
    assert_eq!(ask(&operator, rerun).await, "1");
    app.until("SELECT count(*), count(DISTINCT message ->> 'id') FROM seen", "2|2").await;
}

#[tokio::test]
async fn an_events_own_failures_outlast_the_retry_that_passed_and_go_with_its_payload() {
    let app = with_a_broken_handler(Inside).await;
    app.check(RESULT, "dead|3|3|t|0|0").await;
    assert_has(
        &app.try_sql("SELECT rerun('fulfil', event_id => 'evt_1')").await.unwrap_err(),
        "is dead",
    );
    app.sql("DELETE FROM broken; SELECT replay(id) FROM dead_letters").await;
    app.until(RESULT, "processed|3|3|t|0|0").await;
    app.check("SELECT detail FROM timeline('evt_1') WHERE entry = 'handler'", "fulfil").await;

    app.sql("SELECT erase('stripe', 'cus_1')").await;
    app.apply(&[&payment()]).await;
    app.check(RESULT, "processed|NULL|NULL|NULL|0|0").await;
    app.check("SELECT (SELECT count(*) FROM repeat_arrivals) + count(*) FROM failed_attempts", "0")
        .await;
    assert_has(
        &app.try_sql("SELECT rerun('fulfil', event_id => 'evt_1')").await.unwrap_err(),
        "has dropped",
    );
    assert_has(
        &app.try_sql("SELECT rerun('fulfil', event_id => 'evt_0')").await.unwrap_err(),
        "no event",
    );
}

#[tokio::test]
async fn a_duplicate_is_counted_while_a_worker_holds_its_event_and_by_two_replicas_at_once() {
    let app = App::start("").await;
    app.apply(&[&payment()]).await;
    let (_worker, second) =
        (app.hold("UPDATE tallyhook.events SET attempts = 2").await, app.replica(&[]).await);
    tokio::join!(
        send_all(&app.server, "stripe", encode(vec![payment(); 20])),
        send_all(&second, "stripe", encode(vec![payment(); 20]))
    );
    app.check("SELECT arrivals FROM event_results", "41").await;
}

#[tokio::test]
async fn a_recipient_that_was_added_later_can_be_sent_an_event_by_id_or_by_time() {
    let app = shop("").await;
    app.apply(&[&adas(0, "active", json!({})), &adas(1, "past_due", json!({}))]).await;
    app.handler(AfterCommit, "late", "became.*, customer.subscription.*", RECORD).await;
    assert_has(
        &app.run(&["rerun", "late", "--event", "evt_sub_1_0_active"]).await.success(),
        "queued: 2",
    );
    let heard = "SELECT message ->> 'type', message -> 'stale', message ->> 'user_id', message #>> '{payload,id}' FROM seen ORDER BY n";
    app.until(heard, "customer.subscription.updated|true|ada|evt_sub_1_0_active\nbecame.subscription.active|true|ada|evt_sub_1_0_active").await;
    app.sql("SELECT add_queue('later', 'became.*')").await;
    app.check("SELECT rerun('later', now() - interval '1 hour')", "2").await;
    let last = app.consume("later").await.pop().unwrap();
    assert_eq!(
        json!([last["type"], last["stale"], last["previous_status"]]),
        json!(["became.subscription.past_due", false, "active"])
    );
}

#[tokio::test]
async fn the_questions_read_few_rows_of_many() {
    let app = App::start("").await;
    app.store((0..3000).map(signup)).await;
    app.drain().await;
    app.sql("ANALYZE; SELECT add_queue('late', '*')").await;
    for question in [
        "SELECT * FROM event_results WHERE event_id = 'evt_7'",
        "SELECT * FROM event_results WHERE customer_id = 'cus_7'",
        "SELECT * FROM timeline('evt_7')",
        "SELECT rerun('late', event_id => 'evt_7')",
    ] {
        let rows = app.rows_read(question).await;
        assert!((1..300).contains(&rows), "{question} read {rows} rows");
    }
}
