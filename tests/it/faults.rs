//! Seeded faults and mistakes under load; then heal, and audit.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};

use sqlx::{Connection, PgConnection};
use tallyhook::internal::Postgres;

use crate::support::*;

/// Requests that must each be acknowledged before the next is sent.
type Sequence = Vec<Vec<u8>>;

const DELIVERED: &str = "customer.created, changed.customer";

/// What stands between the replicas and the primary, and behind it.
struct Cluster {
    pooler: Pooler,
    standby: Postgres,
}

impl Cluster {
    /// The standby takes over the primary's address, with only what it had been sent.
    fn fail_over(&mut self, primary: &Postgres) -> anyhow::Result<()> {
        primary.crash()?;
        self.standby.stop()?;
        self.standby.port = primary.port;
        self.standby.start()?;
        self.standby.promote()
    }
}

/// What a replica can be started with by mistake.
struct Mistakes {
    stranger: FakeApi,
    clock: FastClock,
}

impl Mistakes {
    async fn new() -> Self {
        let stranger = FakeApi::start(Processor::STRIPE).unwrap();
        stranger.load(
            "",
            &Generator { full_size: false, ..Generator::new(Processor::STRIPE) }
                .play(1_000_000_000..1_000_000_005),
        );
        Self { stranger, clock: FastClock::build().await }
    }

    /// Starts a replica with the mistakes of this turn, and waits for their alert.
    async fn make(
        &self,
        turn: usize,
        database: &Database,
        usual: &str,
        destination: &str,
    ) -> Replica {
        let mut command = database.command(&["serve"]);
        let alert = if turn.is_multiple_of(2) {
            database.configure(&format!("{usual}{}", api_settings("stripe", &self.stranger)));
            "wrong_account"
        } else {
            database.configure(&format!("{usual}{}", destination.replace(DELIVERED, "nothing")));
            self.clock.set(&mut command);
            "wrong_clock"
        };
        let replica = Replica::start(&mut command).await.unwrap();
        database.configure(&format!("{usual}{destination}"));
        let or_else_why = format!(
            "SELECT coalesce(max(name), (SELECT max(reconcile_error) FROM health)) FROM alerts WHERE name = '{alert}'"
        );
        database.until(&or_else_why, alert).await;
        replica
    }
}

/// Sends every body until it is acknowledged, with `faults` faults spread evenly over the first `total`.
/// In a cluster, the last one is the loss of the primary. `destination` holds settings.
async fn storm(
    database: &Database,
    mut cluster: Option<&mut Cluster>,
    seed: u64,
    sequences: impl Iterator<Item = Sequence>,
    total: usize,
    faults: usize,
    destination: &str,
) {
    let port = cluster.as_ref().map_or(database.postgres.port, |cluster| cluster.pooler.port);
    let (link, mut rng) = (Link::through(database, port).await, fastrand::Rng::with_seed(seed));
    let usual = format!(
        "database.url = '{}'\nworker.max_attempts = 50\nworker.handler_timeout = '3s'\nworker.retry_base = '200ms'
         worker.retry_max = '1s'\nretention.payloads = '2s'\n{SHORT_TIMEOUTS}",
        link.url
    );
    database.configure(&format!("{usual}{destination}"));
    let mistakes = Mistakes::new().await;
    let mut replicas = join_all([(); 2].map(|()| database.replica(&[]))).await;
    let to = |replica: &Replica| Sender::to(replica.public, "stripe").unwrap();
    let senders = RefCell::new(Vec::from_iter(replicas.iter().map(to)));
    let scheme = scheme("stripe", SECRET).unwrap();
    let (acknowledged, allowed) = (Cell::new(0), Cell::new(0));

    // Like a processor, it never sends again what was acknowledged: a loss would show.
    let deliver = async |sequence: Sequence| {
        for body in sequence {
            until("the faults caught up", async || acknowledged.get() < allowed.get()).await;
            until("the event was acknowledged", async || {
                let sender = senders.borrow()[fastrand::usize(..2)].clone();
                sender.send(&*scheme, body.clone()).await.is_acknowledgement()
            })
            .await;
            acknowledged.set(acknowledged.get() + 1);
        }
    };
    let traffic = stream::iter(sequences).for_each_concurrent(32, deliver);
    let trouble = async {
        for fault in 0..faults {
            allowed.set(total * (fault + 2) / (faults + 1));
            until("a fault is due", async || {
                acknowledged.get() >= total * (2 * fault + 1) / (2 * faults + 2)
            })
            .await;
            if let Some(cluster) = cluster.take_if(|_| fault + 1 == faults) {
                cluster.fail_over(&database.postgres).unwrap();
                break;
            }
            match (fault + seed as usize) % 4 {
                0 => {
                    let postgres = database.postgres.clone();
                    tokio::task::spawn_blocking(move || {
                        postgres.crash().and_then(|()| postgres.start())
                    })
                    .await
                    .unwrap()
                    .unwrap();
                }
                1 => {
                    link.set_silent(true);
                    tokio::time::sleep(Duration::from_millis(rng.u64(100..1200))).await;
                    link.set_silent(false);
                }
                2 => {
                    replicas[0].kill().await;
                    replicas[0] = mistakes.make(fault / 4, database, &usual, destination).await;
                    senders.borrow_mut()[0] = to(&replicas[0]);
                }
                _ => {
                    let victim = rng.usize(..2);
                    replicas[victim].kill().await;
                    replicas[victim] = database.replica(&[]).await;
                    senders.borrow_mut()[victim] = to(&replicas[victim]);
                }
            }
        }
        allowed.set(usize::MAX);
    };
    tokio::join!(traffic, trouble);
    database.drain().await;
}

