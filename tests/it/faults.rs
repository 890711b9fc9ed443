//! Seeded faults under load; then heal, and audit.

use std::cell::{Cell, RefCell};

use futures_util::{StreamExt, stream};

use crate::support::*;

/// Sends every body until it is acknowledged, with `faults` faults spread evenly among them.
async fn storm(database: &Database, seed: u64, bodies: Vec<Vec<u8>>, faults: usize) {
    let (link, mut rng) = (Link::to(database).await, fastrand::Rng::with_seed(seed));
    database.configure(&format!(
        "database.url = '{}'\nworker.max_attempts = 50\nworker.handler_timeout = '3s'",
        link.url
    ));
    let mut replicas = join_all([(); 2].map(|()| database.replica(&[]))).await;
    let to = |replica: &Replica| Sender::to(replica.public, "stripe").unwrap();
    let senders = RefCell::new(Vec::from_iter(replicas.iter().map(to)));
    let (scheme, total) = (scheme("stripe", SECRET).unwrap(), bodies.len());
    let (acknowledged, allowed) = (Cell::new(0), Cell::new(0));

    // Like a processor, it never sends again what was acknowledged: a loss would show.
    let deliver = async |(number, body): (usize, Vec<u8>)| {
        until("the faults caught up", async || number < allowed.get()).await;
        until("the event was acknowledged", async || {
            let sender = senders.borrow()[fastrand::usize(..2)].clone();
            sender.send(&*scheme, body.clone()).await.is_acknowledgement()
        })
        .await;
        acknowledged.set(acknowledged.get() + 1);
    };
    let traffic = stream::iter(bodies.into_iter().enumerate()).for_each_concurrent(32, deliver);
    let trouble = async {
        for fault in 0..faults {
            allowed.set(total * (fault + 2) / (faults + 1));
            until("a fault is due", async || {
                acknowledged.get() >= total * (2 * fault + 1) / (2 * faults + 2)
            })
            .await;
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
                    tokio::time::sleep(Duration::from_millis(rng.u64(100..2000))).await;
                    link.set_silent(false);
                }
                _ => {
                    let victim = rng.usize(..2);
                    replicas[victim].kill().await;
                    replicas[victim] = database.replica(&[]).await;
                    senders.borrow_mut()[victim] = to(&replicas[victim]);
                }
            }
        }
    };
    tokio::join!(traffic, trouble);
    database.settle().await;
}

async fn migrated() -> Database {
    let database = Database::alone("").await;
    database.run(&["migrate"]).await.success();
    database
}

/// `FAULT_SEED`, `FAULT_EVENTS` and `FAULT_COUNT` make it another run, or a longer one.
#[tokio::test]
async fn every_acknowledged_event_takes_effect_once_through_faults() {
    let setting = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (seed, wanted, faults) =
        (setting("FAULT_SEED", 1) as u64, setting("FAULT_EVENTS", 3000), setting("FAULT_COUNT", 8));
    let (mut history, mut all, mut events) = (History::default(), Vec::new(), 0);
    for customer in (seed << 32).. {
        let one = Generator::new(Processor::Stripe).play([customer]);
        events += one.events.len();
        all.extend(bodies(&one.events));
        history.truth.extend(one.truth);
        if events >= wanted {
            break;
        }
    }
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut all: Vec<_> =
        all.into_iter().flat_map(|body| vec![body; 1 + usize::from(rng.u8(..5) == 0)]).collect();
    all.chunks_mut(500).for_each(|chunk| rng.shuffle(chunk));

    let database = migrated().await;
    let record = "INSERT INTO seen (message) SELECT message -> 'event_id' WHERE message ->> 'type' = message #>> '{payload,type}'";
    database.handler("count_runs", "*", record).await;
    let requests = all.len();
    storm(&database, seed, all, faults).await;
    let counts = "SELECT count(*), count(DISTINCT message), (SELECT count(*) FROM processed_events) FROM seen";
    database.check(counts, &format!("{events}|{events}|{events}")).await;
    let (uncertain, rows) = (database.audit("stripe", &history).await, history.truth.rows.len());
    println!(
        "{events} events in {requests} requests, {faults} faults: {rows} rows, none wrong, {uncertain} uncertain"
    );
}

#[tokio::test]
async fn a_handler_that_is_not_idempotent_ships_each_order_once_through_faults() {
    let database = migrated().await;
    database
        .sql("CREATE TABLE shipments (reference text); CREATE TABLE stock AS SELECT 5000 AS units")
        .await;
    let ship = "INSERT INTO shipments VALUES (message #>> '{object,reference}'); UPDATE stock SET units = units - 1";
    database.handler("ship", "became.checkout.paid", ship).await;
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
    storm(&database, 2, all, 7).await;
    database
        .check(
            "SELECT count(*), count(DISTINCT reference), (TABLE stock) FROM shipments",
            "1000|1000|4000",
        )
        .await;
}
