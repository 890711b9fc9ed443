//! The three families of messages, and handlers that are paused.

use crate::support::*;

crate::in_both_modes!(
    a_message_has_all_its_fields,
    a_handler_gets_the_payload_however_it_reaches_for_it,
    a_handler_that_is_replaced_in_mid_run_still_gets_the_payload,
    a_handler_sees_what_the_calls_before_it_wrote,
    a_late_created_event_reaches_its_handler_once_as_stale_and_becomes_nothing,
    a_paused_handler_holds_up_no_state_and_loses_no_work,
    a_waiting_message_that_keeps_failing_becomes_a_dead_letter,
    removing_a_handler_closes_the_messages_that_died_waiting_for_it,
);

async fn a_message_has_all_its_fields(mode: Mode) {
    let app = App::start("").await;
    app.handler(mode, "witness", "became.*.active", RECORD).await;
    let activated = subscription_is("e2", 5, "active");
    app.apply(&[&subscription_is("e1", 0, "incomplete"), &activated]).await;
    app.settle().await;
    let message = parse(&app.sql("SELECT message FROM seen").await);
    let expected = json!({
        "id": app.sql("SELECT id FROM messages").await, "type": "became.subscription.active",
        "source": "stripe", "account": null, "livemode": false, "event_id": "e2", "origin": "webhook",
        "occurred_at": "2026-01-01T00:00:05Z", "stale": false, "previous_status": "incomplete",
        "first_time": true, "preexisting": false, "user_id": null, "payload": activated,
        "object": {
            "kind": "subscription", "id": "sub_1", "version": 2, "status": "active", "uncertain": false,
            "as_of": "2026-01-01T00:00:05Z", "deleted": false, "metadata": {}, "customer_id": "cus_1",
            "current_period_start": null, "current_period_end": null, "cancel_at_period_end": null,
            "trial_end": null, "ended_at": null, "cancel_at": null, "paused": false,
            "created_at": "2026-01-01T00:00:00Z", "user_id": null,
            "items": [{"price_id": "price_1", "product_id": "prod_1", "quantity": 1}],
        },
    });
    assert_eq!(message, expected);
    assert_eq!(parse(&app.sql("SELECT message FROM messages").await), expected);
}

async fn a_handler_gets_the_payload_however_it_reaches_for_it(mode: Mode) {
    let app = App::start("").await;
    app.sql(
        "CREATE FUNCTION inner_id(m jsonb) RETURNS jsonb LANGUAGE sql RETURN m #> '{payload,id}'",
    )
    .await;
    let reaches = [
        "message -> 'payload' -> 'id'",
        "inner_id(message)",
        "inner_id(MESSAGE)",
        "inner_id(\"message\")",
        "inner_id($1)",
        "inner_id(U&\"m\\0065ssage\")",
        "message -> ('pay' || 'load') -> 'id'",
        "message -> 'pay'\n'load' -> 'id'",
        "message -> 'pay' -- and so on\n'load' -> 'id'",
        "message -> E'p\\x61yload' -> 'id'",
        "message #> '{p\\ayload,id}'",
        "inner_id(message #> '{}')",
        "message[concat('pay', 'load')]['id']",
    ];
    for (number, reach) in reaches.iter().enumerate() {
        let body = format!("PERFORM message ->> 'type'; INSERT INTO seen VALUES (0, {reach})");
        app.handler(mode, &format!("reach_{number}"), "customer.*", &body).await;
    }
    app.apply(&[&subscription_is("e1", 0, "active")]).await;
    app.settle().await;
    app.check("SELECT count(*) FROM seen WHERE message = '\"e1\"'", &reaches.len().to_string())
        .await;

    let picky = "INSERT INTO seen SELECT 0, message -> 'object' WHERE $1 #>> '{object, id}' = message ->> 'id'";
    app.handler(mode, "picky", "none", picky).await;
    app.check("SELECT may_read_payload('picky')", "f").await;
}

async fn a_handler_that_is_replaced_in_mid_run_still_gets_the_payload(mode: Mode) {
    let app = App::start("").await;
    let body = "PERFORM pg_advisory_xact_lock(7); INSERT INTO seen VALUES (0, message -> 'type')";
    app.handler(mode, "witness", "customer.*", body).await;
    let holder = app.hold("SELECT pg_advisory_xact_lock(7)").await;
    app.send(&subscription_is("e1", 0, "active")).await;
    app.until("SELECT count(*) FROM our_locks WHERE NOT granted", "1").await;
    app.handler(mode, "witness", "customer.*", RECORD).await;
    holder.rollback().await.unwrap();
    app.settle().await;
    app.check("SELECT message #>> '{payload,id}' FROM seen", "e1").await;
}

