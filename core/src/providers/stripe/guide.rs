//! How a source is set up, and the words that its messages use.

use crate::providers::Guide;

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
             charge.dispute.funds_withdrawn charge.dispute.funds_reinstated refund.created \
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
                   entitlements.active_entitlement_summary.updated",
    secret: "the endpoint's signing secret, which begins with whsec_",
    key: Some(
        "a restricted key that reads Events, Customers, Products, Prices, Subscriptions, \
         Invoices, Checkout Sessions, PaymentIntents, Charges and Refunds, and Disputes. For fees \
         it also reads Balance and Payouts, and for `check` Webhook Endpoints.",
    ),
    settings: "# Reads fees and payouts, and proves the ledger against them. It needs `api_key`.\n\
               #reconcile = { balance = true }\n",
    has_silent_sandbox: false,
    kinds: &[
        ("customer", ""),
        ("product", ""),
        ("price", ""),
        (
            "subscription",
            "incomplete incomplete_expired trialing active past_due unpaid paused canceled",
        ),
        ("invoice", "draft open paid uncollectible void deleted"),
        ("payment", "pending succeeded failed expired paid"),
        (
            "payment_intent",
            "requires_payment_method requires_confirmation requires_action processing \
             requires_capture succeeded canceled requires_source requires_source_action",
        ),
        ("refund", "pending requires_action succeeded failed canceled"),
        (
            "dispute",
            "warning_needs_response warning_under_review warning_closed needs_response \
             under_review appeal_needs_response appeal_under_review won lost prevented \
             charge_refunded",
        ),
        ("checkout", "open processing paid failed expired saved"),
        ("invoice_payment", "open paid canceled detached"),
        ("payout", "pending in_transit paid failed canceled"),
    ],
    synonyms: &[
        ("charge", "payment"),
        ("checkout.session", "checkout"),
        ("checkout_session", "checkout"),
        ("session", "checkout"),
        ("customer.subscription", "subscription"),
        ("charge.dispute", "dispute"),
    ],
};
