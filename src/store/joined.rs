//! What a description of an object takes from other rows: some columns of its view, and its user.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};
use sqlx::query;
use sqlx::types::Json;

use super::rows::row;
use super::{Result, Tx};
use crate::billing::Key;

const SELECT: &str = "
    SELECT to_jsonb(k) AS key, coalesce(joined.columns, '{}')
        || jsonb_build_object('user_id', tallyhook.user_of(k.source, k.account, k.livemode, k.kind, k.id)) AS columns
    FROM jsonb_to_recordset($1) AS k(source text, account text, livemode boolean, kind text, id text) LEFT JOIN LATERAL (
        SELECT jsonb_build_object('amount_refunded', amount_refunded, 'invoice_id', invoice_id) AS columns
        FROM tallyhook.payments
        WHERE k.kind = 'payment' AND (id, source, coalesce(account, ''), livemode) = (k.id, k.source, k.account, k.livemode)
        UNION ALL
        SELECT jsonb_build_object('payment_id', payment_id) FROM tallyhook.checkouts
        WHERE k.kind = 'checkout' AND (id, source, coalesce(account, ''), livemode) = (k.id, k.source, k.account, k.livemode)
        OFFSET 0 -- Keeps this an index look-up per object.
    ) joined ON true";

row! {
    pub struct Joined {
        pub key: Json<Key>,
        pub columns: Json<Map<String, Value>>,
    }
}

/// Adds them to each result of `Object::describe`.
pub async fn fill(tx: &mut Tx<'_>, described: Vec<(Key, &mut Value)>) -> Result<()> {
    if described.is_empty() {
        return Ok(());
    }
    let keys: BTreeSet<&Key> = described.iter().map(|(key, _)| key).collect();
    let rows: Vec<Joined> = tx.rows(query(SELECT).bind(Json(keys))).await?;
    let found: BTreeMap<_, _> = rows.into_iter().map(|row| (row.key.0, row.columns.0)).collect();
    for (key, object) in described {
        if let Some((object, columns)) = object.as_object_mut().zip(found.get(&key)) {
            object.extend(columns.clone());
        }
    }
    Ok(())
}
