//! What each processor's own spec, SDK or source says, held against the server.

mod adyen;
mod apple;
mod lemonsqueezy;
mod paddle;
pub mod paypal;
mod paystack;
mod polar;
mod razorpay;
mod revenuecat;
mod square;
mod stripe;
