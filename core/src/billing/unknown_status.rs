//! A status that a processor has added since this release. We cannot tell what it means, so the row
//! shows it, is `uncertain`, and keeps the access and the money of the newest status that we know.

use super::object::KnownStatus;
use super::{Extent, Kind, Money, Object, Snapshot, State};

/// `row` has just met `snapshot`, whichever of the two won, and was `before` until then.
pub fn keep_what_is_known(row: &mut Object, before: Option<&Object>, snapshot: &Snapshot) {
    row.guard_state.last_known = None;
    if !row.guard_state.has_unknown_status {
        return;
    }
    row.ambiguous = true;
    let known = |state: &State, as_of| Some(KnownStatus { status: state.status.clone()?, as_of });
    let stored = before.and_then(|before| match before.guard_state.has_unknown_status {
        true => before.guard_state.last_known.clone().zip(Some(&before.state)),
        false => known(&before.state, before.as_of).zip(Some(&before.state)),
    });
    let incoming = known(&snapshot.state, snapshot.as_of)
        .filter(|_| !snapshot.has_unknown_status && snapshot.extent != Extent::Tombstone)
        .zip(Some(&snapshot.state));
    if let Some((newest, state)) =
        stored.into_iter().chain(incoming).max_by_key(|(one, _)| one.as_of)
    {
        keep(&row.key.kind, &mut row.state, state);
        row.guard_state.last_known = Some(newest);
    }
}

/// Takes from `known` the fields that providers work out from the status.
fn keep(kind: &Kind, state: &mut State, known: &State) {
    // Money that a dispute says it has taken is gone, whatever its status is called.
    if *kind != Kind::Dispute || moved(state) >= moved(known) {
        (state.money, state.balance) = (known.money.clone(), known.balance.clone());
    }
    (state.amount_captured, state.paid_until) = (known.amount_captured, known.paid_until);
    (state.failing_since, state.ended_at) = (known.failing_since, known.ended_at);
    state.cancel_at = state.cancel_at.or(known.cancel_at);
    state.trial_end = state.trial_end.or(known.trial_end);
    state.cancel_at_period_end = state.cancel_at_period_end.max(known.cancel_at_period_end);
    state.paused = state.paused.max(known.paused);
    if state.items.is_empty() {
        state.items.clone_from(&known.items);
    }
}

fn moved(state: &State) -> i64 {
    match &state.money {
        Some(Money::Movements(movements)) => movements.iter().map(|one| one.amount).sum(),
        _ => 0,
    }
}