async fn a_handler_sees_what_the_calls_before_it_wrote(mode: Mode) {
    let database = Database::migrated("").await;
    database.sql(&format!(
        "CREATE TABLE seen (n bigint);
         CREATE FUNCTION so_far() RETURNS bigint LANGUAGE sql STABLE RETURN (SELECT count(*) FROM seen);
         CREATE FUNCTION keep(n bigint) RETURNS bigint LANGUAGE sql AS 'INSERT INTO seen VALUES (n) RETURNING n';
         CREATE FUNCTION inlined(jsonb) RETURNS bigint LANGUAGE sql RETURN keep(so_far());
         SELECT add_handler('inlined', 'customer.*', 'inlined', after_commit => {})", mode == AfterCommit)).await;
    database
        .store((0..30).map(|second| subscription_is(&format!("e{second}"), second, "active")))
        .await;
    let app = database.serve().await;
    app.settle().await;
    app.check("SELECT count(DISTINCT n) FROM seen", "30").await;
}

async fn a_late_created_event_reaches_its_handler_once_as_stale_and_becomes_nothing(mode: Mode) {
    let app = App::start("").await;
    app.handler(mode, "witness", "*", RECORD).await;
    let created =
        event("e1", "customer.subscription.created", 0, subscription("sub_1", "incomplete"));
    app.apply(&[&subscription_is("e2", 5, "active"), &created, &created]).await;
    app.settle().await;
    app.check(
        "SELECT message ->> 'type', message -> 'stale', message #>> '{object,status}' FROM seen ORDER BY n",
        "customer.subscription.updated|false|active\nchanged.subscription|false|active\n\
         became.subscription.active|false|active\ncustomer.subscription.created|true|active",
    )
    .await;
    app.check("SELECT outcome FROM events ORDER BY id", "applied\nstale").await;
}

#[tokio::test]
async fn became_fires_once_for_each_change_and_knows_a_return() {
    let app = App::start("sources.stripe.since = '2026-06-01T00:00:00Z'").await;
    app.witness("became.subscription.active").await;
    for (status, second) in ["active", "active", "past_due", "active"].into_iter().zip(0..) {
        app.apply(&[&subscription_is(&format!("e{second}"), second, status)]).await;
    }
    let told = "SELECT message ->> 'event_id', message -> 'first_time', message -> 'preexisting' FROM seen ORDER BY n";
    app.check(told, "e0|true|true\ne3|false|true").await;
    app.check("SELECT count(*) FROM messages", "2").await;
}

async fn a_paused_handler_holds_up_no_state_and_loses_no_work(mode: Mode) {
    let app = App::start("worker.retry_base = '1h'").await;
    app.handler(mode, "fulfil", "customer.created", "RAISE 'broken'").await;
    app.send(&signup(0)).await;
    app.until(
        "SELECT retrying + (SELECT count(last_error) FROM waiting_messages) FROM health",
        "1",
    )
    .await;
    app.sql("SELECT pause_handler('fulfil')").await;
    send_all(&app.server, "stripe", encode((1..50).map(signup))).await;
    app.until("SELECT count(*), (SELECT count(*) FROM waiting_messages) FROM customers", "50|50")
        .await;

    app.handler(mode, "fulfil", "customer.created", RECORD).await;
    app.check("SELECT paused, (SELECT count(*) FROM seen) FROM handlers", "t|0").await;
    let _second = app.replica(&[]).await;
    app.sql("SELECT resume_handler('fulfil'), retry_recipient('fulfil')").await;
    app.until("SELECT count(*) FROM waiting_messages", "0").await;
    app.check("SELECT count(*), count(DISTINCT message #>> '{payload,id}') FROM seen", "50|50")
        .await;
}

async fn a_waiting_message_that_keeps_failing_becomes_a_dead_letter(mode: Mode) {
    let app = App::start("").await;
    app.handler(mode, "fulfil", "customer.created", "RAISE 'still broken'").await;
    app.sql("SELECT pause_handler('fulfil')").await;
    app.apply(&[&signup(1)]).await;
    app.sql("SELECT resume_handler('fulfil')").await;
    app.until("SELECT event_id, handler, attempts FROM dead_letters", "evt_1|fulfil|3").await;
    app.check("SELECT status, uncertain FROM events, health", "processed|0").await;
    app.handler(mode, "fulfil", "customer.created", RECORD).await;
    app.sql("SELECT replay(id) FROM dead_letters").await;
    app.until("SELECT count(*) FROM seen", "1").await;
}

async fn removing_a_handler_closes_the_messages_that_died_waiting_for_it(mode: Mode) {
    let app = App::start("").await;
    app.handler(mode, "fulfil", "customer.created", "RAISE 'broken'").await;
    app.sql("SELECT pause_handler('fulfil')").await;
    app.apply(&[&signup(1)]).await;
    app.sql("SELECT resume_handler('fulfil')").await;
    app.until("SELECT count(*) FROM dead_letters", "1").await;
    app.sql("SELECT remove_handler('fulfil')").await;
    app.check("SELECT count(*), (SELECT count(*) FROM waiting_messages) FROM dead_letters", "0|0")
        .await;
}
