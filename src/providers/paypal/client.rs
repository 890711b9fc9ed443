//! Calls PayPal's API with a token, and gets a new one when that has run out.

use std::sync::Arc;

use axum::http::Method;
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
    Diagnosis {
        detail: reply.body.text("message").or(reply.body.text("error_description")),
        ..Diagnosis::default()
    }
}

/// The query of a reply's link to its next page. Only that is used, so a link cannot lead elsewhere.
pub fn next_query(reply: &Value) -> Option<String> {
    let link = reply.list("links").iter().find(|link| link["rel"] == "next")?;
    Some(link["href"].as_str()?.split_once('?')?.1.into())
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

    /// `None` if there is nothing at the path.
    async fn find(&self, path: &str) -> Result<Option<Dated<Value>>, ApiError> {
        match self.get(path).await {
            Err(error @ ApiError::Status { .. }) if error.is_refusal() => Ok(None),
            reply => reply.map(Some),
        }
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

    pub async fn resource(&self, r#type: &str, id: &str) -> Result<Option<Dated<Value>>, ApiError> {
        let Some(((_, path), id)) =
            PATHS.iter().find(|(known, _)| *known == r#type).zip(escaped(id))
        else {
            return Ok(None);
        };
        let label = |reply: Dated<Value>| {
            reply.with(labelled(r#type, objects::id_of(r#type, &reply.value), reply.value.clone()))
        };
        Ok(self.find(&format!("{path}/{id}")).await?.map(label))
    }

    pub async fn lines(&self, lines_id: &str) -> Result<Dated<Value>, ApiError> {
        let Some(order) =
            self.resource("order", lines_id.trim_end_matches(Key::LINES_SUFFIX)).await?
        else {
            return Ok(no_lines(lines_id));
        };
        let units = order
            .value
            .list("data.purchase_units")
            .iter()
            .map(|unit| json!({"items": unit["items"]}));
        let items = json!({"purchase_units": Value::from_iter(units)});
        Ok(order.with(labelled(Kind::lines().as_str(), Some(lines_id.into()), items)))
    }
}
