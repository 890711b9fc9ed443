//! `GET /v1/objects/{source}/{id}`: answers once an object reaches a status. One query a tick
//! serves every waiting request, whichever replica applies the event.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::header::CACHE_CONTROL;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::postgres::PgConnectOptions;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until};

use super::{Admin, access};
use crate::billing::{Kind, Object};
use crate::http::refusal;
use crate::payload::ID_BYTES_MAX;
use crate::server::context::POLL_EVERY;
use crate::store::{self, Plans, Pool, fetches, joined, state};

const WAIT_MAX: Duration = Duration::from_secs(60);
const FETCH_AFTER: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(2);
/// A stream of new requests does not make the watcher query faster than this.
const REST_MIN: Duration = Duration::from_millis(10);

/// The objects with one id, each with its description. `None` until the first look.
type Sighting = Option<Vec<(Object, Value)>>;

pub struct Watcher {
    pool: Pool,
    watched: Mutex<HashMap<String, watch::Sender<Sighting>>>,
    fetches: Mutex<Vec<fetches::Request>>,
    asked: Notify,
}

impl Watcher {
    pub fn new(database: &PgConnectOptions) -> Self {
        let pool = Pool::new(database, 1, TIMEOUT, Plans::ByIndex);
        Self { pool, watched: Mutex::default(), fetches: Mutex::default(), asked: Notify::new() }
    }

    fn subscribe(&self, id: &str) -> watch::Receiver<Sighting> {
        let receiver = self.watched.lock().unwrap().entry(id.into()).or_default().subscribe();
        self.asked.notify_one();
        receiver
    }

    async fn look(&self) -> store::Result<()> {
        let ids: Vec<String> = {
            let mut watched = self.watched.lock().unwrap();
            watched.retain(|_, sender| !sender.is_closed());
            watched.keys().cloned().collect()
        };
        let requests = std::mem::take(&mut *self.fetches.lock().unwrap());
        if ids.is_empty() && requests.is_empty() {
            return Ok(());
        }
        let mut tx = self.pool.begin().await?;
        fetches::request(&mut tx, &requests).await?;
        let mut found: HashMap<String, Vec<_>> = HashMap::new();
        let mut rows: Vec<_> = (state::find(&mut tx, &ids).await?.into_iter())
            .map(|(object, uncertain)| (object.describe(uncertain), object))
            .collect();
        let described = rows.iter_mut().map(|(shown, object)| (object.key.clone(), shown));
        joined::fill(&mut tx, described.collect()).await?;
        for (shown, object) in rows {
            found.entry(object.key.id.clone()).or_default().push((object, shown));
        }
        tx.commit().await?;
        let watched = self.watched.lock().unwrap();
        for id in ids {
            watched[&id].send_replace(Some(found.remove(&id).unwrap_or_default()));
        }
        Ok(())
    }
}

pub async fn watch(admin: Arc<Admin>) {
    while admin.context.rest(REST_MIN).await {
        // Waiting requests report a failure, when their time is up.
        admin.watcher.look().await.ok();
        admin.context.rest_until(admin.watcher.asked.notified(), POLL_EVERY).await;
    }
}

#[derive(Deserialize)]
pub struct Question {
    /// Statuses, with commas between. Without any, it is enough that the object exists.
    #[serde(default)]
    until: String,
    #[serde(default, with = "humantime_serde")]
    wait: Duration,
    kind: Option<String>,
    account: Option<String>,
}

impl Question {
    fn is_reached_by(&self, object: &Object) -> bool {
        let status = object.state.status.as_deref().unwrap_or_default();
        self.until.is_empty()
            || self.until.split(',').any(|one| one.trim().eq_ignore_ascii_case(status))
    }

    /// The object asked about. Of several with its id, one that has the status.
    fn choose(&self, source: &str, rows: &[(Object, Value)]) -> Option<(Object, Value)> {
        let fits = |(Object { key, .. }, _): &&(Object, Value)| {
            key.source == source
                && self.kind.as_ref().is_none_or(|kind| kind == key.kind.as_str())
                && self.account.as_ref().is_none_or(|account| *account == key.account)
        };
        rows.iter().filter(fits).max_by_key(|(object, _)| self.is_reached_by(object)).cloned()
    }
}

pub async fn wait(
    State(admin): State<Arc<Admin>>,
    Path((name, id)): Path<(String, String)>,
    headers: HeaderMap,
    question: Result<Query<Question>, QueryRejection>,
) -> Response {
    if let Err(denied) = access::by_bearer(&admin.context.config, &headers) {
        return denied.into_response();
    }
    let Some(source) = admin.context.config.sources.get(&name) else {
        return refusal(StatusCode::NOT_FOUND, "unknown_source", "no source has this name");
    };
    let bad = |message: &str| refusal(StatusCode::BAD_REQUEST, "bad_request", message);
    let question = match question {
        Ok(Query(question)) if question.wait <= WAIT_MAX => question,
        Ok(_) => return bad("`wait` must be at most 60s"),
        Err(error) => return bad(&error.body_text()),
    };
    let mut names =
        [Some(&id), question.kind.as_ref(), question.account.as_ref()].into_iter().flatten();
    if names.any(|name| name.len() > ID_BYTES_MAX || name.contains('\0')) {
        return bad("an id, a kind or an account is at most 255 bytes, with no NUL");
    }

    let started = Instant::now();
    let mut sightings = admin.watcher.subscribe(&id);
    let mut may_fetch = source.reconciliation.is_some();
    let mut seen: Option<Option<(Object, Value)>> = None;
    while !seen.iter().flatten().any(|(object, _)| question.is_reached_by(object)) {
        // Even with no wait, the first look is awaited.
        let deadline =
            started + if seen.is_some() { question.wait } else { question.wait.max(TIMEOUT) };
        tokio::select! {
            Ok(()) = sightings.changed() => {
                seen = sightings.borrow().as_ref().map(|rows| question.choose(&name, rows));
            }
            () = sleep_until(started + FETCH_AFTER), if may_fetch => {
                may_fetch = false;
                let key = seen.iter().flatten().next().map(|(object, _)| &object.key);
                let account = key.map(|key| &key.account).or(question.account.as_ref());
                admin.watcher.fetches.lock().unwrap().push(fetches::Request {
                    source: name.clone(),
                    account: account.cloned().unwrap_or_default(),
                    id: id.clone(),
                    kind: key.map(|key| key.kind.clone()).or(question.kind.clone().map(Kind::from)),
                    livemode: key.map(|key| key.livemode),
                    ..fetches::Request::default()
                });
            }
            () = sleep_until(deadline) => break,
            () = admin.context.stopping.cancelled() => break,
        }
    }
    let (result, object) = match seen {
        None => return refusal(StatusCode::SERVICE_UNAVAILABLE, "unavailable", "cannot read now"),
        Some(None) => ("unknown", None),
        Some(Some((object, shown))) => {
            let result = if question.is_reached_by(&object) { "reached" } else { "pending" };
            (result, Some(shown))
        }
    };
    ([(CACHE_CONTROL, "no-store")], Json(json!({"result": result, "object": object})))
        .into_response()
}
