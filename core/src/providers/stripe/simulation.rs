//! The events that Stripe sends at each step of a user's story.

use anyhow::{Context, Result, bail, ensure};
use chrono::Months;
use serde_json::{Value, json};

use super::api::VERSION;
use super::simulated_objects::{Maker, new_id};
use crate::billing::Timestamp;
use crate::payload::fields::Fields;
use crate::payload::hash_id;
use crate::providers::simulation::{Scene, Simulator, Step};

pub struct StripeSimulator;

impl Simulator for StripeSimulator {
    fn customer_id(&self, user_id: &str, times_erased: usize) -> String {
        hash_id(format!("{times_erased} {user_id}").as_bytes()).replace("sha256:", "cus_sim")[..23]
            .into()
    }

    fn play(&self, scene: &Scene) -> Result<Vec<Value>> {
        let make = Maker { scene, customer_id: scene.customer_id.clone() };
        let mut story = Story { scene, make, events: Vec::new() };
        if story.last("customer", |_| true).is_none() {
            story.tell("customer.created", &story.make.customer());
        }
        let running = story.last("subscription", |one| {
            one["status"] != "canceled"
                && one["items"]["data"][0]["price"]["id"] == story.make.price_id()
        });
        let Scene { user_id, product_id, .. } = scene;
        match (scene.step, running) {
            (Step::Buy, _) => story.buy(),
            (Step::Refund, _) => story.refund()?,
            (Step::Subscribe, None) => story.subscribe(),
            (Step::Subscribe, Some(subscription)) => story.resume(subscription)?,
            (_, None) => bail!(
                "user {user_id} has no simulated subscription to {product_id}; `subscribe` first"
            ),
            (Step::Cancel, Some(subscription)) => story.cancel(subscription)?,
            (step, Some(subscription)) => story.collect(subscription, step == Step::Renew)?,
        }
        Ok(story.events)
    }
}

struct Story<'a> {
    scene: &'a Scene,
    make: Maker<'a>,
    events: Vec<Value>,
}

