//! Stripe's read API.

use std::time::Duration;

use axum::http::{HeaderMap, StatusCode};
use serde_json::Value;

use super::occasion::Occasion;
use super::{Stripe, objects};
use crate::billing::{Snapshot, Timestamp};
use crate::payload::Unreadable;
use crate::payload::fields::Fields;
use crate::providers::api::escaped;
use crate::providers::{Account, Api, Listing, Pointer};

const VERSION: &str = "2026-12-16.endive";

/// Each kind, the prefixes of its ids, and its path, in the order of a backfill.
const RESOURCES: &[(&str, &[&str], &str)] = &[
    ("subscription", &["sub_"], "/v1/subscriptions"),
    ("customer", &["cus_"], "/v1/customers"),
    ("product", &["prod_"], "/v1/products"),
    ("price", &["price_"], "/v1/prices"),
    ("invoice", &["in_"], "/v1/invoices"),
    ("payment_intent", &["pi_"], "/v1/payment_intents"),
    ("refund", &["re_", "pyr_"], "/v1/refunds"),
    ("payment", &["ch_", "py_"], "/v1/charges"),
    ("dispute", &["dp_", "du_"], "/v1/disputes"),
    ("checkout", &["cs_"], "/v1/checkout/sessions"),
];

/// Kinds that have no table of their own, and so are read only to settle a doubt.
const RETRIEVED_ONLY: &[(&str, &[&str], &str)] = &[
    ("credit_note", &[], "/v1/credit_notes"),
    ("invoice_payment", &[], "/v1/invoice_payments"),
    ("payment_method", &[], "/v1/payment_methods"),
    ("payout", &[], "/v1/payouts"),
    ("setup_intent", &[], "/v1/setup_intents"),
    ("subscription_schedule", &[], "/v1/subscription_schedules"),
];

impl Api for Stripe {
    fn livemode(&self, key: &str) -> Option<bool> {
        key.split('_').find_map(|part| matches!(part, "live" | "test").then_some(part == "live"))
    }

    fn default_url(&self, _: bool) -> &'static str {
        "https://api.stripe.com"
    }

    fn requests_per_second(&self) -> f64 {
        5.0
    }

    fn headers(&self, account: &Account) -> Vec<(&'static str, String)> {
        let mut headers = vec![("stripe-version", VERSION.into())];
        match &account.context {
            Some(context) => headers.push(("stripe-context", context.clone())),
            None if !account.id.is_empty() => headers.push(("stripe-account", account.id.clone())),
            None => {}
        }
        headers
    }

    fn should_retry(&self, _: StatusCode, headers: &HeaderMap, error: &Value) -> Option<bool> {
        let advice = headers.get("stripe-should-retry").map(|advice| advice == "true");
        advice.or((error["code"] == "rate_limit").then_some(true))
    }

    fn is_account_gone(&self, error: &Value) -> bool {
        error["code"] == "account_invalid"
    }

    fn allowance(&self, payments: i64) -> Option<i64> {
        Some((500 * payments).max(10_000))
    }

    fn cursor_parameter(&self) -> &'static str {
        "starting_after"
    }

    fn has_more_path(&self) -> &'static str {
        "has_more"
    }

    fn event_retention(&self) -> Duration {
        Duration::from_hours(30 * 24)
    }

    fn events(&self, from: Timestamp, to: Timestamp) -> Listing {
        format!(
            "/v1/events?limit=100&created[gte]={}&created[lte]={}",
            from.timestamp(),
            to.timestamp()
        )
    }

    fn subscriptions(&self) -> Listing {
        "/v1/subscriptions?limit=100&status=all".into()
    }

    fn everything(&self) -> Vec<Listing> {
        let listings = RESOURCES.iter().flat_map(|(kind, _, path)| match *kind {
            "subscription" => vec![self.subscriptions()],
            "price" => vec![format!("{path}?limit=100"), format!("{path}?limit=100&active=false")],
            _ => vec![format!("{path}?limit=100")],
        });
        listings.collect()
    }

    fn locate(&self, pointer: &Pointer) -> Option<String> {
        let known =
            RESOURCES.iter().chain(RETRIEVED_ONLY).find(|(kind, prefixes, _)| {
                match &pointer.kind {
                    Some(wanted) => wanted == kind,
                    None => prefixes.iter().any(|prefix| pointer.id.starts_with(prefix)),
                }
            });
        if let Some((_, _, path)) = known {
            return Some(format!("{path}/{}", escaped(&pointer.id)?));
        }
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/_-".contains(&byte);
        let on_the_api = |path: &String| {
            (path.starts_with("/v1/") || path.starts_with("/v2/")) && path.bytes().all(plain)
        };
        pointer.path.clone().filter(on_the_api)
    }

    fn truncated_list(&self, object: &Value) -> Option<(&'static str, Listing)> {
        if object["object"] != "subscription" || object.at("items.has_more") != true {
            return None;
        }
        Some((
            "items",
            format!(
                "/v1/subscription_items?limit=100&subscription={}",
                escaped(&object.id("id")?)?
            ),
        ))
    }

    fn read_object(&self, object: Value, as_of: Timestamp) -> Result<Vec<Snapshot>, Unreadable> {
        objects::read(object, Value::Null, &Occasion { event_type: "", api_version: None, as_of })
    }
}
