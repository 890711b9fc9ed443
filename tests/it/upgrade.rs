//! A database that format 1 wrote, and format 1 running beside today's binary.
//!
//! The ignored tests need that binary. `scripts/beside-format-1` builds it and runs them.

use tallyhook::internal::replica;

use crate::providers::vectors;
use crate::support::*;

const APPLICATION: &str = include_str!("../data/format-1/application.sql");
const ROWS_FILE: &str = "tests/data/format-1/rows.sql";

/// Stripe, Paddle, and a source for each signature vector.
fn settings(receiver: &Receiver, more: &str) -> String {
    let others = vectors()
        .into_iter()
        .enumerate()
        .map(|(at, one)| one.source(&format!("{}_{at}", one.provider)));
    receiver.settings("app", "on = 'became.subscription.*', retry_base = '1h'")
        + &source("paddle")
        + more
        + "\n"
        + &String::from_iter(others)
}

/// The schema of format 1, with the rows that it wrote.
pub async fn format_1_database() -> Database {
    let database = Database::new("").await;
    let migrations = [
        "0001_events",
        "0002_billing",
        "0003_effects",
        "0004_reconciliation",
        "0005_operations",
        "0006_comments",
    ];
    let read = |path: &str| std::fs::read_to_string(project_file(path)).unwrap();
    let history = "CREATE SCHEMA tallyhook; CREATE TABLE tallyhook.migrations (version bigint PRIMARY KEY, description text NOT NULL,
        installed_on timestamptz NOT NULL DEFAULT now(), success boolean NOT NULL, checksum bytea NOT NULL, execution_time bigint NOT NULL);";
    let tables = String::from_iter(migrations.map(|name| read(&format!("migrations/{name}.sql"))));
    database.sql(&[history, &tables, APPLICATION, &read(ROWS_FILE)].concat()).await;
    database
}

