//! Databases that earlier releases wrote, and the previous release running beside today's binary.
//!
//! The ignored tests need that binary. `scripts/beside-previous-release` builds it and runs them.

use tallyhook::internal::replica;

use crate::providers::vectors;
use crate::support::*;

const APPLICATION: &str = include_str!("../data/format-1/application.sql");
const PREVIOUS_HAS_WORK: &str =
    "SELECT EXISTS (SELECT FROM events WHERE status = 'pending') OR EXISTS (SELECT FROM notices)
    OR EXISTS (SELECT FROM announcements) OR EXISTS (SELECT FROM waiting_messages)";
const FORMAT_2_ROWS: &str = "tests/data/format-2/rows.sql";

/// Stripe, Paddle, and a source for each signature vector.
fn settings(receiver: &Receiver, more: &str) -> String {
    let others = vectors()
        .into_iter()
        .enumerate()
        .map(|(at, one)| one.source(&format!("{}_{at}", one.provider)));
    receiver.settings("app", "on = 'became.subscription.*', retry_base = '1h'")
        + &source("paddle")
        + "sources.paddle.livemode = true\n"
        + more
        + "\n"
        + &String::from_iter(others)
}

/// The schema of format 1, with the rows that it wrote.
pub async fn format_1_database() -> Database {
    released_database(6, APPLICATION, "tests/data/format-1/rows.sql").await
}

async fn released_database(migrations: usize, application: &str, rows_file: &str) -> Database {
    let database = Database::new("").await;
    let read = |path| std::fs::read_to_string(path).unwrap();
    let mut files = Vec::from_iter(
        project_file("migrations").read_dir().unwrap().map(|file| file.unwrap().path()),
    );
    files.sort();
    let history = "CREATE SCHEMA tallyhook; CREATE TABLE tallyhook.migrations (version bigint PRIMARY KEY, description text NOT NULL,
        installed_on timestamptz NOT NULL DEFAULT now(), success boolean NOT NULL, checksum bytea NOT NULL, execution_time bigint NOT NULL);";
    let tables = String::from_iter(files.into_iter().take(migrations).map(read))
        .replace(" CONCURRENTLY", "");
    database.sql(&[history, &tables, application, &read(project_file(rows_file))].concat()).await;
    database
}

/// But for the functions that are kept because the user's own depend on them.
async fn assert_schema_is_as_fresh(upgraded: &Database) {
    let schema = "SET LOCAL search_path = pg_catalog; SELECT what FROM (
        SELECT pronamespace, oid::regprocedure || ' ' || md5(pg_get_functiondef(oid)) FROM pg_proc
        WHERE prokind <> 'a' AND proname NOT LIKE '%\\_as\\_released' AND pronamespace = 'tallyhook'::regnamespace
        UNION ALL SELECT relnamespace, concat_ws(' ', relname, relkind, md5(pg_get_viewdef(oid)), pg_get_indexdef(oid)) FROM pg_class
        WHERE relnamespace = 'tallyhook'::regnamespace
        UNION ALL SELECT relnamespace, concat_ws(' ', relname, attname, atttypid::regtype, attnotnull)
        FROM pg_attribute JOIN pg_class c ON c.oid = attrelid WHERE attnum > 0 AND NOT attisdropped
        UNION ALL SELECT relnamespace, pg_get_triggerdef(t.oid) FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid WHERE NOT tgisinternal
    ) parts(schema, what) WHERE schema = 'tallyhook'::regnamespace ORDER BY 1";
    assert_same_lines(&upgraded.sql(schema).await, &Database::migrated("").await.sql(schema).await);
}

