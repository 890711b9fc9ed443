//! Answers once an object reaches a status.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, sleep_until};
use utoipa::{IntoParams, ToSchema};

use super::Admin;
use super::follower::{Follower, Wanted};
use super::refusal::Refusal;
use super::request::{Asked, Ids, check_names, check_wait};
use super::watcher::{Seen, TIMEOUT};
use crate::access::MissingPart;
use crate::billing::Kind;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Parameters {
    /// Statuses, with commas between. Without any, it is enough that the object exists.
    #[serde(default)]
    #[param(required = false)]
    until: String,
    /// Holds the answer until it is reached, for at most 60s.
    #[serde(default, with = "humantime_serde")]
    #[param(value_type = Option<String>, example = "1s")]
    wait: Duration,
    /// Needed where ids are plain numbers.
    kind: Option<String>,
    /// A connected account.
    account: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct ObjectStatus {
    /// `reached`, `pending`, or `unknown` if it is not stored.
    result: &'static str,
    /// As in a message.
    #[schema(value_type = Option<std::collections::BTreeMap<String, Value>>)]
    object: Option<Value>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    Pending,
    /// It has the status. More is being fetched, but no plan depends on that.
    Nearly,
    Reached,
}

impl Parameters {
    /// A page must not say "paid" to a buyer who has no access yet.
    fn progress(&self, seen: &Seen, can_fetch: bool) -> Progress {
        let status = seen.object.state.status.as_deref().unwrap_or_default();
        let may_come = |part: &&MissingPart| {
            part.is_vital && (can_fetch || part.has_plans && part.kind != Kind::lines().as_str())
        };
        if self.until.is_empty() {
            Progress::Reached
        } else if !self.until.split(',').any(|one| one.trim().eq_ignore_ascii_case(status)) {
            Progress::Pending
        } else {
            match seen.missing.iter().find(may_come) {
                Some(part) if part.has_plans => Progress::Pending,
                Some(_) => Progress::Nearly,
                None => Progress::Reached,
            }
        }
    }
}

/// An object, now or once it has a status
#[utoipa::path(
    get, path = "/v1/objects/{source}/{id}",
    params(("source" = String, Path), ("id" = String, Path), Parameters),
    responses((status = 200, description = "What is known of it.", body = ObjectStatus)),
)]
pub async fn get_object(
    State(admin): State<Arc<Admin>>,
    Ids((source, id)): Ids<(String, String)>,
    Asked(asked): Asked<Parameters>,
) -> Result<Json<ObjectStatus>, Refusal> {
    let source = admin.context.config.sources.get(&source).ok_or_else(Refusal::unknown_source)?;
    check_wait(asked.wait)?;
    check_names([
        ("kind", &asked.kind),
        ("account", &asked.account.clone().filter(|id| !id.is_empty())),
    ])?;
    let (kind, account) = (asked.kind.as_deref(), asked.account.as_deref());

    let started = Instant::now();
    let mut follower = Follower::new(&admin.watcher, Wanted { source, id: &id, kind, account });
    let progress = |seen: &Seen| asked.progress(seen, source.reconciliation.is_some());
    while !follower.seen.iter().flatten().any(|seen| progress(seen) == Progress::Reached) {
        // Even with no wait, the first look is awaited.
        let wait = if follower.seen.is_some() { asked.wait } else { asked.wait.max(TIMEOUT) };
        tokio::select! {
            () = follower.advance() => {}
            () = sleep_until(started + wait) => break,
            () = admin.context.stopping.cancelled() => break,
        }
    }
    let seen = follower.seen.ok_or_else(Refusal::unavailable)?.into_iter().max_by_key(progress);
    let result = match seen.as_ref().map(progress) {
        None => "unknown",
        Some(Progress::Pending) => "pending",
        Some(Progress::Nearly | Progress::Reached) => "reached",
    };
    Ok(Json(ObjectStatus { result, object: seen.map(|seen| seen.description) }))
}
