//! New test-mode objects for a simulated user, with the fields that applications usually read.

use serde_json::{Value, json};

use crate::providers::simulation::Scene;

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}_sim{}", String::from_iter((0..16).map(|_| fastrand::alphanumeric())))
}

/// What a subscription's item comes to for a whole period.
pub fn cost(item: &Value) -> i64 {
    item["price"]["unit_amount"].as_i64().unwrap_or(0) * item["quantity"].as_i64().unwrap_or(1)
}

pub struct Maker<'a> {
    pub scene: &'a Scene,
}

impl Maker<'_> {
    fn object(&self, name: &str, prefix: &str, fields: Value) -> Value {
        let common = json!({
            "id": new_id(prefix), "object": name, "created": self.scene.at.timestamp(), "livemode": false, "metadata": {},
        });
        merged(common, fields)
    }

    fn user_metadata(&self) -> Value {
        let name = self.scene.user_key.strip_prefix("metadata.");
        name.map_or(json!({}), |name| json!({name: self.scene.user_id}))
    }

    fn email(&self) -> String {
        let name = self.scene.user_id.replace(|one: char| !one.is_ascii_alphanumeric(), "-");
        format!("user-{name}@example.com")
    }

    /// A plan may list a price instead of its product.
    pub fn price_id(&self) -> String {
        match &self.scene.product_id {
            id if id.starts_with("price_") => id.clone(),
            id => format!("price_sim_{id}"),
        }
    }

    pub fn customer(&self) -> Value {
        let name = format!("User {}", self.scene.user_id);
        self.object(
            "customer",
            "cus",
            json!({"id": self.scene.customer_id, "email": self.email(), "name": name, "metadata": self.user_metadata()}),
        )
    }

    pub fn price(&self) -> Value {
        let scene = self.scene;
        self.object("price", "price", json!({
            "id": self.price_id(), "product": scene.product_id, "active": true, "type": "recurring",
            "unit_amount": scene.unit_amount(), "currency": scene.currency(),
            "recurring": {"interval": if scene.terms.yearly { "year" } else { "month" }, "interval_count": 1},
        }))
    }

    /// Its item has no period yet.
    pub fn subscription(&self) -> Value {
        let (id, start, currency) = (new_id("sub"), self.scene.at, self.scene.currency());
        let item = json!({
            "id": new_id("si"), "object": "subscription_item", "subscription": id, "price": self.price(), "quantity": self.scene.quantity(),
        });
        self.object("subscription", "sub", json!({
            "id": id, "customer": self.scene.customer_id, "status": "incomplete", "currency": currency,
            "collection_method": "charge_automatically", "start_date": start.timestamp(),
            "items": {"object": "list", "data": [item], "has_more": false}, "latest_invoice": new_id("in"),
            "cancel_at_period_end": false, "cancel_at": null, "canceled_at": null, "ended_at": null,
            "pause_collection": null, "trial_end": null, "metadata": self.user_metadata(),
        }))
    }

    /// For the item's present period.
    pub fn line(&self, item: &Value, amount: i64) -> Value {
        let price = &item["price"];
        json!({
            "id": new_id("il"), "object": "line_item", "amount": amount, "currency": price["currency"], "quantity": item["quantity"],
            "period": {"start": item["current_period_start"], "end": item["current_period_end"]},
            "pricing": {"type": "price_details", "price_details": {"price": price["id"], "product": price["product"]}},
            "parent": {"type": "subscription_item_details", "subscription_item_details": {"subscription": item["subscription"], "proration": false}},
        })
    }

    /// A draft.
    pub fn invoice(&self, subscription: &Value, reason: &str, lines: Vec<Value>) -> Value {
        let amount: i64 = lines.iter().filter_map(|line| line["amount"].as_i64()).sum();
        let parent =
            json!({"subscription": subscription["id"], "metadata": subscription["metadata"]});
        self.object("invoice", "in", json!({
            "id": subscription["latest_invoice"], "customer": self.scene.customer_id, "customer_email": self.email(),
            "status": "draft", "billing_reason": reason, "currency": subscription["currency"], "total": amount,
            "amount_due": amount, "amount_paid": 0, "amount_remaining": amount, "attempted": false, "attempt_count": 0,
            "next_payment_attempt": null, "status_transitions": {"finalized_at": null, "paid_at": null},
            "lines": {"object": "list", "data": lines, "has_more": false},
            "parent": {"type": "subscription_details", "subscription_details": parent},
        }))
    }

    pub fn invoice_payment(&self, invoice: &Value, intent: &Value) -> Value {
        self.object("invoice_payment", "inpay", json!({
            "invoice": invoice["id"], "status": "paid", "amount_paid": invoice["amount_paid"], "currency": invoice["currency"],
            "payment": {"type": "payment_intent", "payment_intent": intent["id"]},
        }))
    }

    /// Its metadata, which its charges share, lets a later refund find them.
    pub fn payment_intent(&self, amount: &Value, currency: &Value) -> Value {
        self.object("payment_intent", "pi", json!({
            "customer": self.scene.customer_id, "status": "requires_payment_method", "amount": amount, "amount_received": 0,
            "currency": currency, "latest_charge": null, "last_payment_error": null,
            "metadata": {"product_id": self.scene.product_id},
        }))
    }

    pub fn charge(&self, intent: &Value, succeeds: bool) -> Value {
        self.object("charge", "ch", json!({
            "customer": self.scene.customer_id, "payment_intent": intent["id"], "metadata": intent["metadata"],
            "status": if succeeds { "succeeded" } else { "failed" }, "paid": succeeds, "captured": succeeds,
            "failure_code": (!succeeds).then_some("card_declined"), "currency": intent["currency"],
            "amount": intent["amount"], "amount_captured": if succeeds { &intent["amount"] } else { &intent["amount_received"] },
            "amount_refunded": 0, "refunded": false, "disputed": false, "billing_details": {"email": self.email()},
            "payment_method_details": {"type": "card", "card": {"brand": "visa", "last4": "4242"}},
        }))
    }

    pub fn refund(&self, charge: &Value, amount: i64) -> Value {
        self.object("refund", "re", json!({
            "charge": charge["id"], "payment_intent": charge["payment_intent"], "status": "succeeded",
            "amount": amount, "currency": charge["currency"], "reason": "requested_by_customer",
        }))
    }

    pub fn dispute(&self, charge: &Value, amount: i64) -> Value {
        self.object("dispute", "dp", json!({
            "charge": charge["id"], "payment_intent": charge["payment_intent"], "status": "needs_response",
            "amount": amount, "currency": charge["currency"], "reason": "fraudulent", "metadata": charge["metadata"],
        }))
    }

    /// What a dispute did to the balance.
    pub fn movement(&self, dispute: &Value, amount: i64, fee: i64) -> Value {
        self.object("balance_transaction", "txn", json!({
            "source": dispute["id"], "amount": amount, "fee": fee, "net": amount - fee, "currency": dispute["currency"],
            "type": "adjustment", "reporting_category": if amount < 0 { "dispute" } else { "dispute_reversal" },
        }))
    }

    /// A paid one. `links` give its mode and what it made.
    pub fn checkout(&self, links: Value) -> Value {
        let Scene { user_id, user_key, terms, .. } = self.scene;
        let (amount, currency) = (self.scene.total(), self.scene.currency());
        let fields = json!({
            "id": terms.checkout_id.clone().unwrap_or_else(|| new_id("cs_test")),
            "customer": self.scene.customer_id, "customer_details": {"email": self.email()}, "status": "complete",
            "payment_status": "paid", "amount_subtotal": amount, "amount_total": amount, "currency": currency,
            "client_reference_id": (user_key == "reference").then_some(user_id), "metadata": self.user_metadata(),
            "subscription": null, "invoice": null, "payment_intent": null,
        });
        self.object("checkout.session", "cs_test", merged(fields, links))
    }
}

fn merged(mut object: Value, more: Value) -> Value {
    more.as_object().into_iter().flatten().for_each(|(name, value)| object[name] = value.clone());
    object
}
