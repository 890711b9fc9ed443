//! After a failed attempt: take it back, have it tried again, or make it a dead letter.

use std::time::Duration;

use tracing::{error, warn};

use crate::erasure;
use crate::billing::Origin;
use crate::db::{Tx, self};
use crate::handlers::{sql, waiting};
use crate::messages::{OutboxAttempt, Owed, self};
use crate::payload::one_line;
use crate::replica::context::OUTAGE_REST;
use crate::state::{fetches, links};
use crate::state::events::{Place, self};
use super::{lines, linking};
use super::attempts::{Attempt, FailedEvent, Failure, self};
use super::fault::{Cause, Failed, Fault};
use super::lane::Work;
use super::shared::Shared;

/// Deadlocks, and connections lost inside a handler, that cost no attempt.
const EXCUSES_MAX: u8 = 3;
/// The count of excuses starts afresh once this many events have one.
const EXCUSED_MAX: usize = 10_000;
const EXCUSED_DELAY: Duration = Duration::from_millis(200);
const NEWER_FORMAT_DELAY: Duration = Duration::from_secs(5);

pub enum Job {
    Event(Findings),
    /// A message that waited for its handler.
    Message,
}

/// What an attempt at an event had worked out before it failed.
#[derive(Default)]
pub struct Findings {
    pub work: Option<Work>,
    /// Its messages that are not yet on record as owed.
    pub owed: Vec<Owed>,
}

pub async fn record_failure(shared: &Shared, attempt: &Attempt, job: Job, failed: Failed) {
    let (Attempt { source, event_id, .. }, fault) = (attempt, &failed.fault);
    let to_blame = is_to_blame(shared, attempt, &failed).await;
    if let Fault::NewerFormat = fault {
        warn!(source, event_id, "An event waits, because {fault}");
    }
    loop {
        let recorded = match to_blame {
            true => count(shared, attempt, &job, fault).await,
            false => cancel(shared, attempt, &job, fault).await,
        };
        let Err(error) = recorded else { return };
        // Giving up loses nothing: the attempt stays counted, and its lease runs out.
        if !error.is_transient() || !shared.context.rest(OUTAGE_REST).await {
            return warn!(source, event_id, %error, "Cannot record a failed attempt");
        }
    }
}

async fn is_to_blame(shared: &Shared, attempt: &Attempt, failed: &Failed) -> bool {
    let connection_lost = !failed.connection_survived;
    let doubtful = match &failed.fault {
        Fault::Busy | Fault::NoSlot | Fault::NewerFormat => return false,
        Fault::Database(error) if error.is_transient() => return false,
        Fault::Handler { cause: Cause::Database(error), .. } if error.is_exhaustion() => {
            return false;
        }
        Fault::Handler { cause: Cause::Database(error), .. } if connection_lost => {
            // A shutdown ends a connection in the same words as `pg_terminate_backend` does.
            !(error.is(&["57P01"]) && sql::stayed_up(&shared.spare, OUTAGE_REST * 10).await)
        }
        Fault::Handler { cause: Cause::Refused(_), .. } => connection_lost,
        Fault::Database(error) | Fault::Handler { cause: Cause::Database(error), .. } => {
            error.is_deadlock()
        }
        _ => false,
    };
    if !doubtful {
        return true;
    }
    let mut excused = shared.excused.lock().unwrap();
    if excused.len() >= EXCUSED_MAX {
        excused.clear();
    }
    let times = excused.entry((attempt.event_id.clone(), attempt.id)).or_default();
    *times = times.saturating_add(1);
    *times > EXCUSES_MAX
}

/// Takes the attempt back.
async fn cancel(shared: &Shared, attempt: &Attempt, job: &Job, fault: &Fault) -> db::Result<()> {
    let delay = match fault {
        Fault::NoSlot => Duration::ZERO,
        Fault::NewerFormat => NEWER_FORMAT_DELAY,
        _ => EXCUSED_DELAY.mul_f64(0.5 + fastrand::f64()),
    };
    let Job::Event(findings) = job else {
        return waiting::cancel_attempt(&shared.pool, attempt, delay).await;
    };
    let work = match fault {
        Fault::Busy | Fault::NewerFormat => Some(&Work::Blocked),
        Fault::Database(error) if error.is_lock_timeout() => Some(&Work::Blocked),
        _ => findings.work.as_ref(),
    };
    attempts::cancel_attempt(&shared.pool, attempt, work.map(Work::to_stored).as_deref(), delay)
        .await
}

