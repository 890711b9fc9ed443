//! First attempts, many to a transaction.
//!
//! When a batch fails, we cannot tell which event caused it, so no event's `attempts` goes up.
//! They are isolated instead, and each is then tried in a transaction of its own.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use tracing::{debug, instrument, warn};

use super::call::Call;
use super::claimed::Claimed;
use super::effects::{Receipt, Written};
use super::fault::{Failed, Fault, contain, end};
use super::lane::{Work, short_name};
use super::plan::Plan;
use super::prepare::{Prepared, prepare};
use super::scan_start::ScanStart;
use super::shared::{BACKLOG_MIN, Shared};
use super::trust::BATCH_TIMEOUT;
use crate::server::context::OUTAGE_REST;
use crate::store::events::{self, Event, Place};
use crate::store::lines::{self, Behind, Woken};
use crate::store::locks::Backend;
use crate::store::queue::{self, Batch, Due, Isolation, Window};
use crate::store::{self, Merged, Tx};

const EVENTS_MAX: usize = 128;
/// Even a full batch takes this many more from its objects' lines.
const FOLLOWERS_MIN: usize = 32;
/// The poll wakes an idle worker as soon as it sees work, so this is only a safeguard.
const IDLE: Duration = Duration::from_secs(5);

/// What to do once a batch has committed.
struct Committed {
    receipt: Receipt,
    woken: Vec<Woken>,
    lanes: HashSet<Work>,
    next_due: Option<Duration>,
}

/// Returns how long to wait before the next pass, unless more events come.
pub async fn pass(shared: &Shared) -> store::Result<Duration> {
    *shared.last_batch_began.lock().unwrap() = Instant::now();
    let scan = shared.batch_scan.lock().unwrap().begin();
    let window = Window {
        sources: &shared.context.config.source_names(),
        scan_start: scan.from,
        size: EVENTS_MAX,
    };
    let (mut tx, Batch { due, heads, without_followers }) = claim(shared, window).await?;
    shared.batch_scan.lock().unwrap().finish(scan, due.last().map(|due| due.due_at));
    if due.is_empty() {
        return tx.rollback().await.map(|()| IDLE);
    }
    if due.len() == EVENTS_MAX {
        shared.context.events_stored.notify_one();
    }
    let (ids, behind) = take_turns(&mut tx, &due, &without_followers).await?;
    let result = contain(apply(shared, &mut tx, &ids, heads, behind)).await;
    match end(tx, result).await {
        Ok(Committed { receipt, woken, lanes, next_due }) => {
            shared.wake_recipients(&receipt.report(&shared.context));
            shared.wake(woken);
            lanes.into_iter().for_each(|work| shared.lanes.mark_due(work.first_attempts(), None));
            // More are likely to have come meanwhile, unless this was a lone event or a few to park.
            let is_busy = ids.len() > 1 || due.len() == EVENTS_MAX;
            return Ok(if is_busy {
                Duration::ZERO
            } else {
                next_due.map_or(IDLE, |wait| wait.min(IDLE))
            });
        }
        Err(Failed { fault: Fault::Database(error), .. }) if error.is_outage() => {
            return Err(error);
        }
        // Those handlers are now distrusted, so the next pass isolates only their events.
        Err(Failed { fault: Fault::Handler { .. }, .. }) => {
            *shared.batch_scan.lock().unwrap() = ScanStart::default()
        }
        Err(Failed { fault, .. }) => isolate_all(shared, &ids, &fault).await,
    }
    Ok(Duration::ZERO)
}

/// One event that cannot be read must not stop the queue. So if the claim fails, the events are
/// claimed unread, and `apply` meets the fault where it can be isolated.
async fn claim<'a>(shared: &'a Shared, window: Window<'_>) -> store::Result<(Tx<'a>, Batch)> {
    let mut tx = shared.pool.begin().await?;
    match contain(async { Ok(queue::claim_batch(&mut tx, window, true).await?) }).await {
        Ok(batch) => return Ok((tx, batch)),
        Err(Fault::Database(error)) if error.is_outage() => return Err(error),
        Err(_) => tx.rollback().await?,
    }
    let mut tx = shared.pool.begin().await?;
    let batch = queue::claim_batch(&mut tx, window, false).await?;
    Ok((tx, batch))
}

