//! New test-mode objects for a simulated user, with the fields that applications usually read.

use serde_json::{Value, json};

use crate::billing::Timestamp;
use crate::providers::simulation::Scene;

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}_sim{}", String::from_iter((0..16).map(|_| fastrand::alphanumeric())))
}

pub struct Maker<'a> {
    pub scene: &'a Scene,
    pub customer_id: String,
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
            json!({"id": self.customer_id, "email": self.email(), "name": name}),
        )
    }

    pub fn subscription(&self, start: Timestamp, end: Timestamp) -> Value {
        let Scene { product_id, amount, currency, .. } = self.scene;
        let id = new_id("sub");
        let price = self.object("price", "price", json!({
            "id": self.price_id(), "product": product_id, "active": true, "type": "recurring",
            "unit_amount": amount, "currency": currency, "recurring": {"interval": "month", "interval_count": 1},
        }));
        let item = json!({
            "id": new_id("si"), "object": "subscription_item", "subscription": id, "price": price, "quantity": 1,
            "current_period_start": start.timestamp(), "current_period_end": end.timestamp(),
        });
        self.object("subscription", "sub", json!({
            "id": id, "customer": self.customer_id, "status": "incomplete", "currency": currency,
            "collection_method": "charge_automatically", "start_date": start.timestamp(),
            "items": {"object": "list", "data": [item], "has_more": false}, "latest_invoice": new_id("in"),
            "cancel_at_period_end": false, "cancel_at": null, "canceled_at": null, "ended_at": null,
            "pause_collection": null, "trial_end": null, "metadata": self.user_metadata(),
        }))
    }

    /// A draft, for the subscription's present period.
    pub fn invoice(&self, subscription: &Value, reason: &str) -> Value {
        let item = &subscription["items"]["data"][0];
        let (price, amount) = (&item["price"], &item["price"]["unit_amount"]);
        let line = json!({
            "id": new_id("il"), "object": "line_item", "amount": amount, "currency": price["currency"], "quantity": 1,
            "period": {"start": item["current_period_start"], "end": item["current_period_end"]},
            "pricing": {"type": "price_details", "price_details": {"price": price["id"], "product": price["product"]}},
            "parent": {"type": "subscription_item_details", "subscription_item_details": {"subscription": subscription["id"]}},
        });
        let parent =
            json!({"subscription": subscription["id"], "metadata": subscription["metadata"]});
        self.object("invoice", "in", json!({
            "id": subscription["latest_invoice"], "customer": self.customer_id, "customer_email": self.email(),
            "status": "draft", "billing_reason": reason, "currency": price["currency"], "total": amount,
            "amount_due": amount, "amount_paid": 0, "amount_remaining": amount, "attempted": false, "attempt_count": 0,
            "next_payment_attempt": null, "status_transitions": {"finalized_at": null, "paid_at": null},
            "lines": {"object": "list", "data": [line], "has_more": false},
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
            "customer": self.customer_id, "status": "requires_payment_method", "amount": amount, "amount_received": 0,
            "currency": currency, "latest_charge": null, "last_payment_error": null,
            "metadata": {"product_id": self.scene.product_id},
        }))
    }

    pub fn charge(&self, intent: &Value, succeeds: bool) -> Value {
        self.object("charge", "ch", json!({
            "customer": self.customer_id, "payment_intent": intent["id"], "metadata": intent["metadata"],
            "status": if succeeds { "succeeded" } else { "failed" }, "paid": succeeds, "captured": succeeds,
            "failure_code": (!succeeds).then_some("card_declined"), "currency": intent["currency"],
            "amount": intent["amount"], "amount_captured": if succeeds { &intent["amount"] } else { &intent["amount_received"] },
            "amount_refunded": 0, "refunded": false, "disputed": false, "billing_details": {"email": self.email()},
            "payment_method_details": {"type": "card", "card": {"brand": "visa", "last4": "4242"}},
        }))
    }

    pub fn refund(&self, charge: &Value) -> Value {
        self.object("refund", "re", json!({
            "charge": charge["id"], "payment_intent": charge["payment_intent"], "status": "succeeded",
            "amount": charge["amount"], "currency": charge["currency"], "reason": "requested_by_customer",
        }))
    }

    /// A paid one. `links` give its mode and what it made.
    pub fn checkout(&self, links: Value) -> Value {
        let Scene { user_id, user_key, amount, currency, .. } = self.scene;
        let fields = json!({
            "customer": self.customer_id, "customer_details": {"email": self.email()}, "status": "complete",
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
