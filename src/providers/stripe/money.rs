//! The money in Stripe's charges, refunds and disputes.

use serde_json::Value;

use super::occasion::Occasion;
use crate::billing::{EntryKind, Money, Movement, Snapshot, Timestamp};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, required};

/// From this version on, a released authorisation is no longer reported as a refund.
const BASIL: &str = "2025-03-31";
/// A note on a fetched charge: an uncaptured amount that may or may not be part of `refunded`.
pub const UNCLEAR_RELEASE: &str = "unclear_release";

pub fn read(
    snapshot: &mut Snapshot,
    object: &Value,
    occasion: &Occasion,
) -> Result<(), Unreadable> {
    let money = match snapshot.kind.as_str() {
        "payment" => charge(snapshot, object, occasion)?,
        "refund" => Money::Refund {
            amount: required(unsigned(object, "amount")?, "amount")?,
            returned: object["status"] == "failed" || object["status"] == "canceled",
        },
        "dispute" => Money::Movements(dispute(object)?),
        _ => return Ok(()),
    };
    if !matches!(money, Money::Movements(_) | Money::Payment { captured: 0, refunded: 0, .. }) {
        required(snapshot.state.currency.as_ref(), "currency")?;
    }
    snapshot.state.money = Some(money);
    Ok(())
}

fn unsigned(object: &Value, field: &str) -> Result<Option<i64>, Unreadable> {
    match object.amount(field)? {
        Some(..0) => Err(Unreadable(format!("field `{field}` is negative"))),
        amount => Ok(amount),
    }
}

fn charge(
    snapshot: &mut Snapshot,
    object: &Value,
    occasion: &Occasion,
) -> Result<Money, Unreadable> {
    let amount = unsigned(object, "amount")?;
    let succeeded = match object["status"].as_str() {
        Some(status) => matches!(status, "succeeded" | "paid"),
        None => object["paid"] == true,
    };
    let captured = match unsigned(object, "amount_captured")? {
        Some(captured) => captured,
        None if object["captured"] == false || !succeeded => 0,
        // `amount_captured` dates from 2020.
        None => required(amount, "amount")?,
    };
    snapshot.state.amount_captured = Some(captured);
    snapshot.captured_at = (occasion.event_type == "charge.captured").then_some(occasion.as_of);

    let refunded = unsigned(object, "amount_refunded")?.unwrap_or(0);
    let uncaptured = (amount.unwrap_or(captured) - captured).max(0);
    // A fetch does not say which version captured the charge. One that was created before basil
    // existed must have used an older one.
    let made_before = |created_at: Timestamp| created_at.to_rfc3339().as_str() < BASIL;
    let before_basil = match occasion.api_version {
        Some(version) => version < BASIL,
        None => snapshot.created_at.is_some_and(made_before),
    };
    let holds_release = refunded >= uncaptured && (before_basil || refunded > captured);
    let released = if holds_release { uncaptured } else { 0 };
    if occasion.api_version.is_none() && !holds_release && uncaptured > 0 {
        snapshot.notes.insert(UNCLEAR_RELEASE.into(), uncaptured.into());
    }
    Ok(Money::Payment {
        captured: if succeeded { captured } else { 0 },
        refunded: refunded - released,
        released,
    })
}

fn dispute(object: &Value) -> Result<Vec<Movement>, Unreadable> {
    let within = |error| Unreadable(format!("in `balance_transactions`, {error}"));
    let mut movements = Vec::new();
    for transaction in object.list("balance_transactions") {
        let amount = transaction
            .amount("amount")
            .and_then(|amount| required(amount, "amount"))
            .map_err(within)?;
        let fee = transaction.amount("fee").map_err(within)?.unwrap_or(0);
        let currency = required(transaction.currency("currency"), "currency").map_err(within)?;
        for (kind, amount) in [(EntryKind::Dispute, amount), (EntryKind::DisputeFee, -fee)] {
            if amount != 0 {
                movements.push(Movement {
                    kind,
                    amount,
                    currency: currency.clone(),
                    at: transaction.time("created"),
                });
            }
        }
    }
    // The list's order is not promised, and must not count as a difference.
    movements.sort_by_key(|movement| (movement.at, movement.kind, movement.amount));
    Ok(movements)
}
