//! After-commit handlers, queues, ordered destinations, and their filters.

use sqlx::postgres::PgListener;

use crate::support::*;

fn change(object: usize, second: i64) -> Value {
    let status = ["trialing", "active", "past_due"][second as usize % 3];
    let subscription = subscription(&format!("sub_{object}"), status);
    event(&format!("evt_{object}_{second}"), "customer.subscription.updated", second, subscription)
}

const FAILS_FOR_SUB_1: &str = "IF message #>> '{object,id}' = 'sub_1' AND EXISTS (
        SELECT FROM broken WHERE message ->> 'type' LIKE pattern) THEN RAISE 'the CRM is down'; END IF;
    INSERT INTO seen (message) VALUES (message || jsonb_build_object('transaction', txid_current()))";
const SEEN: &str = "SELECT string_agg(concat(message #>> '{object,id}', ' ', message #>> '{object,status}'), ', ' ORDER BY n) FROM seen";

#[tokio::test]
async fn a_broken_after_commit_handler_holds_up_no_state_and_only_its_own_objects_messages() {
    let app = App::start("worker.max_attempts = 1000\nworker.retry_max = '50ms'").await;
    app.sql("CREATE TABLE broken AS SELECT '%trialing' AS pattern").await;
    app.handler(AfterCommit, "crm", "became.*", FAILS_FOR_SUB_1).await;
    app.apply(&[&change(1, 0), &change(1, 1), &change(2, 0)]).await;
    app.check("SELECT status, uncertain FROM subscriptions WHERE id = 'sub_1'", "active|f").await;
    app.until(SEEN, "sub_2 trialing").await;
    app.until(
        "SELECT kind, pending, last_error LIKE '%CRM is down%' FROM recipient_health",
        "handler|2|t",
    )
    .await;
    app.sql("DELETE FROM broken").await;
    app.until(SEEN, "sub_2 trialing, sub_1 trialing, sub_1 active").await;
    app.check(
        "SELECT count(DISTINCT message -> 'transaction'), bool_and(message ? 'payload') FROM seen",
        "3|t",
    )
    .await;
}

#[tokio::test]
async fn a_dead_message_lets_later_ones_go_and_is_then_overtaken_or_stale() {
    let app = App::start("").await;
    app.sql("CREATE TABLE broken AS SELECT '%' AS pattern").await;
    app.handler(AfterCommit, "crm", "became.*, customer.*", FAILS_FOR_SUB_1).await;
    app.apply(&[&change(1, 0)]).await;
    app.until("SELECT count(*) FROM dead_letters", "2").await;
    app.sql("DELETE FROM broken").await;
    app.apply(&[&change(1, 1)]).await;
    app.until(SEEN, "sub_1 active, sub_1 active").await;
    app.sql("DELETE FROM seen; SELECT replay(id) FROM dead_letters").await;
    app.until(
        "SELECT message ->> 'type', message -> 'stale' FROM seen",
        "customer.subscription.updated|true",
    )
    .await;
    app.check("SELECT type, overtaken FROM dead_letters", "became.subscription.trialing|t").await;
}

#[tokio::test]
async fn a_message_that_hangs_delays_no_other_object() {
    let app = App::start("worker.handler_timeout = '10m'").await;
    let waits = format!(
        "IF message #>> '{{object,id}}' = 'sub_1' THEN PERFORM pg_advisory_xact_lock(7); END IF; {RECORD}"
    );
    app.handler(AfterCommit, "crm", "became.*", &waits).await;
    let gate = app.hold("SELECT pg_advisory_xact_lock(7)").await;
    app.apply(&[&change(1, 0), &change(1, 1), &change(2, 0)]).await;
    app.until(SEEN, "sub_2 trialing").await;
    drop(gate);
    app.until(SEEN, "sub_2 trialing, sub_1 trialing, sub_1 active").await;
}

