//! What the workers of one replica share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, SemaphorePermit};

use super::configured::recipients_of;
use super::fault::{Failed, Fault};
use super::handler::Handler;
use super::lane::{Work, short_name};
use super::lanes::{Lanes, SLOTS};
use super::messages::Subscribers;
use super::recent::Recent;
use super::scan_start::ScanStart;
use super::supervisor::Supervisor;
use super::trust::Trust;
use crate::config::DatabaseUrl;
use crate::server::context::Context;
use crate::store::attempts::Attempt;
use crate::store::lines::Woken;
use crate::store::locks::Backend;
use crate::store::messages::Recipients;
use crate::store::recipients::{Configured, SqlRecipients};
use crate::store::{Plans, Pool, Tx};

pub const BATCH_WORKERS: usize = 2;
/// This many events that wait together are a backlog.
pub const BACKLOG_MIN: usize = 16;
/// An object that is held for longer than this is held by a slow handler.
pub const OBJECT_WAIT: Duration = Duration::from_millis(200);
/// For any other lock, such as that of a row which `erase` is changing. It is below Postgres's
/// `deadlock_timeout`, so that in a deadlock the worker is the one to give way.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);
/// For the payloads of all isolated work together, beyond what ordinary ones take. A payload that
/// is larger than this runs when no other large one does.
const LARGE_BYTES_MAX: u32 = 4 << 20;
/// What an event that may share a batch can have, as in `tallyhook.must_isolate`.
const ORDINARY_BYTES_MAX: u32 = 64 << 10;

pub struct Shared {
    pub context: Arc<Context>,
    pub handlers: Vec<Box<dyn Handler>>,
    /// Those handlers, and this replica's destinations.
    pub configured: Vec<Configured>,
    /// One of this replica's Rust handlers or destinations asks for access or purchases.
    pub wants_announcements: bool,
    pub pool: Pool,
    /// For looking in on the transactions of `pool`.
    pub spare: Pool,
    pub lanes: Lanes,
    pub batch_scan: Mutex<ScanStart>,
    pub last_batch_began: Mutex<Instant>,
    pub trust: Trust,
    /// Lanes that were just looked at for a backlog to hand back to the batches.
    pub offered: Recent<Work>,
    /// The keys of objects that were just waited for in vain.
    pub busy: Recent<i32>,
    /// How often an event, or a waiting message, has been let off a failure that may not be its own.
    pub excused: Mutex<HashMap<(String, i64), u8>>,
    large_bytes: Semaphore,
}

impl Shared {
    pub fn new(
        context: Arc<Context>,
        database: &DatabaseUrl,
        handlers: Vec<Box<dyn Handler>>,
    ) -> Self {
        let timeout = context.config.timeouts.statement;
        // One more serves the polls.
        let pool = Pool::new(database, BATCH_WORKERS + SLOTS + 1, timeout, Plans::ByIndex);
        let configured = recipients_of(&context.config, &handlers);
        let wants_announcements =
            configured.iter().any(|one| one.interest().wants_access_or_purchases());
        Self {
            context,
            configured,
            wants_announcements,
            handlers,
            pool: pool.with_lock_timeout(LOCK_TIMEOUT),
            spare: Pool::new(database, 1, timeout / 2, Plans::Fresh),
            lanes: Lanes::default(),
            batch_scan: Mutex::default(),
            last_batch_began: Mutex::new(Instant::now()),
            trust: Trust::default(),
            offered: Recent::default(),
            busy: Recent::default(),
            excused: Mutex::default(),
            large_bytes: Semaphore::new(LARGE_BYTES_MAX as usize),
        }
    }

    pub fn subscribers<'a>(&'a self, sql: &'a SqlRecipients) -> Subscribers<'a> {
        Subscribers {
            sql,
            rust: &self.handlers,
            configured: &self.configured,
            has_been_live: sql.has_been_live,
        }
    }

    pub fn supervisor<'a>(&'a self, backend: &'a Backend, timeout: Duration) -> Supervisor<'a> {
        Supervisor {
            pool: &self.spare,
            backend,
            timeout,
            watch_every: self.context.config.timeouts.lease,
        }
    }

    /// How long others leave the work alone, should this worker vanish. While an event's attempt
    /// runs, its row lock protects it, so a first attempt can be taken over soon. Work that has
    /// vanished before may be what killed its process, and is not hurried.
    pub fn lease(&self, attempt: &Attempt) -> Duration {
        let config = &self.context.config;
        match attempt.number == 1 && config.retries.attempts_max > 1 {
            true => config.timeouts.lease,
            false => config.timeouts.lease + config.handler_timeout,
        }
    }

    /// Begins a transaction, once there is room in memory for a payload of this size.
    pub async fn begin_with_room(
        &self,
        bytes: i32,
    ) -> Result<(Tx<'_>, SemaphorePermit<'_>), Failed> {
        let wanted = (bytes as u32).saturating_sub(ORDINARY_BYTES_MAX).min(LARGE_BYTES_MAX);
        match tokio::time::timeout(OBJECT_WAIT, self.large_bytes.acquire_many(wanted)).await {
            Ok(Ok(permit)) => Ok((self.pool.begin().await?, permit)),
            _ => Err(Failed { fault: Fault::Busy, connection_survived: true }),
        }
    }

    /// Whether a handler may run in a batch now. `name` is as in a lane.
    pub fn may_share_batch(&self, name: &str, has_backlog: bool) -> bool {
        let is_rust = self.handlers.iter().any(|handler| short_name(handler.name()) == name);
        !is_rust && self.trust.may_share_batch(name, has_backlog)
    }

    pub fn wake_recipients(&self, Recipients { handlers, has_destinations }: &Recipients) {
        for handler in handlers {
            self.lanes.mark_due(Work::Waiting(handler.clone()).first_attempts(), None);
        }
        if *has_destinations {
            self.context.deliveries_queued.notify_waiters();
        }
    }

    /// Tells the workers of events that a committed transaction has woken.
    pub fn wake(&self, woken: Vec<Woken>) {
        for Woken { isolated, lane } in woken {
            match isolated {
                true => self.lanes.mark_due(Work::from_stored(lane).first_attempts(), None),
                false => self.context.events_stored.notify_one(),
            }
        }
    }
}
