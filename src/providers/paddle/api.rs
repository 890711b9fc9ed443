//! Paddle's read API.

use std::time::Duration;

use serde_json::Value;

use super::{Paddle, objects};
use crate::billing::{Snapshot, Timestamp};
use crate::payload::Unreadable;
use crate::payload::fields::Fields;
use crate::providers::api::escaped;
use crate::providers::{Account, Api, Listing, Pointer};

/// Each entity, the prefix of its ids, and the query that lists all of it.
const RESOURCES: &[(&str, &str, &str)] = &[
    ("subscription", "sub_", "per_page=200"),
    ("customer", "ctm_", "per_page=200&status=active,archived"),
    ("product", "pro_", "per_page=200&status=active,archived"),
    ("price", "pri_", "per_page=200&status=active,archived"),
    ("adjustment", "adj_", "per_page=50"),
    ("transaction", "txn_", "per_page=30"),
];

fn entity_of(id: &str) -> Option<&'static str> {
    RESOURCES.iter().find(|(_, prefix, _)| id.starts_with(prefix)).map(|(entity, ..)| *entity)
}

impl Api for Paddle {
    fn livemode(&self, key: &str) -> Option<bool> {
        key.split('_').find_map(|part| matches!(part, "live" | "sdbx").then_some(part == "live"))
    }

    fn default_url(&self, livemode: bool) -> &'static str {
        if livemode { "https://api.paddle.com" } else { "https://sandbox-api.paddle.com" }
    }

    /// Half of the 240 a minute that Paddle allows an IP address.
    fn requests_per_second(&self) -> f64 {
        2.0
    }

    fn headers(&self, _: &Account) -> Vec<(&'static str, String)> {
        vec![("paddle-version", "1".into())]
    }

    fn cursor_parameter(&self) -> &'static str {
        "after"
    }

    fn has_more_path(&self) -> &'static str {
        "meta.pagination.has_more"
    }

    fn event_retention(&self) -> Duration {
        Duration::from_hours(90 * 24)
    }

    fn events(&self, from: Timestamp, to: Timestamp) -> Listing {
        let [from, to] = [from, to].map(|time| time.format("%FT%T%.6fZ"));
        format!("/events?per_page=200&order_by=id[DESC]&from={from}&to={to}")
    }

    fn subscriptions(&self) -> Listing {
        self.everything().swap_remove(0)
    }

    fn everything(&self) -> Vec<Listing> {
        RESOURCES.iter().map(|(entity, _, query)| format!("/{entity}s?{query}")).collect()
    }

    fn locate(&self, pointer: &Pointer) -> Option<String> {
        Some(match (entity_of(&pointer.id)?, escaped(&pointer.id)?) {
            ("adjustment", id) => format!("/adjustments?id={id}"),
            (entity, id) => format!("/{entity}s/{id}"),
        })
    }

    fn unwrap(&self, reply: Value) -> Value {
        match &reply["data"] {
            Value::Array(matches) => matches.first().cloned().unwrap_or_default(),
            object => object.clone(),
        }
    }

    fn read_object(&self, object: Value, as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
        match object.id("id").as_deref().and_then(entity_of) {
            Some(entity) => objects::read(entity, &object, as_of),
            None => Ok(Vec::new()),
        }
    }
}
