//! How a source is set up, and the words that its messages use.

use crate::billing::Standing::*;
use crate::providers::{Guide, Statuses};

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
    statuses: STATUSES,
    synonyms: &[("invoice", "order"), ("payment", "order")],
};

#[rustfmt::skip]
const STATUSES: &[Statuses] = &[
    ("customer", "", None),
    ("product", "", None),
    ("subscription", "incomplete", Some(Pending)),
    ("subscription", "trialing", Some(Trial)),
    ("subscription", "active", Some(Active)),
    ("subscription", "past_due", Some(Failing)),
    ("subscription", "paused", Some(Suspended)),
    ("subscription", "incomplete_expired unpaid canceled", Some(Ended)),
    ("order", "draft", None),
    ("order", "pending", Some(Pending)),
    ("order", "paid partially_refunded refunded", Some(Paid)),
    ("order", "void", Some(Failed)),
    ("refund", "pending succeeded failed canceled", None),
    ("dispute", "early_warning prevented won", None),
    ("dispute", "needs_response under_review lost", Some(Disputed)),
    ("checkout", "open expired confirmed succeeded failed", None),
];
