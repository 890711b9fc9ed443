//! Calls a processor's API: paced, retried, bounded, and only ever at the configured URL.

use std::sync::Mutex;
use std::time::Duration;

use chrono::{DateTime, SubsecRound, TimeDelta, Utc};
use reqwest::header::HeaderMap;
use reqwest::{Method, StatusCode};
use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until};

use super::client as http;
use crate::payload::fields::Fields;
use crate::payload::{json, one_line};

type Timestamp = DateTime<Utc>;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// A page is held in memory several times over while it is stored. A real one has under 3 MB.
const REPLY_BYTES_MAX: usize = 8 << 20;
const REPLY_WEIGHT_MAX: usize = 48 << 20;
const ERROR_BYTES_MAX: usize = 64 << 10;
/// The waits between the tries of one request.
const WAITS_MS: [u64; 5] = [400, 800, 1600, 3200, 6400];
/// Where a buyer is waiting, a request is tried again once, after this long.
const URGENT_WAIT: Duration = Duration::from_millis(200);
pub const IDEMPOTENCY_KEY: &str = "idempotency-key";
/// Above the minute for which some processors block a client.
const RETRY_AFTER_MAX: Duration = Duration::from_secs(90);
/// Our clock drifts from the processor's, so an old reading of theirs is not carried forward.
const CLOCK_READING_LIFE: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct ApiRequest {
    pub method: Method,
    /// With its query. It is added to the configured URL.
    pub path: String,
    /// The credentials among them.
    pub headers: Vec<(&'static str, String)>,
    pub body: Option<String>,
    pub for_connected_account: bool,
}

/// A reply whose status is not 2xx.
pub struct ErrorReply {
    pub headers: HeaderMap,
    /// Null unless it is JSON.
    pub body: Value,
}

/// What a provider makes of an [`ErrorReply`].
#[derive(Default)]
pub struct Diagnosis {
    pub detail: Option<String>,
    /// Overrides the usual rule, which retries on 409, 429 and 5xx.
    pub retry: Option<bool>,
    /// The connected account has been disconnected.
    pub account_gone: bool,
}

/// `request` is a method and a path, without the query.
#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("the API key was refused (401) at {request}; check `api_key`")]
    BadKey { request: String },
    #[error("the API key lacks a permission (403) for {request}: {detail}")]
    Forbidden { request: String, detail: String },
    #[error("the connected account is no longer ours to read")]
    AccountGone,
    #[error("{request} answered {status}: {detail}")]
    Status { request: String, status: StatusCode, detail: String },
    #[error("{request} failed: {cause}")]
    Failed { request: String, cause: String },
}

impl ApiError {
    /// The API has no such thing for this key.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Forbidden { .. } | Self::Status { status: StatusCode::NOT_FOUND, .. })
    }

    /// No permission is missing, and yet the same request would be refused tomorrow.
    pub fn is_lasting(&self) -> bool {
        self.is_hopeless()
            || matches!(
                self,
                Self::BadKey { .. } | Self::Status { status: StatusCode::NOT_FOUND, .. }
            )
    }

    /// No other request for this account would fare better.
    pub fn is_about_account(&self, is_connected: bool) -> bool {
        matches!(self, Self::BadKey { .. }) || is_connected && self.is_lasting()
    }

    /// The request itself was found wrong, so the key was accepted.
    pub fn is_malformed(&self) -> bool {
        matches!(
            self,
            Self::Status { status: StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY, .. }
        )
    }

    /// It is about the id that was asked for, and asking again cannot help.
    pub fn is_hopeless(&self) -> bool {
        matches!(self, Self::AccountGone | Self::Status { status: StatusCode::BAD_REQUEST, .. })
    }
}

impl ApiRequest {
    pub fn post(mut self, content_type: &str, body: impl ToString) -> Self {
        self.headers.retain(|(name, _)| *name != "content-type");
        self.headers.push(("content-type", content_type.into()));
        Self { method: Method::POST, body: Some(body.to_string()), ..self }
    }

    fn is_safe_to_repeat(&self) -> bool {
        self.method == Method::GET || self.headers.iter().any(|(name, _)| *name == IDEMPOTENCY_KEY)
    }

    fn name(&self) -> String {
        format!("{} {}", self.method, self.path.split('?').next().unwrap_or_default())
    }

