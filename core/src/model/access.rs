//! What each sample user should be allowed to do.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::billing::Timestamp;

#[derive(Clone, Default)]
pub struct AccessTruth {
    /// Some columns of `grants`, by id. A purchase also has some of `purchases`. `_unless` lists the
    /// values of `reason` with which a row may differ, and so may one that lasts beyond `_or_until_after`.
    pub grants: BTreeMap<String, Value>,
    /// The orders that look like purchases, and are not.
    pub no_purchases: Vec<String>,
    /// For each user who has a life, the plan that they are to have at some times.
    pub plans: BTreeMap<String, Vec<(Timestamp, Option<&'static str>)>>,
}

impl AccessTruth {
    /// The same, where each pass begins once its user's earlier ones are over.
    pub fn added_up(&self) -> BTreeMap<String, Value> {
        let (mut grants, mut ends) = (self.grants.clone(), BTreeMap::<String, i64>::new());
        let mut passes = Vec::from_iter(
            grants.values_mut().filter(|grant| grant["plan"] == "pass" && grant["until"].is_i64()),
        );
        passes.sort_by_key(|pass| pass["paid_at"].as_i64());
        let starts = Vec::from_iter(
            passes.iter().map(|pass| [pass["user_id"].clone(), pass["paid_at"].clone()]),
        );
        for pass in passes.into_iter().filter(|pass| pass["user_id"].is_string()) {
            let [start, until] =
                ["paid_at", "until"].map(|time| pass[time].as_i64().unwrap_or_default());
            let end = ends.entry(pass["user_id"].to_string()).or_default();
            *end = start.max(*end) + until - start;
            pass["until"] = (*end).into();
            // Of two in one second, either may be first.
            if starts.iter().filter(|[user, at]| *user == pass["user_id"] && *at == start).count()
                > 1
            {
                pass["_unless"] = ["bought"].into();
            }
        }
        grants
    }

    pub fn extend(&mut self, other: Self) {
        self.grants.extend(other.grants);
        self.plans.extend(other.plans);
        self.no_purchases.extend(other.no_purchases);
    }
}
