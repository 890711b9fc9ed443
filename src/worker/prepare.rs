//! Locks the objects of some events, and loads all that their effects depend on.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::time::Duration;

use super::input::{Input, lock_key};
use crate::billing::{Object, TIE_CANDIDATES_MAX, guard, ledger};
use crate::store::queue::{self, Event};
use crate::store::state::{self, Known, Wanted};
use crate::store::{Result, Tx};

/// An object that is held for longer than this is held by a slow handler.
const LOCK_PATIENCE: Duration = Duration::from_millis(200);

/// Returns the lock keys that others hold.
pub async fn lock(tx: &mut Tx<'_>, inputs: &[Input<'_>]) -> Result<Vec<i32>> {
    lock_keys(tx, inputs.iter().flat_map(Input::lock_keys).collect()).await
}

async fn lock_keys(tx: &mut Tx<'_>, mut keys: Vec<i32>) -> Result<Vec<i32>> {
    keys.sort_unstable();
    keys.dedup();
    queue::lock_objects(tx, &keys, LOCK_PATIENCE).await
}

/// Loads what is known, and the events that these tie with. Adds to `busy` the keys of objects
/// whose payments turn out to be held by others.
pub async fn load(
    tx: &mut Tx<'_>,
    inputs: &mut [Input<'_>],
    busy: &mut Vec<i32>,
) -> Result<(Known, Vec<Event>)> {
    let mut wanted = wanted(inputs);
    let mut known = state::load(tx, &wanted).await?;

    let mut by_object: HashMap<&str, Vec<&Input>> = HashMap::new();
    for input in &*inputs {
        input.object_ids().for_each(|id| by_object.entry(id).or_default().push(input));
    }
    let about = |object: &Object| by_object.get(&*object.key.id).into_iter().flatten();

    // A stored refund may be booked under a payment that its new snapshot does not name.
    let unnamed: Vec<_> = (known.objects.iter())
        .filter(|object| about(object).any(|input| input.snapshot_of(&object.key).is_some()))
        .filter_map(|object| {
            Some((object.key.id.clone(), ledger::family(&object.key, &object.state)?))
        })
        .filter(|(_, family)| wanted.payments.binary_search(&family.id.as_str()).is_err())
        .collect();
    if !unnamed.is_empty() {
        let keys = unnamed.iter().map(|(_, family)| lock_key(&family.source, &family.id));
        let held = lock_keys(tx, keys.collect()).await?;
        for (id, family) in &unnamed {
            if held.contains(&lock_key(&family.source, &family.id)) {
                busy.push(lock_key(&family.source, id));
            }
            wanted.payments.push(&family.id);
            wanted.objects.push(&family.id);
        }
        known = state::load(tx, &wanted).await?;
    }

    let mut tied = Vec::new();
    for object in &known.objects {
        let ties = |input: &&Input| {
            input.source.name == object.key.source
                && (input.snapshot_of(&object.key))
                    .is_some_and(|snapshot| guard::rank(snapshot, object) == Ordering::Equal)
        };
        if object.memory.tied_events.len() < TIE_CANDIDATES_MAX && about(object).any(ties) {
            tied.extend(&object.memory.tied_events);
        }
    }
    let rivals = if tied.is_empty() { Vec::new() } else { queue::readable(tx, &tied).await? };
    inputs.iter_mut().for_each(|input| input.note_erasures(&known.erased));
    Ok((known, rivals))
}

/// Its lists of objects and payments are sorted.
fn wanted<'a>(inputs: &'a [Input<'_>]) -> Wanted<'a> {
    let mut wanted = Wanted::default();
    for input in inputs {
        wanted.objects.extend(input.object_ids().chain(input.payment_ids()));
        wanted.payments.extend(input.payment_ids());
        wanted.maybe_erased.extend(input.mentioned_ids());
        match input.reading.twin.as_ref().map(|twin| twin.event_id.as_deref()) {
            Some(Some(named)) => wanted.twins.push(named),
            Some(None) => wanted.named_by_twins.push(&input.event.event_id),
            None => {}
        }
    }
    for ids in [&mut wanted.objects, &mut wanted.payments, &mut wanted.maybe_erased] {
        ids.sort_unstable();
        ids.dedup();
    }
    wanted
}