/// Counts the attempt as failed.
async fn count(shared: &Shared, attempt: &Attempt, job: &Job, fault: &Fault) -> db::Result<()> {
    let (handler, hopeless) = match fault {
        // Trying again would repeat what it wrote outside the transaction.
        Fault::Handler { name, cause } => {
            (Some(name.clone()), matches!(cause, Cause::EndedTransaction))
        }
        _ => (None, matches!(fault, Fault::Unreadable(_) | Fault::Overtaken)),
    };
    let retry_in =
        shared.context.config.retries.after_failure(attempt.number as u32).filter(|_| !hopeless);
    let failure = Failure { error: one_line(&fault.to_string()), handler, retry_in };

    let (mut tx, mut woken) = (shared.pool.begin().await?, Vec::new());
    let ours = match job {
        Job::Event(Findings { work, owed }) => {
            // Waits for anybody who is parking an event behind this one, so that it is woken too.
            attempts::lock(&mut tx, attempt).await?;
            let lane = work.as_ref().map(Work::to_stored);
            let failed = attempts::fail(&mut tx, attempt, lane.as_deref(), &failure).await?;
            if let Some(FailedEvent { object_id, linked }) = &failed {
                messages::owe(&mut tx, owed).await?;
                // A failing event is passed by those behind it.
                let place = object_id.as_deref().map(|object_id| Place {
                    source: &attempt.source,
                    object_id,
                    id: attempt.id,
                });
                woken = lines::wake_now(&mut tx, Vec::from_iter(place)).await?;
                if retry_in.is_none() || !linked {
                    follow_failure(shared, &mut tx, attempt, retry_in.is_none()).await?;
                }
            }
            failed.is_some()
        }
        Job::Message => {
            let attempt = OutboxAttempt { id: attempt.id, number: attempt.number, lease_id: None };
            messages::fail(&mut tx, attempt, &failure, matches!(fault, Fault::Overtaken)).await?
        }
    };
    tx.commit().await?;
    shared.wake(woken);
    if ours {
        let (Attempt { source, event_id, number: attempts, .. }, error) = (attempt, &failure.error);
        shared.context.metrics.failed(source);
        match retry_in {
            Some(retry_in) => {
                warn!(source, event_id, attempts, error, ?retry_in, "An attempt failed")
            }
            None => error!(source, event_id, attempts, error, "Gave up; see `dead_letters`"),
        }
    }
    Ok(())
}

/// A failed event belongs in its customer's timeline. A dead one also leaves its object uncertain,
/// and must not keep an erased customer's data for ever.
async fn follow_failure(
    shared: &Shared,
    tx: &mut Tx<'_>,
    attempt: &Attempt,
    is_dead: bool,
) -> db::Result<()> {
    let Some(event) = events::read(tx, &[attempt.id]).await?.pop() else { return Ok(()) };
    let mut claimed = linking::read(&shared.context.config, &event).await;
    links::record(tx, &[claimed.links(None)]).await?;
    if !is_dead {
        return Ok(());
    }
    // A fetched event that asked for another fetch would die for ever.
    if let Some(id) = &event.object_id
        && claimed.source.reconciliation.is_some()
        && *event.origin != Origin::Fetched
    {
        let kind = claimed.keys().next().map(|key| key.kind).unwrap_or_default();
        let request =
            fetches::Request::after(&claimed.parsed.key(&kind, id), event.occurred_at, true);
        fetches::request(tx, &[fetches::Request { livemode: None, ..request }]).await?;
    }
    if event.payload.is_none() {
        return erasure::scrub_unreadable(tx, event.id).await;
    }
    linking::note_erasures(tx, std::slice::from_mut(&mut claimed)).await?;
    // A replay needs the payload.
    let spared = !claimed.is_about_customer() && !claimed.parsed.other_mode;
    erasure::scrub(tx, &Vec::from_iter(claimed.scrub(spared))).await
}
