//! What `api.rs` has gathered about a subscription or a purchase, as neutral snapshots. The API does not state what a buyer paid in their currency.

use chrono::TimeDelta;
use serde_json::Value;

use super::events::note_grace;
use super::guide::GUIDE;
use super::people::Person;
use crate::billing::{Snapshot, Timestamp};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, required};
use crate::providers::app_store::{TakenBack, Transaction, time_at};

/// Access that the API gives without saying until when lasts beyond the next sweep.
const UNSTATED_GRACE: TimeDelta = TimeDelta::days(2);

pub fn read(found: &Value, as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
    let (data, last) = (&found["data"], &found["last_transaction"]);
    let person = required(
        Person::new([&data["customer_id"]].into_iter().chain(found.list("aliases"))),
        "customer_id",
    )?;
    let (id, is_subscription) = (required(found.id("id"), "id")?, found["kind"] == "subscription");
    let purchased_at =
        [(last, "purchased_at"), (data, "purchased_at"), (data, "current_period_starts_at")];
    let purchased_at = required(
        purchased_at.into_iter().find_map(|(object, path)| time_at(object, path)),
        "purchased_at",
    )?;
    let expires_at = time_at(last, "expiration_date")
        .or(time_at(data, "ends_at"))
        .or(time_at(data, "current_period_ends_at"));
    let transaction = Transaction {
        store: data.text("store").unwrap_or_default(),
        id: last.id("id").or(data.id("store_subscription_identifier")).unwrap_or(id.clone()),
        original_id: id,
        customer_id: person.customer_id(),
        product_id: required(found.id("product_id"), "product_id")?,
        entitlement_ids: found
            .list("entitlements")
            .iter()
            .filter_map(|one| one.text("lookup_key"))
            .collect(),
        quantity: data["quantity"].as_i64(),
        purchased_at,
        expires_at: is_subscription.then(|| expires_at.unwrap_or(purchased_at)),
        price: None,
        is_free: data["ownership"] == "family_shared"
            || is_trial(data)
            || data["store"] == "promotional",
        taken_back: (data["status"] == "refunded")
            .then_some(TakenBack::Refunded { at: as_of, amount: None }),
        as_of,
        data,
    };
    let mut snapshots = match is_subscription {
        true => {
            let subscription = subscription(&transaction, found);
            let payment = last.is_object().then(|| transaction.mention(&subscription));
            [subscription].into_iter().chain(payment).collect()
        }
        false => Vec::from(transaction.payment_and_invoice()),
    };
    snapshots.extend(person.customers(&snapshots[0]));
    Ok(snapshots)
}

/// A store bills the first period before the trial is over. The last transaction is then that payment.
fn is_trial(subscription: &Value) -> bool {
    subscription["status"] == "trialing"
        && subscription["auto_renewal_status"] != "has_already_renewed"
}

fn subscription(transaction: &Transaction, found: &Value) -> Snapshot {
    let (data, as_of) = (&found["data"], transaction.as_of);
    let status = match (data["status"].as_str().unwrap_or_default(), data["gives_access"] == true) {
        ("in_grace_period", true) => "billing_issue",
        (_, true) if is_trial(data) => "trialing",
        (_, true) => "active",
        (waiting @ ("paused" | "incomplete"), false) => waiting,
        // Its webhooks, too, call one expired while the store retries its payment.
        (_, false) => "expired",
    };
    let mut snapshot = transaction.subscription(&GUIDE, status);
    snapshot.created_at = time_at(found, "started_at");
    // Without a transaction, the period may begin at another time than its webhooks say.
    snapshot.sequence = snapshot.sequence.filter(|_| found["last_transaction"].is_object());
    let ends =
        matches!(data["auto_renewal_status"].as_str(), Some("will_not_renew" | "will_pause"));
    snapshot.state.active = matches!(status, "trialing" | "active").then_some(!ends);
    let stated = time_at(found, "last_transaction.effective_expiration_date")
        .max(transaction.expires_at)
        .filter(|until| *until > as_of);
    let grace_end = stated.unwrap_or(as_of + UNSTATED_GRACE);
    note_grace(
        &mut snapshot.state,
        Some(grace_end)
            .filter(|until| status == "billing_issue" && Some(*until) > transaction.expires_at),
    );
    snapshot
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::billing::Kind;

    /// The subscription's status, and the ids of its payments.
    fn read_trial(renewal: &str, last_transaction: Value) -> Value {
        let data = json!({
            "customer_id": "ada", "store": "play_store", "status": "trialing", "gives_access": true,
            "auto_renewal_status": renewal, "current_period_starts_at": 1000, "ends_at": 9000,
        });
        let found = json!({"kind": "subscription", "id": "GPA.1", "product_id": "pro", "data": data, "last_transaction": last_transaction});
        let snapshots = read(&found, Timestamp::UNIX_EPOCH).unwrap();
        let payments = snapshots.iter().filter(|one| one.kind == Kind::Payment);
        json!([snapshots[0].state.status, Vec::from_iter(payments.map(|one| &one.id))])
    }

    #[test]
    fn a_trial_that_has_already_renewed_is_paid_for() {
        let last = json!({"id": "GPA.1..0", "purchased_at": 2000});
        assert_eq!(read_trial("has_already_renewed", last), json!(["active", ["GPA.1..0"]]));
    }

    #[test]
    fn no_payment_is_made_up_for_a_subscription_whose_transactions_were_not_read() {
        assert_eq!(read_trial("will_renew", Value::Null), json!(["trialing", []]));
    }
}
