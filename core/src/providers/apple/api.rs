//! The App Store Server API. It lists notifications, and knows a purchase only by its id.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use axum::http::HeaderMap;
use chrono::Utc;
use rustls_pki_types::PrivatePkcs8KeyDer;
use rustls_pki_types::pem::PemObject;
use serde_json::{Value, json};

use super::chain::Verifier;
use super::jws::{ALGORITHM, SigningKey, open_notification, open_parts, pem_in};
use super::{objects, scheme};
use crate::billing::{Kind, Timestamp};
use crate::http::api_client::{
    ApiClient, ApiError, ApiRequest, Dated, Diagnosis, ErrorReply, escaped,
};
use crate::payload::fields::Fields;
use crate::providers::api::{Api, ApiSpec, ListedEvent, Listing, Page};
use crate::providers::content::{Account, Pointer};
use crate::signature::Options;

pub const SPEC: ApiSpec = ApiSpec {
    live_url: "https://api.storekit.apple.com",
    test_url: "https://api.storekit-sandbox.apple.com",
    // The sandbox allows 5, and production 50.
    requests_per_second: 4.0,
    needs_client_id: false,
    livemode_of_key: |_| None,
    connect: |client, options, _| {
        let keys = Tokens::new(client.key(), options)
            .and_then(|tokens| Ok((tokens, Verifier::new(options)?)));
        Box::new(AppleApi { client, keys })
    },
};

const TOKEN_LIFE_SECONDS: i64 = 300;
/// A day less than Apple keeps, since it refuses a period that begins too early.
const HISTORY_DAYS: u64 = 179;
const SANDBOX_HISTORY_DAYS: u64 = 29;
/// Errors that say "not found", and ask to be tried again.
const RETRYABLE: [i64; 3] = [4_040_002, 4_040_004, 4_040_006];

pub struct Tokens {
    key: SigningKey,
    header: Value,
    claims: Value,
}

impl Tokens {
    pub fn new(key: &str, options: &Options) -> Result<Self> {
        let setting = |name: &str| {
            options
                .get(name)
                .with_context(|| format!("`{name}` is missing, and `api_key` needs it"))
        };
        let key = pem_in(key).and_then(|pem| {
            SigningKey::from_pkcs8(
                PrivatePkcs8KeyDer::from_pem_slice(&pem)
                    .ok()
                    .context("it holds no private key")?
                    .secret_pkcs8_der(),
            )
        });
        Ok(Self {
            key: key.context("it must be the .p8 file of an In-App Purchase key")?,
            header: json!({"alg": ALGORITHM, "typ": "JWT", "kid": setting("key_id")?}),
            claims: json!({"iss": setting("issuer_id")?, "bid": setting("bundle_id")?, "aud": "appstoreconnect-v1"}),
        })
    }

    fn fresh(&self) -> Result<String> {
        let (mut claims, now) = (self.claims.clone(), Utc::now().timestamp());
        (claims["iat"], claims["exp"]) = (now.into(), (now + TOKEN_LIFE_SECONDS).into());
        self.key.sign(&self.header, &claims)
    }
}

struct AppleApi {
    client: Arc<ApiClient>,
    /// Their files were readable when the config was checked.
    keys: Result<(Tokens, Verifier)>,
}

fn diagnose(reply: &ErrorReply) -> Diagnosis {
    let is_retryable =
        reply.body["errorCode"].as_i64().is_some_and(|code| RETRYABLE.contains(&code));
    Diagnosis {
        detail: reply.body.text("errorMessage"),
        retry: is_retryable.then_some(true),
        ..Diagnosis::default()
    }
}

impl AppleApi {
    fn get(&self, path: String) -> Result<(ApiRequest, &Verifier), ApiError> {
        let mut request = ApiRequest { path, ..ApiRequest::default() };
        let (tokens, verifier) =
            self.keys.as_ref().map_err(|cause| request.failed(format!("{cause:#}")))?;
        request.headers = vec![(
            "authorization",
            format!("Bearer {}", tokens.fresh().map_err(|cause| request.failed(cause))?),
        )];
        Ok((request, verifier))
    }

