//! How a source is set up, and the words that its messages use.

use crate::providers::Guide;

pub const GUIDE: Guide = Guide {
    events: "customer.created customer.updated customer.deleted subscription.created \
             subscription.updated subscription.active subscription.canceled \
             subscription.uncanceled subscription.past_due subscription.revoked order.created \
             order.updated order.paid order.refunded refund.created refund.updated",
    other_events: "customer.state_changed subscription.cycled subscription.paused \
                   subscription.resumed subscription.migrated",
    secret: "the endpoint's secret. Choose the raw format for the endpoint",
    key: Some(
        "an organization token with customers:read, subscriptions:read, orders:read, \
         refunds:read, disputes:read and webhooks:read.",
    ),
    settings: "# The webhook endpoint's id, which lets the event sweep recover its events.\n\
               #endpoint_id = \"\"\n",
    has_silent_sandbox: true,
    kinds: &[
        ("customer", ""),
        ("product", ""),
        (
            "subscription",
            "incomplete incomplete_expired trialing active past_due paused unpaid canceled",
        ),
        ("order", "draft pending paid partially_refunded refunded void"),
        ("refund", "pending succeeded failed canceled"),
        ("dispute", "early_warning needs_response under_review prevented won lost"),
        ("checkout", "open expired confirmed succeeded failed"),
    ],
    synonyms: &[("invoice", "order"), ("payment", "order")],
};
