//! All that tallyhook ever writes to a processor: customers, checkouts and portal sessions.

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Value, json};

use crate::billing::Timestamp;
use crate::http::api_client::{ApiClient, ApiError, ApiRequest};
use crate::http::client::check_url;
use crate::payload::fields::Fields;
use crate::signature::Options;

pub struct CheckoutSpec {
    /// What goes in `write_key`, with its permissions.
    pub key: &'static str,
    pub connect: Connect,
}

/// The last argument is the setting `account`.
type Connect = fn(Arc<ApiClient>, &Options, Option<&str>) -> Arc<dyn CheckoutApi>;

/// Something that the processor sells.
#[derive(Default)]
pub struct Offer {
    pub price_id: Option<String>,
    pub product_id: Option<String>,
    pub recurs: bool,
    /// The processor's own description of it.
    pub object: Value,
}

#[derive(Clone, Copy)]
pub struct Buyer<'a> {
    pub user_id: &'a str,
    /// The policy's.
    pub user_keys: &'a [String],
    pub email: Option<&'a str>,
    pub customer_id: Option<&'a str>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Trial {
    /// Whatever the price itself has.
    Usual,
    Days(u32),
    Skipped,
}

pub struct Sale<'a> {
    pub offer: &'a Offer,
    pub buyer: Buyer<'a>,
    pub quantity: u32,
    pub trial: Trial,
    pub success_url: &'a str,
    pub cancel_url: Option<&'a str>,
    pub ip_address: Option<&'a str>,
}

pub struct Link {
    pub id: String,
    pub url: String,
    pub expires_at: Option<Timestamp>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LinkState {
    Open,
    /// The buyer has been through it, though the money may still be on its way.
    Used,
    Closed,
}

#[derive(Debug, thiserror::Error)]
pub enum SaleError {
    #[error(transparent)]
    Api(#[from] ApiError),
    /// The processor has no way to do what was asked.
    #[error("{0}")]
    Unsupported(String),
    #[error(
        "this user has had their trial, and the price's own cannot be skipped; sell them a price that has none"
    )]
    TrialUsed,
}

/// `attempt` is the same when a call is repeated because its reply was lost.
#[async_trait]
pub trait CheckoutApi: Send + Sync {
    /// As [`super::Api::key_owner`].
    async fn account(&self) -> Result<Option<String>, ApiError> {
        Ok(None)
    }

    /// `None` if the processor has no such thing.
    async fn offer(&self, price: &str) -> Result<Option<Offer>, ApiError>;

    /// Refuses what cannot be sold as it was asked for, before anything is made.
    fn check(&self, _sale: &Sale) -> Result<(), SaleError> {
        Ok(())
    }

    /// `None` leaves it to the checkout. It is never a customer that somebody else made with this email.
    async fn create_customer(
        &self,
        _offer: &Offer,
        _buyer: Buyer<'_>,
        _attempt: &str,
    ) -> Result<Option<String>, ApiError> {
        Ok(None)
    }

    async fn create_checkout(&self, sale: &Sale<'_>, attempt: &str) -> Result<Link, ApiError>;

    /// `None` if the processor does not say.
    async fn link_status(&self, _id: &str) -> Result<Option<String>, ApiError> {
        Ok(None)
    }

    /// What a status means, whether it came from `link_status` or from a webhook.
    fn link_state(&self, _status: &str) -> LinkState {
        LinkState::Open
    }

    /// It does nothing where a link cannot be ended.
    async fn expire(&self, _id: &str) -> Result<(), ApiError> {
        Ok(())
    }

    /// `None` if the customer has nothing to manage.
    async fn portal(&self, customer_id: &str, return_url: &str)
    -> Result<Option<String>, ApiError>;
}

impl Buyer<'_> {
    pub fn metadata_key(&self) -> Option<&str> {
        self.user_keys.iter().find_map(|key| key.strip_prefix("metadata."))
    }

    pub fn metadata(&self) -> Value {
        Value::from_iter(self.metadata_key().map(|key| (key, json!(self.user_id))))
    }

    /// The user's id, if the policy reads it from a reference.
    pub fn reference(&self) -> Option<&str> {
        self.user_keys.iter().any(|key| key == "reference").then_some(self.user_id)
    }

    /// For a processor at which nothing else would tell whose the sale is.
    pub(super) fn require_metadata_key(&self) -> Result<(), SaleError> {
        let advice = "this processor passes the user's id on only in metadata; add `metadata.user_id` to the policy's `user_keys`";
        self.metadata_key().map(drop).ok_or(SaleError::Unsupported(advice.into()))
    }
}

/// For a processor whose trials belong to its prices. `unit` and `count` are the length of this one's.
pub(super) fn require_own_trial(
    trial: Trial,
    unit: &Value,
    count: &Value,
) -> Result<(), SaleError> {
    let days_in_unit = [("day", 1), ("week", 7), ("month", 30), ("year", 365)];
    let days = days_in_unit
        .iter()
        .find(|(name, _)| unit == name)
        .zip(count.as_u64())
        .map(|((_, days), count)| days * count);
    match trial {
        Trial::Days(wanted) if days != Some(wanted.into()) => Err(SaleError::Unsupported(format!(
            "at this processor a trial belongs to the price, and this one has {} days; leave out `trial_days`",
            days.unwrap_or(0)
        ))),
        _ => Ok(()),
    }
}

pub(super) fn id_in(request: &ApiRequest, reply: &Value, path: &str) -> Result<String, ApiError> {
    reply.id(path).ok_or_else(|| request.failed(format!("the reply has no `{path}`")))
}

/// A buyer's browser is sent there, so it must be a web address.
pub(super) fn url_in(request: &ApiRequest, reply: &Value, path: &str) -> Result<String, ApiError> {
    let url = reply.text(path).filter(|url| check_url(path, url).is_ok());
    url.ok_or_else(|| request.failed(format!("the reply has no URL in `{path}`")))
}

/// Processors take a missing field for its default, and may refuse a null.
pub(super) fn without_nulls(mut body: Value) -> Value {
    if let Some(fields) = body.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
        fields.values_mut().for_each(|value| *value = without_nulls(value.take()));
    }
    body
}
