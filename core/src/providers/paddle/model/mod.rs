//! A Paddle account: what happens to one customer, and the events that Paddle raises for it.

mod api;
mod life;

use chrono::{DateTime, SecondsFormat, TimeDelta};
use serde_json::{Value, json};

use crate::billing::Purpose;
use crate::model::Model;
use crate::model::grants::{ONE_OFFS, Sale};
use crate::model::story::{MONTH, Story, merge};
use crate::model::{Event, History, Resource};

pub const MODEL: Model = Model {
    play,
    lives: Some(life::TELLER),
    api: Some(api::ANSWERS),
    salt: 1,
    options: &[],
    keys: None,
    lists_events: true,
    signs_the_time: true,
};

const CHARGEBACK_FEE: i64 = 2000;

struct Account {
    story: Story,
    customer: String,
}

fn play(story: Story) -> History {
    let mut account = Account::new(story, 0.3);
    match account.story.chance(0.75) {
        true => account.subscribe(),
        false => account.buy_once(),
    }

    let mut story = account.story;
    for (id, facts) in story.facts.clone() {
        let (collection, kinds): (_, &[&str]) = match facts["_kind"].as_str() {
            Some("customer") => ("customers", &["customer"]),
            Some("subscription") => ("subscriptions", &["subscription"]),
            Some("transaction") => ("transactions", &["invoice", "payment"]),
            _ if facts["_action"] == "refund" => ("adjustments", &["refund"]),
            _ => ("adjustments", &["dispute"]),
        };
        if facts["_kind"] == "subscription" {
            story.expect_subscription(&id);
        }
        kinds.iter().for_each(|kind| story.expect(kind, &id, facts.clone()));
        let created =
            DateTime::from_timestamp(story.number(&id, "_created"), 0).unwrap_or_default();
        story.history.resources.push(Resource { collection, created, value: render(&facts) });
    }
    story.history
}

impl Account {
    /// With this chance its customer names the user.
    fn new(mut story: Story, share_named: f64) -> Self {
        let mut facts = story.customer_facts();
        merge(&mut facts, json!({"status": "active", "metadata": story.metadata(share_named)}));
        let mut account = Self { story, customer: String::new() };
        account.customer = account.open("ctm", "customer", facts);
        account
    }

    /// Paddle's ids sort by time.
    fn id(&mut self, prefix: &str) -> String {
        let (micros, count) = (self.story.now.timestamp_micros(), self.story.history.events.len());
        format!("{prefix}_{micros:013x}{count:03x}{}", self.story.token(10).to_lowercase())
    }

    fn open(&mut self, prefix: &str, entity: &str, facts: Value) -> String {
        let id = self.id(prefix);
        self.story.create(id.clone(), entity, facts);
        self.raise(&id, "created");
        id
    }

    fn change(&mut self, id: &str, changes: Value, action: &str) {
        self.story.tick();
        if self.story.chance(0.5) {
            self.story.now += TimeDelta::microseconds(self.story.rng.i64(1..5000));
        }
        self.story.set(id, changes);
        self.story.set(id, json!({"_updated": self.story.now}));
        self.raise(id, "updated");
        if action != "updated" {
            self.raise(id, action);
        }
    }

