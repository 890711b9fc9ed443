//! A Stripe account: what happens to one customer, and the events that Stripe raises for it.

mod api;
mod balance;
mod bulk;
mod life;
mod payments;
mod render;
mod subscriptions;

use std::collections::HashSet;
use std::ops::{Deref, DerefMut};

use chrono::DateTime;
use serde_json::{Map, Value, json};

use crate::model::Model;
use crate::model::story::Story;
use crate::model::{Event, History, Resource};

pub const MODEL: Model = Model {
    play,
    lives: Some(life::TELLER),
    api: Some(api::ANSWERS),
    salt: 0,
    options: &[],
    keys: None,
    lists_events: true,
    signs_the_time: true,
};

/// The API versions differ most in how they report refunds.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Version {
    /// A charge lists its refunds.
    Old,
    /// Only a charge's `amount_refunded` tells of a refund that goes well.
    Middle,
    /// Refunds have events, and an `invoice_payment` links an invoice to its charge.
    Basil,
}

struct Account {
    story: Story,
    version: Version,
    customer: String,
    /// The objects that some event has shown.
    shown: HashSet<String>,
}

impl Deref for Account {
    type Target = Story;

    fn deref(&self) -> &Story {
        &self.story
    }
}

impl DerefMut for Account {
    fn deref_mut(&mut self) -> &mut Story {
        &mut self.story
    }
}

fn play(story: Story) -> History {
    let mut account = Account::new(story, 0.3);
    let customer = account.customer.clone();
    match account.chance(0.75) {
        true => account.subscribe(),
        false => account.buy_once(),
    }
    if account.chance(0.15) {
        let facts = account.customer_facts();
        account.change(&customer, facts, "customer.updated");
    }
    let live = |facts: &Value| facts["_kind"] == "subscription" && facts["ended_at"].is_null();
    if !account.facts.values().any(live) && account.chance(0.1) {
        account.change(&customer, json!({"deleted": true}), "customer.deleted");
    }
    if account.chance(0.03) {
        account.remake_product();
    }
    account.finish()
}

impl Account {
    /// With this chance its customer names the user.
    fn new(mut story: Story, share_named: f64) -> Self {
        let version =
            [Version::Old, Version::Middle, Version::Basil, Version::Basil][story.rng.usize(..4)];
        let mut facts = story.customer_facts();
        facts["metadata"] = story.metadata(share_named);
        let mut account = Self { story, version, customer: String::new(), shown: HashSet::new() };
        account.customer = account.open("cus", "customer", facts, "customer.created");
        account
    }

    /// The seller chooses a product's id, and may use it again.
    fn remake_product(&mut self) {
        let id = self.open("plan", "product", json!({"name": "First"}), "product.created");
        self.change(&id, json!({"deleted": true}), "product.deleted");
        self.pause();
        self.create(id.clone(), "product", json!({"name": "Second", "deleted": false}));
        self.raise(&id, "product.created", None);
    }

    fn make(&mut self, prefix: &str, kind: &str, facts: Value) -> String {
        let id = format!("{prefix}_{}", self.token(24));
        self.create(id, kind, facts)
    }

    fn open(&mut self, prefix: &str, kind: &str, facts: Value, event_type: &str) -> String {
        let id = self.make(prefix, kind, facts);
        self.raise(&id, event_type, None);
        id
    }

    fn change(&mut self, id: &str, changes: Value, event_type: &str) {
        self.tick();
        let before = self.render(id, self.version);
        self.set(id, changes);
        let says_what_changed = [".updated", ".refunded", ".captured", "dispute.closed"];
        let says = says_what_changed.iter().any(|ending| event_type.ends_with(ending));
        self.raise(id, event_type, says.then_some(before));
    }

    fn raise(&mut self, id: &str, event_type: &str, before: Option<Value>) {
        let mut object = self.render(id, self.version);
        let previous = before.and_then(|before| difference(&before, &object));
        if previous.is_none() && event_type.ends_with(".updated") {
            return;
        }
        self.shown.insert(id.into());
        let listed = object["refunds"]["data"].as_array().into_iter().flatten();
        self.shown.extend(listed.filter_map(|refund| Some(refund["id"].as_str()?.to_owned())));
        if self.settings.full_size {
            bulk::fill(&mut object, &mut self.story);
        }
        let (event_id, at) = (format!("evt_{}", self.token(24)), self.now);
        let mut body = json!({
            "id": event_id, "object": "event", "type": event_type, "created": at.timestamp(),
            "api_version": (["2020-08-27", "2023-10-16", "2025-03-31.basil"][self.version as usize]),
            "livemode": false, "pending_webhooks": 1,
            "request": {"id": format!("req_{}", self.token(14)), "idempotency_key": null},
        });
        body["data"]["object"] = object;
        if let Some(previous) = previous {
            body["data"]["previous_attributes"] = previous;
        }
        self.history.events.push(Event { id: event_id, r#type: event_type.into(), at, body });
    }

    fn finish(mut self) -> History {
        for (id, facts) in self.facts.clone() {
            let kind = facts["_kind"].as_str().unwrap_or_default();
            // The API answers in the version that we pin, whatever the webhooks' is.
            let mut value = self.render(&id, Version::Basil);
            if facts["deleted"] == true {
                value = json!({"id": id, "object": value["object"], "deleted": true});
            } else if self.settings.full_size {
                bulk::fill(&mut value, &mut self.story);
            }
            let created =
                DateTime::from_timestamp(self.number(&id, "_created"), 0).unwrap_or_default();
            self.history.resources.push(Resource { collection: collection(kind), created, value });
            match kind {
                "subscription" => self.expect_subscription(&id),
                "checkout" if facts["_product"].is_string() => self.expect_purchase(&id),
                _ => {}
            }
            // A link shows in its payment's `invoice_id`.
            if self.shown.contains(&id) && kind != "invoice_payment" {
                self.expect(kind, &id, facts.clone());
            }
        }
        self.story.history
    }
}

fn collection(kind: &str) -> &'static str {
    match kind {
        "customer" => "customers",
        "product" => "products",
        "subscription" => "subscriptions",
        "invoice" => "invoices",
        "invoice_payment" => "invoice_payments",
        "payment" => "charges",
        "payment_intent" => "payment_intents",
        "refund" => "refunds",
        "dispute" => "disputes",
        _ => "checkout/sessions",
    }
}

/// `previous_attributes`: the changed keys of a hash, and the whole of anything else.
fn difference(before: &Value, after: &Value) -> Option<Value> {
    let (Value::Object(old), Value::Object(new)) = (before, after) else {
        return (before != after).then(|| before.clone());
    };
    let keys = old.keys().chain(new.keys().filter(|key| !old.contains_key(*key)));
    let changed: Map<String, Value> = keys
        .filter_map(|key| Some((key.clone(), difference(&before[key], &after[key])?)))
        .collect();
    (!changed.is_empty()).then_some(changed.into())
}
