//! What each sample user should be allowed to do.

use std::collections::BTreeMap;

use serde_json::Value;

#[derive(Default)]
pub struct AccessTruth {
    /// Some columns of `grants`, by id. A purchase also has some of `purchases`.
    pub grants: BTreeMap<String, Value>,
    /// The orders that look like purchases, and are not.
    pub no_purchases: Vec<String>,
}

impl AccessTruth {
    pub fn extend(&mut self, other: Self) {
        self.grants.extend(other.grants);
        self.no_purchases.extend(other.no_purchases);
    }
}
