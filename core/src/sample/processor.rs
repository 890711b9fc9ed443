//! The processors that have a model, and what a source needs in order to hear one.

use std::net::{Ipv4Addr, TcpListener};

use anyhow::{Context, Result};

use crate::providers;
use crate::signature::{Credentials, Options, Scheme};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum Processor {
    Stripe,
    Paddle,
    PayPal,
    LemonSqueezy,
    Polar,
    Square,
    Razorpay,
    Adyen,
}

impl Processor {
    /// Its name as a `provider`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stripe => "stripe",
            Self::Paddle => "paddle",
            Self::PayPal => "paypal",
            Self::LemonSqueezy => "lemonsqueezy",
            Self::Polar => "polar",
            Self::Square => "square",
            Self::Razorpay => "razorpay",
            Self::Adyen => "adyen",
        }
    }

    /// It sells subscriptions and products, and has an API that lists them.
    pub fn sells(self) -> bool {
        self != Self::Adyen
    }

    pub fn lists_events(self) -> bool {
        !matches!(self, Self::LemonSqueezy | Self::Razorpay | Self::Adyen)
    }

    pub fn signs_the_time(self) -> bool {
        matches!(self, Self::Stripe | Self::Paddle | Self::Polar)
    }

    /// The settings of its own that its model's events need.
    pub fn options(self) -> Options {
        let options: &[(&str, &str)] = match self {
            Self::PayPal | Self::Razorpay => &[("client_id", "rzp_test_sample")],
            Self::Polar => &[("endpoint_id", "endpoint_1")],
            Self::Square => &[("url", "https://shop.example.com/webhooks/square")],
            Self::Adyen => &[("capture", "manual"), ("captured_at_once", "ideal")],
            _ => &[],
        };
        options.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect()
    }
}

/// The processor's end of a webhook endpoint.
pub struct Endpoint {
    pub processor: Processor,
    pub scheme: Box<dyn Scheme>,
    options: Options,
}

impl Endpoint {
    /// It suits every scheme.
    const SECRET: &str = "00ff00ff00ff00ff";

    pub fn open(processor: Processor) -> Result<Self> {
        let mut options = processor.options();
        if processor == Processor::PayPal {
            let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
            options.insert("certificate_url".into(), format!("http://{free}"));
        }
        let scheme = scheme(processor, &options, Self::SECRET)?;
        scheme.prepare_to_sign()?;
        Ok(Self { processor, scheme, options })
    }

    /// Signs with a secret that the source does not have.
    pub fn forger(&self) -> Result<Box<dyn Scheme>> {
        scheme(self.processor, &self.options, "ee11ee11ee11ee11")
    }

    /// A source that hears it, as lines of TOML.
    pub fn settings(&self, source: &str) -> String {
        let common = [
            ("provider", self.processor.name()),
            ("secrets", Self::SECRET),
            ("since", "2020-01-01T00:00:00Z"),
        ];
        let own = self.options.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let lines = common
            .into_iter()
            .chain(own)
            .map(|(key, value)| format!("sources.{source}.{key} = '{value}'\n"));
        lines.chain([format!("sources.{source}.livemode = false\n")]).collect()
    }
}

fn scheme(processor: Processor, options: &Options, secret: &str) -> Result<Box<dyn Scheme>> {
    let credentials = Credentials {
        secrets: vec![secret.into()],
        options: options.clone(),
        is_test: true,
        ..Credentials::default()
    };
    providers::named(processor.name()).context("unknown provider")?.scheme(&credentials)
}