/// Returns the events whose turn it is, in order, and those that must wait for one held elsewhere.
async fn take_turns(
    tx: &mut Tx<'_>,
    due: &[Due],
    without_followers: &HashSet<i64>,
) -> store::Result<(Vec<i64>, Vec<Behind>)> {
    let mut in_order: Vec<&Due> = due.iter().collect();
    in_order.sort_unstable_by_key(|one| one.id);
    let (mut ready, mut tails) = (HashSet::new(), HashMap::new());
    for Due { id, source, object_id, ahead, .. } in in_order {
        if ahead.is_none_or(|ahead| ready.contains(&ahead)) {
            ready.insert(*id);
            tails.extend(
                object_id
                    .as_ref()
                    .map(|object_id| ((source, object_id), Place { source, object_id, id: *id })),
            );
        }
    }
    let tails =
        Vec::from_iter(tails.into_values().filter(|tail| !without_followers.contains(&tail.id)));
    let room = (EVENTS_MAX - ready.len()).max(FOLLOWERS_MIN);
    let followers = lines::lock_followers(tx, &tails, room).await?;
    let mut behind = Vec::new();
    for line in followers.chunk_by(|a, b| a.tail_id == b.tail_id) {
        ready.extend(line.iter().take_while(|one| one.locked).map(|one| one.id));
        // One that we locked beyond a gap may miss its wake-up, so it is parked afresh.
        let gaps = line.windows(2).filter(|pair| !pair[0].locked && pair[1].locked);
        behind.extend(gaps.map(|pair| Behind { id: pair[1].id, ahead: Some(pair[0].id) }));
    }
    behind.retain(|one| !due.iter().any(|due| due.id == one.id));
    behind.extend(Behind::among(due).filter(|one| !ready.contains(&one.id)));
    let mut ready = Vec::from_iter(ready);
    ready.sort_unstable();
    Ok((ready, behind))
}

#[instrument(name = "batch", level = "debug", skip_all, fields(events = ids.len()))]
async fn apply(
    shared: &Shared,
    tx: &mut Tx<'_>,
    ids: &[i64],
    heads: Vec<Event>,
    mut behind: Vec<Behind>,
) -> Result<Committed, Fault> {
    let events = read_rest(tx, ids, heads).await?;
    let mut claimed: Vec<Claimed> = events
        .iter()
        .filter_map(|event| Claimed::read(&shared.context.config, event).ok())
        .collect();
    let prepared = prepare(shared, tx, &mut claimed).await?;
    let mut plan = Plan::new(&prepared, shared.subscribers(&prepared.loaded.recipients), &claimed);

    let (mut isolated, mut stopped_lines) = (Vec::new(), HashSet::new());
    let mut readable = claimed.iter().peekable();
    for event in &events {
        let claimed = readable.next_if(|claimed| claimed.event.id == event.id);
        // Once one of an object's events is isolated, the later ones wait behind it.
        let work = if event.line().is_some_and(|line| stopped_lines.contains(&line)) {
            behind.push(Behind { id: event.id, ahead: None });
            // Its lane is only a guess, since the event before it has not been applied.
            let draft =
                claimed.filter(|one| prepared.obstacle(one).is_none()).map(|one| plan.draft(one));
            Some(draft.map_or(Work::Unsorted, |draft| draft.work()))
        } else {
            add_or_sort(shared, &prepared, &mut plan, claimed, &events)
        };
        if let Some(work) = work {
            stopped_lines.extend(event.line());
            isolated.push((event.id, work));
        }
    }

    let mut effects = plan.accepted;
    let isolations =
        isolated.iter().map(|(id, work)| Isolation { id: *id, lane: work.to_stored() });
    queue::isolate(tx, &Vec::from_iter(isolations)).await?;
    let mut waking = Merged::default();
    if behind.is_empty() {
        lines::wake(&mut waking, effects.places());
    }
    let Written { answer, messages } =
        effects.write(tx, shared.wants_announcements, &prepared.loaded, waking).await?;
    run_handlers(shared, tx, &prepared.backend, messages, &effects.calls).await?;
    let next_due = lines::park(tx, &behind).await?;
    // An event that has just been parked may be the next in its line, so waking comes after.
    let woken = match behind.is_empty() {
        true => lines::woken(&answer)?,
        false => lines::wake_now(tx, effects.places()).await?,
    };
    effects.write_last(tx).await?;
    Ok(Committed {
        next_due,
        woken,
        receipt: effects.receipt(),
        lanes: isolated.into_iter().map(|(_, work)| work).collect(),
    })
}

