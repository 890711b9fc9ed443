//! What every model needs: a seeded clock, ids, and the facts about one customer's objects.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::{SubsecRound, TimeDelta};
use serde_json::{Value, json};

use super::{Event, History};
use crate::billing::Timestamp;

pub const MONTH: i64 = 30 * 86_400;
pub const PLANS: [(&str, i64); 3] = [("starter", 900), ("pro", 2900), ("team", 9900)];
const NAMES: [&str; 6] = ["Aster", "Birch", "Cedar", "Dahlia", "Elm", "Fern"];
const TRADES: [&str; 5] = ["Bakery", "Studio", "Labs", "Cycles", "Press"];

/// As in `Generator`.
#[derive(Clone, Copy)]
pub struct Settings {
    pub start: Timestamp,
    pub gap_max: Duration,
    pub tie_share: f64,
    pub full_size: bool,
    pub counts_failed_refunds: bool,
    /// The id under which ingest stores a provider's event.
    pub id_of: fn(&str, &Event) -> String,
}

pub struct Story {
    pub provider: &'static str,
    pub settings: Settings,
    pub seed: u64,
    pub rng: fastrand::Rng,
    pub now: Timestamp,
    /// By id. A key is a column of the object's view, unless it begins with `_`. Times are Unix.
    pub facts: BTreeMap<String, Value>,
    pub history: History,
    /// The application's user. Each has two customers.
    pub user_id: String,
    /// Some object has named the user.
    pub is_claimed: bool,
}

impl Story {
    pub fn new(provider: &'static str, settings: Settings, salt: u64, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed * 2 + salt);
        let now = settings.start.trunc_subsecs(0);
        Self {
            provider,
            settings,
            seed,
            rng: rng.fork(),
            now,
            facts: BTreeMap::new(),
            history: History::default(),
            user_id: format!("{provider}_user_{}", seed / 2),
            is_claimed: false,
        }
    }

    pub fn chance(&mut self, share: f64) -> bool {
        self.rng.f64() < share
    }

    pub fn token(&mut self, length: usize) -> String {
        (0..length).map(|_| self.rng.alphanumeric()).collect()
    }

    /// Time may pass before the next change.
    pub fn tick(&mut self) {
        if !self.chance(self.settings.tie_share) {
            self.pause();
        }
    }

    pub fn pause(&mut self) {
        self.now +=
            TimeDelta::seconds(self.rng.i64(1..=self.settings.gap_max.as_secs().max(1) as i64));
    }

    pub fn create(&mut self, id: String, kind: &str, mut facts: Value) -> String {
        self.tick();
        merge(&mut facts, json!({"_id": id, "_kind": kind, "_created": self.now.timestamp()}));
        self.facts.insert(id.clone(), facts);
        id
    }

    pub fn set(&mut self, id: &str, changes: Value) {
        merge(self.facts.get_mut(id).expect("the object was created"), changes);
        if self.facts[id]["_kind"] == "subscription" {
            self.follow_subscription(id);
        }
    }

    pub fn number(&self, id: &str, fact: &str) -> i64 {
        self.facts[id][fact].as_i64().unwrap_or_default()
    }

    /// An object's metadata. With this chance it names the user, unless an earlier object has.
    pub fn metadata(&mut self, share: f64) -> Value {
        let names_user = !self.is_claimed && self.chance(share);
        self.is_claimed |= names_user;
        if names_user { json!({"user_id": self.user_id}) } else { json!({}) }
    }

    pub fn customer_facts(&mut self) -> Value {
        let (name, trade) =
            (NAMES[self.rng.usize(..NAMES.len())], TRADES[self.rng.usize(..TRADES.len())]);
        let email = format!("{name}.{}@example.com", self.token(8)).to_lowercase();
        json!({"name": format!("{name} {trade}"), "email": email, "deleted": false})
    }

    /// A plan as a subscription's `items`, and what it costs a month.
    pub fn plan(&mut self, price_prefix: &str, product_prefix: &str) -> Value {
        let ((name, price), quantity) = (PLANS[self.rng.usize(..PLANS.len())], self.rng.i64(1..=3));
        let item = json!({
            "price_id": format!("{price_prefix}{name}"), "product_id": format!("{product_prefix}{name}"),
            "quantity": quantity,
        });
        json!({"items": [item], "_unit_amount": price, "_monthly": price * quantity})
    }

    pub fn book(&mut self, payment: &str, kind: &str, amount: i64) {
        *self.history.truth.ledger.entry((payment.into(), kind.into())).or_default() += amount;
    }

    /// Makes an object's facts, as they now stand, part of the truth.
    pub fn expect(&mut self, kind: &str, id: &str, mut facts: Value) {
        facts
            .as_object_mut()
            .into_iter()
            .for_each(|facts| facts.retain(|key, _| !key.starts_with('_')));
        self.history.truth.rows.insert((kind.into(), id.into()), facts);
    }
}

/// Sets each key of `changes`.
pub fn merge(target: &mut Value, changes: Value) {
    if let (Value::Object(target), Value::Object(changes)) = (target, changes) {
        target.extend(changes);
    }
}
