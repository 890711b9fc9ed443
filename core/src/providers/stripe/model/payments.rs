//! One-off purchases, and the money: charges, captures, refunds and disputes.

use serde_json::json;

use super::{Account, Version};
use crate::model::Resource;
use crate::model::grants::{ONE_OFFS, Sale};
use crate::model::plot::text;
use crate::model::story::merge;

const DISPUTE_FEE: i64 = 1500;

pub(super) enum PaidFor<'a> {
    Intent(&'a str),
    Invoice(&'a str),
}

impl Account {
    pub(super) fn buy_once(&mut self) {
        let (name, amount) = ONE_OFFS[self.rng.usize(..ONE_OFFS.len())];
        let (product, order) = (format!("prod_{name}"), format!("order_{}", self.token(8)));
        let mut metadata = self.metadata(0.9);
        merge(&mut metadata, json!({"order_id": order, "product_id": product}));
        let mut checkout = json!({
            "customer_id": self.customer, "mode": "payment", "reference": order,
            "metadata": metadata, "status": "expired", "amount": amount, "currency": self.currency(),
        });
        if self.chance(0.1) {
            self.open("cs_test", "checkout", checkout, "checkout.session.expired");
            return self.expect_unpaid_order(&order, "failed");
        }
        if self.chance(0.1) {
            merge(&mut checkout, json!({"mode": "setup", "status": "saved"}));
            self.open("cs_test", "checkout", checkout, "checkout.session.completed");
            return;
        }
        let facts = json!({
            "customer_id": self.customer, "status": "requires_payment_method", "currency": self.currency(),
            "amount": amount,
        });
        let intent = &self.open("pi", "payment_intent", facts, "payment_intent.created");
        checkout["payment_intent_id"] = json!(intent);
        let way = self.rng.u8(..4);
        let first_status = ["pending", "authorised", "succeeded", "succeeded"][way as usize];
        let charge = &self.charge(amount, PaidFor::Intent(intent), first_status);
        let status = if way == 0 { "processing" } else { "paid" };
        merge(&mut checkout, json!({"status": status, "_product": product, "_charge": charge}));
        let checkout = &self.open("cs_test", "checkout", checkout, "checkout.session.completed");
        self.note_paid(checkout);

        if way == 0 {
            self.change(intent, json!({"status": "processing"}), "payment_intent.processing");
            if self.chance(0.3) {
                let failed = json!({"status": "failed", "failure_code": "insufficient_funds", "amount_captured": 0});
                self.change(charge, failed, "charge.failed");
                self.transact_for(charge, "failure_balance_transaction", "charge_failure", -amount);
                // A bank takes days to refuse, and the intent then starts over.
                self.pause();
                let again = json!({"status": "requires_payment_method"});
                self.change(intent, again, "payment_intent.payment_failed");
                return self.change(
                    checkout,
                    json!({"status": "failed"}),
                    "checkout.session.async_payment_failed",
                );
            }
            self.change(charge, json!({"status": "succeeded"}), "charge.succeeded");
            self.book(charge, "payment", amount);
            self.change(
                checkout,
                json!({"status": "paid"}),
                "checkout.session.async_payment_succeeded",
            );
            self.note_paid(checkout);
        } else if way == 1 {
            let held = json!({"status": "requires_capture"});
            self.change(intent, held, "payment_intent.amount_capturable_updated");
            let captured = [0, amount * 3 / 5, amount][self.rng.usize(..3)];
            self.capture(charge, captured);
            if captured == 0 {
                return self.change(
                    intent,
                    json!({"status": "canceled"}),
                    "payment_intent.canceled",
                );
            }
        }
        self.change(intent, json!({"status": "succeeded"}), "payment_intent.succeeded");
        if self.chance(0.6) {
            self.take_back(charge);
        }
    }

    fn note_paid(&mut self, checkout: &str) {
        let now = self.now.timestamp();
        self.set(checkout, json!({"_paid_at": now}));
    }

    /// Also gives the API the checkout's one line.
    pub(super) fn expect_purchase(&mut self, id: &str) {
        let facts = self.facts[id].clone();
        let [charge, product_id] =
            ["_charge", "_product"].map(|fact| facts[fact].as_str().unwrap_or_default());
        let refunded =
            -self.history.truth.ledger.get(&(charge.into(), "refund".into())).unwrap_or(&0);
        let disputed = self.number(charge, "_disputed");
        let (amount, captured) =
            (self.number(id, "amount"), self.number(charge, "amount_captured"));
        let status = match (refunded, disputed) {
            _ if captured == 0 => "failed",
            (refunded, _) if refunded == captured => "refunded",
            (_, 1..) => "disputed",
            _ => "paid",
        };
        let number = text(&facts["metadata"]["order_id"]);
        match status {
            "failed" => self.expect_unpaid_order(&number, status),
            _ => self.expect_order(&number, charge, disputed > 0),
        }
        let returned = refunded + disputed;
        let paid_at = facts["_paid_at"].as_i64().filter(|_| status != "failed");
        self.expect_sale(Sale {
            id: format!("{id}:1"),
            product_id,
            quantity: 1,
            amount,
            returned,
            status,
            paid_at,
        });
        let value = json!({
            "id": id.replace("cs_", "li_"), "object": "item", "order": id, "quantity": 1, "amount_total": amount,
            "price": {"id": product_id.replace("prod_", "price_"), "product": product_id, "recurring": null},
        });
        let created = self.now;
        self.history.resources.push(Resource { collection: "line_items", created, value });
    }

    /// `status` is a charge's, or `authorised` for one that has yet to be captured.
    pub(super) fn charge(&mut self, amount: i64, paid_for: PaidFor, status: &str) -> String {
        let (intent, invoice) = match paid_for {
            PaidFor::Intent(id) => (Some(id), None),
            PaidFor::Invoice(id) => (None, Some(id)),
        };
        let (failed, held) = (status == "failed", status == "authorised");
        let facts = json!({
            "customer_id": self.customer, "currency": self.currency(), "amount": amount,
            "status": if held { "succeeded" } else { status }, "payment_intent_id": intent,
            "amount_captured": if failed || held { 0 } else { amount }, "_captured": !failed && !held,
            "failure_code": failed.then_some("card_declined"), "_refunded": 0, "_invoice": invoice,
        });
        let event_type = format!("charge.{}", if held { "succeeded" } else { status });
        let id = self.open("ch", "payment", facts, &event_type);
        if !failed && !held {
            self.transact_for(&id, "balance_transaction", "charge", amount);
        }
        if status == "succeeded" {
            self.book(&id, "payment", amount);
        }
        id
    }

    fn capture(&mut self, charge: &str, captured: i64) {
        let released = self.number(charge, "amount") - captured;
        let mut changes = json!({"amount_captured": captured, "_captured": captured > 0});
        if captured == 0 {
            changes["status"] = json!("expired");
        }
        // The version of the call that captures decides, and it need not be the endpoint's.
        let call_is_old = (self.version < Version::Basil) != self.chance(0.3);
        let release = (released > 0 && call_is_old).then(|| self.make_refund(charge, released));
        if release.is_some() {
            changes["_refunded"] = json!(released);
        }
        self.change(
            charge,
            changes,
            if captured > 0 { "charge.captured" } else { "charge.expired" },
        );
        self.book(charge, "payment", captured);
        match release {
            _ if captured == 0 => {}
            Some(refund) => {
                self.transact_for(charge, "balance_transaction", "charge", captured + released);
                self.transact_for(
                    &refund,
                    "balance_transaction",
                    "partial_capture_reversal",
                    -released,
                );
            }
            None => self.transact_for(charge, "balance_transaction", "charge", captured),
        }
    }

    pub(super) fn take_back(&mut self, charge: &str) {
        let captured = self.number(charge, "amount_captured");
        match self.rng.u8(..4) {
            0 => self.dispute(charge),
            1 => self.refund(charge, captured, 0.2),
            _ => (0..self.rng.u8(1..=3)).for_each(|_| self.refund(charge, captured / 4, 0.2)),
        }
    }

    fn make_refund(&mut self, charge: &str, amount: i64) -> String {
        let facts = json!({"payment_id": charge, "status": "succeeded", "currency": self.currency(), "amount": amount});
        self.make("re", "refund", facts)
    }

    pub(super) fn refund(&mut self, charge: &str, amount: i64, share_failing: f64) {
        let (id, before) = (&self.make_refund(charge, amount), self.number(charge, "_refunded"));
        self.transact_for(id, "balance_transaction", "refund", -amount);
        let has_events = self.version == Version::Basil;
        if has_events {
            self.raise(id, "refund.created", None);
        }
        self.change(charge, json!({"_refunded": before + amount}), "charge.refunded");
        self.book(charge, "refund", -amount);
        if self.chance(share_failing) {
            let event_type = if has_events { "refund.failed" } else { "charge.refund.updated" };
            self.change(id, json!({"status": "failed"}), event_type);
            self.transact_for(id, "failure_balance_transaction", "refund_failure", amount);
            self.book(charge, "refund", amount);
            if self.settings.counts_failed_refunds {
                self.pause();
                return self.change(
                    charge,
                    json!({"metadata": {"failed_refund": id}}),
                    "charge.updated",
                );
            }
            self.set(charge, json!({"_refunded": before}));
            if !has_events {
                // Within one second, nothing could say whether the charge still counted it.
                self.pause();
            }
        }
    }

    pub(super) fn open_dispute(&mut self, charge: &str, status: &str) -> String {
        let amount = self.number(charge, "amount_captured");
        let facts = json!({"payment_id": charge, "currency": self.currency(), "amount": amount, "_transactions": [], "status": status});
        self.open("du", "dispute", facts, "charge.dispute.created")
    }

    pub(super) fn withdraw(&mut self, dispute: &str) {
        self.move_disputed(dispute, -1, DISPUTE_FEE, "charge.dispute.funds_withdrawn");
    }

    pub(super) fn close_dispute(&mut self, id: &str, status: &str) {
        self.change(id, json!({"status": status}), "charge.dispute.closed");
        if status == "won" {
            self.move_disputed(id, 1, 0, "charge.dispute.funds_reinstated");
        }
    }

    fn dispute(&mut self, charge: &str) {
        let inquiry = self.chance(0.3);
        let id = &self.open_dispute(
            charge,
            if inquiry { "warning_needs_response" } else { "needs_response" },
        );
        if inquiry && self.chance(0.5) {
            return self.close_dispute(id, "warning_closed");
        }
        self.change(id, json!({"status": "needs_response"}), "charge.dispute.updated");
        self.withdraw(id);
        self.change(id, json!({"status": "under_review"}), "charge.dispute.updated");
        if self.chance(0.3) {
            for status in ["appeal_needs_response", "appeal_under_review"] {
                self.change(id, json!({"status": status}), "charge.dispute.updated");
            }
        }
        // Still open, lost, won, or won after it was lost.
        let endings: [&[&str]; 4] = [&[], &["lost"], &["won"], &["lost", "won"]];
        endings[self.rng.usize(..4)].iter().for_each(|status| self.close_dispute(id, status));
    }

    fn move_disputed(&mut self, id: &str, sign: i64, fee: i64, event_type: &str) {
        let (charge, amount) =
            (&text(&self.facts[id]["payment_id"]), sign * self.number(id, "amount"));
        let mut transactions =
            self.facts[id]["_transactions"].as_array().cloned().unwrap_or_default();
        let category = if amount < 0 { "dispute" } else { "dispute_reversal" };
        let mut transaction = self.transact(id, category, amount, fee);
        transaction["description"].take();
        // The ledger has a dispute in the balance's currency.
        self.book(charge, "dispute", transaction["amount"].as_i64().unwrap_or_default());
        self.book(charge, "dispute_fee", -fee);
        transactions.push(transaction);
        let disputed = self.number(charge, "_disputed") - amount;
        self.set(charge, json!({"_disputed": disputed}));
        self.change(id, json!({"_transactions": transactions}), event_type);
    }
}