#[tokio::test]
async fn every_kind_of_recipient_gets_each_objects_messages_in_order_from_two_replicas() {
    let receiver = Receiver::start(Reply::OK).await;
    let app = App::start(&receiver.settings("crm", "on = ['changed.*'], ordered = true")).await;
    let _other = app.replica(&[]).await;
    app.handler(AfterCommit, "crm", "changed.*", RECORD).await;
    app.sql("SELECT add_queue('mail', 'changed.*')").await;
    // One huge object stands in front of the others.
    let counts = [400].into_iter().chain([5; 40]).enumerate();
    app.store(
        counts.flat_map(|(object, count)| (0..count).map(move |second| change(object, second))),
    )
    .await;
    app.drain().await;
    app.until("SELECT count(*) FROM seen", "600").await;
    let handled = app.sql("SELECT message FROM seen ORDER BY n").await.lines().map(parse).collect();
    let posted = receiver.await_count(600).await.iter().map(|one| parse(&one.body)).collect();
    let all: [Vec<Value>; 3] = [handled, posted, app.consume("mail").await];
    for messages in all {
        let mut versions = std::collections::HashMap::new();
        for object in messages.iter().map(|message| &message["object"]) {
            let version = versions.entry(object["id"].to_string()).or_insert(0);
            *version += 1;
            assert_eq!(object["version"], *version);
        }
        assert_eq!(messages.len(), 600);
    }
}

#[tokio::test]
async fn a_claim_that_rolls_back_is_undone_and_one_that_commits_is_leased() {
    let app = App::start("").await;
    app.sql("SELECT add_queue('mail', 'became.*')").await;
    app.apply(&[&change(1, 0), &change(1, 1), &change(2, 0)]).await;
    let claim = "SELECT message #>> '{object,id}', message #>> '{payload,type}', attempts FROM claim('mail')";
    let both = "sub_1|customer.subscription.updated|1\nsub_2|customer.subscription.updated|1";
    let open = app.hold("SELECT ack(receipt) FROM claim('mail')").await;
    app.check(claim, "").await;
    open.rollback().await.unwrap();
    app.check(claim, both).await;
    app.check(claim, "").await;
    app.check("SELECT name, pattern, pending, dead FROM queues", "mail|became.*|3|0").await;
    app.sql("SELECT remove_queue('mail')").await;
    app.check("SELECT count(*) FROM recipient_health", "0").await;
}

#[tokio::test]
async fn a_receipt_that_is_forged_reused_or_expired_changes_nothing() {
    let receiver = Receiver::start(Reply::Hang).await;
    let app = App::start(&receiver.settings("crm", "")).await;
    app.sql("SELECT add_queue('mail', 'customer.created')").await;
    app.apply(&[&signup(1)]).await;
    let refused = async |receipt: &str| {
        let rows = "SELECT string_agg(o::text, '') FROM jobs o WHERE queue IS NOT NULL OR status <> 'pending'";
        let before = app.sql(rows).await;
        app.check(&format!("SELECT ack({receipt}), nack({receipt}, 'no')"), "f|f").await;
        app.check(rows, &before).await;
    };
    let expired =
        app.sql("SELECT quote_literal(receipt) FROM claim('mail', lease => '1 ms')").await;
    app.until("SELECT next_attempt_at < now() FROM jobs WHERE queue IS NOT NULL", "t").await;
    refused(&expired).await;
    let receipt =
        app.sql("SELECT quote_literal(receipt) FROM claim('mail') WHERE attempts = 2").await;
    app.check("SELECT last_error FROM queues", "the lease ran out before ack or nack").await;
    app.until("SELECT count(*) > 1 FROM jobs WHERE lease_id IS NOT NULL", "t").await;
    let of_delivery =
        "(SELECT min(id || '_' || to_hex(lease_id)) FROM jobs WHERE destination IS NOT NULL)";
    let number = format!("split_part({receipt}, '_', 1)");
    for forged in [
        &expired,
        of_delivery,
        &number,
        &format!("{number} || '_0'"),
        "NULL",
        "''",
        "'99999999999999999999_1'",
        "'x'",
    ] {
        refused(forged).await;
    }
    app.check(&format!("SELECT ack({receipt})"), "t").await;
    refused(&receipt).await;

    // The transaction that holds a message never loses it.
    app.apply(&[&signup(2)]).await;
    app.check("SELECT ack(receipt) FROM claim('mail', lease => '1 microsecond')", "t").await;
}

