//! `GET /v1/objects/{source}/{id}`: answers once an object reaches a status.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::HeaderMap;
use axum::response::Response;
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use super::follower::{Follower, Wanted};
use super::waiting::{self, Refusal};
use super::watcher::{Seen, TIMEOUT};
use super::{Admin, tokens};
use crate::access::MissingPart;
use crate::billing::Kind;

#[derive(Deserialize)]
pub struct Parameters {
    /// Statuses, with commas between. Without any, it is enough that the object exists.
    #[serde(default)]
    until: String,
    #[serde(default, with = "humantime_serde")]
    wait: Duration,
    kind: Option<String>,
    account: Option<String>,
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

pub async fn wait(
    State(admin): State<Arc<Admin>>,
    Path((source, id)): Path<(String, String)>,
    headers: HeaderMap,
    parameters: Result<Query<Parameters>, QueryRejection>,
) -> Result<Response, Refusal> {
    tokens::for_application(&admin.context.config, &headers).map_err(Refusal::Denied)?;
    let source = waiting::source(&admin.context.config, &source)?;
    let Query(asked) = parameters.map_err(|error| Refusal::BadRequest(error.body_text()))?;
    waiting::check_wait(asked.wait)?;
    let (kind, account) = (asked.kind.as_deref(), asked.account.as_deref());
    if ![Some(&*id), kind, account].into_iter().flatten().all(waiting::is_storable) {
        let message = "an id, a kind or an account is at most 255 bytes, with no NUL";
        return Err(Refusal::BadRequest(message.into()));
    }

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
    let seen = follower.seen.ok_or(Refusal::Unavailable)?.into_iter().max_by_key(progress);
    let result = match seen.as_ref().map(progress) {
        None => "unknown",
        Some(Progress::Pending) => "pending",
        Some(Progress::Nearly | Progress::Reached) => "reached",
    };
    Ok(waiting::answer(json!({"result": result, "object": seen.map(|seen| seen.description)})))
}