#[tokio::test]
async fn a_format_1_database_opens_whole_and_the_upgrade_itself_changes_nothing() {
    let (database, receiver) = (format_1_database().await, Receiver::start(Reply::OK).await);
    let api = FakeApi::start(Processor::Stripe).unwrap();
    database.configure(&settings(&receiver, ""));
    // All that is not about the events which are still to be applied.
    database.sql("CREATE TABLE waiting AS SELECT event_id, object_id FROM events WHERE status = 'pending'").await;
    // These sources gain rows and money, and keep what they had.
    database.sql("CREATE TABLE deepened AS SELECT source FROM sources WHERE provider IN ('lemonsqueezy', 'polar', 'square', 'razorpay', 'paystack', 'dodo');
        CREATE TABLE known AS SELECT source, kind, id FROM objects JOIN deepened USING (source)").await;
    let finished = async || {
        let parts = [
            "SELECT (to_jsonb(o) - 'created_at')::text FROM objects o
             WHERE id NOT IN (SELECT object_id FROM waiting) AND source NOT IN (TABLE deepened)",
            "SELECT concat_ws(' ', source, kind, id, status, data) FROM objects JOIN known USING (source, kind, id)",
            "SELECT l::text FROM ledger l WHERE event_id NOT IN (SELECT event_id FROM waiting) AND source NOT IN (TABLE deepened)",
            "SELECT m::text FROM messages m WHERE event_id NOT IN (SELECT event_id FROM waiting)",
            "SELECT p::text FROM paying p WHERE id NOT IN (SELECT object_id FROM waiting) AND source NOT IN (TABLE deepened)",
            "SELECT concat(event_id, status, md5(raw_body(id))) FROM events WHERE event_id NOT IN (SELECT event_id FROM waiting)",
            "SELECT concat(id, last_error) FROM trouble",
            "SELECT d::text FROM drift d",
        ];
        database.sql(&(parts.join(" UNION ALL ") + " ORDER BY 1")).await
    };
    let before = finished().await;
    database
        .check("SELECT count(DISTINCT provider) FROM sources JOIN events USING (source)", "12")
        .await;
    database.sql("UPDATE broken SET still = false").await;

    assert_has(&database.run(&["migrate"]).await.success(), "Migrations applied");
    database
        .check("SELECT sum(rebuilding) = (SELECT count(*) FROM objects) FROM health", "t")
        .await;
    let server = database.replica(&[]).await;
    database.until("SELECT sum(rebuilding), sum(pending) FROM health", "0|0").await;
    assert_same_lines(&finished().await, &before);
    database
        .check("SELECT amount, currency FROM ledger WHERE source = 'square_9'", "1999|usd")
        .await;
    assert_has(&database.run(&["rebuild", "--dry-run"]).await.success(), "0 objects would change");
    database
        .check(
            "SELECT string_agg(DISTINCT status, ' ') FROM events JOIN waiting USING (event_id)",
            "processed",
        )
        .await;
    database
        .check("SELECT count(email), count(data) FROM customers WHERE id = 'cus_erased'", "0|0")
        .await;

    // What was owed still arrives.
    let owed = database.sql("SELECT redeliver(id) FROM deliveries WHERE status = 'pending'").await;
    database.sql("SELECT resume_handler('note')").await;
    database.until("SELECT count(*) FROM deliveries WHERE status <> 'delivered'", "0").await;
    assert!(receiver.received().len() >= owed.lines().count().max(3));
    database
        .until("SELECT count(*) > 0, (SELECT count(*) FROM waiting_messages) FROM seen", "t|0")
        .await;

    // The user's own function replays. One event's object has moved on since format 1 gave up.
    database.sql("SELECT replay_for('picky')").await;
    database.drain().await;
    let letters = "SELECT DISTINCT type, overtaken FROM dead_letters ORDER BY 1";
    database.check(letters, "became.subscription.trialing|t\nunreadable|f").await;

    // A sweep finds what the rows already say.
    drop(server);
    for data in database
        .sql("SELECT data FROM subscriptions WHERE source = 'stripe' AND data IS NOT NULL")
        .await
        .lines()
    {
        put(&api, "", "subscriptions", parse(data));
    }
    database.configure(&settings(&receiver, &api_settings("stripe", &api)));
    assert_has(&database.run(&["reconcile"]).await.success(), " 0 new or different");
}

async fn format_1_replica(database: &Database, flags: &[&str]) -> Replica {
    let program =
        std::env::var("TALLYHOOK_FORMAT_1").expect("TALLYHOOK_FORMAT_1 names that binary");
    Replica::start(
        replica::command(program.as_ref(), database.config.path()).arg("serve").args(flags),
    )
    .await
    .unwrap()
}

/// Writes the fixture. It needs writing again only to hold more cases.
#[tokio::test]
#[ignore]
async fn with_format_1_write_the_fixture() {
    let (database, receiver) =
        (Database::new("").await, Receiver::start(Reply::With(503, &[])).await);
    database.configure(&settings(&receiver, "worker.max_attempts = 1"));
    let app = App { server: format_1_replica(&database, &[]).await, database };
    app.sql(APPLICATION).await;
    app.sql("SELECT add_handler('picky', 'became.*', 'picky'), add_handler('note', 'became.customer.*', 'note');
        SELECT add_handler('note', 'customer.created', 'note'), pause_handler('note')").await;
    for processor in [Processor::Stripe, Processor::Paddle] {
        let history = Generator { full_size: false, ..Generator::new(processor) }.play(0..2);
        send_all(
            &app.server,
            processor.name(),
            encode(history.events.into_iter().map(|event| event.body)),
        )
        .await;
    }
    for (at, vector) in vectors().into_iter().enumerate() {
        let sender = Sender::to(app.server.public, &format!("{}_{at}", vector.provider)).unwrap();
        assert_eq!(sender.send(&*vector.scheme(), vector.body.into()).await.status, 200);
    }
    let status = |id, second, object, status| {
        event(id, "customer.subscription.updated", second, subscription(object, status))
    };
    let leaving = json!({"object": "customer", "id": "cus_erased", "email": "leaving@example.com"});
    app.apply(&[
        &event("erased", "customer.created", 0, leaving),
        &event("paid", "charge.succeeded", 0, charge(json!({}))),
        &status("failing_1", 0, "sub_dead", "active"),
        &status("failing_2", 0, "sub_passed", "trialing"),
        &status("passing", 5, "sub_passed", "active"),
        &json!("unreadable"),
    ])
    .await;
    app.sql("SELECT erase('stripe', 'cus_erased')").await;
    app.until("SELECT bool_and(last_error LIKE 'HTTP%') FROM deliveries", "t").await;

    let App { server, database } = app;
    drop(server);
    database.configure(&settings(&receiver, "worker.retry_base = '1m'"));
    let server = format_1_replica(&database, &[]).await;
    send_all(&server, "stripe", encode([status("failing_3", 0, "sub_retrying", "active")])).await;
    database.until("SELECT sum(retrying) FROM health", "1").await;
    drop(server);
    let ingest = format_1_replica(&database, &["--role", "ingest"]).await;
    send_all(
        &ingest,
        "stripe",
        encode([refund(1, 300), status("pending", 0, "sub_pending", "active")]),
    )
    .await;
    database.sql("SELECT retry_now(id) FROM events").await;

    let mut dump = tokio::process::Command::new(database.postgres.program("pg_dump"));
    let dump =
        Ran::of(dump.args(["--schema=tallyhook", "--data-only", "--inserts", &database.url]))
            .await
            .success();
    let is_row = |line: &&str| {
        !line.is_empty()
            && !["--", "\\", "SET ", "SELECT pg_catalog.set_config"]
                .iter()
                .any(|start| line.starts_with(start))
    };
    let rows = String::from_iter(dump.lines().filter(is_row).map(|line| format!("{line}\n")));
    let heading = "-- Written by the binary of format 1, through `scripts/beside-format-1 write_the_fixture`.\n";
    std::fs::write(project_file(ROWS_FILE), heading.to_owned() + &rows).unwrap();
}

#[tokio::test]
#[ignore]
async fn with_format_1_serving_a_deploy_refuses_no_webhook_and_both_releases_agree() {
    let database = Database::new("").await;
    let mut old = format_1_replica(&database, &[]).await;
    database.witness("*").await;
    let histories =
        [0..150, 150..300, 300..450].map(|seeds| Generator::new(Processor::Stripe).play(seeds));
    let big_payment = charge(json!({"amount": 10_000, "amount_captured": 10_000}));
    send_all(&old, "stripe", encode([event("big", "charge.succeeded", 0, big_payment)])).await;
    send_all(&old, "stripe", bodies(&histories[0].events)).await;

    // Today's binary migrates while format 1 takes traffic.
    let (new, ()) =
        tokio::join!(database.replica(&[]), send_all(&old, "stripe", bodies(&histories[1].events)));
    old.kill().await;
    old = format_1_replica(&database, &[]).await;
    let mut all =
        [bodies(&histories[2].events), encode((1..=1000).map(|number| refund(number, 3)))].concat();
    fastrand::Rng::with_seed(1).shuffle(&mut all);
    let half = |skip| all.iter().skip(skip).step_by(2).cloned().collect();
    tokio::join!(send_all(&old, "stripe", half(0)), send_all(&new, "stripe", half(1)));
    // Format 1 misreads some of these events, and the background rebuild corrects it.
    database.drain().await;
    database.until("SELECT count(*) FROM events WHERE object_kind IS NULL", "0").await;
    database.until("SELECT rebuilding FROM health", "0").await;
    for history in &histories {
        database.audit("stripe", history).await;
    }
    drop(old);

    database.check("SELECT sum(amount) FROM ledger WHERE payment_id = 'ch_1'", "7000").await;
    let own = "SELECT count(*) = (SELECT count(*) FROM events), count(*) = count(DISTINCT message ->> 'event_id')
        FROM seen WHERE message ->> 'type' = message #>> '{payload,type}'";
    database.check(own, "t|t").await;
    database.run(&["rebuild", "--dry-run"]).await.success();
}