/// The events with these ids, in order, of which the claim has already read `heads`.
async fn read_rest(
    tx: &mut Tx<'_>,
    ids: &[i64],
    mut heads: Vec<Event>,
) -> store::Result<Vec<Event>> {
    let known = HashSet::<i64>::from_iter(heads.iter().map(|event| event.id));
    let rest = Vec::from_iter(ids.iter().copied().filter(|id| !known.contains(id)));
    heads.extend(events::read(tx, &rest).await?);
    heads.sort_unstable_by_key(|event| event.id);
    Ok(heads)
}

/// Adds an event to the plan, or else returns the lane in which to isolate it.
fn add_or_sort<'a>(
    shared: &Shared,
    prepared: &Prepared,
    plan: &mut Plan<'a>,
    claimed: Option<&'a Claimed<'a>>,
    batch: &[Event],
) -> Option<Work> {
    let Some(claimed) = claimed else { return Some(Work::Unsorted) };
    if prepared.obstacle(claimed).is_some() {
        return Some(Work::Blocked);
    }
    let draft = plan.draft(claimed);
    let may_share = |call: &Call| {
        shared.may_share_batch(short_name(call.callee.name()), batch.len() >= BACKLOG_MIN)
    };
    if !draft.calls.iter().all(may_share) {
        return Some(draft.work());
    }
    plan.accept(draft);
    None
}

/// Runs SQL handlers together, and keeps those that are slow or fail out of the next batches.
pub async fn run_handlers(
    shared: &Shared,
    tx: &mut Tx<'_>,
    backend: &Backend,
    writes: Merged,
    calls: &[Call<'_>],
) -> Result<(), Fault> {
    let (timeout, started) =
        (BATCH_TIMEOUT.min(shared.context.config.handler_timeout), Instant::now());
    let ran = shared.supervisor(backend, timeout).run_together(tx, writes, calls).await;
    match &ran {
        Ok(took) => shared.trust.note_batch(calls, *took, false),
        Err(Fault::Handler { .. }) => shared.trust.note_batch(calls, started.elapsed(), true),
        Err(_) => {}
    }
    ran.map(drop)
}

/// For a batch that failed in our own code or SQL.
async fn isolate_all(shared: &Shared, ids: &[i64], fault: &Fault) {
    debug!(%fault, events = ids.len(), "A batch failed; its events will be isolated");
    let events: Vec<Isolation> =
        ids.iter().map(|&id| Isolation { id, lane: Work::Unsorted.to_stored() }).collect();
    let isolate = async {
        let mut tx = shared.pool.begin().await?;
        queue::isolate(&mut tx, &events).await?;
        tx.commit().await
    };
    match isolate.await {
        Ok(()) => shared.lanes.mark_due(Work::Unsorted.first_attempts(), None),
        Err(error) => {
            warn!(%error, "Cannot isolate the events of a failed batch");
            shared.context.rest(OUTAGE_REST).await;
        }
    }
}
