//! All that differs between processors: signatures, envelopes, object shapes, quirks and APIs.
//!
//! A vendor is one file or folder that implements [`Provider`], and a line in `registry`.

mod api;
mod content;
mod fetched;
mod guide;
mod provider;
mod reader;
mod registry;
mod relay;
pub mod simulation;
mod unpack;

mod adyen;
mod gocardless;
mod lemonsqueezy;
mod paddle;
mod paypal;
mod paystack;
mod polar;
mod razorpay;
mod square;
mod standard;
mod stripe;

pub use api::{Api, ApiSpec, BalanceApi, ListedEvent, Listing, Page, WebhookEndpoint};
pub use content::{Account, PAYMENT_REFERENCE, Pointer};
pub use fetched::RECENT_PREFIX;
pub use guide::Guide;
pub use provider::{Provider, iso_decimals};
pub use reader::{Fetched, ParsedEvent, Reader};
pub use registry::{PROVIDERS, named, standard_scheme};
pub use relay::Relay;
pub use unpack::unpack;
