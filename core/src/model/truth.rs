//! What a history should leave behind, and its comparison with what it did leave.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::audit::{Audit, same};

/// By kind and id.
pub type Rows = BTreeMap<(String, String), Value>;
/// By payment and kind. All sample money is in one currency.
type Ledger = BTreeMap<(String, String), i64>;

#[derive(Default)]
pub struct Truth {
    /// Some columns of each object's view, and a subscription's `items`.
    pub rows: Rows,
    pub ledger: Ledger,
    pub access: super::AccessTruth,
    /// Some columns of `shop_orders`, by number.
    pub orders: BTreeMap<String, Value>,
}

impl Truth {
    pub fn extend(&mut self, other: Self) {
        self.rows.extend(other.rows);
        self.ledger.extend(other.ledger);
        self.access.extend(other.access);
        self.orders.extend(other.orders);
    }

    pub fn compare(&self, rows: &Rows, ledger: &Ledger) -> Audit {
        let mut audit = Audit { rows: self.rows.len(), ..Audit::default() };
        for (key @ (kind, id), expected) in &self.rows {
            match rows.get(key) {
                None => audit.misses.push(format!("{kind} {id} is missing")),
                Some(row) if row["uncertain"] == true => audit.uncertain += 1,
                Some(row) => {
                    let mut columns = expected.as_object().into_iter().flatten();
                    if let Some((name, value)) =
                        columns.find(|(name, value)| !same(value, &row[name]))
                    {
                        audit
                            .misses
                            .push(format!("{kind} {id} has {name} {}, not {value}", row[name]));
                    }
                }
            }
        }
        let ours =
            |(id, _): &&(String, String)| self.rows.contains_key(&("payment".into(), id.clone()));
        for line @ (id, kind) in
            BTreeSet::from_iter(self.ledger.keys().chain(ledger.keys().filter(ours)))
        {
            let [expected, posted] =
                [&self.ledger, ledger].map(|totals| totals.get(line).map_or(0, |sum| *sum));
            if expected != posted {
                audit
                    .misses
                    .push(format!("the ledger has {posted} of {kind} for {id}, not {expected}"));
            }
        }
        audit
    }
}