    pub fn failed(&self, cause: impl ToString) -> ApiError {
        ApiError::Failed { request: self.name(), cause: cause.to_string() }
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

impl Dated<String> {
    /// `request` is named in the error.
    pub fn parse(&self, request: &ApiRequest) -> Result<Dated<Value>, ApiError> {
        Ok(self.with(serde_json::from_str(&self.value).map_err(|cause| request.failed(cause))?))
    }
}

impl Dated<Value> {
    /// The list at this path. An error that came with the status 200 must not pass for an empty one.
    pub fn items(&self, request: &ApiRequest, path: &str) -> Result<&[Value], ApiError> {
        let list = self.value.at(path).as_array().map(Vec::as_slice);
        list.ok_or_else(|| request.failed(format!("the reply has no list `{path}`")))
    }
}

/// Counts of requests. The key's own account and connected ones each have their own allowance.
#[derive(Clone, Copy, Default)]
pub struct Reads {
    pub own: i64,
    pub connected: i64,
}

struct Failure {
    error: ApiError,
    /// The least wait before another try, if one is worth making.
    retry_after: Option<Duration>,
}

pub struct ApiClient {
    http: reqwest::Client,
    url: String,
    /// Kept out of errors, which may quote it.
    key: String,
    spacing: Duration,
    is_urgent: bool,
    next_slot: Mutex<Instant>,
    /// At that instant, the processor's clock showed at least that time.
    clock: Mutex<Option<(Instant, Timestamp)>>,
    reads: Mutex<Reads>,
}

impl ApiClient {
    pub fn new(url: &str, key: &str, requests_per_second: f64) -> anyhow::Result<Self> {
        Ok(Self {
            http: http::build(url, REQUEST_TIMEOUT)?,
            url: url.trim_end_matches('/').into(),
            key: key.into(),
            spacing: Duration::from_secs_f64(1.0 / requests_per_second),
            is_urgent: false,
            next_slot: Mutex::new(Instant::now()),
            clock: Mutex::new(None),
            reads: Mutex::default(),
        })
    }

    /// For calls that a buyer waits for. They are not paced, and none that might make a second object is repeated.
    pub fn urgent(url: &str, key: &str) -> anyhow::Result<Self> {
        Ok(Self { is_urgent: true, ..Self::new(url, key, f64::INFINITY)? })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    /// The requests made since the last call.
    pub fn take_reads(&self) -> Reads {
        std::mem::take(&mut self.reads.lock().unwrap())
    }

    /// Returns the reply's JSON, cleaned so that it can be stored.
    pub async fn call(
        &self,
        request: &ApiRequest,
        diagnose: fn(&ErrorReply) -> Diagnosis,
    ) -> Result<Dated<String>, ApiError> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            let Failure { error, retry_after } = match self.call_once(request, diagnose).await {
                Ok(reply) => return Ok(reply),
                Err(failure) => failure,
            };
            let wait = retry_after.and_then(|asked| match self.is_urgent {
                true => (attempts == 1 && request.is_safe_to_repeat()).then_some(URGENT_WAIT),
                false => Some(
                    asked
                        .min(RETRY_AFTER_MAX)
                        .max(Duration::from_millis(*WAITS_MS.get(attempts - 1)?)),
                ),
            });
            sleep(wait.ok_or(error)?).await;
        }
    }

    pub async fn read(
        &self,
        request: &ApiRequest,
        diagnose: fn(&ErrorReply) -> Diagnosis,
    ) -> Result<Dated<Value>, ApiError> {
        self.call(request, diagnose).await?.parse(request)
    }

    /// Reads one object. `None` if the processor does not know it.
    pub async fn retrieve(
        &self,
        request: &ApiRequest,
        diagnose: fn(&ErrorReply) -> Diagnosis,
    ) -> Result<Option<Dated<Value>>, ApiError> {
        match self.call(request, diagnose).await {
            Err(ApiError::Status { status: StatusCode::NOT_FOUND, .. }) => Ok(None),
            reply => reply?.parse(request).map(Some),
        }
    }

    async fn call_once(
        &self,
        request: &ApiRequest,
        diagnose: fn(&ErrorReply) -> Diagnosis,
    ) -> Result<Dated<String>, Failure> {
        sleep_until(self.take_slot(request)).await;
        let transient = |cause: String| Failure {
            error: request.failed(cause),
            retry_after: Some(Duration::ZERO),
        };
        let mut builder =
            self.http.request(request.method.clone(), format!("{}{}", self.url, request.path));
        for (name, value) in &request.headers {
            builder = builder.header(*name, value);
        }
        if let Some(body) = &request.body {
            builder = builder.body(body.clone());
        }
        let started = Instant::now();
        let response = builder.send().await.map_err(|error| transient(http::describe(error)))?;
        let (status, headers) = (response.status(), response.headers().clone());
        let date = headers
            .get("date")
            .and_then(|date| DateTime::parse_from_rfc2822(date.to_str().ok()?).ok());
        let (as_of, read_by) = self.date(started, date.map_or_else(Utc::now, |date| date.to_utc()));
        let body = http::read_up_to(response, REPLY_BYTES_MAX)
            .await
            .map_err(|error| transient(http::describe(error)))?;

        if !status.is_success() {
            let said = &body[..body.len().min(ERROR_BYTES_MAX)];
            let reply =
                ErrorReply { headers, body: serde_json::from_slice(said).unwrap_or_default() };
            return Err(self.refused(request, status, &reply, diagnose(&reply)));
        }
        if body.len() >= REPLY_BYTES_MAX {
            let error = request.failed(format!("the reply is over {REPLY_BYTES_MAX} bytes"));
            return Err(Failure { error, retry_after: None });
        }
        let json = json::clean(&body)
            .map_err(|error| transient(format!("the reply is not JSON: {error}")))?;
        if json.weight > REPLY_WEIGHT_MAX {
            let cause =
                "the reply has so many objects and values that reading it would take over 48 MiB";
            return Err(Failure { error: request.failed(cause.to_owned()), retry_after: None });
        }
        Ok(Dated { value: json.text.into_owned(), as_of, read_by })
    }

    /// Counts a request, and returns when it may be made.
    fn take_slot(&self, request: &ApiRequest) -> Instant {
        let reads = &mut *self.reads.lock().unwrap();
        *if request.for_connected_account { &mut reads.connected } else { &mut reads.own } += 1;
        let mut next_slot = self.next_slot.lock().unwrap();
        let slot = Instant::now().max(*next_slot);
        *next_slot = slot + self.spacing;
        slot
    }

    fn refused(
        &self,
        request: &ApiRequest,
        status: StatusCode,
        reply: &ErrorReply,
        diagnosis: Diagnosis,
    ) -> Failure {
        let account_gone = request.for_connected_account && diagnosis.account_gone;
        let detail = one_line(&diagnosis.detail.unwrap_or_default().replace(&self.key, "[key]"));
        let request = request.name();
        let error = match status {
            _ if account_gone => ApiError::AccountGone,
            StatusCode::UNAUTHORIZED => ApiError::BadKey { request },
            StatusCode::FORBIDDEN => ApiError::Forbidden { request, detail },
            _ => ApiError::Status { request, status, detail },
        };
        let usually = status.is_server_error() || matches!(status.as_u16(), 409 | 429);
        let asked = || http::retry_after(&reply.headers).unwrap_or_default();
        Failure { error, retry_after: diagnosis.retry.unwrap_or(usually).then(asked) }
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

/// An id as one path segment or query value. It can never change which path is called.
pub fn escaped(id: &str) -> Option<String> {
    let encoded: String = url::form_urlencoded::byte_serialize(id.as_bytes()).collect();
    (!matches!(id, "" | "." | "..")).then(|| encoded.replace('+', "%20"))
}

#[cfg(test)]
mod tests {
    use axum::http::HeaderMap;
    use axum::routing::post;

    use super::*;

    #[tokio::test]
    async fn a_provider_chooses_its_method_credentials_and_the_meaning_of_errors() {
        let echo = async |headers: HeaderMap, body: String| match headers["x-key"] == "secret" {
            true => (StatusCode::OK, body),
            false => (StatusCode::BAD_GATEWAY, r#"{"errors": ["not secret"]}"#.into()),
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client =
            ApiClient::new(&format!("http://{}", listener.local_addr().unwrap()), "secret", 1000.0)
                .unwrap();
        tokio::spawn(
            axum::serve(listener, axum::Router::new().route("/search", post(echo))).into_future(),
        );

        let diagnose = |reply: &ErrorReply| Diagnosis {
            detail: reply.body["errors"][0].as_str().map(String::from),
            retry: Some(false),
            account_gone: false,
        };
        let request = |key: &str| ApiRequest {
            method: Method::POST,
            path: "/search?page=2".into(),
            headers: vec![("x-key", key.into())],
            body: Some("[1]".into()),
            for_connected_account: false,
        };
        assert_eq!(client.call(&request("secret"), diagnose).await.unwrap().value, "[1]");
        let error = client.call(&request("wrong"), diagnose).await.err().unwrap();
        assert_eq!(error.to_string(), "POST /search answered 502 Bad Gateway: not [key]");
        assert_eq!(client.take_reads().own, 2);
    }
}
