//! What an application asks a checkout for.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::Error;
use crate::http::client::check_url;

const QUANTITY_MAX: u32 = 1_000_000;
/// Processors allow no more.
const TRIAL_DAYS_MAX: u32 = 730;
const URL_BYTES_MAX: usize = 2000;
const EMAIL_BYTES_MAX: usize = 254;

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = CheckoutRequest)]
pub struct Order {
    /// What the processor sells by. It, or its product, must be in a plan.
    #[schema(min_length = 1, max_length = 255, example = "price_monthly")]
    pub price: String,
    /// Where the buyer goes after paying.
    #[schema(max_length = 2000, example = "https://example.com/thanks")]
    pub success_url: String,
    /// Needed if several sources have a `write_key`.
    pub source: Option<String>,
    /// Seats or units. The default is 1.
    #[schema(minimum = 1, maximum = 1_000_000)]
    pub quantity: Option<u32>,
    /// Where the buyer goes if they turn back.
    #[schema(max_length = 2000)]
    pub cancel_url: Option<String>,
    /// An address that you know to be the user's.
    #[schema(max_length = 254)]
    pub email: Option<String>,
    /// Given only to a user who has had no trial of the plan. 0 skips the price's own.
    #[schema(maximum = 730)]
    pub trial_days: Option<u32>,
    /// The buyer's, for a processor that chooses their currency by it.
    #[serde(skip_serializing)]
    pub ip_address: Option<String>,
}

impl Order {
    pub(super) fn check(&self) -> Result<(), Error> {
        check_page("success_url", &self.success_url)?;
        self.cancel_url.iter().try_for_each(|url| check_page("cancel_url", url))?;
        let is_email = |text: &String| {
            text.len() <= EMAIL_BYTES_MAX
                && text.contains('@')
                && !text.contains(|one: char| one.is_control() || one.is_whitespace())
        };
        let faults = [
            (
                !self.quantity.is_none_or(|count| (1..=QUANTITY_MAX).contains(&count)),
                format!("`quantity` must be from 1 to {QUANTITY_MAX}"),
            ),
            (
                self.trial_days > Some(TRIAL_DAYS_MAX),
                format!("`trial_days` must be at most {TRIAL_DAYS_MAX}"),
            ),
            (!self.email.as_ref().is_none_or(is_email), "`email` must be an email address".into()),
            (
                self.ip_address.as_ref().is_some_and(|text| text.parse::<IpAddr>().is_err()),
                "`ip_address` must be an IP address".into(),
            ),
        ];
        faults
            .into_iter()
            .find(|(is_wrong, _)| *is_wrong)
            .map_or(Ok(()), |(_, fault)| Err(Error::BadRequest(fault)))
    }
}

pub(super) fn check_page(field: &str, url: &str) -> Result<(), Error> {
    if url.len() > URL_BYTES_MAX || url.contains(char::is_control) {
        return Err(Error::BadRequest(format!(
            "`{field}` must have at most {URL_BYTES_MAX} bytes, and no control characters"
        )));
    }
    check_url(field, url).map_err(|error| Error::BadRequest(error.to_string()))
}
