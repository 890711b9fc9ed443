//! A simulated user's payments, purchases, refunds and disputes.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::story::Story;
use crate::providers::simulation::Scene;
use crate::providers::stripe::checkout::describe_sale;

const DISPUTE_FEE: i64 = 1500;

fn unrefunded(charge: &Value) -> i64 {
    charge["amount"].as_i64().unwrap_or(0) - charge["amount_refunded"].as_i64().unwrap_or(0)
}

impl Story<'_> {
    /// Returns the payment intent.
    pub fn pay(&mut self, amount: &Value, currency: &Value, succeeds: bool) -> Value {
        let mut intent = self.make.payment_intent(amount, currency);
        self.tell("payment_intent.created", &intent);
        let charge = self.make.charge(&intent, succeeds);
        if succeeds {
            self.tell("charge.succeeded", &charge);
            let fields = json!({"status": "succeeded", "amount_received": amount, "latest_charge": charge["id"]});
            self.change("payment_intent.succeeded", &mut intent, fields);
        } else {
            self.tell("charge.failed", &charge);
            let fields = json!({"last_payment_error": {"code": "card_declined"}, "latest_charge": charge["id"]});
            self.change("payment_intent.payment_failed", &mut intent, fields);
        }
        intent
    }

    pub fn buy(&mut self) {
        let scene = self.scene;
        let intent = self.pay(&json!(scene.total()), &json!(scene.currency()), true);
        let mut checkout =
            self.make.checkout(json!({"mode": "payment", "payment_intent": intent["id"]}));
        describe_sale(
            &mut checkout["metadata"],
            Some(&scene.product_id),
            Some(&self.make.price_id()),
            scene.quantity(),
        );
        self.tell("checkout.session.completed", &checkout);
    }

    pub fn decline(&mut self) {
        self.pay(&json!(self.scene.total()), &json!(self.scene.currency()), false);
    }

    /// The last one for the product of which the seller still has some.
    fn kept_charge(&self, purpose: &str) -> Result<Value> {
        let Scene { user_id, product_id, .. } = self.scene;
        let is_kept = |one: &Value| {
            let is_contested = self
                .last("dispute", |dispute| {
                    dispute["charge"] == one["id"] && dispute["status"] != "won"
                })
                .is_some();
            one["status"] == "succeeded"
                && unrefunded(one) > 0
                && one["metadata"]["product_id"] == *product_id
                && !is_contested
        };
        self.last("charge", is_kept).with_context(|| {
            format!("user {user_id} has no simulated payment for {product_id} left to {purpose}")
        })
    }

    pub fn refund(&mut self) -> Result<()> {
        let mut charge = self.kept_charge("refund")?;
        let left = unrefunded(&charge);
        let amount = self.scene.terms.amount.unwrap_or(left);
        ensure!(amount <= left, "only {left} is left of that payment");
        self.tell("refund.created", &self.make.refund(&charge, amount));
        let fields = json!({"refunded": amount == left, "amount_refunded": charge["amount_refunded"].as_i64().map(|before| before + amount)});
        self.change("charge.refunded", &mut charge, fields);
        Ok(())
    }

    pub fn dispute(&mut self) -> Result<()> {
        let charge = self.kept_charge("dispute")?;
        let mut dispute = self.make.dispute(&charge, unrefunded(&charge));
        dispute["balance_transactions"] =
            json!([self.make.movement(&dispute, -unrefunded(&charge), DISPUTE_FEE)]);
        self.tell("charge.dispute.created", &dispute);
        self.tell("charge.dispute.funds_withdrawn", &dispute);
        Ok(())
    }

    pub fn close_dispute(&mut self, is_won: bool) -> Result<()> {
        let Scene { user_id, product_id, .. } = self.scene;
        let is_open = |one: &Value| {
            one["status"] == "needs_response" && one["metadata"]["product_id"] == *product_id
        };
        let mut dispute = (self.last("dispute", is_open)).with_context(|| {
            format!("user {user_id} has no open dispute about {product_id}; `dispute` first")
        })?;
        if is_won {
            let returned = self.make.movement(&dispute, dispute["amount"].as_i64().unwrap_or(0), 0);
            dispute["balance_transactions"] = json!([dispute["balance_transactions"][0], returned]);
        }
        self.change(
            "charge.dispute.closed",
            &mut dispute,
            json!({"status": if is_won { "won" } else { "lost" }}),
        );
        if is_won {
            self.tell("charge.dispute.funds_reinstated", &dispute);
        }
        Ok(())
    }
}
