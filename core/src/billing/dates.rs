//! A date in the future would outrank every real event until it came, so none is believed.

use chrono::{SubsecRound, TimeDelta};

use super::{Money, Snapshot, Timestamp};

/// `tallyhook.store_events` has the same bound.
const AHEAD_MAX: TimeDelta = TimeDelta::hours(1);

pub fn is_too_late(date: Timestamp, received_at: Timestamp) -> bool {
    date > received_at + AHEAD_MAX
}

/// Counts whatever is dated too far after its arrival as of its arrival.
pub fn bound(snapshot: &mut Snapshot, received_at: Timestamp) {
    let arrival = received_at.trunc_subsecs(0);
    snapshot.is_misdated |= is_too_late(snapshot.as_of, received_at);
    // An app store's sequence is a date too.
    snapshot.sequence.take_if(|_| {
        snapshot.is_misdated && (snapshot.state.store.is_some() || snapshot.state.user_id.is_some())
    });
    let Snapshot {
        as_of, created_at, captured_at, refunded_at, failed_at, updated_at, state, ..
    } = snapshot;
    updated_at.take_if(|date| is_too_late(*date, received_at));
    let movements = match &mut state.money {
        Some(Money::Movements(movements)) => &mut movements[..],
        _ => &mut [],
    };
    let of_money = (movements.iter_mut().map(|one| &mut one.at))
        .chain(state.balance.iter_mut().map(|one| &mut one.at));
    let others =
        [created_at, captured_at, refunded_at, failed_at].into_iter().chain(of_money).flatten();
    for date in others.chain([as_of]).filter(|date| is_too_late(**date, received_at)) {
        state.facts.redate(*date, arrival);
        *date = arrival;
    }
}
