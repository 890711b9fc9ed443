//! The objects that a fake API answers from.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};

use axum::http::StatusCode;
use serde_json::Value;

use super::Resource;
use super::request::{Period, Refusal, Reply};
use crate::billing::Timestamp;

/// What lists filter on. These are kept beside an object's text, so that a list need not parse it.
const MARKS: [&str; 6] = ["status", "deleted", "active", "subscription", "customer", "charge"];

pub struct Shelves {
    /// The id of the key's own account, which is "" everywhere else.
    pub own_account: &'static str,
    /// By account and collection.
    all: HashMap<(String, String), Shelf>,
    empty: Shelf,
}

#[derive(Default)]
pub struct Shelf {
    items: BTreeMap<(Timestamp, String), Item>,
    created: HashMap<String, Timestamp>,
    /// In `line_items`, the lines of each order.
    pub orders: HashMap<String, Shelf>,
}

struct Item {
    marks: Value,
    json: String,
}

impl Item {
    fn value(&self) -> Value {
        serde_json::from_str(&self.json).expect("it was a value")
    }
}

impl Shelves {
    pub fn new(own_account: &'static str) -> Self {
        Self { own_account, all: HashMap::new(), empty: Shelf::default() }
    }

    /// Adds an object, or replaces it. One of `line_items` has the id of its `order`, and a balance
    /// transaction that of its `_payout`, which the API does not show.
    pub fn put(&mut self, account: &str, Resource { collection, created, value }: &Resource) {
        let id = ["id", "event_id", "dispute_id"].iter().find_map(|key| value[key].as_str());
        let (id, mut value) = (id.unwrap_or_default().to_owned(), value.clone());
        let payout = value.as_object_mut().and_then(|fields| fields.remove("_payout"));
        let marks = MARKS.map(|key| (key, value[key].clone()));
        let marks = marks.into_iter().chain([("payout", payout.unwrap_or_default())]).collect();
        let shelf = self.all.entry((account.into(), (*collection).into())).or_default();
        let shelf = match value["order"].as_str() {
            Some(order) => shelf.orders.entry(order.into()).or_default(),
            None => shelf,
        };
        let created = *shelf.created.entry(id.clone()).or_insert(*created);
        shelf.items.insert((created, id), Item { marks, json: value.to_string() });
    }

    pub fn has_account(&self, account: &str) -> bool {
        account.is_empty() || self.all.keys().any(|(known, _)| known == account)
    }

    pub fn of(&self, account: &str, collection: &str) -> &Shelf {
        self.all.get(&(account.into(), collection.into())).unwrap_or(&self.empty)
    }

    pub fn one(&self, collection: &str, id: &str) -> Option<Value> {
        self.of("", collection).one(id)
    }

    pub fn found(&self, collection: &str, id: &str) -> Reply {
        Ok(self.one(collection, &id.replace("%3A", ":")).ok_or(StatusCode::NOT_FOUND)?)
    }

    /// Newest first, and how many there are in all.
    pub fn page(
        &self,
        collection: &str,
        made: Period,
        skip: usize,
        size: usize,
    ) -> (Vec<Value>, usize) {
        let items = self.of("", collection).items.iter().rev();
        let items = Vec::from_iter(items.filter(|((created, _), _)| made.contains(created)));
        (items.iter().skip(skip).take(size).map(|(_, item)| item.value()).collect(), items.len())
    }
}

impl Shelf {
    pub fn one(&self, id: &str) -> Option<Value> {
        Some(self.items[&(*self.created.get(id)?, id.into())].value())
    }

    /// Newest first, and whether more follow. `is_shown` gets an object's time, id and marks.
    pub fn page_after(
        &self,
        after: Option<&String>,
        size: usize,
        is_shown: impl Fn(Timestamp, &str, &Value) -> bool,
    ) -> Result<(Vec<Value>, bool), Refusal> {
        let unknown = Refusal(StatusCode::BAD_REQUEST, "resource_missing");
        let end = match after {
            Some(id) => Excluded((*self.created.get(id).ok_or(unknown)?, id.clone())),
            None => Unbounded,
        };
        let older = self.items.range((Unbounded, end)).rev();
        let mut shown = older.filter(|((created, id), item)| is_shown(*created, id, &item.marks));
        let page = shown.by_ref().take(size).map(|(_, item)| item.value()).collect();
        Ok((page, shown.next().is_some()))
    }
}
