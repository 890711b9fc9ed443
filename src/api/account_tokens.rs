//! The UUID by which an app store is to know a user.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Serialize;
use sqlx::query;
use utoipa::ToSchema;

use super::Admin;
use super::refusal::Refusal;
use super::request::Ids;

#[derive(Serialize, ToSchema)]
pub struct AccountToken {
    /// Your app passes it to the store with each purchase.
    #[schema(format = "uuid")]
    token: String,
}

/// Get the user's token for purchases in an app
///
/// It is the same each time.
#[utoipa::path(
    post, path = "/v1/users/{user_id}/account_token",
    params(("user_id" = String, Path)),
    responses((status = 200, description = "Their token.", body = AccountToken)),
)]
pub async fn get_account_token(
    State(admin): State<Arc<Admin>>,
    Ids(user_id): Ids<String>,
) -> Result<Json<AccountToken>, Refusal> {
    let (token,) = admin
        .changes
        .call(query("SELECT tallyhook.account_token($1)::text").bind(user_id))
        .await?
        .swap_remove(0);
    Ok(Json(AccountToken { token }))
}
