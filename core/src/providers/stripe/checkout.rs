//! Stripe's Checkout and customer portal.

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Value, json};
use url::form_urlencoded::Serializer;

use super::api::{StripeApi, diagnose};
use crate::billing::Item;
use crate::http::api_client::{ApiError, ApiRequest, IDEMPOTENCY_KEY, escaped};
use crate::payload::fields::Fields;
use crate::providers::checkout::{
    Buyer, CheckoutApi, CheckoutSpec, Link, LinkState, Offer, Sale, Trial, id_in, url_in,
};
use crate::providers::{Account, Api};

pub const SPEC: CheckoutSpec = CheckoutSpec {
    key: "a restricted key that writes Customers, Checkout Sessions and the Customer portal, and reads Prices",
    connect: |client, _, own| Arc::new(StripeApi::new(client, own)),
};

/// A session's webhook does not say what it sold, so its metadata does.
pub fn describe_sale(
    metadata: &mut Value,
    product_id: Option<&str>,
    price_id: Option<&str>,
    quantity: u32,
) {
    (metadata["product_id"], metadata["tallyhook_price_id"]) = (json!(product_id), json!(price_id));
    metadata["tallyhook_quantity"] = json!(quantity.to_string());
}

pub fn described_sale(session: &Value) -> Option<Item> {
    Some(Item {
        price_id: Some(session.id("metadata.tallyhook_price_id")?),
        product_id: session.id("metadata.product_id"),
        quantity: session.id("metadata.tallyhook_quantity").and_then(|text| text.parse().ok()),
    })
}

/// Stripe takes nested values as `a[b][0]=c`.
fn encode(form: &mut Serializer<String>, name: &str, value: &Value) {
    match value {
        Value::Null => {}
        Value::Object(fields) if name.is_empty() => {
            fields.iter().for_each(|(key, value)| encode(form, key, value))
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(key, value)| encode(form, &format!("{name}[{key}]"), value))
        }
        Value::Array(items) => items
            .iter()
            .enumerate()
            .for_each(|(at, item)| encode(form, &format!("{name}[{at}]"), item)),
        Value::String(text) => drop(form.append_pair(name, text)),
        other => drop(form.append_pair(name, &other.to_string())),
    }
}

impl StripeApi {
    fn post(&self, path: &str, parameters: Value, attempt: Option<&str>) -> ApiRequest {
        let mut form = Serializer::new(String::new());
        encode(&mut form, "", &parameters);
        let body = form.finish();
        let mut request = self.get(&Account::default(), path.into());
        // Stripe refuses a key that comes again with other parameters.
        let key =
            attempt.map(|attempt| format!("{attempt}-{:08x}", crc32fast::hash(body.as_bytes())));
        request.headers.extend(key.map(|key| (IDEMPOTENCY_KEY, key)));
        request.post("application/x-www-form-urlencoded", body)
    }

    async fn one_of(&self, list: &str, id: &str) -> Result<Option<Value>, ApiError> {
        let Some(id) = escaped(id) else { return Ok(None) };
        let request = self.get(&Account::default(), format!("/v1/{list}/{id}"));
        Ok(self.client.retrieve(&request, diagnose).await?.map(|reply| reply.value))
    }
}

#[async_trait]
impl CheckoutApi for StripeApi {
    async fn account(&self) -> Result<Option<String>, ApiError> {
        self.key_owner().await
    }

    async fn offer(&self, price: &str) -> Result<Option<Offer>, ApiError> {
        Ok(self.one_of("prices", price).await?.map(|object| Offer {
            price_id: Some(price.into()),
            product_id: object.id("product"),
            recurs: object["recurring"].is_object() || object["type"] == "recurring",
            object,
        }))
    }

    async fn create_customer(
        &self,
        _: &Offer,
        buyer: Buyer<'_>,
        attempt: &str,
    ) -> Result<Option<String>, ApiError> {
        let request = self.post(
            "/v1/customers",
            json!({"email": buyer.email, "metadata": buyer.metadata()}),
            Some(attempt),
        );
        id_in(&request, &self.client.read(&request, diagnose).await?.value, "id").map(Some)
    }

    async fn create_checkout(&self, sale: &Sale<'_>, attempt: &str) -> Result<Link, ApiError> {
        let Sale { offer, buyer, quantity, .. } = *sale;
        let is_metered = offer.object.at("recurring.usage_type") == "metered";
        let mut session = json!({
            "customer": buyer.customer_id, "client_reference_id": buyer.reference(), "metadata": buyer.metadata(),
            "line_items": [{"price": offer.price_id, "quantity": (!is_metered).then_some(quantity)}],
            "success_url": sale.success_url, "cancel_url": sale.cancel_url,
        });
        describe_sale(
            &mut session["metadata"],
            offer.product_id.as_deref(),
            offer.price_id.as_deref(),
            quantity,
        );
        let (mode, made) = if offer.recurs {
            ("subscription", "subscription_data")
        } else {
            ("payment", "payment_intent_data")
        };
        (session["mode"], session[made]) = (json!(mode), json!({"metadata": buyer.metadata()}));
        if let Trial::Days(days) = sale.trial {
            session[made]["trial_period_days"] = json!(days);
        }
        let request = self.post("/v1/checkout/sessions", session, Some(attempt));
        let made = self.client.read(&request, diagnose).await?.value;
        Ok(Link {
            id: id_in(&request, &made, "id")?,
            url: url_in(&request, &made, "url")?,
            expires_at: made.time("expires_at"),
        })
    }

    async fn link_status(&self, id: &str) -> Result<Option<String>, ApiError> {
        Ok(self.one_of("checkout/sessions", id).await?.and_then(|session| session.text("status")))
    }

    fn link_state(&self, status: &str) -> LinkState {
        match status {
            "open" => LinkState::Open,
            "expired" | "failed" => LinkState::Closed,
            _ => LinkState::Used,
        }
    }

    async fn expire(&self, id: &str) -> Result<(), ApiError> {
        let path = format!("/v1/checkout/sessions/{}/expire", escaped(id).unwrap_or_default());
        self.client.retrieve(&self.post(&path, Value::Null, None), diagnose).await.map(drop)
    }

    async fn portal(
        &self,
        customer_id: &str,
        return_url: &str,
    ) -> Result<Option<String>, ApiError> {
        let request = self.post(
            "/v1/billing_portal/sessions",
            json!({"customer": customer_id, "return_url": return_url}),
            None,
        );
        url_in(&request, &self.client.read(&request, diagnose).await?.value, "url").map(Some)
    }
}
