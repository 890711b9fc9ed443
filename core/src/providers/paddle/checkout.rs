//! Paddle's checkout, which is a transaction, and its customer portal.

use std::sync::Arc;

use async_trait::async_trait;
use axum::http::StatusCode;
use chrono::{TimeDelta, Utc};
use serde_json::{Value, json};

use super::api::{PaddleApi, diagnose};
use crate::http::api_client::{ApiError, ApiRequest, escaped};
use crate::payload::fields::Fields;
use crate::providers::checkout::{
    Buyer, CheckoutApi, CheckoutSpec, Link, LinkState, Offer, Sale, SaleError, Trial, id_in,
    require_own_trial, url_in, without_nulls,
};

pub const SPEC: CheckoutSpec = CheckoutSpec {
    key: "a key with price.read, customer.write, transaction.write and customer_portal_session.write",
    connect: |client, _, _| Arc::new(PaddleApi(client)),
};

/// A transaction never expires, so the same one is handed out for this long.
const REUSED_FOR: TimeDelta = TimeDelta::days(7);

impl PaddleApi {
    fn post(&self, path: &str, body: Value) -> ApiRequest {
        self.get(path.into()).post("application/json", without_nulls(body))
    }

    async fn one_of(&self, list: &str, id: &str) -> Result<Option<Value>, ApiError> {
        let Some(id) = escaped(id) else { return Ok(None) };
        let reply = self.0.retrieve(&self.get(format!("/{list}/{id}")), diagnose).await?;
        Ok(reply.map(|mut reply| reply.value["data"].take()))
    }
}

#[async_trait]
impl CheckoutApi for PaddleApi {
    async fn offer(&self, price: &str) -> Result<Option<Offer>, ApiError> {
        Ok(self.one_of("prices", price).await?.map(|object| Offer {
            price_id: Some(price.into()),
            product_id: object.id("product_id"),
            recurs: object["billing_cycle"].is_object(),
            object,
        }))
    }

    fn check(&self, sale: &Sale) -> Result<(), SaleError> {
        let own = &sale.offer.object["trial_period"];
        if sale.trial == Trial::Skipped && own.is_object() {
            return Err(SaleError::TrialUsed);
        }
        require_own_trial(sale.trial, &own["interval"], &own["frequency"])?;
        sale.buyer.require_metadata_key()
    }

    async fn create_customer(
        &self,
        _: &Offer,
        buyer: Buyer<'_>,
        _: &str,
    ) -> Result<Option<String>, ApiError> {
        let Some(email) = buyer.email else { return Ok(None) };
        let request =
            self.post("/customers", json!({"email": email, "custom_data": buyer.metadata()}));
        let refusal = match self.0.read(&request, diagnose).await {
            Err(ApiError::Status { status: StatusCode::CONFLICT, detail, .. }) => detail,
            made => return id_in(&request, &made?.value, "data.id").map(Some),
        };
        // The email is taken, and the refusal says by whom. That is this user's if our own reply was lost.
        let mut words = refusal.split(|one: char| !one.is_ascii_alphanumeric() && one != '_');
        let Some(id) = words.find(|word| word.starts_with("ctm_")) else { return Ok(None) };
        let customer = self.one_of("customers", id).await?.unwrap_or_default();
        let is_theirs =
            buyer.metadata_key().is_some_and(|key| customer["custom_data"][key] == buyer.user_id);
        Ok(is_theirs.then(|| id.into()))
    }

    async fn create_checkout(&self, sale: &Sale<'_>, _: &str) -> Result<Link, ApiError> {
        let request = self.post(
            "/transactions",
            json!({
                "items": [{"price_id": sale.offer.price_id, "quantity": sale.quantity}],
                "customer_id": sale.buyer.customer_id, "custom_data": sale.buyer.metadata(),
            }),
        );
        let made = self.0.read(&request, diagnose).await?.value;
        let (id, url) =
            (id_in(&request, &made, "data.id")?, url_in(&request, &made, "data.checkout.url")?);
        Ok(Link { id, url, expires_at: Some(Utc::now() + REUSED_FOR) })
    }

    async fn link_status(&self, id: &str) -> Result<Option<String>, ApiError> {
        Ok(self
            .one_of("transactions", id)
            .await?
            .and_then(|transaction| transaction.text("status")))
    }

    fn link_state(&self, status: &str) -> LinkState {
        match status {
            "draft" | "ready" => LinkState::Open,
            "canceled" => LinkState::Closed,
            _ => LinkState::Used,
        }
    }

    async fn portal(&self, customer_id: &str, _: &str) -> Result<Option<String>, ApiError> {
        let Some(id) = escaped(customer_id) else { return Ok(None) };
        let request = self.post(&format!("/customers/{id}/portal-sessions"), json!({}));
        url_in(
            &request,
            &self.0.read(&request, diagnose).await?.value,
            "data.urls.general.overview",
        )
        .map(Some)
    }
}
