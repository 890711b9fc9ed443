//! The money in Stripe's charges, refunds and disputes.

use serde_json::Value;

use super::failed_refunds;
use super::occasion::Occasion;
use super::release::{self, Release};
use crate::billing::{EntryKind, Money, Movement, Snapshot};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, required};

pub fn read(
    snapshot: &mut Snapshot,
    object: &Value,
    occasion: &Occasion,
) -> Result<(), Unreadable> {
    let money = match snapshot.kind.as_str() {
        "payment" => charge(snapshot, object, occasion)?,
        "refund" => Money::Refund {
            amount: required(object.unsigned_amount("amount")?, "amount")?,
            returned: failed_refunds::has_failed(object),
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

fn charge(
    snapshot: &mut Snapshot,
    object: &Value,
    occasion: &Occasion,
) -> Result<Money, Unreadable> {
    let amount = object.unsigned_amount("amount")?;
    let succeeded = match object["status"].as_str() {
        Some(status) => matches!(status, "succeeded" | "paid"),
        None => object["paid"] == true,
    };
    let captured = match object.unsigned_amount("amount_captured")? {
        Some(captured) => captured,
        None if object["captured"] == false || !succeeded => 0,
        // `amount_captured` dates from 2020.
        None => required(amount, "amount")?,
    };
    snapshot.state.amount_captured = Some(captured);
    snapshot.captured_at = (occasion.event_type == "charge.captured").then_some(occasion.as_of);

    let refunded = object.unsigned_amount("amount_refunded")?.unwrap_or(0);
    let Release { released, is_known } =
        release::read(snapshot, object, captured, refunded, occasion);
    Ok(Money::Payment {
        captured: if succeeded { captured } else { 0 },
        refunded: refunded - released,
        released,
        release_known: is_known,
        failed: failed_refunds::still_counted(snapshot, object, refunded),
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
