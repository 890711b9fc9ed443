//! Calls PayPal's API with a token, and gets a new one when that has run out.

use std::sync::Arc;

use axum::http::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::objects;
use crate::billing::{Key, Kind};
use crate::http::api_client::{
    ApiClient, ApiError, ApiRequest, Dated, Diagnosis, ErrorReply, escaped,
};
use crate::payload::fields::Fields;
use crate::providers::fetched::{basic_authorization, labelled, no_lines};
use crate::signature::Options;

/// Each type of resource, and the path of one.
const PATHS: [(&str, &str); 8] = [
    ("subscription", "/v1/billing/subscriptions"),
    ("plan", "/v1/billing/plans"),
    ("product", "/v1/catalogs/products"),
    ("sale", "/v1/payments/sale"),
    ("capture", "/v2/payments/captures"),
    ("refund", "/v2/payments/refunds"),
    ("dispute", "/v1/customer/disputes"),
    ("order", "/v2/checkout/orders"),
];

pub struct Client {
    client: Arc<ApiClient>,
    credentials: String,
    token: Mutex<Option<String>>,
}

fn diagnose(reply: &ErrorReply) -> Diagnosis {
    let parts = ["name", "message", "error_description"].map(|field| reply.body.text(field));
    let detail = Vec::from_iter(parts.into_iter().flatten()).join(": ");
    Diagnosis { detail: Some(detail), ..Diagnosis::default() }
}

/// The request for a path, as an error names it.
pub fn named(path: &str) -> ApiRequest {
    ApiRequest { path: path.into(), ..ApiRequest::default() }
}

/// `None` if PayPal does not know the object.
pub fn unless_unknown<T>(read: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match read {
        Err(ApiError::Status { status: StatusCode::NOT_FOUND, .. }) => Ok(None),
        read => read.map(Some),
    }
}

/// Whether this path will not give the object, though another may.
fn is_withheld(error: &ApiError) -> bool {
    error.is_refusal()
        || error.is_hopeless()
        || matches!(error, ApiError::Status { status: StatusCode::GONE, .. })
}

/// The query of a reply's link to its next page. Only that is used, so a link cannot lead elsewhere.
pub fn next_query(reply: &Value, path: &str) -> Result<Option<String>, ApiError> {
    let query = |link: &Value| {
        let parts = link["href"].as_str().and_then(|href| href.split_once('?'));
        let (_, query) = parts.ok_or_else(|| named(path).failed("the next page has no query"))?;
        Ok(query.into())
    };
    reply.list("links").iter().find(|link| link["rel"] == "next").map(query).transpose()
}

impl Client {
    pub fn new(client: Arc<ApiClient>, options: &Options) -> Self {
        Self { credentials: basic_authorization(&client, options), client, token: Mutex::default() }
    }

    /// A new one, if `refused` is the one that we have.
    async fn token(&self, refused: Option<&str>) -> Result<String, ApiError> {
        let mut token = self.token.lock().await;
        if let Some(token) = token.as_ref().filter(|token| Some(token.as_str()) != refused) {
            return Ok(token.clone());
        }
        let request = ApiRequest {
            method: Method::POST,
            path: "/v1/oauth2/token".into(),
            headers: vec![
                ("authorization", self.credentials.clone()),
                ("content-type", "application/x-www-form-urlencoded".into()),
            ],
            body: Some("grant_type=client_credentials".into()),
            ..ApiRequest::default()
        };
        let reply = self.client.read(&request, diagnose).await?;
        let fresh = reply
            .value
            .text("access_token")
            .ok_or_else(|| request.failed("the reply has no token"))?;
        Ok(token.insert(fresh).clone())
    }

    pub async fn get(&self, path: &str) -> Result<Dated<Value>, ApiError> {
        let request = |token: &str| ApiRequest {
            path: path.into(),
            headers: vec![
                ("authorization", format!("Bearer {token}")),
                ("prefer", "return=representation".into()),
            ],
            ..ApiRequest::default()
        };
        let token = self.token(None).await?;
        match self.client.read(&request(&token), diagnose).await {
            Err(ApiError::BadKey { .. }) => {
                self.client.read(&request(&self.token(Some(&token)).await?), diagnose).await
            }
            reply => reply,
        }
    }

    pub async fn resource(&self, r#type: &str, id: &str) -> Result<Dated<Value>, ApiError> {
        let collection = PATHS.iter().find(|(known, _)| *known == r#type).map(|(_, path)| path);
        let Some((collection, escaped)) = collection.zip(escaped(id)) else {
            let (request, detail) = (format!("GET {type}"), "it has no address".into());
            return Err(ApiError::Status { request, status: StatusCode::NOT_FOUND, detail });
        };
        // Unless it is asked for, nothing says when a subscription began to fail.
        let query = if r#type == "subscription" { "?fields=last_failed_payment" } else { "" };
        let path = format!("{collection}/{escaped}{query}");
        let reply = self.get(&path).await?;
        if objects::id_of(r#type, &reply.value).as_deref() != Some(id) {
            return Err(named(&path).failed("the reply is not the object that was asked for"));
        }
        Ok(reply.with(labelled(r#type, Some(id.into()), reply.value.clone())))
    }

    /// A payment as the first of these types that PayPal gives. The path of sales is deprecated, and
    /// knows only some of them.
    pub async fn payment(&self, types: [&str; 2], id: &str) -> Result<Dated<Value>, ApiError> {
        match self.resource(types[0], id).await {
            Err(first) if is_withheld(&first) => match self.resource(types[1], id).await {
                // The capture's error is the one that is told.
                Err(second) if is_withheld(&second) && types[1] == "sale" => Err(first),
                second => second,
            },
            first => first,
        }
    }

    pub async fn lines(&self, lines_id: &str) -> Result<Dated<Value>, ApiError> {
        let Some(order) = unless_unknown(
            self.resource("order", lines_id.trim_end_matches(Key::LINES_SUFFIX)).await,
        )?
        else {
            return Ok(no_lines(lines_id));
        };
        let units = order
            .value
            .list("data.purchase_units")
            .iter()
            .map(|unit| json!({"items": unit["items"], "amount": unit["amount"]}));
        let items = json!({"purchase_units": Value::from_iter(units)});
        Ok(order.with(labelled(Kind::lines().as_str(), Some(lines_id.into()), items)))
    }
}
