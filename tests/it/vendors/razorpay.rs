//! Razorpay, as its own sources describe it.
