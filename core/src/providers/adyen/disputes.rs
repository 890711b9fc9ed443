//! What the notifications of one dispute come to.
//!
//! Some of them name their payment only if the merchant account is set to. One that does not is booked
//! under its own reference, which is then the payment's, or is the dispute's and joins the others.

use super::operations::{DISPUTE_STAGES, succeeded};
use crate::billing::{EntryKind, Money, Movement, State};

const MOVES: [(&str, i64); 3] =
    [("CHARGEBACK", -1), ("CHARGEBACK_REVERSED", 1), ("SECOND_CHARGEBACK", -1)];

pub fn fold(state: &mut State) {
    let reached =
        DISPUTE_STAGES.iter().rev().find(|(code, _)| !succeeded(state, &[code]).is_empty());
    let movements: Vec<Movement> = (MOVES.iter())
        .filter_map(|(code, sign)| {
            Some(succeeded(state, &[code]).pop()?.movement(EntryKind::Dispute, *sign, state))
        })
        .collect();
    let net: i64 = movements.iter().map(|movement| movement.amount).sum();
    // Nothing says whether an arbitration moves money by itself.
    state.unclear = match reached {
        Some((_, "lost")) => net >= 0,
        Some((_, "won")) => net != 0,
        _ => net > 0,
    };
    state.status = reached.map(|(_, status)| String::from(*status));
    state.amount = state.facts.under("").map(|(_, [_, _, amount])| amount).max();
    state.money = Some(Money::Movements(movements));
}
