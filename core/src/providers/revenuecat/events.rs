//! An event as neutral snapshots. It shows a transaction, and only its type says how the subscription stands.

use serde_json::Value;

use super::guide::GUIDE;
use super::people::Person;
use crate::billing::{Ending, Kind, Snapshot, State, Timestamp};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, required};
use crate::providers::app_store::{Amount, TakenBack, Transaction, time_at};
use crate::providers::iso_decimals;

/// The facts of a subscription that only some events state: whether it renews, when its grace ends, and whether its period is refunded.
const REFUNDED: &str = "refunded";
const RENEWS: &str = "renews";
const GRACE: &str = "grace";
/// Only these state a transaction's price. The others say 0.
const SALES: [&str; 4] =
    ["INITIAL_PURCHASE", "RENEWAL", "NON_RENEWING_PURCHASE", "REFUND_REVERSED"];
/// Up to a day's access, while a store cannot confirm a purchase. It counts only if it states its environment.
const GRANT: &str = "TEMPORARY_ENTITLEMENT_GRANT";
/// One change raises several events at once. Of those, the later status here wins.
const STATUSES_OF_ONE_MOMENT: [&str; 6] =
    ["trialing", "active", "billing_issue", "paused", "expired", "refunded"];

fn type_of(event: &Value) -> &str {
    event["type"].as_str().unwrap_or_default()
}

fn is_refund(event: &Value) -> bool {
    event["cancel_reason"] == "CUSTOMER_SUPPORT"
}

/// The object that an event is about.
pub fn subject(event: &Value) -> Option<(Kind, String)> {
    match type_of(event) {
        "TRANSFER" => Some(("transfer".into(), event.id("id")?)),
        // The purchase that follows may have this id or another, so the grant keeps apart from both.
        GRANT => {
            event.text("environment")?;
            Some((Kind::Subscription, format!("grant_{}", event.id("transaction_id")?)))
        }
        name if !GUIDE.events.split_whitespace().any(|known| known == name) => None,
        _ if event["expiration_at_ms"].is_null() => {
            Some((Kind::Payment, event.id("transaction_id")?))
        }
        _ => Some((
            Kind::Subscription,
            event.id("original_transaction_id").or(event.id("transaction_id"))?,
        )),
    }
}

pub fn read(event: &Value) -> Result<Vec<Snapshot>, Unreadable> {
    let as_of = || required(time_at(event, "event_timestamp_ms"), "event_timestamp_ms");
    let (kind, id) = match subject(event) {
        Some(subject) => subject,
        None if SALES.contains(&type_of(event)) => return required(None, "transaction_id"),
        None => return Ok(Vec::new()),
    };
    if !kind.is_typed() {
        return transfer(event, Snapshot { kind, id, as_of: as_of()?, ..Snapshot::default() });
    }
    let person = required(Person::of_event(event), "app_user_id")?;
    let transaction = transaction(event, id, &person, as_of()?)?;
    let mut snapshots = Vec::from_iter(subscription(event, &transaction));
    let is_taken_back = transaction.taken_back.is_some();
    match snapshots.first() {
        _ if SALES.contains(&type_of(event)) || is_taken_back => {
            snapshots.extend(transaction.payment_and_invoice())
        }
        Some(subscription) if type_of(event) != GRANT => {
            snapshots.push(transaction.mention(subscription))
        }
        _ => {}
    }
    let customers = snapshots.first().map(|subject| person.customers(subject));
    Ok(snapshots.into_iter().chain(customers.into_iter().flatten()).collect())
}

/// Its own row keeps no `data`, which would be two people's ids. It names no purchase, so
/// the rules of access apply it to all that its first user had at that store.
fn transfer(event: &Value, subject: Snapshot) -> Result<Vec<Snapshot>, Unreadable> {
    let [from, to] = ["transferred_from", "transferred_to"]
        .map(|side| required(Person::new(event.list(side)), side));
    let (from, to, store) = (from?, to?, event.text("store").unwrap_or_default().to_lowercase());
    let customers =
        [from.transfer(&subject, &to, &store, subject.as_of), to.customers(&subject)].concat();
    Ok([subject].into_iter().chain(customers).collect())
}

