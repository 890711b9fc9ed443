//! After a failed attempt: let it off, have it try again, or make it a dead letter.

use std::time::Duration;

use tracing::{error, warn};

use super::alone::{Failed, Lane};
use super::fault::{Cause, Fault, contain};
use super::input::Input;
use super::plan::fetch_of;
use super::{Workers, prepare};
use crate::billing::message::Origin;
use crate::payload::one_line;
use crate::server::context::OUTAGE_REST;
use crate::store::attempts::{self, Charge, Failure, Work};
use crate::store::state::{self, Wanted};
use crate::store::{self, Tx, effects, fetches, queue};

/// Deadlocks, and connections lost inside a handler, that cost no attempt.
const EXCUSES_MAX: u8 = 3;
const EXCUSED_MAX: usize = 10_000;
const EXCUSED_DELAY: Duration = Duration::from_millis(200);

pub async fn settle(workers: &Workers, lane: &Lane, charge: &Charge, (fault, survived): Failed) {
    let failure = is_to_blame(workers, lane, charge, &fault, survived).await.then(|| Failure {
        error: one_line(&fault.to_string()),
        handler: match &fault {
            Fault::Handler { name, .. } => Some(name.clone()),
            _ => None,
        },
        retry_in: match fault {
            Fault::Unreadable(_) => None,
            _ => workers.context.config.retries.after_failure(charge.attempts as u32),
        },
    });
    loop {
        let recorded = match &failure {
            Some(failure) => record(workers, lane.work, charge, failure).await,
            None => {
                let delay = EXCUSED_DELAY.mul_f64(0.5 + fastrand::f64());
                attempts::refund(&workers.pool, lane.work, charge, delay).await
            }
        };
        let Err(error) = recorded else { return };
        // Giving up loses nothing: the attempt stays charged, and its lease runs out.
        if !error.is_outage() || !workers.context.rest(OUTAGE_REST).await {
            return warn!(charge.source, charge.event_id, %error, "Cannot record a failed attempt");
        }
    }
}

async fn is_to_blame(
    workers: &Workers,
    lane: &Lane,
    charge: &Charge,
    fault: &Fault,
    survived: bool,
) -> bool {
    let doubtful = match fault {
        Fault::Busy => return false,
        Fault::Database(error) if error.is_outage() => return false,
        Fault::Handler { cause: Cause::Database(error), .. } if !survived => {
            // A shutdown ends a connection in the same words as `pg_terminate_backend` does.
            !(error.is(&["57P01"]) && effects::stayed_up(&workers.spare, OUTAGE_REST * 10).await)
        }
        Fault::Handler { cause: Cause::Refused(_), .. } => !survived,
        Fault::Database(error) | Fault::Handler { cause: Cause::Database(error), .. } => {
            error.is_deadlock()
        }
        _ => false,
    };
    if !doubtful {
        return true;
    }
    let mut excused = lane.excused.lock().unwrap();
    if excused.len() >= EXCUSED_MAX {
        excused.clear();
    }
    let times = excused.entry(charge.id).or_default();
    *times = times.saturating_add(1);
    *times > EXCUSES_MAX
}

async fn record(
    workers: &Workers,
    work: Work,
    charge: &Charge,
    failure: &Failure,
) -> store::Result<()> {
    let mut tx = workers.pool.begin().await?;
    if failure.retry_in.is_none() {
        // An erasure under way would pass over the event as pending, and we over its tombstone.
        prepare::lock(&mut tx, &[]).await?;
    }
    let ours = match work {
        Work::Event => attempts::fail_event(&mut tx, charge, failure).await?,
        Work::Held => {
            attempts::fail_outbox(&mut tx, charge.id, charge.attempts, None, failure).await?
        }
    };
    if ours && work == Work::Event && failure.retry_in.is_none() {
        follow_death(workers, &mut tx, charge).await?;
    }
    tx.commit().await?;
    if ours {
        let (Charge { source, event_id, attempts, .. }, error) = (charge, &failure.error);
        workers.context.metrics.failed(source);
        match failure.retry_in {
            Some(retry_in) => {
                warn!(source, event_id, attempts, error, ?retry_in, "An attempt failed")
            }
            None => error!(source, event_id, attempts, error, "Gave up; see `dead_letters`"),
        }
    }
    Ok(())
}

/// A dead event leaves its object uncertain, and must not keep an erased customer's data.
async fn follow_death(workers: &Workers, tx: &mut Tx<'_>, charge: &Charge) -> store::Result<()> {
    let Some(event) = queue::readable(tx, &[charge.id]).await?.pop() else { return Ok(()) };
    let config = &workers.context.config;
    let input = contain(async { Ok(Input::read(config, &event)?) }).await;
    let input = input.unwrap_or_else(|_| Input::unread(config, &event));
    // A fetched event that asked for another fetch would die for ever.
    if let Some(id) = &event.object_id
        && input.source.reconciliation.is_some()
        && event.origin != Origin::Fetched
    {
        let kind = input.reading.snapshots.first().map_or("", |snapshot| &snapshot.kind);
        let wait = fetches::seconds_to_outrank(event.occurred_at);
        let request =
            fetches::Request { livemode: None, ..fetch_of(&input.key(kind, id), wait, true) };
        fetches::request(tx, &[request]).await?;
    }
    let wanted = Wanted { maybe_erased: input.mentioned_ids().collect(), ..Wanted::default() };
    for (source, id) in state::load(tx, &wanted).await?.erased {
        if source == event.source {
            state::scrub(tx, &source, &id).await?;
        }
    }
    Ok(())
}
