//! All that differs between processors: signatures, envelopes, object shapes, quirks and APIs.
//!
//! A vendor is one file or folder that implements [`Provider`], and its line in [`PROVIDERS`].

mod api;
mod app_store;
pub mod checkout;
mod content;
mod fetched;
mod guide;
mod provider;
mod reader;
mod relay;
pub mod simulation;
mod unpack;

mod adyen;
mod apple;
mod gocardless;
mod lemonsqueezy;
mod paddle;
mod paypal;
mod paystack;
mod polar;
mod razorpay;
mod revenuecat;
mod square;
mod standard;
mod stripe;

pub use api::{Api, ApiSpec, BalanceApi, ListedEvent, Listing, Page, WebhookEndpoint};
pub use content::{Account, PAYMENT_REFERENCE, Pointer};
pub use fetched::RECENT_PREFIX;
pub use guide::{Guide, Statuses};
pub use provider::{Provider, iso_decimals};
pub use reader::{Fetched, ParsedEvent, Reader};
pub use relay::Relay;
pub use unpack::unpack;

use crate::signature::{Credentials, Scheme};

/// Every provider, by the name that a source gives it.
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
    ("revenuecat", &revenuecat::RevenueCat),
    ("apple", &apple::Apple),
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
