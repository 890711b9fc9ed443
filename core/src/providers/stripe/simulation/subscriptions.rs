//! A simulated user's subscriptions, and their invoices.

use anyhow::{Context, Result, bail, ensure};
use chrono::{Days, Months};
use serde_json::{Value, json};

use super::objects::{cost, new_id};
use super::story::Story;
use crate::billing::Timestamp;
use crate::payload::fields::Fields;
use crate::providers::simulation::Scene;

const UPDATED: &str = "customer.subscription.updated";

fn begin_period(item: &mut Value, start: Timestamp) {
    let months = if item.at("price.recurring.interval") == "year" { 12 } else { 1 };
    item["current_period_start"] = start.timestamp().into();
    item["current_period_end"] = (start + Months::new(months)).timestamp().into();
}

impl Story<'_> {
    fn running_to(&self, product_id: &str) -> Option<Value> {
        self.last("subscription", |one| {
            one["status"] != "canceled" && one["items"]["data"][0]["price"]["product"] == product_id
        })
    }

    fn running(&self, product_id: &str) -> Result<Value> {
        let user_id = &self.scene.user_id;
        self.running_to(product_id).with_context(|| {
            format!(
                "user {user_id} has no simulated subscription to {product_id}; `subscribe` first"
            )
        })
    }

    pub fn subscribe(&mut self) -> Result<()> {
        let Scene { at, terms, product_id, .. } = self.scene;
        // A checkout makes another subscription, whatever the buyer has.
        if let Some(subscription) =
            self.running_to(product_id).filter(|_| terms.checkout_id.is_none())
        {
            return self.resume(subscription);
        }
        let mut subscription = self.make.subscription();
        begin_period(&mut subscription["items"]["data"][0], *at);
        let trial_end = terms.trial_days.map(|days| (*at + Days::new(days.into())).timestamp());
        if let Some(end) = trial_end {
            subscription["items"]["data"][0]["current_period_end"] = end.into();
            (subscription["status"], subscription["trial_end"]) = (json!("trialing"), end.into());
        }
        self.tell("customer.subscription.created", &subscription);
        let item = &subscription["items"]["data"][0];
        let line = self.make.line(item, if trial_end.is_some() { 0 } else { cost(item) });
        let mut invoice = self.raise_invoice(&subscription, "subscription_create", vec![line]);
        self.try_invoice(&mut invoice, true);
        if trial_end.is_none() {
            self.change(UPDATED, &mut subscription, json!({"status": "active"}));
        }
        let links = json!({"mode": "subscription", "subscription": subscription["id"], "invoice": invoice["id"], "amount_total": invoice["total"]});
        self.tell("checkout.session.completed", &self.make.checkout(links));
        Ok(())
    }

    fn resume(&mut self, mut subscription: Value) -> Result<()> {
        ensure!(
            subscription["cancel_at_period_end"] == true,
            "this user already subscribes to that product"
        );
        let fields = json!({"cancel_at_period_end": false, "cancel_at": null, "canceled_at": null});
        self.change(UPDATED, &mut subscription, fields);
        Ok(())
    }

    pub fn cancel(&mut self) -> Result<()> {
        let mut subscription = self.running(&self.scene.product_id)?;
        let now = self.scene.at.timestamp();
        if self.scene.terms.now {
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
        self.change(UPDATED, &mut subscription, fields);
        Ok(())
    }

    /// The one that `--from` names, or else the one to this product, or else the only one.
    fn subscription_to_change(&self) -> Result<Value> {
        let Scene { terms, product_id, objects, .. } = self.scene;
        let all = Vec::from_iter(
            objects
                .iter()
                .filter(|one| one["object"] == "subscription" && one["status"] != "canceled"),
        );
        match (&terms.from, self.running_to(product_id), &all[..]) {
            (Some(from), ..) => self.running(from),
            (None, Some(same), _) => Ok(same),
            (None, None, [only]) => Ok((*only).clone()),
            (None, None, []) => self.running(product_id),
            (None, None, _) => {
                bail!("this user has several subscriptions; say which to change with --from")
            }
        }
    }

    /// It takes effect at once. A change that costs more is billed at once, and one to another interval begins a period.
    pub fn change_plan(&mut self) -> Result<()> {
        let (mut subscription, Scene { terms, at, .. }) =
            (self.subscription_to_change()?, self.scene);
        let before = subscription["items"]["data"][0].clone();
        let mut item = before.clone();
        if before["price"]["product"] != self.scene.product_id
            || terms.amount.is_some()
            || terms.yearly
        {
            item["price"] = self.make.price();
            item["price"]["currency"] = subscription["currency"].clone();
        }
        terms.quantity.into_iter().for_each(|quantity| item["quantity"] = quantity.into());
        ensure!(item != before, "nothing would change; give another --product or --quantity");
        let is_billed = subscription["status"] != "trialing";
        let prorated = |item: &Value, sign: i64| {
            let mut line = self.make.line(item, sign * cost(item));
            line["period"]["start"] = at.timestamp().into();
            line["parent"]["subscription_item_details"]["proration"] = true.into();
            line
        };
        let lines = if is_billed && item.at("price.recurring") != before.at("price.recurring") {
            begin_period(&mut item, *at);
            vec![self.make.line(&item, cost(&item))]
        } else if is_billed && cost(&item) > cost(&before) {
            vec![prorated(&before, -1), prorated(&item, 1)]
        } else {
            Vec::new()
        };
        let mut fields = json!({"items": {"object": "list", "data": [item], "has_more": false}});
        if !lines.is_empty() {
            fields["latest_invoice"] = new_id("in").into();
        }
        self.change(UPDATED, &mut subscription, fields);
        if !lines.is_empty() {
            let mut invoice = self.raise_invoice(&subscription, "subscription_update", lines);
            self.try_invoice(&mut invoice, true);
        }
        Ok(())
    }

    /// Tries again the invoice that failed, or else begins the next period early and tries its invoice.
    pub fn collect(&mut self, succeeds: bool) -> Result<()> {
        let mut subscription = self.running(&self.scene.product_id)?;
        let unpaid = self.last("invoice", |one| {
            one["id"] == subscription["latest_invoice"] && one["status"] == "open"
        });
        let mut invoice = match unpaid {
            Some(invoice) => invoice,
            None => self.next_period(&mut subscription, succeeds)?,
        };
        self.try_invoice(&mut invoice, succeeds);
        let status = if succeeds { "active" } else { "past_due" };
        if subscription["status"] != status {
            self.change(UPDATED, &mut subscription, json!({"status": status}));
        }
        Ok(())
    }

    /// Returns the period's invoice.
    fn next_period(&mut self, subscription: &mut Value, is_paid: bool) -> Result<Value> {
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
        begin_period(item, start);
        let line = self.make.line(item, cost(item));
        let fields = json!({"items": items, "latest_invoice": new_id("in")});
        self.change(UPDATED, subscription, fields);
        Ok(self.raise_invoice(subscription, "subscription_cycle", vec![line]))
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
            for line in lines["data"].as_array_mut().into_iter().flatten() {
                line["period"] = json!({"start": invoice["created"], "end": now});
            }
            self.change("invoice.updated", &mut invoice.clone(), json!({"lines": lines}));
        }
        scene.at
    }

    fn raise_invoice(&mut self, subscription: &Value, reason: &str, lines: Vec<Value>) -> Value {
        let mut invoice = self.make.invoice(subscription, reason, lines);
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
        let intent = (invoice["amount_due"] != 0)
            .then(|| self.pay(&invoice["amount_due"], &invoice["currency"], succeeds));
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
        if let Some(intent) = intent {
            self.tell("invoice_payment.paid", &self.make.invoice_payment(invoice, &intent));
        }
    }
}
