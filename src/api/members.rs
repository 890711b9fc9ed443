//! Who is in a team.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use sqlx::query;
use utoipa::ToSchema;

use super::Admin;
use super::refusal::Refusal;
use super::request::{Done, Ids};

#[derive(Deserialize, Serialize, ToSchema)]
pub struct Member {
    user_id: String,
    #[schema(format = DateTime)]
    joined_at: String,
    /// False if the team has no plan, or its seats are taken by earlier members.
    seated: bool,
}

#[derive(Serialize, ToSchema)]
pub struct Members {
    members: Vec<Member>,
}

/// The members of a team, which is a user id that pays
#[utoipa::path(
    get, path = "/v1/users/{user_id}/members",
    params(("user_id" = String, Path)),
    responses((status = 200, description = "In order of joining.", body = Members)),
)]
pub async fn list_members(
    State(admin): State<Arc<Admin>>,
    Ids(team_id): Ids<String>,
) -> Result<Json<Members>, Refusal> {
    let select =
        query("SELECT to_json(m) FROM tallyhook.members m WHERE team_id = $1 ORDER BY place");
    Ok(Json(Members { members: admin.changes.documents(select.bind(team_id)).await? }))
}

/// Give a member the team's features and limits
#[utoipa::path(
    put, path = "/v1/users/{user_id}/members/{member_id}",
    params(("user_id" = String, Path), ("member_id" = String, Path)),
    responses((status = 200, description = "They are in the team.", body = Member)),
)]
pub async fn add_member(
    State(admin): State<Arc<Admin>>,
    Ids((team_id, member_id)): Ids<(String, String)>,
) -> Result<Json<Member>, Refusal> {
    let mut tx = admin.changes.begin().await?;
    tx.execute(query("SELECT tallyhook.add_member($1, $2)").bind(&team_id).bind(&member_id))
        .await?;
    let select =
        query("SELECT to_json(m) FROM tallyhook.members m WHERE (team_id, user_id) = ($1, $2)");
    let sqlx::types::Json(member) = tx.value(select.bind(&team_id).bind(&member_id)).await?;
    tx.commit().await?;
    Ok(Json(member))
}

/// Take a member out of the team
#[utoipa::path(
    delete, path = "/v1/users/{user_id}/members/{member_id}",
    params(("user_id" = String, Path), ("member_id" = String, Path)),
    responses((status = 200, description = "They have left.", body = Done)),
)]
pub async fn remove_member(
    State(admin): State<Arc<Admin>>,
    Ids((team_id, member_id)): Ids<(String, String)>,
) -> Result<Json<Done>, Refusal> {
    admin
        .changes
        .execute(query("SELECT tallyhook.remove_member($1, $2)").bind(team_id).bind(member_id))
        .await?;
    Ok(Json(Done {}))
}
