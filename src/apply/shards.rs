//! The fast path: takes a shard, claims its oldest events, and applies them in one transaction.
//!
//! All of an object's events are in one shard, and one transaction has a shard at a time, so they
//! are applied in order. No handler runs here, so nothing holds a shard for long.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sqlx::query;
use sqlx::types::Json;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::{debug, instrument, warn};

use super::Applier;
use super::batch::Batch;
use super::effects::Receipt;
use super::handover::{self, Handlers, Handover};
use crate::db::rows::row;
use crate::db::{self, Pool, Tx};
use crate::jobs::fault::{Failed, Fault, contain, end};
use crate::messages::routes::Route;
use crate::replica::context::{Backlog, OUTAGE_REST};
use crate::state::events;

/// As in the view `pending_events`.
const SHARDS: usize = 4;
/// A second loop helps while there is a backlog.
pub const LOOPS: usize = 2;
const EVENTS_MAX: usize = 128;
/// Events commit a little out of the order of their ids.
const OVERLAP: i64 = 1000;
const FULL_SCAN_REST_MAX: Duration = Duration::from_secs(10);
const BUSY_SHARD_REST: Duration = Duration::from_millis(10);
/// The poll wakes an idle loop as soon as it sees work.
const IDLE: Duration = Duration::MAX;

row! {
    /// A locked row of `events_in_turn`.
    pub struct Due {
        pub id: i64,
        pub shard: i32,
        pub source: String,
        pub object_id: Option<String>,
        /// `None` if a handler was given up for it.
        pub event_type: Option<String>,
        pub alone: bool,
        pub ahead: Option<i64>,
        pub job_ahead: Option<Json<Handlers>>,
    }
}

/// A shard that another transaction has gives the id 0. The first row also has the routes.
pub const CLAIM: &str = "
    SELECT coalesce(id, 0) AS id, coalesce(shard, 0) AS shard, coalesce(source, '') AS source, object_id,
        CASE WHEN given_up IS NULL THEN type END AS event_type, alone IS TRUE AS alone, ahead, job_ahead,
        CASE WHEN ordinality = 1 THEN (SELECT routes FROM tallyhook.routes_as_json($5::text::json, false)) END AS routes
    FROM tallyhook.claim_events($1, $2, $3, $4) WITH ORDINALITY";

/// The loops begin once `ready` is cancelled.
pub fn spawn(
    tasks: &mut JoinSet<()>,
    applier: &Arc<Applier>,
    pool: Pool,
    ready: &CancellationToken,
) {
    let shared = Arc::new((applier.clone(), pool, Notify::new()));
    for is_first in [true, false] {
        let (shared, ready) = (shared.clone(), ready.clone());
        tasks.spawn(async move {
            ready.cancelled().await;
            let (applier, pool, backlog) = &*shared;
            let (starts, full_scan_at) = ([0; SHARDS], Instant::now());
            let (wake_up, jobs_first) =
                if is_first { (&applier.context.events_stored, SHARDS) } else { (backlog, 0) };
            Loop { applier, pool, backlog, turn: 0, starts, full_scan_at, jobs_first }
                .run(wake_up)
                .await
        });
    }
}

struct Loop<'a> {
    applier: &'a Applier,
    pool: &'a Pool,
    /// Wakes the second loop.
    backlog: &'a Notify,
    /// Each claim begins with the next shard.
    turn: usize,
    /// Finished events leave entries at the head of the index, and any old snapshot keeps them there.
    /// So a claim starts near where the last did. A scan from the very start finds what that skips,
    /// and gets a twentieth of the time.
    starts: [i64; SHARDS],
    full_scan_at: Instant,
    /// This many more claims only make jobs. One of their events may have failed the last batch, or
    /// killed the last process, and only a job's attempts are counted.
    jobs_first: usize,
}

