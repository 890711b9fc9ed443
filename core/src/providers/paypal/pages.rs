//! What PayPal's lists have in common.

use serde_json::Value;

use crate::http::api_client::{ApiError, Dated};
use crate::providers::api::Page;

/// The most that the lists of plans and subscriptions allow.
pub const PAGE_SIZE: usize = 20;

/// The lists cover the whole account, and an app may not read what another app made.
pub fn keep_or_skip(
    page: &mut Page<Dated<Value>>,
    read: Result<Dated<Value>, ApiError>,
) -> Result<(), ApiError> {
    match read {
        Ok(object) => page.items.push(object),
        Err(error) if error.is_refusal() || error.is_hopeless() => page.skipped.push(error),
        Err(error) => return Err(error),
    }
    Ok(())
}
