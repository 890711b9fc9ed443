//! How a source is set up, and the words that its messages use.

use crate::billing::Standing::*;
use crate::providers::{Guide, Statuses};

pub const GUIDE: Guide = Guide {
    events: "customer.created customer.updated customer.deleted customer.subscription.created \
             customer.subscription.updated customer.subscription.deleted \
             customer.subscription.paused customer.subscription.resumed \
             checkout.session.completed checkout.session.async_payment_succeeded \
             checkout.session.async_payment_failed checkout.session.expired invoice.created \
             invoice.updated invoice.finalized invoice.paid invoice.payment_failed \
             invoice.marked_uncollectible invoice.voided invoice.deleted invoice_payment.paid \
             payment_intent.created payment_intent.processing payment_intent.requires_action \
             payment_intent.amount_capturable_updated payment_intent.succeeded \
             payment_intent.payment_failed payment_intent.canceled charge.pending \
             charge.succeeded charge.captured charge.updated charge.refunded charge.failed \
             charge.expired charge.dispute.created charge.dispute.updated charge.dispute.closed \
             charge.dispute.funds_withdrawn charge.dispute.funds_reinstated \
             radar.early_fraud_warning.created refund.created \
             refund.updated refund.failed product.created product.updated product.deleted \
             price.created price.updated price.deleted",
    other_events: "charge.refund.updated customer.discount.created customer.discount.deleted \
                   customer.discount.updated customer.source.created customer.source.deleted \
                   customer.source.expiring customer.source.updated \
                   customer.subscription.pending_update_applied \
                   customer.subscription.pending_update_expired \
                   customer.subscription.trial_will_end customer.tax_id.created \
                   customer.tax_id.deleted customer.tax_id.updated invoice.finalization_failed \
                   invoice.overdue invoice.overpaid invoice.payment_action_required \
                   invoice.payment_attempt_required invoice.payment_succeeded invoice.sent \
                   invoice.upcoming invoice.will_be_due payment_intent.partially_funded \
                   radar.early_fraud_warning.updated \
                   entitlements.active_entitlement_summary.updated",
    secret: "the endpoint's signing secret, which begins with whsec_",
    key: Some(
        "a restricted key that reads Events, Customers, Products, Prices, Subscriptions, \
         Invoices, Checkout Sessions, PaymentIntents, Charges and Refunds, and Disputes. For fees \
         it also reads Balance and Payouts, for `check` Webhook Endpoints, and Entitlements if you use those.",
    ),
    settings: "# Reads fees and payouts, and proves the ledger against them. It needs `api_key`.\n\
               #reconcile = { balance = true }\n",
    has_silent_sandbox: false,
    statuses: STATUSES,
    synonyms: &[
        ("charge", "payment"),
        ("checkout.session", "checkout"),
        ("checkout_session", "checkout"),
        ("session", "checkout"),
        ("customer.subscription", "subscription"),
        ("charge.dispute", "dispute"),
    ],
};

#[rustfmt::skip]
const STATUSES: &[Statuses] = &[
    ("customer", "", None),
    ("product", "", None),
    ("price", "", None),
    ("subscription", "incomplete", Some(Pending)),
    ("subscription", "trialing", Some(Trial)),
    ("subscription", "active", Some(Active)),
    ("subscription", "past_due", Some(Failing)),
    ("subscription", "paused", Some(Suspended)),
    ("subscription", "incomplete_expired unpaid canceled", Some(Ended)),
    ("invoice", "draft deleted", None),
    ("invoice", "open", Some(Pending)),
    ("invoice", "paid", Some(Paid)),
    ("invoice", "uncollectible void", Some(Failed)),
    ("payment", "pending succeeded failed expired paid", None),
    ("payment_intent", "requires_payment_method requires_confirmation requires_action", None),
    ("payment_intent", "processing requires_capture succeeded canceled", None),
    ("payment_intent", "requires_source requires_source_action", None),
    ("refund", "pending requires_action succeeded failed canceled", None),
    ("dispute", "warning_needs_response warning_under_review warning_closed won prevented", None),
    ("dispute", "needs_response under_review lost charge_refunded", Some(Disputed)),
    ("dispute", "appeal_needs_response appeal_under_review", Some(Disputed)),
    ("checkout", "open expired saved", None),
    ("checkout", "processing", Some(Pending)),
    ("checkout", "paid", Some(Paid)),
    ("checkout", "failed", Some(Failed)),
    ("invoice_payment", "open paid canceled detached", None),
    ("payout", "pending in_transit paid failed canceled", None),
];
