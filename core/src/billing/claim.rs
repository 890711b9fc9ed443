//! The values on an object that may be the application's id for its user.

use serde::Serialize;
use serde_json::{Map, Value};

use super::{Key, Kind, Object};

/// An object's values, and whose user they name. `tallyhook.user_ids_in` picks those that can be ids.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Claims {
    pub targets: Vec<Target>,
    user_id: Option<String>,
    reference: Option<String>,
    metadata: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Target {
    pub kind: &'static str,
    pub id: String,
    /// Empty unless a checkout says this of an object that it made.
    checkout_id: String,
}

impl Target {
    /// The object itself, if it is of a kind that has claims.
    pub fn own(key: &Key) -> Option<Self> {
        Some(Self {
            kind: Claims::kind_for(&key.kind)?,
            id: key.id.clone(),
            checkout_id: String::new(),
        })
    }
}

impl Claims {
    /// The `kind` of the claims on an object of this kind.
    pub fn kind_for(kind: &Kind) -> Option<&'static str> {
        match kind {
            Kind::Customer => Some("customer"),
            Kind::Subscription => Some("subscription"),
            Kind::Checkout | Kind::Invoice => Some("order"),
            _ => None,
        }
    }

    pub fn of(Object { key, state, guard_state, .. }: &Object) -> Self {
        let Some(own) = Target::own(key) else { return Self::default() };
        let mut targets = Vec::new();
        // Renewals and abandoned checkouts give nothing, and would only slow their user's look-ups.
        if own.kind != "order" || guard_state.standing.is_some() {
            targets.push(own);
        }
        // A buyer can edit a checkout's reference, so it never speaks for the customer.
        if key.kind == Kind::Checkout || state.mode.as_deref() == Some("subscription") {
            let made = [("subscription", &state.subscription_id), ("order", &state.invoice_id)];
            targets.extend(made.into_iter().filter_map(|(kind, id)| {
                Some(Target { kind, id: id.clone()?, checkout_id: key.id.clone() })
            }));
        }
        if targets.is_empty()
            || state.user_id.is_none() && state.reference.is_none() && state.metadata.is_empty()
        {
            return Self::default();
        }
        Self {
            targets,
            user_id: state.user_id.clone(),
            reference: state.reference.clone(),
            metadata: state.metadata.clone(),
        }
    }
}
