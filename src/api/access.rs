//! What a user may do, now or as soon as they can.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};
use utoipa::{IntoParams, ToSchema};

use super::Admin;
use super::follower::{Follower, Wanted};
use super::refusal::Refusal;
use super::request::{Asked, Ids, check_names, check_wait};
use crate::access::summary::{Question, Summary};

/// A misspelt parameter is refused, since the answer without it could be taken for a yes.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Parameters {
    /// A plan, feature or product. It adds `allowed` and `result` to the answer.
    #[serde(rename = "for")]
    name: Option<String>,
    /// Holds the answer until it is allowed, for at most 60s.
    #[serde(default, with = "humantime_serde")]
    #[param(value_type = Option<String>, example = "1s")]
    wait: Duration,
    /// With `checkout`.
    source: Option<String>,
    /// A checkout to fetch, if its webhooks are late.
    checkout: Option<String>,
    /// The connected account whose checkout it is.
    account: Option<String>,
}

impl Parameters {
    fn check(&self) -> Result<(), Refusal> {
        check_names([
            ("for", &self.name),
            ("checkout", &self.checkout),
            ("account", &self.account),
        ])?;
        if self.source.is_some() != self.checkout.is_some() {
            return Err(Refusal::bad_request("`source` and `checkout` go together"));
        }
        if self.name.is_none() && !self.wait.is_zero() {
            return Err(Refusal::bad_request(
                "`wait` needs `for`, the plan, feature or product to wait for",
            ));
        }
        check_wait(self.wait)
    }
}

#[derive(Serialize, ToSchema)]
pub struct Access {
    #[serde(flatten)]
    #[schema(inline)]
    summary: Summary,
    /// With `for`: `reached` if it is allowed, and `pending` if not.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    result: Option<&'static str>,
}

/// What a user may do, with their limits and their credits
#[utoipa::path(
    get, path = "/v1/users/{user_id}/access",
    params(("user_id" = String, Path), Parameters),
    responses((status = 200, description = "What they have now.", body = Access)),
)]
pub async fn get_access(
    State(admin): State<Arc<Admin>>,
    Ids(user_id): Ids<String>,
    Asked(asked): Asked<Parameters>,
) -> Result<Json<Access>, Refusal> {
    let (sources, watcher) = (&admin.context.config.sources, &admin.watcher);
    asked.check()?;
    let source = asked
        .source
        .as_ref()
        .map(|name| sources.get(name).ok_or_else(Refusal::unknown_source))
        .transpose()?;

    let deadline = Instant::now() + asked.wait;
    let question = Question { user_id, name: asked.name.clone() };
    let mut summary = admin.asker.ask(question.clone()).await.ok_or_else(Refusal::unavailable)?;
    if summary.allowed == Some(false) && !asked.wait.is_zero() {
        let mut answers = watcher.watch_user(question);
        let mut checkout = source.zip(asked.checkout.as_deref()).map(|(source, id)| {
            Follower::new(
                watcher,
                Wanted { source, id, kind: None, account: asked.account.as_deref() },
            )
        });
        while summary.allowed == Some(false) {
            let follow = async {
                match &mut checkout {
                    Some(checkout) => checkout.advance().await,
                    None => pending().await,
                }
            };
            tokio::select! {
                Ok(()) = answers.changed() => summary = answers.borrow().clone().unwrap_or(summary),
                () = follow => {}
                () = sleep_until(deadline) => break,
                () = admin.context.stopping.cancelled() => break,
            }
        }
    }
    let result = summary.allowed.map(|allowed| if allowed { "reached" } else { "pending" });
    Ok(Json(Access { summary, result }))
}
