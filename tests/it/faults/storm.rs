//! Traffic to two replicas, while they and their database are killed, cut off and misconfigured.

use std::cell::{Cell, RefCell};

use futures_util::{StreamExt, stream};
use tallyhook::internal::Postgres;

use crate::support::*;

/// Requests that must each be acknowledged before the next is sent.
pub type Sequence = Vec<Vec<u8>>;

pub const DELIVERED: &str = "customer.created, changed.customer";

/// What stands between the replicas and the primary, and behind it.
pub struct Cluster {
    pub pooler: Pooler,
    pub standby: Postgres,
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
            // A key is judged only once there are objects to try it on.
            database.until("SELECT count(*) >= 20 FROM objects", "t").await;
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
pub async fn storm(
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
            // A fault that never ends says why itself.
            while acknowledged.get() >= allowed.get() {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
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
