//! The values on an object that may be the application's id for its user.

use serde::Serialize;
use serde_json::Value;

use super::{Kind, Object};

/// A row of `user_claims`, less the source, account and mode of the object that makes it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Claim {
    pub kind: &'static str,
    pub id: String,
    pub key: String,
    /// Empty unless a checkout says this of an object that it made.
    pub checkout_id: String,
    pub user_id: String,
}

impl Claim {
    /// For a key and for its value. `tallyhook.check_name` has the same limit.
    const BYTES_MAX: usize = 255;
    /// Some processors set no limit, and let a buyer write them.
    const KEYS_MAX: usize = 500;

    /// The `kind` of the claims on an object of this kind.
    pub fn kind_for(kind: &Kind) -> Option<&'static str> {
        match kind {
            Kind::Customer => Some("customer"),
            Kind::Subscription => Some("subscription"),
            Kind::Checkout | Kind::Invoice => Some("order"),
            _ => None,
        }
    }

    pub fn all_of(Object { key, state, guard_state, .. }: &Object) -> Vec<Self> {
        let Some(kind) = Self::kind_for(&key.kind) else { return Vec::new() };
        let mut targets = Vec::new();
        // Renewals and abandoned checkouts give nothing, and would only slow their user's look-ups.
        if kind != "order" || guard_state.standing.is_some() {
            targets.push((kind, &key.id, ""));
        }
        // A buyer can edit a checkout's reference, so it never speaks for the customer.
        if key.kind == Kind::Checkout || state.mode.as_deref() == Some("subscription") {
            let made = [("subscription", &state.subscription_id), ("order", &state.invoice_id)];
            targets.extend(
                made.into_iter().filter_map(|(kind, id)| Some((kind, id.as_ref()?, &*key.id))),
            );
        }
        if targets.is_empty() {
            return Vec::new();
        }
        let metadata = state.metadata.iter().filter_map(|(name, value)| {
            let text = match value {
                Value::String(text) => text.clone(),
                Value::Number(number) => number.to_string(),
                _ => return None,
            };
            Some((format!("metadata.{name}"), text))
        });
        let reference = state.reference.clone().map(|text| ("reference".into(), text));
        (reference.into_iter().chain(metadata))
            .filter(|(key, text)| {
                key.len().max(text.len()) <= Self::BYTES_MAX && !text.trim().is_empty()
            })
            .take(Self::KEYS_MAX)
            .flat_map(|(key, user_id)| {
                targets.iter().map(move |&(kind, id, checkout_id)| Self {
                    kind,
                    id: id.clone(),
                    key: key.clone(),
                    checkout_id: checkout_id.into(),
                    user_id: user_id.clone(),
                })
            })
            .collect()
    }
}
