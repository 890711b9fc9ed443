//! Links to a processor's checkout and portal.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Admin;
use super::refusal::Refusal;
use super::request::{Ids, Sent, check_name};
use crate::checkout::Order;

#[derive(Serialize, ToSchema)]
pub struct Checkout {
    /// Send the buyer here.
    url: String,
    /// The processor's id for the checkout.
    id: String,
}

/// Get a link at which the user can pay
///
/// The same request gives the same link for as long as that is open. A user who has the plan gets 409 `already_subscribed`.
#[utoipa::path(
    post, path = "/v1/users/{user_id}/checkout",
    params(("user_id" = String, Path)),
    request_body = Order,
    responses((status = 200, description = "An open link.", body = Checkout)),
)]
pub async fn create_checkout(
    State(admin): State<Arc<Admin>>,
    Ids(user_id): Ids<String>,
    Sent(order): Sent<Order>,
) -> Result<Json<Checkout>, Refusal> {
    check_name("price", &order.price)?;
    // A double click hangs up on its first request, and the second is waiting for what that makes.
    let making = tokio::spawn(async move { admin.checkouts.link(&user_id, order).await });
    let link = making.await.map_err(|_| Refusal::unavailable())??;
    Ok(Json(Checkout { url: link.url, id: link.id }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PortalRequest {
    /// Where the user goes when they are done.
    #[schema(max_length = 2000, example = "https://example.com/account")]
    return_url: String,
    /// Without it, the source at which they have most to manage.
    source: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Portal {
    /// Send the user here at once, since it soon expires.
    url: String,
}

/// Get a link at which the user can cancel, or change their card
///
/// A user with no customer of their own gets 404 `no_customer`.
#[utoipa::path(
    post, path = "/v1/users/{user_id}/portal",
    params(("user_id" = String, Path)),
    request_body = PortalRequest,
    responses((status = 200, description = "A new link.", body = Portal)),
)]
pub async fn create_portal(
    State(admin): State<Arc<Admin>>,
    Ids(user_id): Ids<String>,
    Sent(asked): Sent<PortalRequest>,
) -> Result<Json<Portal>, Refusal> {
    Ok(Json(Portal {
        url: admin.checkouts.portal(&user_id, asked.source.as_deref(), &asked.return_url).await?,
    }))
}
