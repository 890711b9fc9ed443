//! What each processor's own spec, SDK or source says, held against the server.

mod adyen;
mod lemonsqueezy;
mod paddle;
pub mod paypal;
mod paystack;
mod polar;
mod razorpay;
mod square;
mod stripe;