#[tokio::test]
async fn a_format_1_database_opens_whole_and_the_upgrade_itself_changes_nothing() {
    let (database, receiver) = (format_1_database().await, Receiver::start(Reply::OK).await);
    let api = FakeApi::start(Processor::STRIPE).unwrap();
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
    assert_schema_is_as_fresh(&database).await;
    database
        .check("SELECT sum(rebuilding) = (SELECT count(*) FROM objects) FROM health", "t")
        .await;
    // The user's view calls `has_access` about test data.
    database.sql("SELECT set_policy(test_mode => true)").await;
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

/// Sources at which format 2 stored something wrongly.
fn misreading_sources(paypal: &Endpoint) -> String {
    ["paddle", "razorpay", "paystack"].map(source).concat() + &paypal.settings("paypal")
}

#[tokio::test]
async fn a_format_2_database_opens_whole_and_what_that_release_got_wrong_is_mended() {
    let database = released_database(12, "", FORMAT_2_ROWS).await;
    let booked = "SELECT source, payment_id, sum(amount) FROM ledger WHERE source <> 'stripe' GROUP BY 1, 2 HAVING sum(amount) <> 0 ORDER BY 1, 2";
    database.check(booked, "paddle|txn_real|12000\npaddle|txn_simulated|12000\npaypal|R1|1000\npaypal|S1|3000\nrazorpay|pay_failed|700\nrazorpay|pay_retried|700").await;
    // The fixture's next year may have come by now.
    database
        .sql("UPDATE stored_objects SET as_of = now() + '1 year' WHERE id = 'sub_frozen'")
        .await;
    let right = "SELECT concat_ws(' ', kind, id, version, as_of, undecided, state - '{bill,periods,ending,interval,interval_count}'::text[], data)
        FROM stored_objects WHERE source = 'stripe' AND id <> 'sub_frozen'
        UNION ALL SELECT l::text FROM ledger l WHERE source = 'stripe' UNION ALL SELECT m::text FROM stored_messages m WHERE head ->> 'source' = 'stripe'
        UNION ALL SELECT a::text FROM audit_log a UNION ALL SELECT c::text FROM user_claims c WHERE source = 'stripe' ORDER BY 1";
    let before = database.sql(right).await;

    database.configure(&misreading_sources(&Endpoint::open(Processor::named("paypal")).unwrap()));
    let app = database.serve().await;
    app.until("SELECT count(*) FROM events WHERE object_kind IS NULL", "0").await;
    app.until("SELECT sum(rebuilding), sum(pending) FROM health", "0|0").await;
    assert_same_lines(&app.sql(right).await, &before);
    app.check(booked, "paddle|txn_real|12000\npaddle|txn_simulated|12000\npaypal|S1|2000\nrazorpay|pay_retried|700").await;
    let modes = "SELECT payment_id, livemode FROM ledger WHERE source = 'paddle' GROUP BY 1, 2 HAVING sum(amount) <> 0 ORDER BY 1";
    app.check(modes, "txn_real|t\ntxn_simulated|f").await;
    app.check(
        "SELECT id, status FROM payments WHERE source IN ('razorpay', 'paystack') ORDER BY 1",
        "9|success\npay_failed|failed\npay_retried|captured",
    )
    .await;
    app.check(
        "SELECT can('failed', 'course'), can('retried', 'course'), can('ada', 'pro')",
        "f|t|t",
    )
    .await;
    app.check(
        "SELECT status, as_of <= now() FROM subscriptions WHERE id = 'sub_frozen'",
        "canceled|t",
    )
    .await;
    app.check("SELECT name, livemode FROM recipients ORDER BY 1", "app|NULL\nwork|NULL").await;
    app.sql("SELECT erase('paystack', 'CUS_1')").await;
    app.check("SELECT count(payload) FROM events WHERE type = 'subscription.expiring_cards'", "0")
        .await;
    app.run(&["rebuild", "--dry-run"]).await.success();
}

async fn previous_replica(database: &Database) -> Replica {
    let program =
        std::env::var("TALLYHOOK_PREVIOUS_BIN").expect("TALLYHOOK_PREVIOUS_BIN names that binary");
    Replica::start(replica::command(program.as_ref(), database.config.path()).arg("serve"))
        .await
        .unwrap()
}

/// It needs writing again only to hold more cases.
#[tokio::test]
#[ignore]
async fn with_the_previous_release_write_the_fixture() {
    let (database, paypal) =
        (Database::new("").await, Endpoint::open(Processor::named("paypal")).unwrap());
    let destination = Receiver::start(Reply::OK)
        .await
        .settings("app", "on = 'became.subscription.active', retry_base = '1h'");
    database.configure(&(misreading_sources(&paypal) + &destination));
    let app = App { server: previous_replica(&database).await, database };
    app.sql(&format!("{PLANS}; SELECT define_plan('course', '{{course}}'), add_queue('work', 'became.invoice.paid'),
        link_user('bob', 'stripe', 'cus_2'), give_plan('eve', 'pro')")).await;
    let history = Generator { full_size: false, ..Generator::new(Processor::STRIPE) }.play(0..2);
    send_all(&app.server, "stripe", encode(history.events.into_iter().map(|event| event.body)))
        .await;
    let frozen = |id, at, status| {
        dated(at, event(id, "customer.subscription.updated", 0, subscription("sub_frozen", status)))
    };
    app.apply(&[
        &adas(0, "active", json!({})),
        &frozen("future", now() + 365 * DAY, "active"),
        &frozen("real", now() + 1, "canceled"),
    ])
    .await;

    let sale = |id| paddle_event("transaction.completed", 0, paddle_sale(id, "completed"));
    send_all(
        &app.server,
        "paddle",
        encode([sale("txn_real"), with(sale("txn_simulated"), json!({"event_id": "ntfsimevt_1"}))]),
    )
    .await;
    for (second, user, status) in
        [(0, "failed", "failed"), (1, "retried", "failed"), (2, "retried", "captured")]
    {
        let payment = json!({"id": format!("pay_{user}"), "entity": "payment", "status": status, "captured": true, "amount": 700,
            "currency": "INR", "order_id": format!("order_{user}"), "notes": {"user_id": user, "product_id": "course"}});
        let event = json!({"event": format!("payment.{status}"), "created_at": EPOCH + second, "payload": {"payment": {"entity": payment}}});
        send_all(&app.server, "razorpay", encode([event])).await;
    }
    let paid = json!({"event": "charge.success", "data": {"id": 9, "status": "success", "paid_at": "2026-01-01T00:00:00Z"}});
    let expiring = json!({"event": "subscription.expiring_cards", "data": [{"customer": {"customer_code": "CUS_1"}}]});
    send_all(&app.server, "paystack", encode([paid, expiring])).await;
    for (name, resource) in [
        (
            "COMPLETED",
            json!({"id": "S1", "state": "completed", "amount": {"total": "30.00", "currency": "USD"}}),
        ),
        (
            "REFUNDED",
            json!({"id": "R1", "sale_id": "S1", "state": "completed", "amount": {"total": "10.00", "currency": "USD"}}),
        ),
    ] {
        let event = json!({"id": name, "event_type": format!("PAYMENT.SALE.{name}"), "create_time": "2026-01-01T00:00:00Z",
            "resource_type": "sale", "resource": resource});
        Sender::to(app.server.public, "paypal")
            .unwrap()
            .send(&*paypal.scheme, event.to_string().into())
            .await;
    }
    app.until(PREVIOUS_HAS_WORK, "f").await;
    let App { server, database } = app;
    drop(server);

    let mut dump = tokio::process::Command::new(database.postgres.program("pg_dump"));
    // The migrations alone know this table by another name.
    dump.args([
        "--schema=tallyhook",
        "--data-only",
        "--inserts",
        "-T",
        "tallyhook.role_levels",
        &database.url,
    ]);
    let dump = Ran::of(&mut dump).await.success();
    let is_row = |line: &&str| {
        !line.is_empty()
            && !["--", "\\", "SET ", "SELECT pg_catalog.set_config"]
                .iter()
                .any(|start| line.starts_with(start))
    };
    let rows = String::from_iter(dump.lines().filter(is_row).map(|line| format!("{line}\n")));
    let heading = "-- Written by the binary of format 2, through `scripts/beside-previous-release write_the_fixture`.
DELETE FROM tallyhook.definitions; DELETE FROM tallyhook.stored_policy; DELETE FROM tallyhook.retry_policy;\n";
    std::fs::write(project_file(FORMAT_2_ROWS), heading.to_owned() + &rows).unwrap();
}

#[tokio::test]
#[ignore]
async fn with_the_previous_release_serving_a_deploy_refuses_loses_and_doubles_nothing() {
    let (database, receiver) = (Database::new("").await, Receiver::start(Reply::OK).await);
    database.configure(&receiver.settings("app", "on = 'customer.created', timeout = '1s'"));
    let mut old = previous_replica(&database).await;
    database.witness("*").await;
    audit::prepare(&mut database.pool.acquire().await.unwrap()).await.unwrap();
    let history = Generator { full_size: false, ..Generator::new(Processor::STRIPE) }.play(0..200);
    let big_payment = charge(json!({"amount": 10_000, "amount_captured": 10_000}));
    send_all(&old, "stripe", encode([event("big", "charge.succeeded", 0, big_payment)])).await;
    let mut all =
        [bodies(&history.events), encode((1..=500).map(|number| refund(number, 3)))].concat();
    fastrand::Rng::with_seed(1).shuffle(&mut all);
    let mut parts = all.chunks(all.len().div_ceil(5)).map(<[_]>::to_vec);
    let mut part = || parts.next().unwrap();
    send_all(&old, "stripe", part()).await;

    // Today's binary migrates while the old one takes traffic, and that one then restarts.
    let (migrated, ()) = tokio::join!(database.run(&["migrate"]), send_all(&old, "stripe", part()));
    migrated.success();
    assert_schema_is_as_fresh(&database).await;
    old.kill().await;
    old = previous_replica(&database).await;
    send_all(&old, "stripe", part()).await;
    let new = database.replica(&["--no-migrate"]).await;
    tokio::join!(
        send_all(&old, "stripe", part()),
        send_all(&new, "stripe", part()),
        send_all(&old, "stripe", all[..200].to_vec())
    );
    database.drain().await;
    database.until("SELECT rebuilding FROM health", "0").await;
    database.settle().await;

    database.check("SELECT sum(amount) FROM ledger WHERE payment_id = 'ch_1'", "8500").await;
    let own = "SELECT count(*) = (SELECT count(*) FROM events), count(*) = count(DISTINCT message ->> 'event_id')
        FROM seen WHERE message ->> 'type' = message #>> '{payload,type}'";
    database.check(own, "t|t").await;
    let delivered = "SELECT count(*) = (SELECT count(*) FROM events WHERE type = 'customer.created') FROM deliveries WHERE status = 'delivered'";
    database.until(delivered, "t").await;
    database.audit("stripe", &history).await;
    database.audit_access(&history).await;
    database.run(&["rebuild", "--dry-run"]).await.success();
}

#[tokio::test]
#[ignore]
async fn with_the_previous_release_serving_only_those_whose_access_changes_notice_the_upgrade() {
    let database = Database::new("").await;
    let app = App { server: previous_replica(&database).await, database };
    let plans = "SELECT set_policy(test_mode => true), define_plan('pro', '{prod_pro}'), add_queue('app', 'tallyhook.access.*')";
    app.sql(&format!("{plans}; SELECT give_plan('eve', 'pro'), add_queue('idle', 'nothing')"))
        .await;
    let renewal = |told, what| bill(-10, told, what, json!({}));
    let stories = [
        [paid_month(-10), vec![disputing(-10, -5, "lost", 1000)]].concat(),
        vec![
            renewal(-10, "failed"),
            standing(-4, "unpaid", "pro", -10, json!({})),
            renewal(-2, "paid"),
        ],
        vec![renewal(-3, "failed"), standing(-3, "past_due", "pro", -10, json!({}))],
    ];
    let payer = paid_month(-10);
    let all = (0..200).flat_map(|number| renamed(number, stories.get(number).unwrap_or(&payer)));
    send_all(&app.server, "stripe", encode(all)).await;
    app.until(PREVIOUS_HAS_WORK, "f").await;
    let told = async || {
        let messages = app.consume("app").await;
        let mut lines = Vec::from_iter(
            messages
                .iter()
                .map(|one| format!("{} {}", one["type"], one["user_id"]).replace('"', "")),
        );
        lines.sort();
        lines
    };
    app.until("SELECT max(pending) FROM queues", "200").await;
    app.sql("SELECT ack(receipt) FROM claim('app', 1000)").await;

    // A connected account's sale would lose its plan, so nothing is changed until that is settled.
    let sale = with(renamed(200, &payer)[0].clone(), json!({"account": "acct_seller"}));
    app.apply(&[&sale]).await;
    assert_has(&app.run(&["migrate"]).await.failure(), "stripe:*:prod_pro to the plan pro");
    app.sql("SELECT define_plan('pro', '{prod_pro,stripe:*:prod_pro}')").await;
    app.until("SELECT count(*) FROM claim('app', 1000) WHERE ack(receipt)", "1").await;

    let refused = "SELECT n FROM generate_series(2, 200) n WHERE NOT can('ada' || n, 'pro') OR NOT can('eve', 'pro')";
    let (mut failed_claims, mut failed_requests) = (0, 0);
    let keep_asking = async {
        loop {
            let (.., (status, answer)) = tokio::join!(
                app.check(refused, ""),
                async {
                    failed_claims += usize::from(app.try_sql("SELECT claim('idle')").await.is_err())
                },
                async { assert_eq!(app.send(&signup(1)).await.status, 200) },
                app.admin("/v1/users/ada7/access?for=pro")
            );
            failed_requests += usize::from(status == 503);
            assert!(status == 503 || answer.contains("reached"), "{answer}");
        }
    };
    let deploy = async {
        app.run(&["migrate"]).await.success();
        app.check("SELECT can('ada0', 'pro'), can('ada1', 'pro')", "t|f").await;
        let new = app.replica(&["--no-migrate"]).await;
        app.until("SELECT rebuilding FROM health", "0").await;
        app.settle().await;
        new
    };
    let _new = tokio::select! {
        new = tokio::time::timeout(3 * patience(), deploy) => new.expect("the readers held it off"),
        () = keep_asking => unreachable!("it asks for ever"),
    };
    // Postgres fails a call that is under way when its table is renamed, or its result gains a column.
    assert!(failed_claims <= 1 && failed_requests <= 1, "{failed_claims}, {failed_requests}");
    assert_eq!(told().await, ["tallyhook.access.granted ada1", "tallyhook.access.revoked ada0"]);
    let changes =
        "SELECT user_id, plan, had_access, has_access, reason FROM access_changes ORDER BY 1";
    app.check(changes, "ada0|pro|t|f|charged_back\nada1|pro|f|t|paid_period").await;
}
