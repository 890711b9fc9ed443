//! What a description of an object takes from other rows: some columns of its view, and its user.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};
use sqlx::types::Json;

use crate::billing::Key;
use crate::db::rows::json_text;
use crate::db::{Answer, Merged, Result};

/// A result of `Object::describe`, with its object's key.
pub type Described<'a> = (Key, &'a mut Value);
type Found = Vec<(Key, Map<String, Value>)>;

/// It sees the objects, claims and ledger entries that `merged` already writes.
pub fn ask(merged: &mut Merged, described: &[Described]) {
    if !described.is_empty() {
        let keys = BTreeSet::from_iter(described.iter().map(|(key, _)| key));
        merged.select("tallyhook.joined_columns($1::json) AS joined").bind(json_text(&keys));
    }
}

pub fn fill(answer: &Answer, described: Vec<Described>) -> Result<()> {
    let found: Option<Json<Found>> = answer.get("joined")?;
    let found = BTreeMap::from_iter(found.into_iter().flat_map(|Json(found)| found));
    for (key, object) in described {
        if let Some((object, columns)) = object.as_object_mut().zip(found.get(&key)) {
            object.extend(columns.clone());
        }
    }
    Ok(())
}