impl Loop<'_> {
    async fn run(mut self, wake_up: &Notify) {
        let (context, mut is_failing) = (&self.applier.context, false);
        let mut rest = if self.jobs_first > 0 { Duration::ZERO } else { IDLE };
        loop {
            if !rest.is_zero() {
                context.rest_until(wake_up.notified(), rest).await;
            }
            if !context.is_running() {
                return;
            }
            let passed = self.pass().await;
            if let Err(error) = &passed {
                if !is_failing {
                    warn!(%error, "A worker cannot use the database; it will keep trying");
                }
                context.rest(OUTAGE_REST).await;
            }
            (is_failing, rest) = (passed.is_err(), passed.unwrap_or_default());
        }
    }

    /// Returns how long to wait before the next pass, unless more events come.
    async fn pass(&mut self) -> db::Result<Duration> {
        let mut tx = self.pool.begin().await?;
        let (mut due, routes) = self.claim(&mut tx).await?;
        let only_jobs = self.jobs_first > 0;
        self.jobs_first = self.jobs_first.saturating_sub(1);
        let has_busy_shard = due.extract_if(.., |one| one.id == 0).count() > 0;
        let is_full = due.len() >= EVENTS_MAX;
        if is_full && !only_jobs {
            self.backlog.notify_one();
        }
        let (ids, jobs) = self.sort(&due, &routes, only_jobs);
        if ids.is_empty() && jobs.is_empty() {
            tx.rollback().await?;
        } else if !self.commit(tx, &ids, jobs, only_jobs).await? || is_full {
            return Ok(Duration::ZERO);
        }
        Ok(if only_jobs {
            Duration::ZERO
        } else if has_busy_shard {
            BUSY_SHARD_REST
        } else {
            IDLE
        })
    }

    /// In the order in which they were stored.
    async fn claim(&mut self, tx: &mut Tx<'_>) -> db::Result<(Vec<Due>, Vec<Route>)> {
        let began = Instant::now();
        let is_full_scan = began >= self.full_scan_at;
        self.turn = (self.turn + 1) % SHARDS;
        let select =
            query(CLAIM).bind(self.applier.context.config.source_names()).bind(self.turn as i32);
        let starts = if is_full_scan { [0; SHARDS] } else { self.starts };
        let select = select.bind(starts).bind(EVENTS_MAX as i32).bind(&self.applier.own.stated);
        let rows = tx.fetch(select).await?;
        if is_full_scan {
            self.full_scan_at = began + FULL_SCAN_REST_MAX.min(began.elapsed() * 20);
        }
        let routes = rows.first().map(|row| sqlx::Row::try_get(row, "routes")).transpose()?;
        let mut due =
            rows.iter().map(sqlx::FromRow::from_row).collect::<sqlx::Result<Vec<Due>>>()?;
        due.sort_unstable_by_key(|one| one.id);
        due.dedup_by_key(|one| one.id);
        for one in due.iter().rev().filter(|one| one.id > 0) {
            self.starts[one.shard as usize] = one.id - OVERLAP;
        }
        Ok((due, routes.map(|Json(routes)| routes).unwrap_or_default()))
    }

    /// The events to apply, and those that are known to be jobs without being read. One whose
    /// predecessor was skipped, because somebody has locked it, is in neither list and waits.
    fn sort(&self, due: &[Due], routes: &[Route], only_jobs: bool) -> (Vec<i64>, Vec<Handover>) {
        let (mut ids, mut jobs) = (Vec::new(), Vec::new());
        let (mut taken, mut last_jobs) = (HashSet::new(), HashMap::<_, Handlers>::new());
        let inside = routes.iter().filter(|route| route.is_inside && !route.paused);
        for one in due {
            if one.ahead.is_some_and(|ahead| !taken.contains(&ahead)) {
                continue;
            }
            taken.insert(one.id);
            let object = one.object_id.as_ref().map(|id| (&one.source, id));
            let ahead =
                object.and_then(|object| last_jobs.get(&object)).or(one.job_ahead.as_deref());
            // As far as its type alone can tell.
            let named = inside.clone().filter(|route| {
                one.event_type.as_ref().is_some_and(|name| route.wants(&one.source, true, name))
            });
            let named = named.map(|route| route.recipient.name.as_str());
            let named = Some(Handlers::new(named)).filter(|handlers| !handlers.names().is_empty());
            match named.or(ahead.cloned()).or((only_jobs || one.alone).then(Handlers::default)) {
                Some(handlers) => {
                    last_jobs.extend(object.map(|object| (object, handlers.clone())));
                    jobs.push(Handover { alone: one.alone, ..Handover::new(one.id, handlers) });
                }
                None => ids.push(one.id),
            }
        }
        (ids, jobs)
    }

    /// Returns false if the batch failed. We cannot tell which event caused that, so it costs none an attempt.
    async fn commit(
        &mut self,
        mut tx: Tx<'_>,
        ids: &[i64],
        jobs: Vec<Handover>,
        only_jobs: bool,
    ) -> db::Result<bool> {
        let context = &self.applier.context;
        let result = contain(apply(self.applier, &mut tx, ids, jobs)).await;
        match end(tx, result).await {
            Ok((receipt, backlogs)) => {
                receipt.report(context);
                context.wake(backlogs);
                Ok(true)
            }
            Err(Failed { fault, .. }) => {
                self.jobs_first = SHARDS;
                match fault {
                    Fault::Database(error) if only_jobs || error.is_outage() => return Err(error),
                    fault => {
                        debug!(%fault, events = ids.len(), "A batch failed; its events will be jobs")
                    }
                }
                Ok(false)
            }
        }
    }
}

#[instrument(name = "batch", level = "debug", skip_all, fields(events = ids.len()))]
async fn apply(
    applier: &Applier,
    tx: &mut Tx<'_>,
    ids: &[i64],
    mut jobs: Vec<Handover>,
) -> Result<(Receipt, Vec<Backlog>), Fault> {
    if ids.is_empty() {
        return Ok((Receipt::default(), handover::create(tx, &jobs).await?));
    }
    let events = events::read(tx, ids).await?;
    let batch = Batch::open(applier, tx, &events).await?;
    let (mut effects, others) = batch.plan(&Handlers::default());
    let messages = effects.write(tx, &batch.prepared.loaded).await?;
    messages.run(tx).await?;
    jobs.extend(others);
    let backlogs = handover::create(tx, &jobs).await?;
    effects.write_last(tx).await?;
    Ok((effects.receipt(), backlogs))
}
