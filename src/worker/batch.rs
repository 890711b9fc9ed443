//! First attempts, many to a transaction. A batch charges nobody: whatever it cannot finish
//! quickly is set apart, to run alone.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;
use tracing::{debug, warn};

use super::Workers;
use super::fault::{Fault, contain};
use super::floor::Floor;
use super::handlers::{Call, Supervisor};
use super::input::{Input, lock_key};
use super::plan::Plan;
use super::prepare;
use crate::server::context::OUTAGE_REST;
use crate::store::Tx;
use crate::store::queue::{self, Event};

const EVENTS_MAX: i64 = 128;
/// With fewer events waiting, those that reach a handler can afford a transaction each.
const BACKLOG_MIN: usize = 16;
/// For all the SQL handlers of one batch together.
const HANDLERS_TIMEOUT: Duration = Duration::from_millis(500);
/// After handlers have failed a batch, they run alone for this long.
const DISTRUST: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Lane {
    /// Held from claiming to locking, so that an object's events keep their order in a process.
    turn: Mutex<Floor>,
    distrusted_until: std::sync::Mutex<Option<Instant>>,
}

/// Returns whether there was anything to do.
pub async fn pass(workers: &Workers) -> Result<bool, Fault> {
    let mut tx = workers.pool.begin().await?;
    let mut turn = workers.batches.turn.lock().await;
    let scan = turn.start();
    let sources = workers.context.config.source_names();
    let events = queue::claim_batch(&mut tx, &sources, scan.from, EVENTS_MAX).await?;
    turn.finish(scan, events.last().map(|event| event.next_attempt_at));
    if events.is_empty() {
        drop(turn);
        tx.rollback().await?;
        return Ok(false);
    }
    if events.len() as i64 == EVENTS_MAX {
        workers.context.events_stored.notify_one();
    }
    match contain(apply(workers, tx, &events, turn)).await {
        Err(Fault::Database(error)) if error.is_outage() => return Err(error.into()),
        Err(fault) => split(workers, &events, &fault).await,
        Ok(()) => {}
    }
    Ok(true)
}

async fn apply(
    workers: &Workers,
    mut tx: Tx<'_>,
    events: &[Event],
    turn: impl Send,
) -> Result<(), Fault> {
    let (config, mut inputs, mut apart) = (&workers.context.config, Vec::new(), Vec::new());
    for event in events {
        match Input::read(config, event) {
            Ok(input) => inputs.push(input),
            Err(_) => apart.push(event.id),
        }
    }
    let mut busy = prepare::lock(&mut tx, &inputs).await?;
    drop(turn);
    let (known, rivals) = prepare::load(&mut tx, &mut inputs, &mut busy).await?;
    let rivals = workers.read_rivals(&rivals, &known);

    // Once one of an object's events runs alone, the later ones queue behind it.
    let mut held: HashSet<i32> = busy.into_iter().collect();
    held.extend(known.in_line.iter().map(|(source, id)| lock_key(source, id)));
    let trusted = *workers.batches.distrusted_until.lock().unwrap() < Some(Instant::now());
    let may_share =
        |call: &Call| trusted && events.len() >= BACKLOG_MIN && call.function().is_some();
    let mut plan = Plan::new(&known, workers.audience(&known), inputs.iter().chain(&rivals));
    for input in &inputs {
        let free = held.is_empty() || !input.lock_keys().iter().any(|key| held.contains(key));
        match free.then(|| plan.draft(input)).filter(|draft| draft.calls.iter().all(may_share)) {
            Some(draft) => plan.accepted.append(draft),
            None => {
                held.extend(input.object_ids().map(|id| lock_key(&input.source.name, id)));
                apart.push(input.event.id);
            }
        }
    }

    let effects = plan.accepted;
    queue::set_apart(&mut tx, &apart).await?;
    effects.write(&mut tx).await?;
    let timeout = HANDLERS_TIMEOUT.min(config.handler_timeout);
    let supervisor = Supervisor { pool: &workers.spare, backend: &known.backend, timeout };
    if let Err(fault) = supervisor.run(&mut tx, &effects.calls, usize::MAX).await {
        *workers.batches.distrusted_until.lock().unwrap() = Some(Instant::now() + DISTRUST);
        fault.roll_back(tx).await;
        return Err(fault);
    }
    effects.write_last(&mut tx).await?;
    tx.commit().await?;
    effects.receipt().report(&workers.context);
    if !apart.is_empty() {
        workers.events_apart.notify_one();
    }
    Ok(())
}

/// Waits out an outage, since a handler in the batch may have been its cause.
async fn split(workers: &Workers, events: &[Event], fault: &Fault) {
    debug!(%fault, events = events.len(), "A batch failed; its events will run alone");
    let ids: Vec<i64> = events.iter().map(|event| event.id).collect();
    while let Err(error) = queue::split_batch(&workers.pool, &ids).await {
        warn!(%error, "Cannot split a failed batch");
        if !workers.context.rest(OUTAGE_REST).await || !error.is_outage() {
            return;
        }
    }
    workers.events_apart.notify_one();
}
