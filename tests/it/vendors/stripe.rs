//! Stripe, as its own sources describe it.
