//! Calls a processor's read API: paced, retried, bounded, and only ever at the configured URL.

use std::sync::Mutex;
use std::time::Duration;

use axum::http::StatusCode;
use chrono::{DateTime, SubsecRound, TimeDelta, Utc};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use super::api::escaped;
use super::{Account, Api, Listing, Page, Pointer, Unreadable};
use crate::billing::Timestamp;
use crate::http::client as http;
use crate::http::retry::RetryPolicy;
use crate::payload::fields::{Fields, Shallow};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const REPLY_BYTES_MAX: usize = 32 << 20;
const RETRIES: RetryPolicy =
    RetryPolicy { attempts_max: 6, base: Duration::from_millis(500), max: Duration::from_secs(8) };
/// Paddle blocks for 60 seconds.
const RETRY_AFTER_MAX: Duration = Duration::from_secs(90);
const EMBEDDED_ITEMS_MAX: usize = 1000;
/// Our clock drifts from the processor's, so an old reading of theirs is not carried forward.
const CLOCK_READING_LIFE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("the API key was refused (401) at GET {0}; check `api_key`")]
    BadKey(String),
    #[error("the API key lacks a permission (403) for GET {path}: {detail}")]
    Forbidden { path: String, detail: String },
    #[error("the connected account is no longer ours to read")]
    AccountGone,
    #[error("GET {path} answered {status}: {detail}")]
    Status { path: String, status: StatusCode, detail: String },
    #[error("GET {path} failed: {cause}")]
    Failed { path: String, cause: String },
}

impl ApiError {
    /// It is about the id that was asked for, and asking again cannot help.
    pub fn is_hopeless(&self) -> bool {
        matches!(self, Self::AccountGone | Self::Status { status: StatusCode::BAD_REQUEST, .. })
    }
}

/// A reply, with bounds on when the processor made it, by its own clock.
pub struct Dated<T> {
    pub value: T,
    pub as_of: Timestamp,
    pub read_by: Timestamp,
}

impl<T> Dated<T> {
    pub fn with<U>(&self, value: U) -> Dated<U> {
        Dated { value, as_of: self.as_of, read_by: self.read_by }
    }
}

/// Requests for the key's own account, and for connected ones. Each has its own allowance.
pub type Reads = [i64; 2];

pub struct Client {
    pub api: &'static dyn Api,
    http: reqwest::Client,
    url: String,
    key: String,
    spacing: Duration,
    next_slot: Mutex<Instant>,
    /// At that instant, the processor's clock showed at least that time.
    clock: Mutex<Option<(Instant, Timestamp)>>,
    livemode: Mutex<bool>,
    reads: Mutex<Reads>,
}

