//! What the operations on a payment, or on a refund, come to.

use super::operations::{CAPTURE_REFUSED, Operation, VOID, succeeded};
use crate::billing::{EntryKind, Money, State};

fn total(operations: &[Operation]) -> i64 {
    operations.iter().map(|operation| operation.amount).fold(0, i64::saturating_add)
}

pub fn fold_payment(state: &mut State) {
    let all = |codes: &[&str]| succeeded(state, codes);
    let has = |codes: &[&str]| !all(codes).is_empty();
    let adjusted = all(&["AUTHORISATION_ADJUSTMENT"]).pop();
    let authorised = adjusted.or(all(&["AUTHORISATION"]).pop()).map(|operation| operation.amount);
    let (captures, mut failures) = (all(&["CAPTURE"]), all(&["CAPTURE_FAILED"]));
    // A refusal undoes only the capture whose reference it has. Any other is of another request.
    let refusals = all(&[CAPTURE_REFUSED]);
    for capture in &captures {
        let undoes = |one: &&Operation| one.reference == capture.reference && one.at >= capture.at;
        if let Some(refusal) = refusals.iter().find(undoes)
            && !failures.iter().any(|failure| undoes(&failure))
        {
            failures.push(Operation { at: refusal.at, ..*capture });
        }
    }
    let (is_cancelled, has_expired) =
        (has(&["CANCELLATION", "TECHNICAL_CANCEL"]), has(&["EXPIRE"]));
    let has_failure = !failures.is_empty();

    // With automatic capture, the authorisation stands for a capture that is not reported, until one is.
    let is_automatic = state.mode.as_deref() == Some("automatic");
    let taken = match captures.is_empty() {
        true if is_automatic && !is_cancelled && !has_expired => authorised.unwrap_or(0),
        _ => total(&captures),
    };
    if is_automatic && let Some(first) = captures.first() {
        failures.retain(|failure| failure.at >= first.at);
    }
    let captured = (taken - total(&failures)).max(0);
    // A capture that is tried again may reuse its reference, and is then taken for a duplicate.
    let may_have_recovered = has_failure && Some(captured) < authorised;
    // The automatic capture may have been refused, or a needless second one.
    let may_have_failed =
        is_automatic && captured > 0 && captures.is_empty() && !refusals.is_empty();
    let unclear =
        may_have_recovered || may_have_failed || has(&["CANCEL_OR_REFUND"]) || state.mode.is_none();

    let asked = state.facts.under("AUTHORISATION:").next().map(|(_, [_, _, amount])| amount);
    let status = match captured {
        1.. => "captured",
        _ if has_failure => "capture_failed",
        _ if is_cancelled => "cancelled",
        _ if has_expired => "expired",
        _ if authorised.is_some() => "authorised",
        _ if asked.is_some() => "refused",
        _ => "unknown",
    };
    (state.status, state.unclear) = (Some(status.into()), unclear);
    (state.amount, state.amount_captured) = (authorised.or(asked), Some(captured));
    state.money = Some(Money::payment(captured, 0));
}

/// A failure gives the money back whether it has its refund's reference or one of its own.
pub fn fold_refund(state: &mut State) {
    let sent = succeeded(state, &["REFUND", "REFUND_WITH_DATA"]).pop();
    let returned = succeeded(state, &["REFUND_FAILED", "REFUNDED_REVERSED"]).first().copied();
    // A void need not say how much, and gives back only a refund that was booked.
    let voided = succeeded(state, &[VOID]).pop();
    let undone = sent.zip(voided).map(|(sent, voided)| Operation { at: voided.at, ..sent });
    let movements = [(sent, -1), (returned.or(undone), 1)].into_iter();
    let movements = movements
        .filter_map(|(one, sign)| Some(one?.movement(EntryKind::Refund, sign, state)))
        .collect();
    let status = match (sent, returned) {
        (_, Some(_)) => "failed",
        _ if voided.is_some() => "cancelled",
        (Some(_), None) => "succeeded",
        (None, None) => "refused",
    };
    let unclear = sent.is_none() && returned.or(voided).is_some();
    state.amount = state.facts.under("").map(|(_, [_, _, amount])| amount).max();
    (state.status, state.unclear) = (Some(status.into()), unclear);
    state.money = Some(Money::Movements(movements));
}
