//! Runs the jobs that need a transaction: events, and messages for handlers.
//!
//! Several jobs of one recipient share a transaction, which costs none of them an attempt. If it
//! fails, half as many are taken next, until the one at fault runs alone. Only then is an attempt
//! counted, and that is committed before it starts.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{debug, error, warn};

use super::blame::Excuses;
use super::fault::{Cause, Failed, Fault, contain, end};
use super::pace::{Ending, GATHER, Pace, Turn};
use super::{Attempt, Claim, Claimed, Failure, Fate};
use crate::db::locks::OBJECT_WAIT;
use crate::db::{self, Pool, Tx};
use crate::payload::one_line;
use crate::replica::context::{Context, OUTAGE_REST};

/// For all the handlers of a shared transaction together.
const SHARED_TIMEOUT: Duration = Duration::from_millis(500);
const EXCUSED_DELAY: Duration = Duration::from_millis(200);
/// For the payloads that are too large to share a transaction, together. One that is larger than
/// this runs when no other large one does.
const LARGE_BYTES_MAX: u32 = 4 << 20;

/// What there is to do for each kind of recipient.
pub trait Work: Send + Sync + 'static {
    /// What an attempt had worked out before it failed.
    type Findings: Default + Send + Sync;

    /// `None` for a recipient whose jobs need no transaction.
    fn ability(&self, recipient: &str) -> Option<Ability>;

    /// Does the jobs, and finishes them.
    fn run(
        &self,
        tx: &mut Tx<'_>,
        run: Run<'_>,
        findings: &mut Self::Findings,
    ) -> impl Future<Output = Result<Done, Fault>> + Send;

    /// Runs in the transaction that records a failure.
    fn follow_failure(
        &self,
        tx: &mut Tx<'_>,
        recipient: &str,
        event_row: i64,
        fate: Fate,
        findings: &Self::Findings,
    ) -> impl Future<Output = db::Result<()>> + Send;
}

pub struct Ability {
    /// Those that the jobs call.
    pub handlers: Vec<String>,
    /// This replica can do the jobs. It can always run a SQL handler.
    pub is_here: bool,
    /// They may share a transaction.
    pub may_share: bool,
}

pub struct Run<'a> {
    pub recipient: &'a str,
    pub jobs: &'a Claimed,
    /// It is one job's attempt, which a failure counts against.
    pub is_attempt: bool,
    /// For each call of a handler in an attempt, and otherwise for all together.
    pub timeout: Duration,
}

pub struct Done {
    pub handlers_took: Duration,
    /// Logs, counts and wakes.
    pub after_commit: Box<dyn FnOnce(&Context) + Send>,
}

pub struct Runner<W> {
    context: Arc<Context>,
    pool: Pool,
    work: W,
    excuses: Excuses,
    large_bytes: Semaphore,
}

impl<W: Work> Runner<W> {
    pub fn new(context: Arc<Context>, pool: Pool, work: W) -> Arc<Self> {
        let large_bytes = Semaphore::new(LARGE_BYTES_MAX as usize);
        Arc::new(Self { context, pool, work, excuses: Excuses::default(), large_bytes })
    }

    pub async fn serve(self: Arc<Self>, runs_max: usize) {
        let (mut pace, mut runs) = (Pace::new(runs_max), JoinSet::new());
        let mut due = self.context.jobs_due.subscribe();
        loop {
            tokio::select! {
                () = self.context.stopping.cancelled() => break,
                Some(ended) = runs.join_next() => {
                    let (turn, ending) = ended.expect("a run contains its panics");
                    pace.end(turn, ending);
                }
                () = sleep(GATHER), if pace.is_gathering() => {}
                backlog = due.recv() => {
                    if let Ok(backlog) = backlog && let Some(ability) = self.work.ability(&backlog.recipient) {
                        pace.wake(backlog, ability.handlers);
                    }
                }
            }
            while let Some(turn) = pace.next() {
                runs.spawn(self.clone().take_turn(turn));
            }
        }
        runs.join_all().await;
    }

    async fn take_turn(self: Arc<Self>, mut turn: Turn) -> (Turn, Ending) {
        let error = match self.claim_and_run(&mut turn).await {
            Ok(ending) => return (turn, ending),
            Err(error) => error,
        };
        // The next poll finds the backlog again. The applier reports an outage.
        if !error.is_transient() {
            warn!(recipient = turn.backlog.recipient, %error, "Cannot claim jobs");
        }
        self.context.rest(OUTAGE_REST).await;
        (turn, Ending::Idle)
    }

    async fn claim_and_run(&self, turn: &mut Turn) -> db::Result<Ending> {
        let (config, backlog) = (&self.context.config, &turn.backlog);
        let Some(Ability { is_here, may_share, .. }) = self.work.ability(&backlog.recipient) else {
            return Ok(Ending::Idle);
        };
        let count = if may_share { turn.size } else { 1 };
        let claim = Claim { backlog, count, sources: &config.source_names(), is_here };
        let mut tx = self.pool.begin().await?;
        let jobs = super::claim(&mut tx, claim, &mut turn.bookmark).await?;
        if jobs.ids.is_empty() {
            return tx.rollback().await.map(|()| Ending::Idle);
        }
        if backlog.alone && super::wait_for_its_worker(&mut tx, jobs.ids[0]).await? {
            self.context.wake([backlog.clone()]);
            return tx.commit().await.map(|()| Ending::Idle);
        }
        let is_full = jobs.ids.len() >= count;
        self.context.wake(is_full.then(|| backlog.clone()));
        let done = match count {
            1 => self.attempt(tx, &backlog.recipient, &jobs).await?,
            _ => self.share(tx, &backlog.recipient, &jobs).await,
        };
        let Some(Done { handlers_took, after_commit }) = done else {
            return Ok(Ending::Failed(jobs.ids.len()));
        };
        after_commit(&self.context);
        // Twice as many must still fit their time with ease, or their work would be done twice.
        let is_quick = may_share && is_full && handlers_took < SHARED_TIMEOUT / 4;
        Ok(if is_quick { Ending::Quick } else { Ending::Done })
    }