/// In the currency that was paid, or else in dollars. A refund's is negative.
fn amount(event: &Value) -> Result<Option<Amount>, Unreadable> {
    let paid = event["price_in_purchased_currency"].as_f64().zip(event.currency("currency"));
    let Some((major_units, currency)) = paid.or(event["price"].as_f64().zip(Some("usd".into())))
    else {
        return Ok(None);
    };
    let minor_units = Value::from(
        (major_units.abs() * 10_f64.powi(iso_decimals(&currency).into())).round() as i64,
    )
    .amount("");
    Ok(Some(Amount { currency, minor_units: required(minor_units.ok().flatten(), "price")? }))
}

fn transaction_id(event: &Value) -> Option<String> {
    let id = event.id("transaction_id").filter(|_| type_of(event) != GRANT)?;
    // At Stripe every period of a subscription has the same one.
    let repeats = event["store"] == "STRIPE" && !event["expiration_at_ms"].is_null();
    Some(if repeats { format!("{id}_{}", event["purchased_at_ms"]) } else { id })
}

/// When the user chose to buy something, as against a renewal.
pub fn bought_at(event: &Value) -> Option<Timestamp> {
    let is_new = matches!(type_of(event), "INITIAL_PURCHASE" | "NON_RENEWING_PURCHASE");
    time_at(event, "purchased_at_ms").filter(|_| is_new)
}

fn transaction<'a>(
    event: &'a Value,
    original_id: String,
    person: &Person,
    as_of: Timestamp,
) -> Result<Transaction<'a>, Unreadable> {
    let (amount, expires_at) = (amount(event)?, time_at(event, "expiration_at_ms"));
    let is_shared = event["is_family_share"] == true;
    let taken_back = match type_of(event) {
        "CANCELLATION" if is_refund(event) && !is_shared => Some(TakenBack::Refunded {
            at: as_of,
            amount: amount.clone().filter(|amount| amount.minor_units > 0),
        }),
        "CANCELLATION" if is_refund(event) => Some(TakenBack::Revoked),
        // What does not renew cannot be cancelled for later.
        "CANCELLATION" | "EXPIRATION"
            if expires_at.is_none()
                && !is_refund(event)
                && event["expiration_reason"] != "CUSTOMER_SUPPORT" =>
        {
            Some(TakenBack::Revoked)
        }
        _ => None,
    };
    Ok(Transaction {
        store: event.text("store").unwrap_or_default().to_lowercase(),
        id: transaction_id(event).unwrap_or(original_id.clone()),
        original_id,
        customer_id: person.customer_id(),
        product_id: required(event.id("product_id"), "product_id")?,
        entitlement_ids: event
            .list("entitlement_ids")
            .iter()
            .filter_map(|id| id.text(""))
            .collect(),
        quantity: event["quantity"].as_i64(),
        purchased_at: time_at(event, "purchased_at_ms").unwrap_or(as_of),
        expires_at,
        price: amount.filter(|_| SALES.contains(&type_of(event))),
        is_free: is_shared
            || event["period_type"] == "TRIAL"
            || event["period_type"] == "PROMOTIONAL",
        taken_back,
        as_of,
        data: event,
    })
}

