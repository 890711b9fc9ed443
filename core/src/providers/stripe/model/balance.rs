//! The account's balance, which is in dollars: each movement's transaction, and the payouts.

use chrono::DateTime;
use serde_json::{Value, json};

use super::Account;
use crate::model::story::merge;
use crate::model::{History, Resource};

const COLLECTION: &str = "balance_transactions";
const BILLING_FEE: i64 = 735;
const TRANSACTIONS_PER_PAYOUT: usize = 130;

impl Account {
    /// Moves `amount` of the customer's currency, and returns the transaction. `fee` is in dollars.
    pub(super) fn transact(
        &mut self,
        source: &str,
        category: &str,
        amount: i64,
        fee: i64,
    ) -> Value {
        let number = self.history.resources.len();
        // The rate moves, so a refund is not converted as its payment was.
        let rate = (self.currency() != "usd").then_some(1.081_37 + number as f64 * 0.004_21);
        let dollars = (amount as f64 * rate.unwrap_or(1.0)).round() as i64;
        let id = format!("txn_{}_{number}", &self.customer[4..]);
        let mut value =
            transaction(&id, source.into(), category, dollars, fee, self.now.timestamp());
        merge(
            &mut value,
            json!({"exchange_rate": rate, "description": self.facts[&self.customer]["email"]}),
        );
        self.history.resources.push(resource(COLLECTION, value.clone()));
        value
    }

    /// Has an object's `field` name a new transaction. Only a payment costs a fee.
    pub(super) fn transact_for(&mut self, id: &str, field: &str, category: &str, amount: i64) {
        let fee = if category == "charge" { 30 + amount * 29 / 1000 } else { 0 };
        let transaction = self.transact(id, category, amount, fee);
        self.set(id, json!({format!("_{field}"): transaction["id"]}));
    }

    /// One customer in five pays in euros.
    pub(super) fn currency(&self) -> &'static str {
        if crc32fast::hash(self.customer.as_bytes()).is_multiple_of(5) { "eur" } else { "usd" }
    }
}

fn transaction(
    id: &str,
    source: Value,
    category: &str,
    amount: i64,
    fee: i64,
    created: i64,
) -> Value {
    let r#type = match category {
        "dispute" | "dispute_reversal" => "adjustment",
        "partial_capture_reversal" => "refund",
        "charge_failure" => "payment_failure_refund",
        "fee" => "stripe_fee",
        "payout_reversal" => "payout_failure",
        same => same,
    };
    json!({
        "id": id, "object": "balance_transaction", "source": source, "amount": amount, "fee": fee, "net": amount - fee,
        "currency": "usd", "type": r#type, "reporting_category": category, "created": created, "status": "available",
    })
}

fn resource(collection: &'static str, value: Value) -> Resource {
    let created = DateTime::from_timestamp(value["created"].as_i64().unwrap_or_default(), 0);
    Resource { collection, created: created.unwrap_or_default(), value }
}

impl History {
    /// Pays out the balance of a Stripe history, in batches that each have a fee billed by itself. The
    /// first payout fails, and the second comes after a manual one. The last batch stays in the balance.
    pub fn pay_out(&mut self) {
        self.pay_out_every(TRANSACTIONS_PER_PAYOUT);
    }

    pub fn pay_out_every(&mut self, transactions: usize) {
        let mut unpaid =
            Vec::from_iter(self.resources.extract_if(.., |one| one.collection == COLLECTION));
        unpaid.sort_by_key(|one| one.created);
        let mut returned = None;
        for (number, batch) in unpaid.chunks(transactions).enumerate() {
            let (id, at) =
                (batch[0].value["id"].to_string(), batch[batch.len() - 1].created.timestamp());
            let name = |prefix: &str| format!("{prefix}_{:08x}", crc32fast::hash(id.as_bytes()));
            let mut items =
                Vec::from_iter(batch.iter().map(|one| one.value.clone()).chain(returned.take()));
            items.push(transaction(&name("txn_fee"), Value::Null, "fee", -BILLING_FEE, 0, at));
            if number == 1 {
                items.push(self.make_payout(&name("po_manual"), 5000, at, None));
            }
            if batch.len() == transactions {
                let (payout, amount) =
                    (name("po"), items.iter().filter_map(|one| one["net"].as_i64()).sum());
                let status = if number == 0 { "failed" } else { "paid" };
                items.push(self.make_payout(&payout, amount, at, Some(status)));
                items.iter_mut().for_each(|item| item["_payout"] = json!(payout));
                returned = (status == "failed").then(|| {
                    transaction(
                        &name("txn_failure"),
                        json!(payout),
                        "payout_reversal",
                        amount,
                        0,
                        at,
                    )
                });
            }
            self.resources.extend(items.into_iter().map(|item| resource(COLLECTION, item)));
        }
        self.resources.extend(returned.map(|item| resource(COLLECTION, item)));
    }

    /// Returns its own transaction. Only an automatic one is given a status.
    fn make_payout(
        &mut self,
        id: &str,
        amount: i64,
        created: i64,
        automatic: Option<&str>,
    ) -> Value {
        let payout = json!({
            "id": id, "object": "payout", "livemode": false, "amount": amount, "currency": "usd", "created": created,
            "status": automatic.unwrap_or("paid"), "automatic": automatic.is_some(), "arrival_date": created + 2 * 86_400,
            "reconciliation_status": if automatic.is_some() { "completed" } else { "not_applicable" },
        });
        self.resources.push(resource("payouts", payout));
        transaction(&format!("txn_{id}"), id.into(), "payout", -amount, 0, created)
    }
}