#[tokio::test]
async fn nacks_and_expired_leases_back_off_die_and_can_be_replayed() {
    let app = App::start("").await;
    app.sql("SELECT add_queue('mail', 'customer.created')").await;
    for (number, attempt, error) in [
        (1, "SELECT nack(receipt, E'no\\nmailbox') FROM claim('mail')", "no mailbox"),
        (2, "SELECT claim('mail', lease => '1 ms')", "the lease ran out before ack or nack"),
    ] {
        app.apply(&[&signup(number)]).await;
        until("it has died", async || {
            app.sql(attempt).await;
            app.sql("SELECT dead FROM queues").await == "1"
        })
        .await;
        app.check(
            "SELECT queue, attempts, last_error FROM dead_letters",
            &format!("mail|3|{error}"),
        )
        .await;
        assert_has(&app.run(&["status"]).await.success(), "queue mail");
        assert_has(
            &app.admin("/metrics").await.1,
            r#"tallyhook_recipient_dead_letters{kind="queue",recipient="mail"} 1"#,
        );
        app.run(&["dead-letters", "replay", "--all"]).await.success();
        assert_eq!(app.consume("mail").await[0]["event_id"], format!("evt_{number}"));
    }
    app.check("SELECT status FROM timeline('cus_1') WHERE entry = 'queue'", "delivered").await;

    let app = App::start("worker.retry_base = '1h'").await;
    app.sql("SELECT add_queue('mail', 'customer.created')").await;
    app.apply(&[&signup(1)]).await;
    app.check("SELECT nack(receipt) FROM claim('mail')", "t").await;
    app.check("SELECT next_attempt_at - now() BETWEEN '29 minutes' AND '1 hour' FROM jobs", "t")
        .await;
}