fn subscription(event: &Value, transaction: &Transaction) -> Option<Snapshot> {
    let expires_at = transaction.expires_at?;
    let running = if event["period_type"] == "TRIAL" || type_of(event) == GRANT {
        "trialing"
    } else {
        "active"
    };
    let reason = event["cancel_reason"].as_str().or(event["expiration_reason"].as_str());
    let (status, renews) = match (type_of(event), reason) {
        ("CANCELLATION", Some("CUSTOMER_SUPPORT")) if event["is_family_share"] != true => {
            ("refunded", None)
        }
        ("EXPIRATION", Some("SUBSCRIPTION_PAUSED")) => ("paused", None),
        ("EXPIRATION", _) | ("CANCELLATION", Some("CUSTOMER_SUPPORT")) => ("expired", None),
        ("BILLING_ISSUE", _) | ("CANCELLATION", Some("BILLING_ERROR")) => ("billing_issue", None),
        ("CANCELLATION" | "SUBSCRIPTION_PAUSED" | "NON_RENEWING_PURCHASE" | GRANT, _) => {
            (running, Some(false))
        }
        ("INITIAL_PURCHASE" | "RENEWAL" | "UNCANCELLATION", _) => {
            (running, Some(event["period_type"] != "PREPAID"))
        }
        // At Google, a change that takes effect at once makes a new subscription in this one's place.
        ("PRODUCT_CHANGE", _)
            if event["store"] == "PLAY_STORE" && event["new_product_id"].is_null() =>
        {
            ("expired", None)
        }
        // Any other shows as a renewal, once it has.
        ("PRODUCT_CHANGE", _) => return None,
        _ => (running, None),
    };
    let mut snapshot = transaction.subscription(&GUIDE, status);
    snapshot.evidence.steps = vec![
        STATUSES_OF_ONE_MOMENT.iter().position(|one| *one == status).map(|place| place as i64),
    ];
    snapshot.state.active = renews;
    snapshot.created_at =
        snapshot.created_at.or(bought_at(event).filter(|_| event["store"] == "STRIPE"));
    if let Some(renews) = renews {
        snapshot.state.facts.note(
            RENEWS,
            [transaction.sequence(), transaction.as_of.timestamp_millis(), renews.into()],
        );
    }
    if status == "refunded" || type_of(event) == "REFUND_REVERSED" {
        let times = [transaction.purchased_at.timestamp(), transaction.as_of.timestamp_millis()];
        snapshot.state.facts.note(REFUNDED, [times[0], times[1], (status == "refunded").into()]);
    }
    note_grace(
        &mut snapshot.state,
        time_at(event, "grace_period_expiration_at_ms").filter(|until| *until > expires_at),
    );
    Some(snapshot)
}

pub fn note_grace(state: &mut State, until: Option<Timestamp>) {
    if let Some((start, until)) = state.current_period_start.zip(until) {
        state.facts.note(GRACE, [start.timestamp(), until.timestamp_millis()]);
    }
}

/// A subscription's `active` is whether its own snapshot said that it renews.
pub fn fold(kind: &Kind, state: &mut State) {
    if *kind != Kind::Subscription {
        return;
    }
    let renews = state.active.or(state.facts.get(RENEWS).map(|[_, _, renews]| renews == 1));
    let start = state.current_period_start.map(|start| start.timestamp());
    // The API, and the event that follows a refund, say only that it has expired.
    let is_refunded =
        state.facts.get(REFUNDED).filter(|[of, _, _]| Some(*of) == start).map(|[_, _, is]| is == 1);
    match (state.status.as_deref(), is_refunded) {
        (Some("expired"), Some(true)) => {
            (state.status, state.ending) = (Some("refunded".into()), Some(Ending::Revoked))
        }
        (Some("refunded"), Some(false)) => {
            (state.status, state.ending) = (Some("expired".into()), None)
        }
        _ => {}
    }
    let status = state.status.as_deref().unwrap_or_default();
    state.cancel_at_period_end =
        matches!(status, "trialing" | "active").then_some(renews == Some(false));
    let grace = state.facts.get(GRACE).filter(|[of, _]| Some(*of) == start);
    let grace_end = grace.and_then(|[_, until]| Timestamp::from_timestamp_millis(until));
    state.paid_until =
        grace_end.max(state.current_period_end).filter(|_| status == "billing_issue");
    state.ended_at = state.current_period_end.filter(|_| matches!(status, "expired" | "refunded"));
}