/// A queue's consumer whose connection is now and then killed in mid-transaction, with part of its work acknowledged.
async fn consume_and_die(url: &str, seed: u64, kills: &Cell<usize>) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut session = async || -> sqlx::Result<()> {
        let mut connection = PgConnection::connect(url).await?;
        loop {
            let mut tx = connection.begin().await?;
            let work = "WITH claimed AS (SELECT * FROM tallyhook.claim('work')), done AS (
                INSERT INTO consumed (id, object_id) SELECT message ->> 'id', message #>> '{object,id}' FROM claimed)
                SELECT receipt FROM claimed";
            let receipts: Vec<String> = sqlx::query_scalar(work).fetch_all(&mut *tx).await?;
            let dies_at = rng.usize(..300);
            for (place, receipt) in receipts.iter().enumerate() {
                assert!(
                    sqlx::query_scalar::<_, bool>("SELECT tallyhook.ack($1)")
                        .bind(receipt)
                        .fetch_one(&mut *tx)
                        .await?
                );
                if place == dies_at {
                    kills.set(kills.get() + 1);
                    sqlx::query("SELECT pg_terminate_backend(pg_backend_pid())")
                        .execute(&mut *tx)
                        .await?;
                }
            }
            tx.commit().await?;
            if receipts.is_empty() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    };
    loop {
        session().await.ok();
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// Spends a credit for each of its user's jobs, and tries a job again until it knows that it has committed.
async fn spend_and_retry(url: &str, jobs: &Cell<usize>) {
    let session = async || -> sqlx::Result<()> {
        let mut connection = PgConnection::connect(url).await?;
        loop {
            let job = jobs.get();
            let work = "INSERT INTO rendered SELECT $1 WHERE tallyhook.spend('spender', 'tokens', 1, $1::text) ON CONFLICT DO NOTHING";
            sqlx::query(work).bind(job as i64).execute(&mut connection).await?;
            jobs.set(jobs.get().max(job + 1));
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    loop {
        session().await.ok();
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

async fn migrated() -> Database {
    let database = Database::alone("").await;
    database.run(&["migrate"]).await.success();
    database
}

/// What has been generated so far, and what it should lead to.
#[derive(Default)]
struct Expected {
    history: History,
    events: usize,
    requests: usize,
    /// For objects whose events are sent in order: how often each came to have each status.
    entries: BTreeMap<(String, String), i32>,
}

impl Expected {
    /// Forty more customers, and five lives. Half of the customers have their events sent in order. The others' are
    /// shuffled together, and a fifth of those are sent twice.
    fn wave(&mut self, first_customer: u64, rng: &mut fastrand::Rng) -> Vec<Sequence> {
        let mut sequences = Vec::new();
        for customer in first_customer..first_customer + 40 {
            let one = Generator { full_size: false, ..Generator::new(Processor::STRIPE) }
                .play([customer]);
            self.events += one.events.len();
            self.history.truth.extend(one.truth);
            if customer % 2 == 0 {
                self.note_statuses(&one.events);
                sequences.push(bodies(&one.events));
            } else {
                let copies = |body| vec![vec![body]; 1 + usize::from(rng.u8(..5) == 0)];
                sequences.extend(bodies(&one.events).into_iter().flat_map(copies));
            }
        }
        rng.shuffle(&mut sequences);
        // All the events of each of these are sent at once, and so reach both replicas.
        for seed in first_customer..first_customer + 5 {
            let (_, mut life) =
                Generator { full_size: false, ..Generator::new(Processor::STRIPE) }.life(seed);
            self.events += life.events.len();
            self.history.truth.extend(life.truth);
            rng.shuffle(&mut life.events);
            sequences.extend(bodies(&life.events).into_iter().map(|body| vec![body]));
        }
        self.requests += sequences.iter().map(Vec::len).sum::<usize>();
        sequences
    }

    fn note_statuses(&mut self, events: &[Event]) {
        let mut last = BTreeMap::new();
        for object in events.iter().map(|event| &event.body["data"]["object"]) {
            if let (Some("subscription" | "invoice" | "charge"), Some(id), Some(status)) =
                (object["object"].as_str(), object["id"].as_str(), object["status"].as_str())
                && last.insert(id, status) != Some(status)
            {
                *self.entries.entry((id.into(), status.into())).or_default() += 1;
            }
        }
    }

    /// Each status was told, or is a dead letter. One that was entered once has one of the two.
    async fn check_messages(&self, database: &Database) {
        database.sql("CREATE TABLE expected (object_id text, status text, entries int)").await;
        let (ids, statuses): (Vec<_>, Vec<_>) = self.entries.keys().cloned().unzip();
        let insert = sqlx::query("INSERT INTO expected SELECT * FROM unnest($1, $2, $3)")
            .bind(ids)
            .bind(statuses);
        insert
            .bind(Vec::from_iter(self.entries.values().copied()))
            .execute(&database.pool)
            .await
            .unwrap();
        let wrong = "SELECT object_id, status, entries, count, (
                SELECT jsonb_agg(jsonb_build_array(e.id, e.type, e.occurred_at, e.attempts, e.status, e.outcome) ORDER BY e.id)
                FROM events e WHERE e.object_id = expected.object_id
            ) FROM expected LEFT JOIN (
                SELECT object_id, status, count(*) FROM (
                    TABLE told UNION ALL
                    SELECT object_id, split_part(d.type, '.', 3) FROM dead_letters d JOIN events e ON e.id = event_row
                    WHERE d.overtaken AND handler = 'flaky'
                ) outcomes GROUP BY 1, 2
            ) found USING (object_id, status) WHERE count IS NULL OR entries = 1 AND count > 1";
        database.check(wrong, "").await;
    }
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
