//! How a source is set up, and the words that its messages use.

use crate::billing::Standing::*;
use crate::providers::{Guide, Statuses};

pub const GUIDE: Guide = Guide {
    events: "INITIAL_PURCHASE RENEWAL NON_RENEWING_PURCHASE CANCELLATION UNCANCELLATION BILLING_ISSUE EXPIRATION \
             PRODUCT_CHANGE SUBSCRIPTION_PAUSED SUBSCRIPTION_EXTENDED REFUND_REVERSED TRANSFER TEMPORARY_ENTITLEMENT_GRANT",
    other_events: "TEST INVOICE_ISSUANCE VIRTUAL_CURRENCY_TRANSACTION EXPERIMENT_ENROLLMENT PURCHASE_REDEEMED SUBSCRIBER_ALIAS",
    secret: "the Authorization value that you typed for the webhook",
    key: Some(
        "a secret key for API v2 that reads customers, subscriptions, purchases, products and integrations.",
    ),
    settings: "# It goes with `api_key`.\n#project_id = \"\"\n\
               # The stores that count. Leave out any that has a source of its own.\n\
               #stores = [\"APP_STORE\", \"PLAY_STORE\", \"PROMOTIONAL\"]\n",
    has_silent_sandbox: false,
    statuses: STATUSES,
    synonyms: &[("invoice", "payment"), ("transaction", "payment"), ("refund", "payment")],
};

#[rustfmt::skip]
const STATUSES: &[Statuses] = &[
    ("subscription", "incomplete", Some(Pending)),
    ("subscription", "trialing", Some(Trial)),
    ("subscription", "active", Some(Active)),
    ("subscription", "billing_issue", Some(Failing)),
    ("subscription", "paused", Some(Suspended)),
    ("subscription", "expired refunded", Some(Ended)),
    ("payment", "succeeded free refunded revoked", None),
];