    async fn share(&self, mut tx: Tx<'_>, recipient: &str, jobs: &Claimed) -> Option<Done> {
        let timeout = SHARED_TIMEOUT.min(self.context.config.handler_timeout);
        let run = Run { recipient, jobs, is_attempt: false, timeout };
        let result = contain(self.work.run(&mut tx, run, &mut W::Findings::default())).await;
        let report = |Failed { fault, .. }| debug!(recipient, %fault, "Jobs failed together");
        end(tx, result).await.map_err(report).ok()
    }

    /// `tx` has claimed the one job.
    async fn attempt(
        &self,
        mut tx: Tx<'_>,
        recipient: &str,
        job: &Claimed,
    ) -> db::Result<Option<Done>> {
        let (config, mut findings) = (&self.context.config, W::Findings::default());
        // While it runs, its row lock protects it, so a first attempt can be taken over soon. A job
        // that has vanished before may be what killed its process, and is not hurried.
        let leases = [config.timeouts.lease, config.timeouts.lease + config.handler_timeout];
        let leased = super::lease(&mut tx, job.ids[0], leases, config.retries.attempts_max).await?;
        tx.commit().await?;
        let Some(attempt) = leased else {
            error!(recipient, error = super::VANISHED, "Gave up; see `dead_letters`");
            let mut tx = self.pool.begin().await?;
            self.work
                .follow_failure(&mut tx, recipient, job.event_rows[0], Fate::Dead, &findings)
                .await?;
            return tx.commit().await.map(|()| None);
        };
        match self.run_alone(recipient, &attempt, &mut findings).await {
            Ok(done) => return Ok(done),
            Err(failed) => self.record_failure(recipient, &attempt, &failed, &findings).await,
        }
        Ok(None)
    }

    async fn run_alone(
        &self,
        recipient: &str,
        attempt: &Attempt,
        findings: &mut W::Findings,
    ) -> Result<Option<Done>, Failed> {
        let room = self.large_bytes.acquire_many(LARGE_BYTES_MAX.min(attempt.bytes as u32));
        let Ok(_room) = timeout(OBJECT_WAIT, room).await else {
            return Err(Failed { fault: Fault::Busy, connection_survived: true });
        };
        let mut tx = self.pool.begin().await?;
        let run = async {
            let Some(jobs) = &super::lock(&mut tx, attempt).await? else { return Ok(None) };
            let timeout = self.context.config.handler_timeout;
            let run = Run { recipient, jobs, is_attempt: true, timeout };
            self.work.run(&mut tx, run, findings).await.map(Some)
        };
        let result = contain(run).await;
        end(tx, result).await
    }

    async fn record_failure(
        &self,
        recipient: &str,
        attempt: &Attempt,
        failed: &Failed,
        findings: &W::Findings,
    ) {
        let is_to_blame = self.excuses.is_to_blame(&self.pool, attempt.id, failed).await;
        loop {
            let delay = EXCUSED_DELAY.mul_f64(0.5 + fastrand::f64());
            let recorded = match is_to_blame {
                true => self.count_failure(recipient, attempt, &failed.fault, findings).await,
                false => super::cancel(&self.pool, attempt, delay).await,
            };
            let Err(error) = recorded else { return };
            // Giving up loses nothing: the attempt stays counted, and its lease runs out.
            if !error.is_transient() || !self.context.rest(OUTAGE_REST).await {
                let Attempt { source, event_id, .. } = attempt;
                return warn!(source, event_id, %error, "Cannot record a failed attempt");
            }
        }
    }

    async fn count_failure(
        &self,
        recipient: &str,
        attempt: &Attempt,
        fault: &Fault,
        findings: &W::Findings,
    ) -> db::Result<()> {
        let (handler, is_hopeless) = match fault {
            // Trying again would repeat what it wrote outside the transaction.
            Fault::Handler { name, cause } => {
                (Some(&**name), matches!(cause, Cause::EndedTransaction))
            }
            _ => (None, matches!(fault, Fault::Unreadable(_) | Fault::Overtaken)),
        };
        let (error, wait) =
            (&one_line(&fault.to_string()), (!is_hopeless).then_some(Duration::ZERO));
        let failure =
            Failure { error, handler, wait, is_overtaken: matches!(fault, Fault::Overtaken) };
        let Attempt { id, lease_id, event_row, source, event_id, attempts, .. } = attempt;
        let mut tx = self.pool.begin().await?;
        let fate =
            super::fail(&mut tx, (*id, *lease_id), &failure, self.context.config.retries).await?;
        if fate == Fate::TakenOver {
            return tx.rollback().await;
        }
        self.work.follow_failure(&mut tx, recipient, *event_row, fate, findings).await?;
        tx.commit().await?;
        self.context.metrics.failed(source);
        match fate {
            Fate::Dead => error!(source, event_id, attempts, error, "Gave up; see `dead_letters`"),
            _ => warn!(source, event_id, attempts, error, "An attempt failed"),
        }
        Ok(())
    }
}
