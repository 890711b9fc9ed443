//! Exactly once, retries, dead letters, and the SQL that operates them.

use crate::support::*;

crate::in_both_modes!(
    a_handler_that_raises_fails_only_its_event,
    a_handler_that_hangs_fails_only_its_event,
    a_handler_that_ends_its_connection_fails_only_its_event,
    a_handler_cannot_outlast_its_timeout_by_trapping_it_or_deferring_work,
    a_deadlock_costs_no_attempt_at_first,
    whatever_a_handler_sets_ends_with_it,
    jobs_that_share_a_transaction_with_a_failing_or_slow_one_lose_no_attempt,
);

async fn one_poison_among_a_thousand(mode: Mode, poison: &str, error: &str) {
    let app = App::start("worker.handler_timeout = '1s'").await;
    let body = format!("{RECORD}; IF message ->> 'event_id' = 'evt_500' THEN {poison}; END IF");
    app.handler(mode, "fulfil", "customer.created", &body).await;
    send_all(&app.server, "stripe", encode((0..1000).map(signup))).await;
    app.settle().await;

    app.check("SELECT event_id, handler, attempts FROM dead_letters", "evt_500|fulfil|3").await;
    assert_has(&app.sql("SELECT last_error FROM dead_letters").await, error);
    let effects =
        "SELECT count(*), count(DISTINCT message ->> 'event_id'), (SELECT count(*) FROM customers),
        (SELECT count(*) FROM processed_events), (SELECT count(*) FROM messages) FROM seen";
    let (so_far, retried) = match mode {
        Inside => ("999|999|999|999|999", "evt_500|dead"),
        AfterCommit => ("999|999|1000|1000|1000", ""),
    };
    app.check(effects, so_far).await;
    app.check("SELECT event_id, status FROM events WHERE attempts <> 1", retried).await;

    app.handler(mode, "fulfil", "customer.created", RECORD).await;
    app.sql("SELECT tallyhook.replay(id) FROM tallyhook.dead_letters").await;
    app.settle().await;
    app.check(effects, "1000|1000|1000|1000|1000").await;
    app.check("SELECT count(*) FROM dead_letters", "0").await;
    assert_has(
        &app.sql("SELECT details ->> 'error' FROM audit_log WHERE action = 'replay'").await,
        error,
    );
}

async fn a_handler_that_raises_fails_only_its_event(mode: Mode) {
    one_poison_among_a_thousand(mode, "RAISE 'out of stock'", "out of stock").await;
}

async fn a_handler_that_hangs_fails_only_its_event(mode: Mode) {
    one_poison_among_a_thousand(mode, "PERFORM pg_sleep(600)", "timeout").await;
}

async fn a_handler_that_ends_its_connection_fails_only_its_event(mode: Mode) {
    one_poison_among_a_thousand(
        mode,
        "PERFORM pg_terminate_backend(pg_backend_pid())",
        "handler fulfil",
    )
    .await;
}

async fn a_handler_cannot_outlast_its_timeout_by_trapping_it_or_deferring_work(mode: Mode) {
    let app = App::start("worker.handler_timeout = '300ms'\nworker.max_attempts = 1").await;
    let trap = "LOOP BEGIN PERFORM pg_sleep(600); EXCEPTION WHEN query_canceled THEN END; END LOOP";
    app.handler(mode, "stubborn", "customer.created", trap).await;
    app.handler(mode, "witness", "customer.subscription.*", RECORD).await;
    app.sql(
        "CREATE FUNCTION nap() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(600); END';
         CREATE CONSTRAINT TRIGGER nap AFTER INSERT ON seen INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION nap()",
    )
    .await;
    app.apply(&[&signup(1), &subscription_is("e2", 0, "active")]).await;
    app.settle().await;
    app.check(
        "SELECT handler FROM dead_letters WHERE last_error LIKE '%time%' ORDER BY handler",
        "stubborn\nwitness",
    )
    .await;
    let asleep = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    app.until(asleep, "0").await;
}

async fn a_deadlock_costs_no_attempt_at_first(mode: Mode) {
    let app = App::start("worker.max_attempts = 1").await;
    app.sql("CREATE SEQUENCE tries").await;
    app.handler(
        mode,
        "unlucky",
        "customer.created",
        "IF nextval('tries') < 3 THEN RAISE deadlock_detected; END IF",
    )
    .await;
    app.apply(&[&signup(1)]).await;
    app.settle().await;
    app.check("SELECT attempts, (SELECT count(*) FROM dead_letters), (SELECT last_value FROM tries) FROM events", "1|0|3").await;
}

