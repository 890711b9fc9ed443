//! `GET /v1/users/{user_id}/access`: what a user may do, now or as soon as they can.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::HeaderMap;
use axum::response::Response;
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use super::follower::{Follower, Wanted};
use super::waiting::{self, Refusal};
use super::{Admin, tokens};
use crate::access::Question;

/// A misspelt parameter is refused, since the answer without it could be taken for a yes.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameters {
    #[serde(rename = "for")]
    name: Option<String>,
    #[serde(default, with = "humantime_serde")]
    wait: Duration,
    source: Option<String>,
    checkout: Option<String>,
    account: Option<String>,
}

impl Parameters {
    fn check(&self, user_id: &str) -> Result<(), Refusal> {
        let bad = |message: String| Err(Refusal::BadRequest(message));
        let names = [
            ("user_id", Some(user_id)),
            ("for", self.name.as_deref()),
            ("checkout", self.checkout.as_deref()),
            ("account", self.account.as_deref()),
        ];
        for (parameter, value) in names {
            if value.is_some_and(|value| value.trim().is_empty() || !waiting::is_storable(value)) {
                return bad(format!(
                    "`{parameter}` must be 1 to 255 bytes, not blank, with no NUL"
                ));
            }
        }
        if self.source.is_some() != self.checkout.is_some() {
            return bad("`source` and `checkout` go together".into());
        }
        if self.name.is_none() && !self.wait.is_zero() {
            return bad("`wait` needs `for`, the plan, feature or product to wait for".into());
        }
        waiting::check_wait(self.wait)
    }
}

pub async fn access(
    State(admin): State<Arc<Admin>>,
    user_id: Result<Path<String>, PathRejection>,
    headers: HeaderMap,
    parameters: Result<Query<Parameters>, QueryRejection>,
) -> Result<Response, Refusal> {
    let (config, watcher) = (&admin.context.config, &admin.watcher);
    tokens::for_application(config, &headers).map_err(Refusal::Denied)?;
    let Path(user_id) = user_id.map_err(|error| Refusal::BadRequest(error.body_text()))?;
    let Query(asked) = parameters.map_err(|error| Refusal::BadRequest(error.body_text()))?;
    asked.check(&user_id)?;
    let source = asked.source.as_ref().map(|name| waiting::source(config, name)).transpose()?;

    let deadline = Instant::now() + asked.wait;
    let question = Question { user_id, name: asked.name.clone() };
    let mut answer = watcher.ask(&question).await.map_err(|_| Refusal::Unavailable)?;
    if answer.can == Some(false) && !asked.wait.is_zero() {
        let mut answers = watcher.watch_user(question);
        let mut checkout = source.zip(asked.checkout.as_deref()).map(|(source, id)| {
            Follower::new(
                watcher,
                Wanted { source, id, kind: None, account: asked.account.as_deref() },
            )
        });
        while answer.can == Some(false) {
            let follow = async {
                match &mut checkout {
                    Some(checkout) => checkout.advance().await,
                    None => pending().await,
                }
            };
            tokio::select! {
                Ok(()) = answers.changed() => answer = answers.borrow().clone().unwrap_or(answer),
                () = follow => {}
                () = sleep_until(deadline) => break,
                () = admin.context.stopping.cancelled() => break,
            }
        }
    }
    let mut body = json!({"access": answer.access});
    if let Some(can) = answer.can {
        body["result"] = json!(if can { "reached" } else { "pending" });
    }
    Ok(waiting::answer(body))
}
