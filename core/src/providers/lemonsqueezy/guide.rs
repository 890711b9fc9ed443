//! How a source is set up, and the words that its messages use.

use crate::billing::Standing::*;
use crate::providers::{Guide, Statuses};

pub const GUIDE: Guide = Guide {
    events: "order_created order_refunded subscription_created subscription_updated \
             subscription_cancelled subscription_resumed subscription_expired subscription_paused \
             subscription_unpaused subscription_payment_success subscription_payment_failed \
             subscription_payment_recovered subscription_payment_refunded",
    other_events: "license_key_created license_key_updated",
    secret: "the signing secret that you typed for the webhook",
    key: Some("any live API key. It has no permissions, and runs out after a year."),
    settings: "# Unset, sweeps read every store that the key can.\n\
               #store_id = \"12345\"\n",
    has_silent_sandbox: false,
    statuses: STATUSES,
    synonyms: &[("invoice", "subscription_invoice"), ("payment", "order"), ("checkout", "order")],
};

#[rustfmt::skip]
const STATUSES: &[Statuses] = &[
    ("customer", "subscribed unsubscribed archived requires_verification", None),
    ("customer", "invalid_email bounced", None),
    ("subscription", "on_trial", Some(Trial)),
    ("subscription", "active", Some(Active)),
    ("subscription", "past_due", Some(Failing)),
    ("subscription", "paused pause", Some(Suspended)),
    ("subscription", "unpaid cancelled expired", Some(Ended)),
    ("order", "pending", Some(Pending)),
    ("order", "paid partial_refund partial_refunded refunded", Some(Paid)),
    ("order", "failed fraudulent", Some(Failed)),
    ("subscription_invoice", "pending paid void refunded partial_refund partial_refunded", None),
];
