//! Seeded faults and mistakes under load; then heal, and audit.

mod application;
mod expected;
mod storm;

use std::cell::Cell;
use std::collections::BTreeSet;

use crate::support::*;
use application::{consume_and_die, spend_and_retry};
use expected::Expected;
use storm::{Cluster, DELIVERED, storm};

async fn migrated() -> Database {
    let database = Database::alone("").await;
    database.run(&["migrate"]).await.success();
    database
}

#[tokio::test]
async fn every_acknowledged_event_takes_effect_once_through_faults() {
    fault_run(migrated().await, None).await;
}

#[tokio::test]
#[ignore = "needs PgBouncer"]
async fn every_acknowledged_event_takes_effect_once_through_a_pooler_and_a_promotion() {
    let database = migrated().await;
    let (pooler, standby) =
        (Pooler::start(&database, 200).await, database.synchronous_standby().await);
    fault_run(database, Some(&mut Cluster { pooler, standby })).await;
}

/// `FAULT_SEED`, `FAULT_EVENTS` and `FAULT_COUNT` make it another run, or a longer one.
async fn fault_run(database: Database, cluster: Option<&mut Cluster>) {
    let setting = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (seed, wanted, faults) =
        (setting("FAULT_SEED", 1) as u64, setting("FAULT_EVENTS", 2500), setting("FAULT_COUNT", 8));
    let record = "INSERT INTO seen (message) SELECT message -> 'event_id' WHERE message ->> 'type' = message #>> '{payload,type}'";
    database.handler(Inside, "count_runs", "*", record).await;
    database.sql("CREATE TABLE told (object_id text, status text)").await;
    // It fails on a few events: once, and then until the rest of their object's line has passed.
    let flaky = format!(
        "IF hashtext(message ->> 'event_id') % {} = 0 AND EXISTS (
             SELECT FROM tallyhook.events e WHERE event_id = message ->> 'event_id' AND (attempts < 2 OR attempts < 30
                 AND EXISTS (SELECT FROM tallyhook.events u WHERE u.object_id = e.object_id AND u.status = 'pending' AND u.last_error IS NULL))
         ) THEN RAISE 'a blip'; END IF;
         INSERT INTO told VALUES (message #>> '{{object,id}}', split_part(message ->> 'type', '.', 3))",
        (wanted / 300).max(30)
    );
    database.handler(Inside, "flaky", "became.*", &flaky).await;
    audit::prepare(&mut database.pool.acquire().await.unwrap()).await.unwrap();
    audit::prepare_orders(&mut database.pool.acquire().await.unwrap()).await.unwrap();

    let (mut expected, mut rng) = (Expected::default(), fastrand::Rng::with_seed(seed));
    let waves = (seed << 32..)
        .step_by(40)
        .map_while(|first| (expected.events < wanted).then(|| expected.wave(first, &mut rng)));
    let consumed = "changed.*, customer.*, charge.*";
    database.sql(&format!("CREATE TABLE produced (n serial, id text, object_id text); CREATE TABLE consumed (LIKE produced INCLUDING ALL);
        SELECT add_queue('work', '{consumed}')")).await;
    database.handler(Inside, "produce", consumed, "INSERT INTO produced (id, object_id) VALUES (message ->> 'id', message #>> '{object,id}')").await;
    let receiver = Receiver::start(Reply::OK).await;
    let destination = receiver.settings(
        "app",
        &format!("on = '{DELIVERED}', timeout = '1s', retry_base = '100ms', retry_max = '1s'"),
    );
    database.sql("CREATE TABLE owed (id text)").await;
    database.handler(Inside, "owe", DELIVERED, "INSERT INTO owed VALUES (message ->> 'id')").await;
    database.sql("CREATE TABLE rendered (job bigint PRIMARY KEY); SELECT give_credits('spender', 'tokens', 1e9)").await;
    let (kills, jobs) = (Cell::new(0), Cell::new(0));
    let play = async {
        storm(&database, cluster, seed, waves.flatten(), wanted, faults, &destination).await;
        database.configure(&destination);
        let replica = database.replica(&[]).await;
        let (mut fewest, left) = (i64::MAX, "SELECT pending FROM queues");
        while fewest > 0 {
            let before = fewest;
            until("the queue shrinks", async || {
                fewest = database.sql(left).await.parse().unwrap();
                fewest < before
            })
            .await;
        }
        replica
    };
    let consumers =
        join_all((0..3).map(|number| consume_and_die(&database.url, seed + number, &kills)));
    let _announcer = tokio::select! {
        replica = play => replica,
        _ = consumers => unreachable!("they start again for ever"),
        _ = join_all([(); 2].map(|()| spend_and_retry(&database.url, &jobs))) => unreachable!("so do these"),
    };
    let spent = "SELECT count(*) FILTER (WHERE job < JOBS), count(*) = 1e9 - credits('spender', 'tokens') FROM rendered";
    database
        .check(&spent.replace("JOBS", &jobs.get().to_string()), &format!("{}|t", jobs.get()))
        .await;
    let lists = "SELECT object_id, array_agg(id ORDER BY n) FROM TABLE_NAME GROUP BY 1";
    let [produced, consumed] =
        ["produced", "consumed"].map(|table| lists.replace("TABLE_NAME", table));
    database
        .check(&format!("({produced} EXCEPT {consumed}) UNION ({consumed} EXCEPT {produced})"), "")
        .await;
    database.until("SELECT pending, dead FROM destination_health", "0|0").await;
    let delivered = BTreeSet::from_iter(
        receiver.received().into_iter().map(|one| one.headers["webhook-id"].clone()),
    );
    assert_same_lines(
        &Vec::from_iter(delivered).join("\n"),
        &database.sql("SELECT id FROM owed ORDER BY id COLLATE \"C\"").await,
    );
    assert!(kills.get() > 0, "no consumer was killed, so that was not tested");
    let consumed = format!(
        "{} queued messages done once and in order, through {} kills",
        database.sql("SELECT count(*) FROM consumed").await,
        kills.get()
    );

    let Expected { events, requests, ref history, .. } = expected;
    let counts = "SELECT count(*), count(DISTINCT message), (SELECT count(*) FROM processed_events) FROM seen";
    database.check(counts, &format!("{events}|{events}|{events}")).await;
    expected.check_messages(&database).await;
    let letters = database.sql("SELECT count(*) FROM dead_letters WHERE handler = 'flaky'").await;
    assert_ne!(letters, "0", "no failed message was overtaken, so that was not tested");
    database.sql("SELECT resolve(id, 'counted') FROM dead_letters WHERE overtaken").await;
    let (uncertain, rows) = (database.audit("stripe", history).await, history.truth.rows.len());
    let (access, orders) =
        (database.audit_access(history).await, database.audit_orders(history).await);
    println!(
        "{events} events in {requests} requests, {faults} faults: {rows} rows, none wrong, {uncertain} uncertain; \
         {} statuses in order, none untold, {letters} overtaken; {access}; {orders}; {consumed}; {} spends, each taken once",
        expected.entries.len(),
        jobs.get()
    );
}

#[tokio::test]
async fn a_handler_that_is_not_idempotent_ships_each_order_once_through_faults() {
    let database = migrated().await;
    database
        .sql("CREATE TABLE shipments (reference text); CREATE TABLE stock AS SELECT 5000 AS units")
        .await;
    let ship = "INSERT INTO shipments VALUES (message #>> '{object,reference}'); UPDATE stock SET units = units - 1";
    database.handler(Inside, "ship", "became.checkout.paid", ship).await;
    let reports = (0..1000).flat_map(|order| {
        let checkout = paid_checkout(&format!("cs_{order}"), &format!("order-{order}"));
        ["completed", "async_payment_succeeded"].map(|name| {
            event(
                &format!("evt_{order}_{name}"),
                &format!("checkout.session.{name}"),
                order % 2 * name.len() as i64,
                checkout.clone(),
            )
        })
    });
    let mut all = encode(reports);
    all.chunks_mut(50).for_each(|chunk| fastrand::Rng::with_seed(6).shuffle(chunk));
    storm(&database, None, 2, all.into_iter().map(|body| vec![body]), 2000, 7, "").await;
    database
        .check(
            "SELECT count(*), count(DISTINCT reference), (TABLE stock) FROM shipments",
            "1000|1000|4000",
        )
        .await;
}
