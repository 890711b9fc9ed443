//! Every provider, by the name that a source gives it.

use super::provider::Provider;
use super::{
    adyen, gocardless, lemonsqueezy, paddle, paypal, paystack, polar, razorpay, square, standard,
    stripe,
};
use crate::signature::{Credentials, Scheme};

pub const PROVIDERS: &[(&str, &dyn Provider)] = &[
    ("stripe", &stripe::Stripe),
    ("paddle", &paddle::Paddle),
    ("paypal", &paypal::PayPal),
    ("adyen", &adyen::Adyen),
    ("square", &square::Square),
    ("razorpay", &razorpay::Razorpay),
    ("gocardless", &gocardless::GoCardless),
    ("lemonsqueezy", &lemonsqueezy::LemonSqueezy),
    ("paystack", &paystack::Paystack),
    ("polar", &polar::Polar),
    ("standard_webhooks", &standard::Vendor::Any),
    ("svix", &standard::Vendor::Svix),
    ("dodo", &standard::Vendor::Dodo),
];

pub fn named(name: &str) -> Option<&'static dyn Provider> {
    PROVIDERS
        .iter()
        .find(|(known, _)| known.eq_ignore_ascii_case(name))
        .map(|(_, provider)| *provider)
}

/// The scheme in which we sign our own messages.
pub fn standard_scheme(credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
    standard::Vendor::Any.scheme(credentials)
}
