//! Events that have become jobs: those that reach a handler, are large, or have failed.

use super::Applier;
use super::batch::Batch;
use super::handover::{self, Handlers};
use super::linking;
use crate::billing::Origin;
use crate::db::{self, Tx};
use crate::handlers::supervisor::{Ran, Supervisor};
use crate::jobs::fault::Fault;
use crate::jobs::runner::Done;
use crate::messages::{self, Owed};
use crate::replica::context::Context;
use crate::state::{events, fetches, links};
use crate::{erasure, jobs};

/// Applies the run's events, with `handlers` inside their transaction. `owed` gets the messages
/// that a failure would roll back, and that are not yet on record as such.
pub async fn run(
    applier: &Applier,
    tx: &mut Tx<'_>,
    supervisor: Supervisor<'_>,
    handlers: &Handlers,
    owed: &mut Vec<Owed>,
) -> Result<Done, Fault> {
    let claimed = supervisor.run.jobs;
    let events = events::lock_pending(tx, &claimed.event_rows).await?;
    let mut batch = Batch::open(applier, tx, &events).await?;
    if let Some(unreadable) = batch.unreadable.pop().filter(|_| supervisor.run.is_attempt) {
        return Err(unreadable.into());
    }
    let (loaded, (mut effects, others)) = (&batch.prepared.loaded, batch.plan(handlers));
    let news = effects.messages.iter().filter_map(|message| message.news.clone());
    *owed = news.filter(|news| !loaded.owed.iter().any(|one| one.is_same_message(news))).collect();

    let mut woken = handover::pass_on(tx, &others).await?;
    let mut writes = effects.write(tx, loaded).await?;
    let jobs = claimed.ids.iter().zip(&claimed.event_rows);
    let done = jobs.filter(|(_, event_row)| others.iter().all(|other| other.id != **event_row));
    jobs::finish(&mut writes, &Vec::from_iter(done.map(|(id, _)| *id)));
    let Ran { answer, took } = supervisor.call(tx, writes, &effects.calls).await?;
    effects.write_last(tx).await?;

    woken.extend(jobs::next_in_turn(&answer)?);
    let receipt = effects.receipt();
    let after_commit = Box::new(|context: &Context| {
        receipt.report(context);
        context.wake(woken);
    });
    Ok(Done { handlers_took: took, after_commit })
}

/// A failed event belongs in its customer's timeline. A dead one also leaves its object uncertain,
/// and must not keep an erased customer's data for ever.
pub async fn follow_failure(
    applier: &Applier,
    tx: &mut Tx<'_>,
    event_row: i64,
    owed: &[Owed],
    is_dead: bool,
) -> db::Result<()> {
    messages::owe(tx, owed).await?;
    let Some(event) = events::read(tx, &[event_row]).await?.pop() else { return Ok(()) };
    let mut claimed = linking::read(&applier.context.config, &event).await;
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