impl Story<'_> {
    fn last(&self, object: &str, fits: impl Fn(&Value) -> bool) -> Option<Value> {
        self.scene.objects.iter().rfind(|one| one["object"] == object && fits(one)).cloned()
    }

    fn tell(&mut self, event_type: &str, object: &Value) {
        self.events.push(json!({
            "id": new_id("evt"), "object": "event", "type": event_type, "api_version": VERSION,
            "created": self.scene.at.timestamp(), "livemode": false, "pending_webhooks": 1,
            "request": {"id": null, "idempotency_key": null}, "data": {"object": object},
        }));
    }

    /// Only an event of the type `….updated` or `….refunded` says what the fields were before.
    fn change(&mut self, event_type: &str, object: &mut Value, fields: Value) {
        let mut previous = json!({});
        for (name, value) in fields.as_object().into_iter().flatten() {
            previous[name] = std::mem::replace(&mut object[name], value.clone());
        }
        self.tell(event_type, object);
        if event_type.ends_with(".updated") || event_type.ends_with(".refunded") {
            self.events.last_mut().unwrap()["data"]["previous_attributes"] = previous;
        }
    }

    fn subscribe(&mut self) {
        let mut subscription =
            self.make.subscription(self.scene.at, self.scene.at + Months::new(1));
        self.tell("customer.subscription.created", &subscription);
        let mut invoice = self.raise_invoice(&subscription, "subscription_create");
        self.try_invoice(&mut invoice, true);
        self.change(
            "customer.subscription.updated",
            &mut subscription,
            json!({"status": "active"}),
        );
        let links = json!({"mode": "subscription", "subscription": subscription["id"], "invoice": invoice["id"]});
        self.tell("checkout.session.completed", &self.make.checkout(links));
    }

    fn resume(&mut self, mut subscription: Value) -> Result<()> {
        ensure!(
            subscription["cancel_at_period_end"] == true,
            "this user already subscribes to that product"
        );
        let fields = json!({"cancel_at_period_end": false, "cancel_at": null, "canceled_at": null});
        self.change("customer.subscription.updated", &mut subscription, fields);
        Ok(())
    }

    fn cancel(&mut self, mut subscription: Value) -> Result<()> {
        let now = self.scene.at.timestamp();
        if self.scene.ends_now {
            let fields = json!({"status": "canceled", "canceled_at": now, "ended_at": now, "cancel_at_period_end": false, "cancel_at": null});
            self.change("customer.subscription.deleted", &mut subscription, fields);
            return Ok(());
        }
        ensure!(
            subscription["cancel_at_period_end"] != true,
            "it is already cancelled; add --now to end it at once"
        );
        let end = &subscription["items"]["data"][0]["current_period_end"];
        let fields = json!({"cancel_at_period_end": true, "cancel_at": end, "canceled_at": now});
        self.change("customer.subscription.updated", &mut subscription, fields);
        Ok(())
    }

    /// Tries again the invoice that failed, or else begins the next period early and tries its invoice.
    fn collect(&mut self, mut subscription: Value, succeeds: bool) -> Result<()> {
        let unpaid = self.last("invoice", |one| {
            one["id"] == subscription["latest_invoice"] && one["status"] == "open"
        });
        let mut invoice = match unpaid {
            Some(invoice) => invoice,
            None => self.begin_period(&mut subscription, succeeds)?,
        };
        self.try_invoice(&mut invoice, succeeds);
        let status = if succeeds { "active" } else { "past_due" };
        if subscription["status"] != status {
            self.change(
                "customer.subscription.updated",
                &mut subscription,
                json!({"status": status}),
            );
        }
        Ok(())
    }

    /// Returns the period's invoice.
    fn begin_period(&mut self, subscription: &mut Value, is_paid: bool) -> Result<Value> {
        ensure!(
            subscription["cancel_at_period_end"] != true,
            "it is cancelled, so it has no next period; `subscribe` takes that back, and `cancel --now` ends it"
        );
        let mut items = subscription["items"].clone();
        let item = &mut items["data"][0];
        let start = match is_paid {
            true => item.time("current_period_end").context("the subscription has no period")?,
            false => self.use_up_paid_time(subscription),
        };
        item["current_period_start"] = start.timestamp().into();
        item["current_period_end"] = (start + Months::new(1)).timestamp().into();
        let fields = json!({"items": items, "latest_invoice": new_id("in")});
        self.change("customer.subscription.updated", subscription, fields);
        Ok(self.raise_invoice(subscription, "subscription_cycle"))
    }

    /// Grace begins only once nothing is paid for, and the clock does not move. Returns the present.
    fn use_up_paid_time(&mut self, subscription: &Value) -> Timestamp {
        let (scene, now) = (self.scene, self.scene.at.timestamp());
        let is_running = |one: &&Value| {
            *one.at("parent.subscription_details.subscription") == subscription["id"]
                && one["lines"]["data"][0]["period"]["end"].as_i64() > Some(now)
        };
        for invoice in scene.objects.iter().filter(is_running) {
            let mut lines = invoice["lines"].clone();
            lines["data"][0]["period"] = json!({"start": invoice["created"], "end": now});
            self.change("invoice.updated", &mut invoice.clone(), json!({"lines": lines}));
        }
        scene.at
    }

    fn raise_invoice(&mut self, subscription: &Value, reason: &str) -> Value {
        let mut invoice = self.make.invoice(subscription, reason);
        self.tell("invoice.created", &invoice);
        let transitions = json!({"finalized_at": self.scene.at.timestamp(), "paid_at": null});
        self.change(
            "invoice.finalized",
            &mut invoice,
            json!({"status": "open", "status_transitions": transitions}),
        );
        invoice
    }

    fn try_invoice(&mut self, invoice: &mut Value, succeeds: bool) {
        let intent = self.pay(&invoice["amount_due"], &invoice["currency"], succeeds);
        let (now, attempts) =
            (self.scene.at.timestamp(), invoice["attempt_count"].as_i64().unwrap_or(0) + 1);
        if !succeeds {
            let fields = json!({"attempted": true, "attempt_count": attempts, "next_payment_attempt": now + 3 * 86_400});
            return self.change("invoice.payment_failed", invoice, fields);
        }
        let fields = json!({
            "status": "paid", "attempted": true, "attempt_count": attempts, "next_payment_attempt": null,
            "amount_paid": invoice["amount_due"], "amount_remaining": 0,
            "status_transitions": {"finalized_at": invoice["created"], "paid_at": now},
        });
        self.change("invoice.paid", invoice, fields);
        self.tell("invoice.payment_succeeded", invoice);
        self.tell("invoice_payment.paid", &self.make.invoice_payment(invoice, &intent));
    }

    /// Returns the payment intent.
    fn pay(&mut self, amount: &Value, currency: &Value, succeeds: bool) -> Value {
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

    fn buy(&mut self) {
        let intent = self.pay(&json!(self.scene.amount), &json!(self.scene.currency), true);
        let mut checkout =
            self.make.checkout(json!({"mode": "payment", "payment_intent": intent["id"]}));
        // Without an API key, this is how tallyhook learns what was sold.
        checkout["metadata"]["product_id"] = json!(self.scene.product_id);
        self.tell("checkout.session.completed", &checkout);
    }

    fn refund(&mut self) -> Result<()> {
        let Scene { user_id, product_id, .. } = self.scene;
        let is_refundable = |one: &Value| {
            one["status"] == "succeeded"
                && one["refunded"] == false
                && one["metadata"]["product_id"] == *product_id
        };
        let mut charge = (self.last("charge", is_refundable)).with_context(|| {
            format!("user {user_id} has no simulated payment for {product_id} left to refund")
        })?;
        self.tell("refund.created", &self.make.refund(&charge));
        let fields = json!({"refunded": true, "amount_refunded": charge["amount"]});
        self.change("charge.refunded", &mut charge, fields);
        Ok(())
    }
}
