//! Polar's checkout and customer portal. It sells by product.

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Value, json};

use super::api::{PolarApi, diagnose};
use crate::http::api_client::{ApiError, ApiRequest, escaped};
use crate::payload::fields::Fields;
use crate::providers::Api;
use crate::providers::checkout::{
    CheckoutApi, CheckoutSpec, Link, LinkState, Offer, Sale, SaleError, Trial, id_in, url_in,
    without_nulls,
};

pub const SPEC: CheckoutSpec = CheckoutSpec {
    key: "an organization token with products:read, checkouts:write and customer_sessions:write",
    connect: |client, _, _| Arc::new(PolarApi { client, endpoint_id: None }),
};

/// The field of a checkout that holds this product's quantity, if it has one.
fn quantity_field(offer: &Offer) -> Option<&'static str> {
    offer.object.list("prices").iter().find_map(|price| match price["amount_type"].as_str()? {
        "seat_based" => Some("seats"),
        "unit_based" => Some("units"),
        _ => None,
    })
}

impl PolarApi {
    fn post(&self, path: &str, body: Value) -> ApiRequest {
        self.get(path.into()).post("application/json", without_nulls(body))
    }

    async fn one_of(&self, list: &str, id: &str) -> Result<Option<Value>, ApiError> {
        let Some(id) = escaped(id) else { return Ok(None) };
        Ok(self
            .client
            .retrieve(&self.get(format!("/v1/{list}/{id}")), diagnose)
            .await?
            .map(|reply| reply.value))
    }
}

#[async_trait]
impl CheckoutApi for PolarApi {
    async fn account(&self) -> Result<Option<String>, ApiError> {
        self.key_owner().await
    }

    async fn offer(&self, product: &str) -> Result<Option<Offer>, ApiError> {
        Ok(self.one_of("products", product).await?.map(|object| Offer {
            price_id: None,
            product_id: Some(product.into()),
            recurs: object["is_recurring"] == true,
            object,
        }))
    }

    fn check(&self, sale: &Sale) -> Result<(), SaleError> {
        if sale.quantity > 1 && quantity_field(sale.offer).is_none() {
            return Err(SaleError::Unsupported(
                "this product is priced by neither seat nor unit, so `quantity` must be 1".into(),
            ));
        }
        // A customer that Polar finds by the email that was typed does not get the external id.
        sale.buyer.require_metadata_key()
    }

    async fn create_checkout(&self, sale: &Sale<'_>, _: &str) -> Result<Link, ApiError> {
        let Sale { offer, buyer, .. } = sale;
        let mut checkout = json!({
            "products": [offer.product_id], "metadata": buyer.metadata(), "customer_ip_address": sale.ip_address,
            "success_url": sale.success_url, "return_url": sale.cancel_url,
        });
        match buyer.customer_id {
            Some(id) => checkout["customer_id"] = json!(id),
            // Polar makes the customer when they pay, and gives these only to a new one.
            None => {
                checkout["external_customer_id"] = json!(buyer.user_id);
                (checkout["customer_email"], checkout["customer_metadata"]) =
                    (json!(buyer.email), buyer.metadata());
            }
        }
        quantity_field(offer).into_iter().for_each(|field| checkout[field] = json!(sale.quantity));
        match sale.trial {
            Trial::Usual => {}
            Trial::Days(days) => {
                (checkout["trial_interval"], checkout["trial_interval_count"]) =
                    (json!("day"), json!(days))
            }
            Trial::Skipped => checkout["allow_trial"] = json!(false),
        }
        let request = self.post("/v1/checkouts/", checkout);
        let made = self.client.read(&request, diagnose).await?.value;
        Ok(Link {
            id: id_in(&request, &made, "id")?,
            url: url_in(&request, &made, "url")?,
            expires_at: made.time("expires_at"),
        })
    }

    async fn link_status(&self, id: &str) -> Result<Option<String>, ApiError> {
        Ok(self.one_of("checkouts", id).await?.and_then(|checkout| checkout.text("status")))
    }

    fn link_state(&self, status: &str) -> LinkState {
        match status {
            "open" => LinkState::Open,
            "expired" | "failed" => LinkState::Closed,
            _ => LinkState::Used,
        }
    }

    async fn portal(
        &self,
        customer_id: &str,
        return_url: &str,
    ) -> Result<Option<String>, ApiError> {
        let request = self.post(
            "/v1/customer-sessions/",
            json!({"customer_id": customer_id, "return_url": return_url}),
        );
        url_in(&request, &self.client.read(&request, diagnose).await?.value, "customer_portal_url")
            .map(Some)
    }
}
