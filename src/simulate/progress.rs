//! What `send --wait` and `simulate` ask.

use serde_json::Value;
use sqlx::query;
use sqlx::types::Json;

use crate::billing::{NewEvent, Timestamp};
use crate::db::rows::row;
use crate::db::{Pool, Result};

row! {
    pub struct Progress {
        pub status: String,
        pub outcome: Option<String>,
        pub last_error: Option<String>,
        /// Some handler has yet to make its first attempt at one of the event's messages.
        pub has_handlers_to_come: bool,
        pub handler_error: Option<String>,
    }
}

/// `None` if neither the event nor a duplicate of it is stored.
pub async fn of(pool: &Pool, source: &str, event: &NewEvent) -> Result<Option<Progress>> {
    let select = query("SELECT * FROM tallyhook.progress_of($1, $2, $3, $4)")
        .bind(source)
        .bind(&event.event_id);
    let former_id = event.former_id.as_ref().map(|former| former.event_id.as_str());
    Ok(pool.rows(select.bind(&event.fingerprint).bind(former_id)).await?.pop())
}

row! {
    pub struct Policy {
        pub user_keys: Vec<String>,
        pub test_mode: bool,
    }
}

pub async fn policy(pool: &Pool) -> Result<Policy> {
    let rows = pool.rows(query("SELECT user_keys, test_mode FROM tallyhook.policy")).await?;
    Ok(rows.into_iter().next().ok_or(sqlx::Error::RowNotFound)?)
}

pub async fn is_erased(pool: &Pool, source: &str, id: &str) -> Result<bool> {
    let select = query("SELECT data IS NULL FROM tallyhook.objects WHERE source = $1 AND id = $2");
    Ok(pool.value(select.bind(source).bind(id)).await? == Some(true))
}

/// A test-mode customer and their objects, oldest first, each with the time of its last change.
pub async fn test_objects(
    pool: &Pool,
    source: &str,
    customer_id: &str,
) -> Result<Vec<(Json<Value>, Timestamp)>> {
    let select = query(
        "SELECT data, as_of FROM tallyhook.objects
         WHERE source = $1 AND NOT livemode AND data IS NOT NULL AND (customer_id = $2 OR id = ANY ($2 || ARRAY(
             SELECT d.id FROM tallyhook.payments p JOIN tallyhook.disputes d ON d.payment_id = p.id WHERE p.customer_id = $2)))
         ORDER BY created_at",
    );
    pool.rows(select.bind(source).bind(customer_id)).await
}
