//! Says whose a customer, a subscription or an order is.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use sqlx::query;
use utoipa::{IntoParams, ToSchema};

use super::Admin;
use super::refusal::Refusal;
use super::request::{Asked, Done, Ids};

#[derive(Deserialize, Serialize, ToSchema)]
pub struct Customer {
    source: String,
    account: Option<String>,
    /// Null while only a link tells of it.
    livemode: Option<bool>,
    customer_id: String,
    linked: bool,
}

#[derive(Serialize, ToSchema)]
pub struct Customers {
    customers: Vec<Customer>,
}

/// The customers that are the user's own
#[utoipa::path(
    get, path = "/v1/users/{user_id}/customers",
    params(("user_id" = String, Path)),
    responses((status = 200, description = "At every source.", body = Customers)),
)]
pub async fn list_customers(
    State(admin): State<Arc<Admin>>,
    Ids(user_id): Ids<String>,
) -> Result<Json<Customers>, Refusal> {
    let select = query(
        "SELECT to_json(c) FROM tallyhook.user_customers c WHERE user_id = $1 ORDER BY source, customer_id",
    );
    Ok(Json(Customers { customers: admin.changes.documents(select.bind(user_id)).await? }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Linked {
    /// `customer`, which is the default, `subscription` or `order`.
    kind: Option<String>,
}

/// Link a customer, a subscription or an order to the user
#[utoipa::path(
    put, path = "/v1/users/{user_id}/links/{source}/{id}",
    params(("user_id" = String, Path), ("source" = String, Path), ("id" = String, Path), Linked),
    responses((status = 200, description = "It is theirs.", body = Done)),
)]
pub async fn link_user(
    State(admin): State<Arc<Admin>>,
    Ids((user_id, source, id)): Ids<(String, String, String)>,
    Asked(asked): Asked<Linked>,
) -> Result<Json<Done>, Refusal> {
    let link = query(
        "SELECT tallyhook.link_user($1, $2, $3, coalesce($4, 'customer')) FROM set_config('tallyhook.via', 'api', true)",
    );
    admin.changes.execute(link.bind(user_id).bind(source).bind(id).bind(asked.kind)).await?;
    Ok(Json(Done {}))
}

/// Take back one of the user's links
#[utoipa::path(
    delete, path = "/v1/users/{user_id}/links/{source}/{id}",
    params(("user_id" = String, Path), ("source" = String, Path), ("id" = String, Path), Linked),
    responses((status = 200, description = "The link is gone.", body = Done)),
)]
pub async fn unlink_user(
    State(admin): State<Arc<Admin>>,
    Ids((user_id, source, id)): Ids<(String, String, String)>,
    Asked(asked): Asked<Linked>,
) -> Result<Json<Done>, Refusal> {
    let unlink = query(
        "SELECT tallyhook.unlink_user(source, id, kind) FROM set_config('tallyhook.via', 'api', true), tallyhook.user_claims
         WHERE (user_id, source, id, kind, key) = ($1, $2, $3, tallyhook.checked_link_kind($2, $3, coalesce($4, 'customer')), 'link')",
    );
    match admin.changes.execute(unlink.bind(user_id).bind(source).bind(id).bind(asked.kind)).await?
    {
        0 => Err(Refusal::Plain(
            StatusCode::NOT_FOUND,
            "not_found",
            "this user has no such link".into(),
        )),
        _ => Ok(Json(Done {})),
    }
}
