//! What the stages of one process share.

use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::server::metrics::Metrics;
use crate::store::pending::Pending;

/// How often an idle stage looks for work that another replica has made.
pub const POLL_EVERY: Duration = Duration::from_millis(100);
/// How long a stage rests after the database has failed it.
pub const OUTAGE_REST: Duration = Duration::from_millis(500);

pub struct Context {
    pub config: Config,
    pub metrics: Metrics,
    /// These wake-ups only cut the delay. Polling finds the same work.
    pub events_stored: Notify,
    pub deliveries_queued: Notify,
    pub pending: watch::Sender<Pending>,
    /// Still serving, but no longer ready.
    pub draining: CancellationToken,
    /// Finishing the work in hand.
    pub stopping: CancellationToken,
}

impl Context {
    pub fn new(config: Config) -> Self {
        Self {
            metrics: Metrics::new(&config),
            config,
            events_stored: Notify::new(),
            deliveries_queued: Notify::new(),
            pending: watch::Sender::new(Pending::UNKNOWN),
            draining: CancellationToken::new(),
            stopping: CancellationToken::new(),
        }
    }

    pub fn is_running(&self) -> bool {
        !self.stopping.is_cancelled()
    }

    /// Returns false if the process began to stop instead.
    pub async fn rest(&self, period: Duration) -> bool {
        self.stopping.run_until_cancelled(tokio::time::sleep(period)).await.is_some()
    }

    /// Waits until there may be some kind of work. Returns false if the process began to stop instead.
    pub async fn until(&self, has_work: impl Fn(&Pending) -> bool) -> bool {
        self.stopping
            .run_until_cancelled(self.pending.subscribe().wait_for(has_work))
            .await
            .is_some()
    }

    /// Rests for `period`, or until `wake_up` comes.
    pub async fn rest_until(&self, wake_up: impl Future, period: Duration) {
        self.stopping.run_until_cancelled(tokio::time::timeout(period, wake_up)).await;
    }
}
