//! Signups, trials, renewals, plan changes, dunning and cancellations.

use serde_json::{Value, json};

use super::payments::PaidFor;
use super::{Account, Version};
use crate::model::story::{MONTH, merge};

const UPDATED: &str = "customer.subscription.updated";

impl Account {
    pub(super) fn subscribe(&mut self) {
        let (trial, now) = (self.chance(0.3), self.now.timestamp());
        let mut facts = json!({
            "customer_id": self.customer, "status": if trial { "trialing" } else { "incomplete" },
            "current_period_start": now, "current_period_end": now + MONTH,
            "trial_end": trial.then_some(now + MONTH), "cancel_at_period_end": false,
            "cancel_at": null, "paused": false, "ended_at": null, "metadata": self.metadata(0.5),
            "_flexible": self.chance(0.5),
        });
        merge(&mut facts, self.plan("price_", "prod_"));
        let id = &self.open("sub", "subscription", facts, "customer.subscription.created");
        let mut charges = Vec::new();
        if !trial {
            let invoice = self.bill(id, "subscription_create");
            if self.chance(0.06) {
                self.fail_to_collect(&invoice);
                self.change(&invoice, json!({"status": "void"}), "invoice.voided");
                let ended =
                    json!({"status": "incomplete_expired", "ended_at": self.now.timestamp()});
                return self.change(id, ended, UPDATED);
            }
            charges.push(self.collect(&invoice));
            self.change(id, json!({"status": "active"}), UPDATED);
        }
        let checkout = json!({
            "customer_id": self.customer, "subscription_id": id, "mode": "subscription",
            "status": "paid", "reference": format!("cart_{}", self.token(8)), "metadata": self.metadata(0.9),
        });
        self.open("cs_test", "checkout", checkout, "checkout.session.completed");

        for _ in 0..self.rng.usize(1..=6) {
            match self.rng.u8(..100) {
                0..25 => charges.extend(self.renew(id)),
                25..45 => {
                    let plan = self.plan("price_", "prod_");
                    self.change(id, plan, UPDATED)
                }
                45..56 => {
                    let cancels = self.facts[id]["cancel_at_period_end"] == false;
                    let at = cancels.then(|| self.number(id, "current_period_end"));
                    self.change(
                        id,
                        json!({"cancel_at_period_end": cancels, "cancel_at": at}),
                        UPDATED,
                    )
                }
                56..60 if self.facts[id]["status"] != "paused" => {
                    let paused = self.facts[id]["paused"] == false;
                    self.change(
                        id,
                        json!({"paused": paused, "_collection_paused": paused}),
                        UPDATED,
                    )
                }
                56..70 => {
                    let mut metadata = self.facts[id]["metadata"].clone();
                    metadata["seats"] = json!(self.rng.u8(1..4).to_string());
                    self.change(id, json!({"metadata": metadata}), UPDATED)
                }
                70..92 => charges.pop().into_iter().for_each(|charge| self.take_back(&charge)),
                _ => self.cancel(id, "cancellation_requested"),
            }
            if self.facts[id]["status"] == "canceled" {
                break;
            }
        }
    }

    /// Returns the charge, if one succeeded.
    fn renew(&mut self, id: &str) -> Option<String> {
        if self.facts[id]["cancel_at_period_end"] == true {
            self.cancel(id, "cancellation_requested");
            return None;
        }
        if self.facts[id]["status"] == "trialing" && self.chance(0.2) {
            self.change(id, json!({"status": "paused", "paused": true}), UPDATED);
            self.raise(id, "customer.subscription.paused", None);
            return None;
        }
        let start = self.number(id, "current_period_end");
        let period = json!({
            "status": "active", "current_period_start": start, "current_period_end": start + MONTH,
            "paused": self.facts[id]["_collection_paused"] == true,
        });
        self.change(id, period, UPDATED);
        let invoice = self.bill(id, "subscription_cycle");
        if self.chance(0.4) {
            self.fail_to_collect(&invoice);
            self.change(id, json!({"status": "past_due"}), UPDATED);
            if self.chance(0.4) {
                return None;
            } else if self.chance(0.4) {
                self.fail_to_collect(&invoice);
                let given_up = json!({"status": "uncollectible", "next_attempt_at": null});
                self.change(&invoice, given_up, "invoice.marked_uncollectible");
                match self.chance(0.5) {
                    true => self.cancel(id, "payment_failed"),
                    false => self.change(id, json!({"status": "unpaid"}), UPDATED),
                }
                return None;
            }
        }
        let charge = self.collect(&invoice);
        self.change(id, json!({"status": "active"}), UPDATED);
        Some(charge)
    }

    fn cancel(&mut self, id: &str, reason: &str) {
        let paused = self.facts[id]["_collection_paused"] == true;
        let ended = json!({"status": "canceled", "ended_at": self.now.timestamp(), "paused": paused, "_reason": reason});
        self.change(id, ended, "customer.subscription.deleted");
    }

    /// For the period that it is in.
    pub(super) fn bill(&mut self, subscription: &str, reason: &str) -> String {
        let (facts, amount) = (&self.facts[subscription], self.number(subscription, "_monthly"));
        let line = json!({
            "item": facts["items"][0], "amount": amount, "start": facts["current_period_start"], "end": facts["current_period_end"], "proration": false,
        });
        self.bill_for(subscription, reason, amount, json!([line]))
    }

    pub(super) fn bill_for(
        &mut self,
        subscription: &str,
        reason: &str,
        amount: i64,
        lines: Value,
    ) -> String {
        let facts = json!({
            "customer_id": self.customer, "subscription_id": subscription, "status": "draft", "billing_reason": reason,
            "currency": self.currency(), "amount_due": amount, "amount_paid": 0, "attempt_count": 0,
            "next_attempt_at": null, "_lines": lines,
        });
        let id = self.open("in", "invoice", facts, "invoice.created");
        self.change(&id, json!({"status": "open"}), "invoice.finalized");
        id
    }

    fn attempted(&self, invoice: &str, mut changes: Value) -> Value {
        changes["attempt_count"] = json!(self.number(invoice, "attempt_count") + 1);
        changes
    }

    pub(super) fn collect(&mut self, invoice: &str) -> String {
        let amount = self.number(invoice, "amount_due");
        let charge = self.charge(amount, PaidFor::Invoice(invoice), "succeeded");
        self.set(&charge, json!({"invoice_id": invoice}));
        let link = json!({"invoice_id": invoice, "payment_id": charge, "status": "paid"});
        let link = self.make("inpay", "invoice_payment", link);
        if self.version == Version::Basil {
            self.raise(&link, "invoice_payment.paid", None);
        }
        let paid = json!({"status": "paid", "amount_paid": amount, "next_attempt_at": null});
        self.change(invoice, self.attempted(invoice, paid), "invoice.updated");
        self.raise(invoice, "invoice.paid", None);
        self.raise(invoice, "invoice.payment_succeeded", None);
        charge
    }

    pub(super) fn fail_to_collect(&mut self, invoice: &str) {
        self.charge(self.number(invoice, "amount_due"), PaidFor::Invoice(invoice), "failed");
        let retry = json!({"next_attempt_at": self.now.timestamp() + 3 * 86_400});
        self.change(invoice, self.attempted(invoice, retry), "invoice.payment_failed");
    }
}
