//! Paystack, as its own sources describe it.
