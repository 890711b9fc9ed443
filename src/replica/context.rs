//! What the stages of one process share.

use std::time::Duration;

use serde::Deserialize;
use tokio::sync::{Notify, broadcast, watch};
use tokio_util::sync::CancellationToken;

use super::metrics::Metrics;
use crate::config::Config;

/// How often an idle stage looks for work that another replica has made.
pub const POLL_EVERY: Duration = Duration::from_millis(100);
/// How long a stage rests after the database has failed it.
pub const OUTAGE_REST: Duration = Duration::from_millis(500);

/// A stage that falls further behind than this misses some, until the next poll.
const WAKE_UPS_MAX: usize = 1024;

/// A recipient's jobs that may share a transaction, or those that may not.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
pub struct Backlog {
    /// As in the view `pending_jobs`.
    pub recipient: String,
    pub alone: bool,
}

/// Which kinds of work the last poll found. False means that there is none.
#[derive(Clone, Copy, Deserialize)]
pub struct Pending {
    #[serde(skip)]
    pub jobs: bool,
    pub announcements: bool,
    pub stale_holdings: bool,
    pub late_webhooks: bool,
    pub erasures: bool,
}

impl Pending {
    /// Every stage has to look for itself.
    pub const UNKNOWN: Self = Self {
        jobs: true,
        announcements: true,
        stale_holdings: true,
        late_webhooks: true,
        erasures: true,
    };
}

pub struct Context {
    pub config: Config,
    pub metrics: Metrics,
    /// These wake-ups only cut the delay. Polling finds the same work.
    pub events_stored: Notify,
    pub jobs_due: broadcast::Sender<Backlog>,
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
            jobs_due: broadcast::Sender::new(WAKE_UPS_MAX),
            pending: watch::Sender::new(Pending::UNKNOWN),
            draining: CancellationToken::new(),
            stopping: CancellationToken::new(),
        }
    }

    pub fn wake(&self, backlogs: impl IntoIterator<Item = Backlog>) {
        backlogs.into_iter().for_each(|backlog| drop(self.jobs_due.send(backlog)));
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