    /// Each notification as it was signed, and decoded. A cursor holds its period, which must not change between pages.
    async fn history(
        &self,
        period: RangeInclusive<Timestamp>,
        page: Option<&str>,
    ) -> Result<Page<(String, Dated<Value>)>, ApiError> {
        let first = (
            period.start().timestamp_millis(),
            period.end().timestamp_millis() + 1,
            None::<String>,
        );
        let (start, end, token) =
            page.and_then(|page| serde_json::from_str(page).ok()).unwrap_or(first);
        let query = token
            .as_deref()
            .and_then(escaped)
            .map(|token| format!("?paginationToken={token}"))
            .unwrap_or_default();
        let (request, verifier) = self.get(format!("/inApps/v1/notifications/history{query}"))?;
        let request = request.post("application/json", json!({"startDate": start, "endDate": end}));
        let reply = self.client.read(&request, diagnose).await?;
        let open = |item: &Value| {
            let signed = item.text("signedPayload").unwrap_or_default();
            let opened =
                open_notification(&signed, |token| verifier.open(token, Utc::now().timestamp()));
            Ok((signed, reply.with(opened.map_err(|cause| request.failed(cause))?)))
        };
        let items = reply
            .items(&request, "notificationHistory")?
            .iter()
            .map(open)
            .collect::<Result<_, ApiError>>()?;
        let next = match (reply.value.flag("hasMore"), reply.value.text("paginationToken")) {
            (Some(false), _) => None,
            (Some(true), Some(token)) => Some(json!([start, end, token]).to_string()),
            _ => return Err(request.failed("the reply does not say where the list goes on")),
        };
        Ok(Page::new(items, next))
    }
}

#[async_trait]
impl Api for AppleApi {
    fn event_retention(&self) -> Option<Duration> {
        Some(Duration::from_hours(
            24 * if self.client.url() == SPEC.test_url {
                SANDBOX_HISTORY_DAYS
            } else {
                HISTORY_DAYS
            },
        ))
    }

    async fn list_events(
        &self,
        _: &Account,
        period: RangeInclusive<Timestamp>,
        page: Option<&str>,
    ) -> Result<Page<ListedEvent>, ApiError> {
        let Page { items, next, .. } = self.history(period, page).await?;
        let event = |(signed, _)| ListedEvent {
            headers: HeaderMap::new(),
            body: json!({"signedPayload": signed}).to_string(),
        };
        Ok(Page::new(items.into_iter().map(event).collect(), next))
    }

    fn swept_listings(&self) -> Vec<Listing> {
        Vec::new()
    }

    /// No call lists all purchases, so a backfill has only those of which Apple has told lately.
    fn all_listings(&self) -> Vec<Listing> {
        vec!["notification".into()]
    }

    fn has_empty_pages(&self, _: Option<&str>) -> bool {
        true
    }

    async fn list(
        &self,
        _: &Account,
        _: &str,
        page: Option<&str>,
    ) -> Result<Page<Dated<Value>>, ApiError> {
        let now = Utc::now();
        let Page { items, next, .. } =
            self.history(now - self.event_retention().unwrap_or_default()..=now, page).await?;
        Ok(Page::new(
            items
                .into_iter()
                .map(|(_, opened)| opened)
                .filter(|one| self.id_of(&one.value).is_some())
                .collect(),
            next,
        ))
    }

    async fn retrieve(
        &self,
        _: &Account,
        pointer: &Pointer,
    ) -> Result<Option<Dated<Value>>, ApiError> {
        let list = match pointer.kind {
            Some(Kind::Subscription) => "subscriptions",
            Some(Kind::Payment | Kind::Invoice) | None => "transactions",
            _ => return Ok(None),
        };
        let Some(id) = escaped(&pointer.id) else { return Ok(None) };
        let (request, verifier) = self.get(format!("/inApps/v1/{list}/{id}"))?;
        let Some(reply) = self.client.retrieve(&request, diagnose).await? else { return Ok(None) };
        let data = match list {
            "transactions" => Some(&reply.value),
            _ => (reply
                .items(&request, "data")?
                .iter()
                .flat_map(|group| group.list("lastTransactions")))
            .find(|one| one["originalTransactionId"] == pointer.id),
        };
        let Some(data) = data else { return Ok(None) };
        let found =
            open_parts(json!({"data": data}), |token| verifier.open(token, Utc::now().timestamp()))
                .map_err(|cause| request.failed(cause))?;
        match self.id_of(&found) == Some(pointer.id.clone()) {
            true => Ok(Some(reply.with(found))),
            false => Err(request.failed("the reply is not the object that was asked for")),
        }
    }

    fn id_of(&self, object: &Value) -> Option<String> {
        objects::subject(object).map(|(_, id)| id)
    }

    fn livemode_of(&self, object: &Value) -> Option<bool> {
        scheme::livemode_of(object.at("data.transactionInfo.environment"))
    }
}