#[tokio::test]
async fn an_event_that_kills_the_process_is_charged_and_ends_dead() {
    let settings =
        "worker.max_attempts = 1\nworker.handler_timeout = '2s'\ntest_timeouts.lease = '100ms'";
    let mut app = App::start(settings).await;
    app.handler(Inside, "slow", "customer.created", "PERFORM pg_sleep(1.5)").await;
    app.send(&signup(1)).await;
    app.until("SELECT attempts FROM events", "1").await;
    app.restart(settings).await;
    app.until("SELECT attempts, last_error LIKE '%process%ended%' FROM dead_letters", "1|t").await;
}

#[tokio::test]
async fn a_retry_backs_off_until_retry_now() {
    let app = App::start("worker.retry_base = '1h'").await;
    app.handler(Inside, "fulfil", "customer.created", "RAISE 'not yet'").await;
    app.send(&signup(1)).await;
    app.until("SELECT pending, retrying, failure_rate FROM health", "1|1|1").await;
    app.check(
        "SELECT attempts, next_attempt_at - now() BETWEEN '29 min' AND '1 h' FROM events",
        "1|t",
    )
    .await;

    app.handler(Inside, "fulfil", "customer.created", RECORD).await;
    app.check("SELECT retry_now(id) FROM events", "t").await;
    app.until("SELECT status, attempts, last_error FROM events", "processed|2|NULL").await;
    app.check("SELECT retry_now(id) FROM events", "f").await;
}

#[tokio::test]
async fn resolving_an_unreadable_event_leaves_the_row_uncertain_until_newer_state() {
    let app = App::start("").await;
    let payment = |id, second, changes| event(id, "charge.updated", second, charge(changes));
    app.apply(&[&payment("e1", 0, json!({})), &payment("e2", 5, json!({"amount": "ten"}))]).await;
    app.sql("SELECT resolve(id, 'by hand') FROM dead_letters").await;
    app.check("SELECT status FROM events ORDER BY id", "processed\nresolved").await;
    app.check(
        "SELECT actor, event_id, note FROM audit_log WHERE action = 'resolve'",
        "postgres|e2|by hand",
    )
    .await;
    let row = "SELECT amount, p.uncertain, h.uncertain, dead FROM payments p, health h";
    app.check(row, "1000|t|1|0").await;
    app.apply(&[&payment("e3", 9, json!({"amount": 2000}))]).await;
    app.check(row, "2000|f|0|0").await;
    let _starts_with_upkeep = app.replica(&[]).await;
    app.until("SELECT event_id FROM events WHERE overtaken", "e2").await;
    assert_has(&app.try_sql("SELECT replay(1)").await.unwrap_err(), "no open dead letter");
}

#[tokio::test]
async fn setting_a_processed_event_back_to_pending_repeats_nothing() {
    let app = App::start("").await;
    app.witness("charge.succeeded").await;
    app.apply(&[&event("e1", "charge.succeeded", 0, charge(json!({})))]).await;
    app.sql("UPDATE events SET status = 'pending'").await;
    app.drain().await;
    app.check(
        "SELECT status, (SELECT count(*) FROM seen), (SELECT count(*) FROM ledger) FROM events",
        "processed|1|1",
    )
    .await;
}