impl Client {
    pub fn new(
        api: &'static dyn Api,
        url: &str,
        key: &str,
        livemode: bool,
        requests_per_second: f64,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            api,
            http: http::build(url, REQUEST_TIMEOUT)?,
            url: url.trim_end_matches('/').into(),
            key: key.into(),
            spacing: Duration::from_secs_f64(1.0 / requests_per_second),
            next_slot: Mutex::new(Instant::now()),
            clock: Mutex::new(None),
            livemode: Mutex::new(livemode),
            reads: Mutex::default(),
        })
    }

    /// The requests made since the last call.
    pub fn take_reads(&self) -> Reads {
        std::mem::take(&mut self.reads.lock().unwrap())
    }

    /// An object's mode. One that does not say has the mode of whatever this key read before.
    pub fn livemode(&self, object: &Value) -> bool {
        let mut livemode = self.livemode.lock().unwrap();
        *livemode = object.flag("livemode").unwrap_or(*livemode);
        *livemode
    }

    pub async fn list(
        &self,
        account: &Account,
        listing: &Listing,
        after: Option<&str>,
    ) -> Result<Dated<Page>, ApiError> {
        let path = match after.and_then(escaped) {
            Some(after) => format!("{listing}&{}={after}", self.api.cursor_parameter()),
            None => listing.clone(),
        };
        let reply = self.get(account, &path).await?;
        let page = self.page(&reply.value).map_err(|cause| failed(&path, cause))?;
        Ok(reply.with(page))
    }

    fn page(&self, json: &str) -> Result<Page, Unreadable> {
        let page = Shallow::parse(json)?;
        let items: Vec<_> = page.elements("data")?.into_iter().map(ToOwned::to_owned).collect();
        let path = self.api.has_more_path();
        let (parents, flag) = path.rsplit_once('.').unwrap_or(("", path));
        let holder = parents.split_terminator('.').fold(page, |holder, key| holder.child(key));
        Ok(Page { has_more: holder.scalar(flag) == true && !items.is_empty(), items })
    }

    /// `None` if the processor does not know the object, or we cannot tell where it lives.
    pub async fn retrieve(
        &self,
        account: &Account,
        pointer: &Pointer,
    ) -> Result<Option<Dated<Value>>, ApiError> {
        let Some(path) = self.api.locate(pointer) else { return Ok(None) };
        let reply = match self.get(account, &path).await {
            Err(ApiError::Status { status: StatusCode::NOT_FOUND, .. }) => return Ok(None),
            reply => reply?,
        };
        let value = serde_json::from_str(&reply.value).map_err(|cause| failed(&path, cause))?;
        let mut object = reply.with(self.api.unwrap(value));
        self.complete(account, &mut object).await?;
        Ok(Some(object).filter(|object| !object.value.is_null()))
    }

    /// Replaces an embedded list that was cut short with the whole of it.
    pub async fn complete(
        &self,
        account: &Account,
        object: &mut Dated<Value>,
    ) -> Result<(), ApiError> {
        let Some((key, listing)) = self.api.truncated_list(&object.value) else { return Ok(()) };
        let (mut items, mut has_more) = (Vec::<Value>::new(), true);
        while has_more && items.len() < EMBEDDED_ITEMS_MAX {
            let after = items.last().and_then(|item| item.id("id"));
            let page = self.list(account, &listing, after.as_deref()).await?;
            for item in page.value.items {
                items.push(
                    serde_json::from_str(item.get()).map_err(|cause| failed(&listing, cause))?,
                );
            }
            (has_more, object.read_by) = (page.value.has_more, page.read_by);
        }
        object.value[key]["data"] = json!(items);
        object.value[key]["has_more"] = json!(has_more);
        Ok(())
    }

    async fn get(&self, account: &Account, path: &str) -> Result<Dated<String>, ApiError> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            let (error, asked_wait) = match self.get_once(account, path).await {
                Ok(reply) => return Ok(reply),
                Err(failure) => failure,
            };
            match asked_wait.zip(RETRIES.after_failure(attempts)) {
                Some((asked, ours)) => sleep(asked.min(RETRY_AFTER_MAX).max(ours)).await,
                None => return Err(error),
            }
        }
    }

    /// A failure comes with the least wait before another try, if one is worth making.
    async fn get_once(
        &self,
        account: &Account,
        path: &str,
    ) -> Result<Dated<String>, (ApiError, Option<Duration>)> {
        let slot = {
            let mut next_slot = self.next_slot.lock().unwrap();
            let slot = Instant::now().max(*next_slot);
            *next_slot = slot + self.spacing;
            slot
        };
        sleep_until(slot).await;
        self.reads.lock().unwrap()[usize::from(!account.id.is_empty())] += 1;

        let transient = |cause: String| (failed(path, cause), Some(Duration::ZERO));
        let mut request = self.http.get(format!("{}{path}", self.url)).bearer_auth(&self.key);
        for (name, value) in self.api.headers(account) {
            request = request.header(name, value);
        }
        let started = Instant::now();
        let response = request.send().await.map_err(|error| transient(http::describe(error)))?;
        let (status, headers) = (response.status(), response.headers().clone());
        let date = headers
            .get("date")
            .and_then(|date| DateTime::parse_from_rfc2822(date.to_str().ok()?).ok());
        let (as_of, read_by) = self.date(started, date.map_or_else(Utc::now, |date| date.to_utc()));
        let body = http::read_up_to(response, REPLY_BYTES_MAX)
            .await
            .map_err(|error| transient(http::describe(error)))?;

        if status.is_success() {
            if body.len() >= REPLY_BYTES_MAX {
                return Err((
                    failed(path, format!("the reply is over {REPLY_BYTES_MAX} bytes")),
                    None,
                ));
            }
            let json = crate::payload::json::clean(&body)
                .map_err(|error| transient(format!("the reply is not JSON: {error}")))?;
            return Ok(Dated { value: json.text.into_owned(), as_of, read_by });
        }
        let error = serde_json::from_slice::<Value>(&body).unwrap_or_default().at("error").clone();
        let usually = status.is_server_error() || matches!(status.as_u16(), 409 | 429);
        let retry = self.api.should_retry(status, &headers, &error).unwrap_or(usually);
        let detail = error.text("message").or(error.text("detail")).unwrap_or_default();
        let detail = crate::payload::one_line(&detail.replace(&self.key, "[api_key]"));
        let path = without_query(path);
        let error = match status {
            _ if !account.id.is_empty() && self.api.is_account_gone(&error) => {
                ApiError::AccountGone
            }
            StatusCode::UNAUTHORIZED => ApiError::BadKey(path),
            StatusCode::FORBIDDEN => ApiError::Forbidden { path, detail },
            _ => ApiError::Status { path, status, detail },
        };
        Err((error, retry.then(|| http::retry_after(&headers).unwrap_or_default())))
    }

    /// Bounds a request's time by the processor's clock, from the `Date` of its reply. A snapshot
    /// dated too late could beat a newer event, so the lower bound is never a guess.
    fn date(&self, started: Instant, date: Timestamp) -> (Timestamp, Timestamp) {
        let now = Instant::now();
        let read_by = date + TimeDelta::seconds(1) + (now - started);
        let mut clock = self.clock.lock().unwrap();
        // `Date` has whole seconds. An earlier reply may have caught the second nearer its start.
        let carried = clock
            .filter(|(at, _)| now - *at < CLOCK_READING_LIFE)
            .map(|(at, time)| time + (now - at))
            .filter(|carried| (date..read_by).contains(carried));
        if carried.is_none() {
            *clock = Some((now, date));
        }
        ((carried.unwrap_or(date) - (now - started)).trunc_subsecs(0), read_by.trunc_subsecs(6))
    }
}

fn without_query(path: &str) -> String {
    path.split('?').next().unwrap_or(path).into()
}

fn failed(path: &str, cause: impl ToString) -> ApiError {
    ApiError::Failed { path: without_query(path), cause: cause.to_string() }
}
