//! Events that get a transaction to themselves: retries, large ones, and those that reach a handler.

use std::slice;
use std::time::{Duration, Instant};

use tracing::instrument;

use super::claimed::Claimed;
use super::effects::{Receipt, Written};
use super::failure::{self, Findings, Job};
use super::fault::{Fault, contain, end};
use super::lane::Work;
use super::lanes::Slot;
use super::plan::Plan;
use super::prepare::prepare;
use super::shared::{BACKLOG_MIN, Shared};
use crate::store::attempts::{self, Attempt};
use crate::store::lines::{self, Behind, Woken};
use crate::store::queue::{self, Window};
use crate::store::{self, Merged, Tx, events};

/// This many events are parked together, or handed back to the batches together.
const MOVED_AT_ONCE: usize = 128;
/// A lane hands events back only this often, so that little is wasted if its handlers fail again.
const REJOIN_EVERY: Duration = Duration::from_millis(50);

pub async fn pass(shared: &Shared, slot: &Slot<'_>) -> store::Result<()> {
    let Some((attempt, bytes)) = begin(shared, slot).await? else { return Ok(()) };
    let mut findings = Findings::default();
    let ended = async {
        let (mut tx, _permit) = shared.begin_with_room(bytes).await?;
        let result = contain(apply(shared, slot, &mut tx, &attempt, &mut findings)).await;
        end(tx, result).await
    };
    match ended.await {
        Ok(Some((receipt, woken))) => {
            shared.wake_recipients(&receipt.report(&shared.context));
            shared.wake(woken);
        }
        Ok(None) => {}
        Err(failed) => {
            failure::record_failure(shared, &attempt, Job::Event(findings), failed).await
        }
    }
    Ok(())
}

/// Records an attempt at the lane's next event. Returns it with the size of its payload.
async fn begin(shared: &Shared, slot: &Slot<'_>) -> store::Result<Option<(Attempt, i32)>> {
    let (config, lane, retrying) =
        (&shared.context.config, slot.lane.work.to_stored(), slot.lane.retrying);
    let window = Window { sources: &config.source_names(), scan_start: slot.scan_start, size: 1 };
    let mut tx = shared.pool.begin().await?;
    let mut due = queue::claim_isolated(&mut tx, window, &lane, retrying).await?;
    let Some(first) = due.first() else {
        slot.found_nothing();
        return tx.rollback().await.map(|()| None);
    };
    slot.found(first.due_at);
    let (is_behind, may_rejoin) = (first.ahead.is_some(), may_rejoin(shared, slot));
    if is_behind || may_rejoin {
        let window = Window { size: MOVED_AT_ONCE, ..window };
        due = queue::claim_isolated(&mut tx, window, &lane, retrying).await?;
    }
    if may_rejoin && queue::rejoin(&mut tx, &due, BACKLOG_MIN).await? > 0 {
        tx.commit().await?;
        shared.context.events_stored.notify_one();
        return Ok(None);
    }
    if is_behind {
        lines::park(&mut tx, &Vec::from_iter(Behind::among(&due))).await?;
    }
    let mut begun = None;
    if let Some(next) = due.into_iter().find(|one| one.ahead.is_none()) {
        let attempt = Attempt::after(
            next.id,
            next.attempts,
            next.source,
            next.event_id,
            config.retries.attempts_max,
        );
        let bytes = attempts::begin_attempt(&mut tx, &attempt, shared.lease(&attempt)).await?;
        begun = Some((attempt, bytes));
    }
    tx.commit().await.map(|()| begun)
}

/// Once its handlers are trusted again, a lane's backlog is far quicker in batches. Otherwise one
/// bad moment under load would leave thousands of events to be applied one by one.
fn may_rejoin(shared: &Shared, Slot { lane, .. }: &Slot<'_>) -> bool {
    let may_share = |name: &String| shared.may_share_batch(name, true);
    let may = matches!(&lane.work, Work::Handlers(names) if names.iter().all(may_share))
        && !lane.retrying
        && !shared.offered.contains(&lane.work);
    if may {
        shared.offered.extend([lane.work.clone()], REJOIN_EVERY);
    }
    may
}

/// Returns `None` if another worker has taken over.
#[instrument(name = "event", level = "debug", skip_all, fields(source = attempt.source, event_id = attempt.event_id))]
async fn apply(
    shared: &Shared,
    slot: &Slot<'_>,
    tx: &mut Tx<'_>,
    attempt: &Attempt,
    findings: &mut Findings,
) -> Result<Option<(Receipt, Vec<Woken>)>, Fault> {
    let config = &shared.context.config;
    if !attempts::lock(tx, attempt).await? {
        return Ok(None);
    }
    let event = events::read(tx, &[attempt.id]).await?.pop().expect("the event is locked");
    let mut claimed = Claimed::read(config, &event)?;
    if attempt.exhausted && !event.done {
        return Err(Fault::Vanished);
    }
    let prepared = prepare(shared, tx, slice::from_mut(&mut claimed)).await?;
    prepared.obstacle(&claimed).map_or(Ok(()), Err)?;
    let mut effects = Plan::new(
        &prepared,
        shared.subscribers(&prepared.loaded.recipients),
        slice::from_ref(&claimed),
    )
    .draft(&claimed);

    let work = findings.work.insert(effects.work());
    if !effects.calls.is_empty() && !slot.switch_to(work) {
        return Err(Fault::NoSlot);
    }
    let news = effects.messages.iter().filter_map(|message| message.news.clone());
    let recorded = |news: &_| prepared.loaded.owed.iter().any(|owed| owed.is_same_message(news));
    findings.owed = news.filter(|news| !recorded(news)).collect();

    let Written { messages, .. } =
        effects.write(tx, shared.wants_announcements, &prepared.loaded, Merged::default()).await?;
    let (supervisor, started) =
        (shared.supervisor(&prepared.backend, config.handler_timeout), Instant::now());
    let ran = supervisor.run_each(tx, messages, &effects.calls, slot).await;
    shared.trust.note_run(&effects.calls, started.elapsed(), ran.is_err());
    ran?;
    effects.write_last(tx).await?;
    // Only now, so that a slow handler does not hold the next event's row.
    let woken = lines::wake_now(tx, effects.places()).await?;
    Ok(Some((effects.receipt(), woken)))
}