    fn raise(&mut self, id: &str, action: &str) {
        let (event_id, notification_id, at) = (self.id("evt"), self.id("ntf"), self.story.now);
        let facts = &self.story.facts[id];
        let r#type = format!("{}.{action}", facts["_kind"].as_str().unwrap_or_default());
        let body = json!({
            "event_id": event_id, "event_type": r#type, "notification_id": notification_id,
            "occurred_at": at.to_rfc3339_opts(SecondsFormat::Micros, true), "data": render(facts),
        });
        self.story.history.events.push(Event { id: event_id, r#type, at, body });
    }

    fn subscribe(&mut self) {
        let (trial, now) = (self.story.chance(0.3), self.story.now.timestamp());
        let mut facts = json!({
            "customer_id": self.customer, "status": if trial { "trialing" } else { "active" },
            "current_period_start": now, "current_period_end": now + MONTH,
            "trial_end": trial.then_some(now + MONTH), "cancel_at_period_end": false, "ended_at": null,
            "metadata": self.story.metadata(0.9),
        });
        merge(&mut facts, self.story.plan("pri_", "pro_"));
        let id = &self.open("sub", "subscription", facts);
        let mut paid =
            Vec::from_iter((!trial).then(|| self.bill(id, Purpose::First, false)).flatten());
        for _ in 0..self.story.rng.usize(1..=6) {
            match self.story.rng.u8(..100) {
                0..30 => {
                    let start = self.story.number(id, "current_period_end");
                    let period =
                        json!({"current_period_start": start, "current_period_end": start + MONTH});
                    self.change(id, period, "updated");
                    let fails_first = self.story.chance(0.4);
                    if let Some(transaction) = self.bill(id, Purpose::Renewal, fails_first) {
                        paid.push(transaction);
                        self.change(id, json!({"status": "active"}), "activated");
                    }
                }
                30..45 => {
                    let plan = self.story.plan("pri_", "pro_");
                    self.change(id, plan, "updated")
                }
                45..55 => {
                    let cancels = self.story.facts[id]["cancel_at_period_end"] == false;
                    self.change(id, json!({"cancel_at_period_end": cancels}), "updated")
                }
                55..62 => self.change(id, json!({"status": "paused"}), "paused"),
                62..92 => {
                    paid.pop().into_iter().for_each(|transaction| self.take_back(&transaction))
                }
                _ => {
                    let ended =
                        json!({"status": "canceled", "ended_at": self.story.now.timestamp()});
                    return self.change(id, ended, "canceled");
                }
            }
        }
    }

    /// Returns the transaction, if it was paid in the end.
    fn bill(&mut self, subscription: &str, purpose: Purpose, fails_first: bool) -> Option<String> {
        let [total, start, end] = ["_monthly", "current_period_start", "current_period_end"]
            .map(|fact| self.story.number(subscription, fact));
        let id = self.open_bill(subscription, purpose, total, [start, end]);
        if fails_first {
            self.decline(&id);
            self.change(subscription, json!({"status": "past_due"}), "past_due");
            if self.story.chance(0.4) {
                return None;
            }
        }
        self.collect(&id);
        Some(id)
    }

    fn open_bill(
        &mut self,
        subscription: &str,
        purpose: Purpose,
        total: i64,
        period: [i64; 2],
    ) -> String {
        let origin = match purpose {
            Purpose::First => "web",
            Purpose::Change => "subscription_update",
            _ => "subscription_recurring",
        };
        let facts = json!({
            "customer_id": self.customer, "status": "billed", "currency": "usd", "_total": total, "_subscription": subscription,
            "_payments": [], "_origin": origin, "_period": period, "_item": self.story.facts[subscription]["items"][0],
        });
        self.open("txn", "transaction", facts)
    }

    /// The transaction's attempts, with one more.
    fn attempts(&self, id: &str, mut attempt: Value) -> Value {
        attempt["created_at"] = json!(self.story.now);
        let earlier = self.story.facts[id]["_payments"].as_array().into_iter().flatten().cloned();
        earlier.chain([attempt]).collect()
    }

    fn decline(&mut self, id: &str) {
        let payments = self.attempts(id, json!({"status": "error", "error_code": "declined"}));
        self.change(id, json!({"status": "past_due", "_payments": payments}), "payment_failed");
    }

    fn collect(&mut self, id: &str) {
        let at = time(&json!(self.story.now.timestamp()));
        let payments =
            self.attempts(id, json!({"status": "captured", "error_code": null, "captured_at": at}));
        self.change(id, json!({"status": "paid", "_payments": payments}), "paid");
        self.story.book(id, "payment", self.story.number(id, "_total"));
        self.change(id, json!({"status": "completed"}), "completed");
    }

    /// A transaction with up to three lines. One may be refunded, or all charged back.
    fn buy_once(&mut self) {
        let mut lines = Vec::new();
        for (name, price) in &ONE_OFFS[self.story.rng.usize(..ONE_OFFS.len())..] {
            let quantity = self.story.rng.i64(1..=2);
            lines.push((self.id("txnitm"), format!("pro_{name}"), quantity, price * quantity));
        }
        let total: i64 = lines.iter().map(|(.., amount)| amount).sum();
        let (order, mut metadata) = (self.story.order_number(), self.story.metadata(0.9));
        metadata["order_id"] = json!(order);
        let facts = json!({
            "customer_id": self.customer, "status": "ready", "currency": "usd", "_total": total, "_lines": lines,
            "_payments": [], "metadata": metadata,
        });
        let id = &self.open("txn", "transaction", facts);
        let paid_at = Some(self.story.now.timestamp());
        self.collect(id);
        let (line_id, .., line_amount) = &lines[self.story.rng.usize(..lines.len())];
        if self.story.chance(0.7) {
            self.adjust(id, *line_amount, Some(line_id));
        }
        let ledger = &self.story.history.truth.ledger;
        let [refunded, disputed] =
            ["refund", "dispute"].map(|kind| -ledger.get(&(id.clone(), kind.into())).unwrap_or(&0));
        self.story.expect_order(&order, id, disputed > 0);
        for (number, (own_id, product_id, quantity, amount)) in (1..).zip(&lines) {
            let (status, returned) = match own_id == line_id {
                _ if disputed > 0 => ("disputed", *amount),
                true if refunded == *amount => ("refunded", refunded),
                true => ("paid", refunded),
                false => ("paid", 0),
            };
            let (id, quantity, amount) = (format!("{id}:{number}"), *quantity, *amount);
            self.story.expect_sale(Sale {
                id,
                product_id,
                quantity,
                amount,
                returned,
                status,
                paid_at,
            });
        }
    }

    fn take_back(&mut self, transaction: &str) {
        self.adjust(transaction, self.story.number(transaction, "_total"), None);
    }

    /// A refund of up to `refundable`, or a chargeback of everything.
    fn adjust(&mut self, transaction: &str, refundable: i64, line: Option<&str>) {
        if self.story.chance(0.6) {
            let amount = refundable / self.story.rng.i64(1..=3);
            let verdict = |story: &mut Story| {
                ["approved", "approved", "rejected", "pending_approval"][story.rng.usize(..4)]
            };
            return self.refund(transaction, amount, line, verdict);
        }
        let id = self.charge_back(transaction);
        if self.story.chance(0.5) {
            self.reverse(transaction, &id);
        }
    }

    /// It is of the whole transaction, unless `facts` say otherwise.
    fn open_adjustment(&mut self, transaction: &str, action: &str, facts: Value) -> String {
        let mut adjustment = json!({
            "payment_id": transaction, "_customer": self.customer, "_action": action, "status": "approved",
            "amount": self.story.number(transaction, "_total"), "currency": "usd",
        });
        merge(&mut adjustment, facts);
        self.open("adj", "adjustment", adjustment)
    }

    fn refund(
        &mut self,
        transaction: &str,
        amount: i64,
        line: Option<&str>,
        verdict: fn(&mut Story) -> &'static str,
    ) {
        let id = self.open_adjustment(
            transaction,
            "refund",
            json!({"status": "pending_approval", "amount": amount, "_line": line}),
        );
        let verdict = verdict(&mut self.story);
        self.change(&id, json!({"status": verdict}), "updated");
        self.story.book(transaction, "refund", if verdict == "approved" { -amount } else { 0 });
    }

    fn charge_back(&mut self, transaction: &str) -> String {
        self.story.book(transaction, "dispute", -self.story.number(transaction, "_total"));
        self.story.book(transaction, "dispute_fee", -CHARGEBACK_FEE);
        self.open_adjustment(transaction, "chargeback", json!({}))
    }

    fn reverse(&mut self, transaction: &str, chargeback: &str) {
        self.open_adjustment(transaction, "chargeback_reverse", json!({}));
        self.change(chargeback, json!({"status": "reversed"}), "updated");
        self.story.book(transaction, "dispute", self.story.number(transaction, "_total"));
    }
}

fn time(unix: &Value) -> Value {
    json!(unix.as_i64().and_then(|seconds| DateTime::from_timestamp(seconds, 0)))
}

fn render(facts: &Value) -> Value {
    let mut entity = json!({
        "id": facts["_id"], "status": facts["status"], "created_at": time(&facts["_created"]), "custom_data": facts["metadata"],
    });
    entity["updated_at"] = facts.get("_updated").unwrap_or(&entity["created_at"]).clone();
    let (plan, total) = (&facts["items"][0], facts["_total"].to_string());
    let particulars = match facts["_kind"].as_str() {
        Some("customer") => json!({"email": facts["email"], "name": facts["name"], "locale": "en"}),
        Some("subscription") => json!({
            "customer_id": facts["customer_id"], "currency_code": "USD", "canceled_at": time(&facts["ended_at"]),
            "billing_cycle": {"interval": "month", "frequency": 1},
            "current_billing_period": {
                "starts_at": time(&facts["current_period_start"]), "ends_at": time(&facts["current_period_end"]),
            },
            "scheduled_change": (facts["cancel_at_period_end"] == true).then(|| json!({"action": "cancel", "effective_at": time(&facts["current_period_end"])})),
            "items": [{
                "quantity": plan["quantity"], "trial_dates": {"ends_at": time(&facts["trial_end"])},
                "price": {"id": plan["price_id"], "product_id": plan["product_id"]},
            }],
        }),
        Some("transaction") => {
            let lines = || facts["_lines"].as_array().into_iter().flatten();
            let price_id =
                |line: &Value| line[1].as_str().map(|product| product.replace("pro_", "pri_"));
            let items = lines().map(|line| {
                json!({"quantity": line[2], "price": {"id": price_id(line), "product_id": line[1], "billing_cycle": null}})
            });
            let recurring = facts.get("_item").map(|item| json!({
                "quantity": item["quantity"], "proration": (facts["_origin"] == "subscription_update").then(|| json!({"rate": "0.5"})),
                "price": {"id": item["price_id"], "product_id": item["product_id"], "billing_cycle": {"interval": "month", "frequency": 1}},
            }));
            let billed = lines().map(|line| json!({"id": line[0], "price_id": price_id(line), "totals": {"total": line[3].to_string()}}));
            json!({
                "customer_id": facts["customer_id"], "subscription_id": facts["_subscription"], "currency_code": "USD",
                "origin": facts["_origin"], "billing_period": {"starts_at": time(&facts["_period"][0]), "ends_at": time(&facts["_period"][1])},
                "items": Value::from_iter(items.chain(recurring)), "payments": facts["_payments"],
                "details": {"totals": {"total": total, "credit": "0", "grand_total": total}, "line_items": Value::from_iter(billed)},
            })
        }
        _ => json!({
            "action": facts["_action"], "transaction_id": facts["payment_id"], "currency_code": "USD",
            "customer_id": facts["_customer"],
            "totals": {"total": facts["amount"].to_string()},
            "items": [{"item_id": facts["_line"], "amount": facts["amount"].to_string()}],
            "payout_totals": {
                "currency_code": "USD",
                "chargeback_fee": (facts["_action"] == "chargeback").then(|| json!({"amount": CHARGEBACK_FEE.to_string()})),
            },
        }),
    };
    merge(&mut entity, particulars);
    entity
}
