//! Lemon Squeezy's checkout and customer portal. It sells by variant.

use std::sync::Arc;

use async_trait::async_trait;
use axum::http::StatusCode;
use chrono::{SecondsFormat, TimeDelta, Utc};
use serde_json::{Value, json};

use super::api::{LemonApi, MEDIA_TYPE, diagnose};
use crate::http::api_client::{ApiError, ApiRequest, escaped};
use crate::payload::fields::Fields;
use crate::providers::Api;
use crate::providers::checkout::{
    Buyer, CheckoutApi, CheckoutSpec, Link, Offer, Sale, SaleError, Trial, id_in,
    require_own_trial, url_in, without_nulls,
};

pub const SPEC: CheckoutSpec = CheckoutSpec {
    key: "any API key, since they have no permissions",
    connect: |client, options, _| Arc::new(LemonApi::new(client, options)),
};

/// A link can be paid any number of times until it expires, and cannot be ended sooner.
const LINK_LIFE: TimeDelta = TimeDelta::hours(1);

fn relation(list: &str, id: Option<String>) -> Value {
    json!({"data": {"type": list, "id": id}})
}

impl LemonApi {
    fn post(&self, list: &str, attributes: Value, relationships: Value) -> ApiRequest {
        let body = json!({"data": {"type": list, "attributes": attributes, "relationships": relationships}});
        self.get(format!("/v1/{list}")).post(MEDIA_TYPE, without_nulls(body))
    }
}

#[async_trait]
impl CheckoutApi for LemonApi {
    async fn account(&self) -> Result<Option<String>, ApiError> {
        self.key_owner().await
    }

    async fn offer(&self, variant_id: &str) -> Result<Option<Offer>, ApiError> {
        let Some(variant) = self.resource("variants", variant_id).await? else { return Ok(None) };
        let mut object = variant.value["attributes"].clone();
        let product_id = object.id("product_id");
        let Some(product) =
            self.resource("products", product_id.as_deref().unwrap_or_default()).await?
        else {
            return Ok(None);
        };
        object["store_id"] = product.value.at("attributes.store_id").clone();
        Ok(Some(Offer {
            price_id: Some(variant_id.into()),
            product_id,
            recurs: object["is_subscription"] == true,
            object,
        }))
    }

    fn check(&self, sale: &Sale) -> Result<(), SaleError> {
        let variant = if sale.offer.object["has_free_trial"] == true {
            &sale.offer.object
        } else {
            &Value::Null
        };
        require_own_trial(
            sale.trial,
            &variant["trial_interval"],
            &variant["trial_interval_count"],
        )?;
        sale.buyer.require_metadata_key()
    }

    /// Its customers have no metadata, so to make one is the only way to know that it is this user's.
    async fn create_customer(
        &self,
        offer: &Offer,
        buyer: Buyer<'_>,
        _: &str,
    ) -> Result<Option<String>, ApiError> {
        let Some(email) = buyer.email else { return Ok(None) };
        let store = json!({"store": relation("stores", offer.object.id("store_id"))});
        let request = self.post("customers", json!({"name": email, "email": email}), store);
        match self.client.retrieve(&request, diagnose).await {
            // The email is taken.
            Err(ApiError::Status { status: StatusCode::UNPROCESSABLE_ENTITY, .. }) => Ok(None),
            made => made?.map(|made| id_in(&request, &made.value, "data.id")).transpose(),
        }
    }

    async fn create_checkout(&self, sale: &Sale<'_>, _: &str) -> Result<Link, ApiError> {
        let Sale { offer, buyer, quantity, .. } = *sale;
        let variant = offer.price_id.as_ref().and_then(|id| id.parse::<u64>().ok());
        let expires_at = Utc::now() + LINK_LIFE;
        let attributes = json!({
            "product_options": {"enabled_variants": [variant], "redirect_url": sale.success_url},
            "checkout_options": (sale.trial == Trial::Skipped).then(|| json!({"skip_trial": true})),
            "checkout_data": {
                "email": buyer.email, "custom": buyer.metadata(),
                "variant_quantities": (quantity > 1).then(|| json!([{"variant_id": variant, "quantity": quantity}])),
            },
            "expires_at": expires_at.to_rfc3339_opts(SecondsFormat::Secs, true),
        });
        let relationships = json!({
            "store": relation("stores", offer.object.id("store_id")), "variant": relation("variants", offer.price_id.clone()),
        });
        let request = self.post("checkouts", attributes, relationships);
        let made = self.client.read(&request, diagnose).await?.value;
        let (id, url) =
            (id_in(&request, &made, "data.id")?, url_in(&request, &made, "data.attributes.url")?);
        Ok(Link { id, url, expires_at: Some(expires_at) })
    }

    async fn portal(&self, customer_id: &str, _: &str) -> Result<Option<String>, ApiError> {
        const PATH: &str = "data.attributes.urls.customer_portal";
        let Some(id) = escaped(customer_id) else { return Ok(None) };
        let request = self.get(format!("/v1/customers/{id}"));
        // It is null until they have subscribed.
        let customer = self
            .client
            .retrieve(&request, diagnose)
            .await?
            .filter(|reply| !reply.value.at(PATH).is_null());
        customer.map(|customer| url_in(&request, &customer.value, PATH)).transpose()
    }
}
