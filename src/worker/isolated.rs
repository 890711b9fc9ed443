//! Events that get a transaction to themselves: retries, large ones, and those that reach a handler.

use std::slice;

use tracing::instrument;

use super::claimed::Claimed;
use super::effects::Receipt;
use super::failure::{self, Findings, Job};
use super::fault::{Fault, contain, end};
use super::lanes::Slot;
use super::plan::Plan;
use super::prepare::prepare;
use super::shared::Shared;
use crate::store::attempts::{self, Attempt};
use crate::store::lines::{self, Behind, Woken};
use crate::store::queue::{self, Window};
use crate::store::{self, Tx, events};

/// Once one event turns out to be behind another, this many are looked at, to park them together.
const PARKED_AT_ONCE: usize = 128;

pub async fn pass(shared: &Shared, slot: &Slot<'_>) -> store::Result<()> {
    let Some((attempt, bytes)) = begin(shared, slot).await? else { return Ok(()) };
    let mut findings = Findings::default();
    let ended = async {
        let permit = shared.memory_permit(bytes).await;
        let mut tx = shared.pool.begin().await?;
        let result = match permit {
            Ok(_permit) => contain(apply(shared, slot, &mut tx, &attempt, &mut findings)).await,
            Err(fault) => Err(fault),
        };
        end(tx, result).await
    };
    match ended.await {
        Ok(Some((receipt, woken))) => {
            receipt.report(&shared.context);
            shared.announce(woken);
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
    slot.found(Some(first.due_at));
    if first.ahead.is_some() {
        due = queue::claim_isolated(
            &mut tx,
            Window { size: PARKED_AT_ONCE, ..window },
            &lane,
            retrying,
        )
        .await?;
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
    let effects =
        Plan::new(&prepared, shared.subscribers(&prepared.loaded), slice::from_ref(&claimed))
            .draft(&claimed);

    let work = findings.work.insert(effects.work());
    if !effects.calls.is_empty() && !slot.switch_to(work) {
        return Err(Fault::NoSlot);
    }
    let news = effects.messages.iter().filter_map(|message| message.news.clone());
    let recorded = |news: &_| prepared.loaded.owed.iter().any(|owed| owed.is_same_message(news));
    findings.owed = news.filter(|news| !recorded(news)).collect();

    effects.write(tx, &prepared.loaded).await?;
    shared
        .supervisor(&prepared.backend, config.handler_timeout)
        .run_each(tx, &effects.calls, slot)
        .await?;
    Ok(Some((effects.receipt(), effects.write_last(tx).await?)))
}
