//! How a source is set up, and the words that its messages use.

use crate::providers::Guide;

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
    kinds: &[
        (
            "customer",
            "subscribed unsubscribed archived requires_verification invalid_email bounced",
        ),
        ("subscription", "on_trial active paused pause past_due unpaid cancelled expired"),
        ("order", "pending failed paid refunded partial_refund fraudulent"),
        ("subscription_invoice", "pending paid void refunded partial_refund partial_refunded"),
    ],
    synonyms: &[("invoice", "subscription_invoice"), ("payment", "order"), ("checkout", "order")],
};
