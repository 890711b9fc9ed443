//! Which of the stores behind RevenueCat count.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::payload::fields::Fields;
use crate::signature::{Options, list_in};

const STORES: [&str; 10] = [
    "AMAZON",
    "APP_STORE",
    "MAC_APP_STORE",
    "PADDLE",
    "PLAY_STORE",
    "PROMOTIONAL",
    "RC_BILLING",
    "ROKU",
    "STRIPE",
    "TEST_STORE",
];
/// The providers that would report the same sales. RevenueCat's own billing charges through Stripe.
const DIRECT: [&str; 3] = ["apple", "paddle", "stripe"];

/// Sorted. Empty if all of them count.
pub fn counted(options: &Options) -> Vec<String> {
    let mut stores = Vec::from_iter(list_in(options, "stores").map(str::to_uppercase));
    stores.sort();
    stores
}

pub fn check(options: &Options) -> Result<()> {
    for store in counted(options) {
        ensure!(
            STORES.contains(&&*store),
            "`stores` has {store}, which is none of {}",
            STORES.join(", ")
        );
    }
    Ok(())
}

pub fn check_beside(provider: &str, options: &Options) -> Result<()> {
    ensure!(
        !DIRECT.contains(&provider) || options.contains_key("stores"),
        "set `stores` to those that are to count here, such as [\"PLAY_STORE\"]. A source of {provider} could report the same sales again"
    );
    Ok(())
}

pub fn counts(options: &Options, store: &Value) -> bool {
    let stores = counted(options);
    stores.is_empty() || store.as_str().is_none_or(|store| stores.contains(&store.to_uppercase()))
}

/// Of an event or an object. Only production is live, whatever other environments there may come to be.
pub fn livemode_of(object: &Value) -> Option<bool> {
    let is_production = object
        .text("environment")
        .or(object.text("purchase_environment"))
        .map(|name| name.eq_ignore_ascii_case("production"));
    if object.text("store").is_some_and(|store| store.eq_ignore_ascii_case("test_store")) {
        Some(false)
    } else {
        is_production
    }
}
