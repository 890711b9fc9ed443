//! Compares billing state and the ledger with the truth.

use std::collections::BTreeSet;

use serde_json::Value;
use sqlx::types::Json;
use sqlx::{AssertSqlSafe, PgPool};

use crate::sample::{Audit, Rows, Truth};

/// Compares with a source's state, through the public relations alone.
pub async fn state(truth: &Truth, database: &PgPool, source: &str) -> sqlx::Result<Audit> {
    let mut rows = Rows::new();
    for kind in BTreeSet::from_iter(truth.rows.keys().map(|(kind, _)| kind)) {
        let select =
            format!("SELECT id, to_jsonb(o) - 'data' FROM tallyhook.{kind}s o WHERE source = $1");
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
    Ok(truth.compare(&rows, &ledger))
}