#[tokio::test]
async fn a_consumer_is_woken_and_many_waiting_messages_block_nobody() {
    let app = App::start("").await;
    app.sql("SELECT add_queue('mail', 'changed.*')").await;
    let mut listener = PgListener::connect(&app.url).await.unwrap();
    listener.listen("tallyhook_mail").await.unwrap();
    app.apply(&[&change(1, 0)]).await;
    tokio::time::timeout(patience(), listener.recv()).await.unwrap().unwrap();

    // More than a claim looks at, all behind one that is leased.
    let receipt = app.sql("SELECT receipt FROM claim('mail', lease => '1 hour')").await;
    app.sql("INSERT INTO jobs (queue, message_id, event_row, subject) SELECT queue, message_id, event_row, subject
        FROM jobs, generate_series(1, 12000)").await;
    app.apply(&[&change(2, 0)]).await;
    app.until("SELECT message #>> '{object,id}' FROM claim('mail')", "sub_2").await;
    app.check(&format!("SELECT ack('{receipt}')"), "t").await;
    for _ in 0..3 {
        app.until("SELECT ack(receipt) FROM claim('mail')", "t").await;
    }
}

#[tokio::test]
async fn filters_and_lists_of_patterns_hold_for_every_kind_of_recipient() {
    let receiver = Receiver::start(Reply::OK).await;
    let filters = "on = ['customer.created', 'became.*'], livemode = true, sources = ['stripe']";
    let app = App::start(
        &(source("stripe").replace("sources.stripe", "sources.other")
            + &receiver.settings("crm", filters)),
    )
    .await;
    app.handler(Inside, "inline", "nothing", RECORD).await;
    let wanted = "'customer.created , became.*'";
    app.sql(&format!(
        "SELECT add_handler('inline', {wanted}, 'inline', after_commit => false, livemode => true, source => 'stripe'),
             add_handler('later', {wanted}, 'inline', true, true, 'stripe'), add_queue('mail', {wanted}, true, 'stripe')"
    ))
    .await;
    let live = |event| with(event, json!({"livemode": true}));
    let sender = Sender::to(app.server.public, "other").unwrap();
    sender.send(&*scheme("stripe", SECRET).unwrap(), live(signup(1)).to_string().into()).await;
    app.apply(&[&signup(2), &change(2, 0), &live(signup(3)), &live(change(3, 0))]).await;
    app.until(
        "SELECT count(*), string_agg(DISTINCT message ->> 'event_id', ' ') FROM seen",
        "4|evt_3 evt_3_0",
    )
    .await;
    app.check("SELECT count(*), count(queue), count(destination) FROM jobs", "6|2|2").await;
    app.check("SELECT string_agg(DISTINCT event_id, ' ') FROM messages", "evt_3 evt_3_0").await;
}

#[tokio::test]
async fn retention_and_erasure_cover_a_queues_messages() {
    let app = App::start("retention.payloads = '100ms'").await;
    app.sql("SELECT add_queue('mail', 'changed.customer')").await;
    let mut personal = signup(1);
    personal["data"]["object"]["email"] = json!("ada@example.com");
    app.apply(&[&personal, &signup(2), &change(1, 0)]).await;
    app.until("SELECT count(payload) FROM events", "2").await;
    app.sql("SELECT erase('stripe', 'cus_1')").await;
    let messages = json!(app.consume("mail").await);
    assert!(
        messages[0]["payload"].is_null()
            && messages[1]["payload"].is_object()
            && !messages.to_string().contains("ada@")
    );
    app.until("SELECT count(*) FROM messages", "0").await;
}

#[tokio::test]
async fn each_level_may_do_its_own_part_and_bad_arguments_are_named() {
    let app = App::start("").await;
    app.witness("*").await;
    app.sql("SELECT add_queue('mail', '*')").await;
    let levels = [app.role("app").await, app.role("support").await, app.role("operator").await];
    for (lowest, call) in [
        (0, "ack(receipt), nack(receipt, 'x'), (SELECT count(*) FROM queues) FROM claim('mail')"),
        (1, "a::text, h::text, t::text FROM alerts a, recipient_health h, alert_thresholds t"),
        (2, "add_queue('other', '*'), remove_queue('other')"),
        (2, "rerun('mail', '-infinity')"),
        (2, "catch_up('mail')"),
        (2, "set_alert('silence', enabled => false)"),
        (3, "add_handler('x', '*', 'witness', after_commit => true)"),
    ] {
        for (level, role) in levels.iter().enumerate() {
            let result = app.try_sql(&format!("SET LOCAL ROLE {role}; SELECT {call}")).await;
            assert_eq!(result.is_ok(), level >= lowest, "{role}: {call}: {result:?}");
        }
    }
    for (call, expected) in [
        ("add_queue('Mail Out', '*')", "name must be"),
        ("add_queue('x', ' , ')", "pattern must not be"),
        ("add_queue('x', '*', source => 'strip')", "there is no source named strip"),
        ("add_queue('witness', '*')", "there is already a handler named witness"),
        ("add_handler('mail', '*', 'witness')", "there is already a queue named mail"),
        ("remove_queue('male')", "there is no queue named male"),
        ("claim('male')", "there is no queue named male"),
        ("claim('mail', 0)", "max must be between"),
        ("claim('mail', 1001)", "max must be between"),
        ("claim('mail', 1, '-1 second')", "lease must be"),
        ("rerun('male', now())", "there is no handler, queue or destination named male"),
        ("rerun('mail', NULL)", "since must not be null, unless there is an event_id"),
        ("rerun('mail', now() + '1 day')", "since must not be later than until"),
        ("catch_up('mail', '')", "pattern must not be blank"),
        ("set_alert('quiet')", "there is no alert named quiet"),
        ("set_alert('backlog', 0)", "at_least must be"),
        ("set_alert('silence', 2)", "takes no at_least"),
        ("set_alert('backlog', duration => '-1 day')", "duration must not be negative"),
    ] {
        assert_has(&app.try_sql(&format!("SELECT {call}")).await.unwrap_err(), expected);
    }
}

#[tokio::test]
async fn a_replay_beside_a_later_message_that_is_under_way_is_overtaken() {
    let app = App::start("worker.max_attempts = 1").await;
    app.sql("SELECT add_queue('mail', 'became.*')").await;
    app.apply(&[&change(1, 0), &change(1, 1)]).await;
    app.check("SELECT nack(receipt) FROM claim('mail')", "t").await;
    let receipt = app.sql("SELECT receipt FROM claim('mail')").await;
    app.sql(&format!("SELECT replay(id) FROM dead_letters; SELECT ack('{receipt}')")).await;
    app.check(
        "SELECT type, overtaken, (SELECT count(*) FROM claim('mail')) FROM dead_letters",
        "became.subscription.trialing|t|0",
    )
    .await;
}

#[tokio::test]
async fn failed_messages_that_wait_behind_another_stall_nobody_and_can_be_hurried() {
    let app = App::start("worker.retry_base = '1h'").await;
    app.sql("SELECT add_queue('mail', 'changed.*')").await;
    app.apply(&[&change(1, 0)]).await;
    app.check("SELECT nack(receipt) FROM claim('mail')", "t").await;
    app.sql("INSERT INTO jobs (queue, message_id, event_row, subject, attempts, last_error)
        SELECT queue, message_id, event_row, subject, 1, 'failed' FROM jobs, generate_series(1, 12000)").await;
    app.apply(&[&change(2, 0)]).await;
    app.until("SELECT message #>> '{object,id}' FROM claim('mail')", "sub_2").await;
    app.check("SELECT retry_recipient('mail')", "1").await;
    for _ in 0..3 {
        app.until("SELECT ack(receipt) FROM claim('mail')", "t").await;
    }
}

#[tokio::test]
async fn what_a_worker_writes_for_a_recipient_that_was_just_removed_is_given_up() {
    let app = App::start("").await;
    app.handler(AfterCommit, "crm", "customer.created", "NULL").await;
    app.handler(Inside, "slow", "customer.created", "PERFORM pg_advisory_xact_lock(7)").await;
    app.sql("SELECT add_queue('mail', 'customer.created')").await;
    let gate = app.hold("SELECT pg_advisory_xact_lock(7)").await;
    app.send(&signup(1)).await;
    app.until("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'advisory' AND datname = current_database()", "1").await;
    app.sql("SELECT remove_queue('mail'), remove_handler('crm')").await;
    drop(gate);
    app.until("SELECT count(*), min(status), max(status) FROM jobs", "2|resolved|resolved").await;
}

#[tokio::test]
async fn a_paused_handlers_backlog_stays_in_order_when_it_is_moved_after_the_commit() {
    let app = App::start("").await;
    app.handler(Inside, "crm", "changed.*", &format!("PERFORM pg_sleep(random() / 100); {RECORD}"))
        .await;
    app.sql("SELECT pause_handler('crm')").await;
    app.store((0..40).map(|second| change(1, second))).await;
    app.drain().await;
    assert_has(&app.run(&["status"]).await.success(), "handler crm (paused)");
    app.sql("SELECT add_handler('crm', 'changed.*', 'crm', after_commit => true), resume_handler('crm')").await;
    app.until(
        "SELECT count(*), bool_and(message #> '{object,version}' = to_jsonb(n)) FROM seen",
        "40|t",
    )
    .await;
}

#[tokio::test]
async fn a_backlog_about_a_few_dozen_objects_is_held_out_of_the_claims_way() {
    let app = App::start("").await;
    app.sql("SELECT add_queue('work', 'customer.created')").await;
    app.store((0..30).map(signup)).await;
    app.drain().await;
    app.sql("INSERT INTO jobs (queue, message_id, event_row, subject) SELECT queue, message_id, event_row, subject
        FROM generate_series(1, 50) lap, LATERAL (SELECT * FROM jobs WHERE lap > 0) j ORDER BY lap").await;
    app.until("SELECT count(*) < 300 FROM due_jobs", "t").await;
    assert_eq!(app.consume("work").await.len(), 1530);
}

#[tokio::test]
async fn a_claim_reads_no_more_while_an_old_snapshot_keeps_the_finished_messages() {
    let app = App::start("").await;
    app.sql("SELECT add_queue('work', 'customer.created')").await;
    app.apply(&[&signup(1)]).await;
    app.sql("INSERT INTO jobs (queue, message_id, event_row, next_attempt_at)
        SELECT queue, message_id, event_row, now() - interval '1 hour' FROM jobs, generate_series(1, 5000)").await;
    let _snapshot = app.hold("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1").await;
    app.sql("UPDATE jobs SET status = 'delivered' WHERE id < 4900").await;
    let read = "pg_stat_get_xact_tuples_returned('jobs_pending'::regclass)";
    let second_claim = format!(
        "CREATE TEMP TABLE first AS SELECT bookmark || '{{\"full_scan_at\": \"infinity\"}}' AS bookmark
             FROM claim_jobs('queue:work', false, 1, false, NULL, NULL);
         SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; CREATE TEMP TABLE before AS SELECT {read} AS entries;
         CREATE TEMP TABLE second AS SELECT ids FROM claim_jobs('queue:work', false, 10, false, NULL, (TABLE first));
         SELECT cardinality(ids), {read} - entries BETWEEN 1 AND 200 FROM second, before"
    );
    app.check(&second_claim, "10|t").await;
}

#[tokio::test]
async fn erase_does_not_wait_for_a_consumer_and_comes_back_for_its_error() {
    let app = App::start("").await;
    app.sql("SELECT add_queue('work', 'customer.created')").await;
    app.apply(&[&signup(1)]).await;
    app.sql("SELECT nack(receipt, 'no mailbox for Ada') FROM claim('work')").await;
    let consumer = app.hold("SELECT FROM jobs FOR UPDATE").await;
    app.check("SELECT erase('stripe', 'cus_1')", "1").await;
    consumer.rollback().await.unwrap();
    app.until("SELECT last_error FROM jobs", "[erased]").await;
}