#[tokio::test]
async fn add_handler_takes_only_a_function_of_one_jsonb() {
    let app = App::start("").await;
    app.sql(
        r#"CREATE FUNCTION texty(text) RETURNS void LANGUAGE sql AS '';
           CREATE PROCEDURE proc(jsonb) LANGUAGE sql AS '';
           CREATE SCHEMA "My Shop"; CREATE TABLE ran (n int);
           CREATE FUNCTION "My Shop"."Ship; it"(jsonb) RETURNS int LANGUAGE sql AS 'INSERT INTO public.ran VALUES (1) RETURNING n'"#,
    )
    .await;
    for function in ["missing", "texty", "texty(text)", "proc"] {
        let refused = app.try_sql(&format!("SELECT add_handler('h', '*', '{function}')")).await;
        assert_has(&refused.unwrap_err(), "does not exist");
    }
    app.sql(r#"SELECT add_handler('h', 'customer.*', '"My Shop"."Ship; it"')"#).await;
    app.apply(&[&signup(1)]).await;
    app.until("SELECT count(*) FROM ran", "1").await;
    app.sql("SELECT remove_handler('h')").await;
    app.apply(&[&signup(2)]).await;
    app.check("SELECT count(*) FROM ran", "1").await;
    app.check("SELECT action FROM audit_log ORDER BY at", "add_handler\nremove_handler").await;
    assert_has(&app.try_sql("SELECT remove_handler('h')").await.unwrap_err(), "no handler named h");
}

#[tokio::test]
async fn a_stuck_handler_delays_no_other_event_of_a_new_account() {
    let app = App::start("worker.handler_timeout = '10m'").await;
    app.handler(Inside, "stuck", "customer.created", "PERFORM pg_sleep(100)").await;
    app.send(&with(signup(1), json!({"account": "acct_1"}))).await;
    app.until("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'SELECT tallyhook.run_handler%'", "1").await;
    app.send(&with(subscription_is("e2", 0, "active"), json!({"account": "acct_1"}))).await;
    app.until("SELECT status, attempts FROM events WHERE event_id = 'e2'", "processed|1").await;
}

async fn whatever_a_handler_sets_ends_with_it(mode: Mode) {
    let app = App::start("worker.max_attempts = 1").await;
    let role = format!("lowly_{}", fastrand::u64(..));
    app.sql(&format!("CREATE ROLE {role}")).await;
    let meddle = format!(
        "PERFORM pg_advisory_lock(7); CREATE TEMP TABLE IF NOT EXISTS scratch (); SET search_path = nowhere;
         SET statement_timeout = 1; SET default_transaction_read_only = on; SET SESSION AUTHORIZATION {role}"
    );
    app.handler(mode, "a_meddler", "customer.created", &meddle).await;
    app.handler(mode, "b_role", "customer.created", &format!("SET ROLE {role}")).await;
    app.handler(
        mode,
        "c_witness",
        "customer.created",
        "INSERT INTO seen (message) SELECT to_jsonb(current_user)",
    )
    .await;
    // One at a time, and then many to a transaction.
    app.apply(&[&signup(0), &signup(1)]).await;
    app.settle().await;
    app.store((2..60).map(signup)).await;
    app.settle().await;
    app.check("SELECT message, count(*) FROM seen GROUP BY 1", "\"postgres\"|60").await;
    let left =
        "SELECT count(*), (SELECT count(*) FROM pg_class WHERE relname = 'scratch') FROM our_locks
        WHERE locktype = 'advisory' AND objid = 7 AND classid = 0";
    app.check(left, "0|0").await;
}

async fn jobs_that_share_a_transaction_with_a_failing_or_slow_one_lose_no_attempt(mode: Mode) {
    let app = App::start("worker.max_attempts = 2").await;
    let body = format!(
        "{RECORD}; IF message ->> 'event_id' = 'evt_200' THEN RAISE 'no'; END IF;
         IF message ->> 'event_id' = 'evt_300' THEN PERFORM pg_sleep(0.7); END IF"
    );
    app.handler(mode, "fulfil", "customer.created", &body).await;
    app.store((0..400).map(signup)).await;
    app.settle().await;
    app.check("SELECT event_id, attempts FROM dead_letters", "evt_200|2").await;
    let tried_again = "SELECT (SELECT count(*) FROM events WHERE attempts <> 1) + (SELECT count(*) FROM jobs WHERE attempts <> 1)";
    app.check(tried_again, "1").await;
    let runs =
        "SELECT count(*), count(DISTINCT message), count(DISTINCT xmin::text) < 200 FROM seen";
    app.check(runs, "399|399|t").await;
}

#[tokio::test]
async fn a_deferred_trigger_that_fails_in_a_batch_is_its_handlers_fault() {
    let app = App::start("worker.max_attempts = 1").await;
    app.witness("customer.created").await;
    app.sql(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'too late'; END $$;
         CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON seen INITIALLY DEFERRED FOR EACH ROW
         WHEN (NEW.message ->> 'event_id' = 'evt_7') EXECUTE FUNCTION refuse()",
    )
    .await;
    app.store((0..40).map(signup)).await;
    app.drain().await;
    app.check(
        "SELECT event_id, handler, (SELECT count(*) FROM seen) FROM dead_letters",
        "evt_7|witness|39",
    )
    .await;
}
