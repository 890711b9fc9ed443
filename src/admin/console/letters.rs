//! Dead letters: by error, then a count to confirm, then the action.

use std::sync::Arc;

use axum::Form;
use axum::extract::{Extension, Query, State};
use axum::http::StatusCode;
use axum::response::{Redirect, Response};
use serde_json::json;

use super::render::{Problem, Visitor, render};
use crate::admin::Admin;
use crate::store::operations::{self, Action};
use crate::store::{Pool, console};

/// Each transaction closes this many, to stay well within its deadline.
const CLOSED_AT_ONCE: usize = 2000;

/// A form's fields, in which `id` may repeat.
#[derive(serde::Deserialize)]
#[serde(transparent)]
pub struct Fields(Vec<(String, String)>);

impl Fields {
    fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    fn one(&self, name: &str) -> Option<&str> {
        self.all(name).next().filter(|value| !value.contains('\0'))
    }

    fn action(&self) -> Result<Action, Problem> {
        serde_json::from_value(json!(self.one("action"))).map_err(|_| {
            Problem(StatusCode::BAD_REQUEST, "The action is replay or resolve.".into())
        })
    }

    /// The open letters among those with an `id`, those with one `error`, or `all`. With
    /// `up_to`, none that died after the count was shown.
    async fn chosen(&self, pool: &Pool) -> Result<Vec<i64>, Problem> {
        let mut ids = operations::dead_letter_ids(pool, self.one("error")).await?;
        if self.one("error").or(self.one("all")).is_none() {
            let named: Vec<i64> = self.all("id").filter_map(|id| id.parse().ok()).collect();
            ids = named.into_iter().filter(|id| ids.binary_search(id).is_ok()).collect();
        }
        let up_to = self.one("up_to").and_then(|id| id.parse().ok()).unwrap_or(i64::MAX);
        ids.retain(|id| *id <= up_to);
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }
}

pub async fn list(
    State(admin): State<Arc<Admin>>,
    Extension(visitor): Extension<Visitor>,
    Query(fields): Query<Fields>,
) -> Result<Response, Problem> {
    if let Some(hash) = fields.one("error") {
        let letters = console::letters_of_group(&admin.pool, hash).await?;
        return Ok(render("group", Some(&visitor), json!({"letters": letters, "hash": hash})));
    }
    let values = json!({
        "groups": console::letter_groups(&admin.pool).await?,
        "closed": console::closed_letters(&admin.pool).await?,
        "done": fields.action().ok(),
        "count": fields.one("count").and_then(|count| count.parse::<u64>().ok()),
        "overtaken": fields.one("overtaken").and_then(|count| count.parse::<u64>().ok()),
    });
    Ok(render("letters", Some(&visitor), values))
}

pub async fn review(
    State(admin): State<Arc<Admin>>,
    Extension(visitor): Extension<Visitor>,
    Query(fields): Query<Fields>,
) -> Result<Response, Problem> {
    let ids = fields.chosen(&admin.pool).await?;
    let (error, all) = (fields.one("error"), fields.one("all"));
    let values = json!({
        "action": fields.action()?, "count": ids.len(), "up_to": ids.last(), "error": error, "all": all,
        "ids": if error.or(all).is_none() { &ids[..] } else { &[] },
    });
    Ok(render("review", Some(&visitor), values))
}

pub async fn close(
    State(admin): State<Arc<Admin>>,
    Extension(visitor): Extension<Visitor>,
    Form(fields): Form<Fields>,
) -> Result<Redirect, Problem> {
    visitor.check_action(fields.one("form_key").unwrap_or_default())?;
    let action = match fields.action()? {
        Action::Replay if fields.one("even_if_overtaken").is_some() => {
            Action::ReplayEvenIfOvertaken
        }
        action => action,
    };
    let (ids, mut overtaken) = (fields.chosen(&admin.pool).await?, 0);
    let note = fields.one("note").map(str::trim).filter(|note| !note.is_empty());
    for some in ids.chunks(CLOSED_AT_ONCE) {
        overtaken +=
            operations::close_letters(&admin.pool, action, some, note, "console").await?.len();
    }
    let action = fields.one("action").unwrap_or_default();
    let mut page = format!("/dead-letters?action={action}&count={}", ids.len() - overtaken);
    page.extend((overtaken > 0).then(|| format!("&overtaken={overtaken}")));
    Ok(Redirect::to(&page))
}
