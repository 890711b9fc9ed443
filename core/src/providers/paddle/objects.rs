//! Paddle's entities as neutral snapshots.

use chrono::SubsecRound;
use serde_json::Value;

use super::{access, balance};
use crate::billing::{EntryKind, Item, Money, Movement, Snapshot, State, Timestamp};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, compact, required};

pub fn read(entity: &str, object: &Value, as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
    let status = object["status"].as_str().unwrap_or_default();
    let id = required(object.id("id"), "id")?;
    let snapshot = |kind: &str, in_progress: bool, state: State| Snapshot {
        kind: kind.into(),
        id: id.clone(),
        as_of,
        created_at: object.time("created_at"),
        // Paddle's times have from three to nine decimals, which must not make one copy the older.
        updated_at: object.time("updated_at").map(|at| at.trunc_subsecs(3)),
        state,
        in_progress,
        data: compact(object),
        ..Snapshot::default()
    };
    let common = State {
        status: object.text("status"),
        metadata: object.map("custom_data"),
        customer_id: object.id("customer_id"),
        ..State::default()
    };
    let active = Some(status == "active");
    Ok(match entity {
        "customer" => vec![snapshot(
            entity,
            false,
            State { email: object.text("email"), name: object.text("name"), ..common },
        )],
        "product" => {
            vec![snapshot(entity, false, State { name: object.text("name"), active, ..common })]
        }
        "price" => {
            let state = State {
                product_id: object.id("product_id"),
                unit_amount: object.quoted_amount("unit_price.amount")?,
                currency: object.currency("unit_price.currency_code"),
                active,
                interval: object.text("billing_cycle.interval"),
                interval_count: object.at("billing_cycle.frequency").as_i64(),
                ..common
            };
            vec![snapshot(entity, false, state)]
        }
        "subscription" => {
            vec![snapshot(entity, status != "canceled", subscription(object, common))]
        }
        "transaction" => {
            let (invoice, mut payment) = transaction(object, common)?;
            let captured_at = object
                .list("payments")
                .iter()
                .filter_map(|attempt| attempt.time("captured_at"))
                .max();
            payment.balance = balance::of_transaction(object, &payment, captured_at);
            // Drafts and ready ones are mostly abandoned checkouts, which never end.
            let in_progress = matches!(status, "billed" | "paid" | "past_due");
            let failed_at = access::failed_at(object).filter(|_| invoice.bill.is_some());
            vec![
                Snapshot { captured_at, failed_at, ..snapshot("invoice", in_progress, invoice) },
                Snapshot { captured_at, ..snapshot("payment", false, payment) },
            ]
        }
        "adjustment" => {
            let (kind, mut state) = adjustment(object, common)?;
            state.balance = balance::of_adjustment(object, &state);
            vec![snapshot(kind, status == "pending_approval", state)]
        }
        "payout" => vec![snapshot(entity, false, balance::payout(object, common))],
        other => vec![snapshot(other, false, common)],
    })
}

fn subscription(object: &Value, common: State) -> State {
    let items = object.list("items");
    let item = |item: &Value| Item {
        price_id: item.id("price"),
        product_id: item.id("price.product_id"),
        quantity: item["quantity"].as_i64(),
    };
    let is_leaving = object.at("scheduled_change.action") == "cancel";
    State {
        current_period_start: object.time("current_billing_period.starts_at"),
        current_period_end: object.time("current_billing_period.ends_at"),
        cancel_at_period_end: Some(is_leaving),
        cancel_at: object.time("scheduled_change.effective_at").filter(|_| is_leaving),
        paused: Some(object["status"] == "paused"),
        trial_end: items.iter().filter_map(|item| item.time("trial_dates.ends_at")).max(),
        ended_at: object.time("canceled_at"),
        items: items.iter().map(item).collect(),
        interval: object.text("billing_cycle.interval"),
        interval_count: object.at("billing_cycle.frequency").as_i64(),
        ..common
    }
}

/// A transaction is both an invoice and a payment.
fn transaction(object: &Value, common: State) -> Result<(State, State), Unreadable> {
    let total = |name| object.quoted_amount(&format!("details.totals.{name}"));
    // `grand_total` is what is left to pay once credit has been used.
    let due = match total("grand_total")? {
        Some(due) => Some(due),
        None => {
            total("total")?.zip(total("credit")?.or(Some(0))).map(|(total, credit)| total - credit)
        }
    };
    let paid = object["status"] == "paid" || object["status"] == "completed";
    let captured = if paid { required(due, "details.totals.grand_total")? } else { 0 };
    let currency = object.currency("currency_code");
    if captured != 0 {
        required(currency.as_ref(), "currency_code")?;
    }
    let attempts = object.list("payments");
    let latest = attempts.iter().max_by_key(|attempt| attempt.time("created_at"));
    let invoice = State {
        subscription_id: object.id("subscription_id"),
        currency: currency.clone(),
        amount_due: due,
        amount_paid: Some(captured),
        attempt_count: Some(attempts.len() as i64),
        billing_reason: object.text("origin"),
        lines: access::one_off_lines(object),
        mode: access::starts_subscription(object).then(|| "subscription".into()),
        bill: access::bill(object),
        periods: Vec::from_iter(access::period(object)),
        ..common.clone()
    }
    .with_total(total("total").ok().flatten());
    let payment = State {
        currency,
        amount: due,
        amount_captured: Some(captured),
        failure_code: latest.and_then(|attempt| attempt.text("error_code")).filter(|_| !paid),
        invoice_id: object.id("id"),
        money: Some(Money::payment(captured, 0)),
        ..common
    };
    Ok((invoice, payment))
}

fn adjustment(object: &Value, common: State) -> Result<(&'static str, State), Unreadable> {
    let action = object["action"].as_str().unwrap_or_default();
    let amount = required(object.quoted_amount("totals.total")?, "totals.total")?;
    let currency = required(object.currency("currency_code"), "currency_code")?;
    let mut state = State {
        payment_id: object.id("transaction_id"),
        currency: Some(currency.clone()),
        amount: Some(amount),
        ..common
    };
    let at = object.time("created_at");
    let mut movements = Vec::new();

    let kind = match action {
        "refund" => {
            if object["status"] == "approved" {
                state.lines = access::adjusted_lines(object);
                let at = object.time("updated_at").or(at);
                movements.push(Movement {
                    kind: EntryKind::Refund,
                    amount: -amount.abs(),
                    currency,
                    at,
                });
            }
            "refund"
        }
        _ if action.starts_with("chargeback") => {
            // A reversal is an adjustment of its own, so the mark on the original is not counted.
            if object["status"] == "approved" || object["status"] == "reversed" {
                state.lines = access::adjusted_lines(object);
                let sign = if action.ends_with("_reverse") { 1 } else { -1 };
                movements.push(Movement {
                    kind: EntryKind::Dispute,
                    amount: sign * amount.abs(),
                    currency,
                    at,
                });
                if let Some(fee) = object
                    .quoted_amount("payout_totals.chargeback_fee.amount")?
                    .filter(|fee| *fee != 0 && sign < 0)
                {
                    let path = "payout_totals.currency_code";
                    let currency = required(object.currency(path), path)?;
                    movements.push(Movement {
                        kind: EntryKind::DisputeFee,
                        amount: -fee.abs(),
                        currency,
                        at,
                    });
                }
            }
            "dispute"
        }
        // A credit lowers what is owed. No money moves.
        "credit" | "credit_reverse" => "adjustment",
        _ => {
            state.unclear = true;
            "adjustment"
        }
    };
    state.money = Some(Money::Movements(movements));
    Ok((kind, state))
}
