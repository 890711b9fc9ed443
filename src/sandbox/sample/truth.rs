//! What a history should leave behind, and its comparison with what it did leave.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use sqlx::types::Json;
use sqlx::{AssertSqlSafe, PgPool};

use super::audit::{Audit, same};

/// By kind and id.
type Rows = BTreeMap<(String, String), Value>;
/// By payment and kind. All sample money is in one currency.
type Ledger = BTreeMap<(String, String), i64>;

#[derive(Default)]
pub struct Truth {
    /// Some columns of each object's view, and a subscription's `items`.
    pub rows: Rows,
    pub ledger: Ledger,
    pub access: super::AccessTruth,
}

impl Truth {
    pub fn extend(&mut self, other: Self) {
        self.rows.extend(other.rows);
        self.ledger.extend(other.ledger);
        self.access.extend(other.access);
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

    /// Compares with a source's state, through the public relations alone.
    pub async fn audit(&self, database: &PgPool, source: &str) -> sqlx::Result<Audit> {
        let mut rows = Rows::new();
        for kind in BTreeSet::from_iter(self.rows.keys().map(|(kind, _)| kind)) {
            let select = format!(
                "SELECT id, to_jsonb(o) - 'data' FROM tallyhook.{kind}s o WHERE source = $1"
            );
            let found: Vec<(String, Json<Value>)> =
                sqlx::query_as(AssertSqlSafe(select)).bind(source).fetch_all(database).await?;
            rows.extend(found.into_iter().map(|(id, row)| ((kind.clone(), id), row.0)));
        }
        let select = "SELECT subscription_id, jsonb_agg(jsonb_build_object(
                 'price_id', price_id, 'product_id', product_id, 'quantity', quantity))
             FROM tallyhook.subscription_items WHERE source = $1 GROUP BY 1";
        let items: Vec<(String, Json<Value>)> =
            sqlx::query_as(select).bind(source).fetch_all(database).await?;
        for (id, items) in items {
            rows.entry(("subscription".into(), id)).and_modify(|row| row["items"] = items.0);
        }
        let select = "SELECT payment_id, kind, sum(amount)::bigint FROM tallyhook.ledger WHERE source = $1 GROUP BY 1, 2";
        let totals: Vec<(String, String, i64)> =
            sqlx::query_as(select).bind(source).fetch_all(database).await?;
        let ledger = totals.into_iter().map(|(id, kind, sum)| ((id, kind), sum)).collect();
        let mut audit = self.compare(&rows, &ledger);

        let select =
            "SELECT DISTINCT subscription_id FROM tallyhook.entitlements WHERE source = $1";
        let entitled: Vec<String> =
            sqlx::query_scalar(select).bind(source).fetch_all(database).await?;
        let entitled = BTreeSet::from_iter(entitled);
        for (key @ (kind, id), expected) in
            self.rows.iter().filter(|((kind, _), _)| kind == "subscription")
        {
            let should = ["trialing", "active", "past_due"]
                .iter()
                .any(|status| expected["status"] == *status);
            if should != entitled.contains(id)
                && rows.get(key).is_some_and(|row| row["uncertain"] == false)
            {
                audit.misses.push(format!("{kind} {id} has the wrong entitlements"));
            }
        }
        Ok(audit)
    }
}
