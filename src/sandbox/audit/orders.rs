//! Compares a sample shop's orders and its stock with what they should be.

use std::collections::BTreeMap;

use serde_json::Value;
use sqlx::types::Json;
use sqlx::{PgConnection, query_as, raw_sql};

use super::disagreements;
use crate::sample::{Audit, Truth};

/// Says where the sample order numbers are, and starts keeping stock. Call it before any event is sent.
pub async fn prepare_orders(database: &mut PgConnection) -> sqlx::Result<()> {
    raw_sql(include_str!("orders.sql")).execute(database).await.map(drop)
}

pub async fn orders(truth: &Truth, database: &mut PgConnection) -> sqlx::Result<Audit> {
    let misses =
        disagreements("SELECT what FROM tallyhook_stock.disagreements LIMIT 20", database).await?;
    let mut audit = Audit { rows: truth.orders.len(), uncertain: 0, misses };
    let select = query_as("SELECT number, to_jsonb(o) FROM tallyhook.shop_orders o");
    let rows: BTreeMap<String, Json<Value>> =
        select.fetch_all(database).await?.into_iter().collect();
    for (number, expected) in &truth.orders {
        let row = rows.get(number).map_or(&Value::Null, |row| &row.0);
        if row["uncertain"] == true {
            audit.uncertain += 1;
        } else if expected
            .as_object()
            .into_iter()
            .flatten()
            .any(|(name, value)| row[name] != *value)
        {
            audit.misses.push(format!("the order {number} is {row}, not {expected}"));
        }
    }
    Ok(audit)
}
