//! Paystack. Its events have no id, and only some of its objects have a clock.

use serde_json::Value;

use super::content::{EventContent, Lineage, PAYMENT_REFERENCE};
use super::guide::Guide;
use super::provider::{Envelope, Provider, Request};
use crate::billing::{Kind, Snapshot, Timestamp};
use crate::payload::fields::{Fields, plain_snapshot, step};
use crate::payload::{Unreadable, hash_id};
use crate::signature::{Algorithm, BodyScheme, Credentials, Options, Scheme};

pub struct Paystack;

impl Provider for Paystack {
    fn guide(&self) -> Guide {
        Guide { secret: "the account's live secret key", ..Guide::default() }
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        Ok(Box::new(BodyScheme::new(self.signature_header(), Algorithm::Sha512Hex, credentials)))
    }

    fn signature_header(&self) -> &'static str {
        "x-paystack-signature"
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let event: Value = serde_json::from_str(request.json)?;
        Ok(vec![Envelope {
            event_id: hash_id(request.body),
            event_type: event.text("event"),
            object_id: subject(&event).map(|(_, id)| id),
            occurred_at: updated_at(&event),
            payload: request.json.into(),
            ..Envelope::default()
        }])
    }

    fn lineage(&self, event: &Value) -> Lineage {
        // A customer has a code and a number, and an event may give either or both.
        let code = ["data.customer.customer_code", "data.customer.code", "data.customer_code"];
        let code = code.iter().find_map(|path| event.id(path));
        let number = ["data.customer.id", "data.customer", "data.customer_id"];
        let number = number.iter().find_map(|path| event.id(path));
        let payment = event.id("data.transaction.id");
        let is_charge = matches!(subject(event), Some(("payment", _)));
        let reference =
            event.id(if is_charge { "data.reference" } else { "data.transaction_reference" });
        let parents = [
            (Kind::Customer, code),
            (Kind::Customer, number),
            (Kind::Payment, payment),
            (PAYMENT_REFERENCE.into(), reference),
        ];
        let lineage = Lineage::new(subject(event).map(|(kind, _)| kind), parents);
        Lineage { listed_customers: listed_customers(event), ..lineage }
    }

    fn reading(&self, _: &Options) -> Option<String> {
        Some("every kind".into())
    }

    fn read(&self, event: Value, _: &Options) -> Result<EventContent, Unreadable> {
        Ok(EventContent {
            livemode: event.text("data.domain").map(|domain| domain == "live"),
            snapshots: Vec::from_iter(snapshot(&event)),
            ..EventContent::default()
        })
    }

    /// Its amounts are hundredths, even in a currency that has none.
    fn decimals(&self, _: &str) -> u16 {
        2
    }
}

/// The kind and id of the object that an event is about.
fn subject(event: &Value) -> Option<(&str, String)> {
    let (name, object) = (event["event"].as_str()?, &event["data"]);
    let (kind, id) = match name.rsplit('.').nth(1)? {
        _ if name.starts_with("preauthorization.") => ("preauthorization", object.id("id")),
        "charge" => ("payment", object.id("id")),
        "subscription" => ("subscription", object.id("subscription_code")),
        "invoice" => ("invoice", object.id("invoice_code")),
        "refund" => ("refund", object.id("id").or_else(|| refund_name(object))),
        other => (other, object.id("id")),
    };
    Some((kind, id?))
}

/// For a refund that has no id. Its own reference comes only with its last events.
fn refund_name(refund: &Value) -> Option<String> {
    Some(format!("{}:{}", refund.id("transaction_reference")?, refund.id("amount")?))
}

fn updated_at(event: &Value) -> Option<Timestamp> {
    event.time("data.updated_at").or(event.time("data.updatedAt"))
}

/// The order in which a kind that has no clock goes through its statuses.
fn lifecycle(kind: &str) -> Option<&'static [&'static [&'static str]]> {
    Some(match kind {
        "payment" => &[&["success"], &["reversed"]],
        "subscription" => {
            &[&["active", "attention"], &["non-renewing"], &["complete", "completed", "cancelled"]]
        }
        "invoice" | "paymentrequest" => &[&["pending"], &["failed"], &["success"]],
        "refund" => {
            &[&["pending"], &["processing"], &["needs-attention"], &["failed"], &["processed"]]
        }
        "preauthorization" => {
            &[&["authorized"], &["capture_failed", "release_failed"], &["captured", "released"]]
        }
        _ => return None,
    })
}

/// An event's place in its object's lifecycle. One that has none ties with the others, which leaves
/// the row `uncertain`.
fn place(event: &Value, kind: &str) -> Option<i64> {
    let name = event["event"].as_str()?;
    // A subscription that is taken up again goes backwards, and nothing says when.
    (name != "subscription.enable").then_some(())?;
    let step = step(event.at("data.status").as_str(), lifecycle(kind)?)?;
    Some(2 * step + i64::from(!name.ends_with(".create")))
}

fn snapshot(event: &Value) -> Option<Snapshot> {
    let ((kind, id), object) = (subject(event)?, &event["data"]);
    let created_at = object.time("createdAt").or(object.time("created_at"));
    // A refund states no time at all.
    let last_stated = object.time("paid_at").or(created_at).unwrap_or_default();
    let as_of = updated_at(event).or(lifecycle(kind).map(|_| last_stated))?;
    let mut snapshot = plain_snapshot(kind, id, as_of, object);
    (snapshot.created_at, snapshot.updated_at) = (created_at, updated_at(event));
    snapshot.sequence = place(event, kind);
    // A subscription's history is in the order of these.
    snapshot.evidence.serial = snapshot.sequence.map(|place| place.to_string());

    // No ledger is kept, so an odd amount is no reason to hold up its event.
    let amount = |path| object.quoted_amount(path).ok().flatten();
    let state = &mut snapshot.state;
    state.amount = amount("amount");
    let paid = if object["status"] == "success" { state.amount } else { Some(0) };
    match kind {
        "payment" => state.amount_captured = paid,
        "invoice" => {
            (state.amount_due, state.amount_paid) = (state.amount, paid);
            state.subscription_id = object.id("subscription.subscription_code");
            state.currency = object.currency("transaction.currency");
        }
        "subscription" => state.cancel_at_period_end = Some(object["status"] == "non-renewing"),
        "dispute" => {
            (state.payment_id, state.amount) =
                (object.id("transaction.id"), amount("refund_amount"));
        }
        _ => {}
    }
    Some(snapshot)
}

/// The code and the number of each customer in an event that lists many, as
/// `subscription.expiring_cards` does.
fn listed_customers(event: &Value) -> Vec<String> {
    let ids = |entry: &Value| ["customer.customer_code", "customer.id"].map(|path| entry.id(path));
    event.list("data").iter().flat_map(ids).flatten().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_event_that_lists_customers_names_each_and_ties_none_together() {
        let entry = |id: u8| json!({"customer": {"id": id, "customer_code": format!("CUS_{id}")}});
        let event = json!({"event": "subscription.expiring_cards", "data": [entry(1), entry(2)]});
        assert_eq!(listed_customers(&event), ["CUS_1", "1", "CUS_2", "2"]);
        assert!(Paystack.lineage(&event).parents.is_empty());
        assert!(listed_customers(&json!({"event": "charge.success", "data": entry(1)})).is_empty());
    }
}
