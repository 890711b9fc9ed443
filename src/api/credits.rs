//! Spends a user's credits.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use serde_json::Number;
use sqlx::query;
use utoipa::ToSchema;

use super::Admin;
use super::refusal::Refusal;
use super::request::{Ids, Sent, check_name, check_names};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SpendRequest {
    /// The name of the credits.
    #[schema(min_length = 1, max_length = 255, example = "tokens")]
    name: String,
    #[schema(value_type = i64, minimum = 1, maximum = 1_000_000_000_000_000_u64)]
    amount: Number,
    /// The same key again is true, and takes nothing. Give one, so that a request can be retried.
    #[schema(min_length = 1, max_length = 255)]
    key: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Spend {
    /// True if it took the whole amount, and false if it took nothing.
    spent: bool,
    balance: i64,
}

/// Take credits, if the user has enough
#[utoipa::path(
    post, path = "/v1/users/{user_id}/spend",
    params(("user_id" = String, Path)),
    request_body = SpendRequest,
    responses((status = 200, description = "Whether or not they had enough.", body = Spend)),
)]
pub async fn spend(
    State(admin): State<Arc<Admin>>,
    Ids(user_id): Ids<String>,
    Sent(asked): Sent<SpendRequest>,
) -> Result<Json<Spend>, Refusal> {
    check_name("name", &asked.name).and(check_names([("key", &asked.key)]))?;
    let select = query("SELECT * FROM tallyhook.spend_and_count($1, $2, $3::numeric, $4)")
        .bind(user_id)
        .bind(asked.name);
    let (spent, balance) = admin
        .changes
        .call(select.bind(asked.amount.to_string()).bind(asked.key))
        .await?
        .swap_remove(0);
    Ok(Json(Spend { spent, balance }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Adjustment {
    /// The real cost, which may overdraw. 0 undoes the spend.
    #[schema(value_type = i64, minimum = 0, maximum = 1_000_000_000_000_000_u64)]
    amount: Number,
}

#[derive(Serialize, ToSchema)]
pub struct Balance {
    balance: i64,
}

/// Set a spend to its real cost
#[utoipa::path(
    put, path = "/v1/users/{user_id}/spends/{key}",
    params(("user_id" = String, Path), ("key" = String, Path)),
    request_body = Adjustment,
    responses((status = 200, description = "What they have left.", body = Balance)),
)]
pub async fn adjust_spend(
    State(admin): State<Arc<Admin>>,
    Ids((user_id, key)): Ids<(String, String)>,
    Sent(asked): Sent<Adjustment>,
) -> Result<Json<Balance>, Refusal> {
    let mut tx = admin.changes.begin().await?;
    tx.execute(
        query("SELECT tallyhook.adjust_spend($1, $2, $3::numeric)")
            .bind(&user_id)
            .bind(&key)
            .bind(asked.amount.to_string()),
    )
    .await?;
    let select = query(
        "SELECT tallyhook.credits(user_id, name) FROM tallyhook.spends WHERE (user_id, key) = ($1, $2)",
    );
    let balance = tx.value(select.bind(&user_id).bind(&key)).await?;
    tx.commit().await?;
    Ok(Json(Balance { balance }))
}
