//! The processors that have a model, and what a source needs in order to hear one.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::LazyLock;

use anyhow::Result;
use clap::ValueEnum;
use clap::builder::PossibleValue;

use crate::model::{Keys, Model};
use crate::providers::{self, PROVIDERS, Provider};
use crate::signature::{Credentials, Options, Scheme};

/// The name of a provider that has a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Processor(&'static str);

impl Processor {
    pub const STRIPE: Self = Self("stripe");
    pub const PADDLE: Self = Self("paddle");

    pub fn all() -> &'static [Self] {
        static ALL: LazyLock<Vec<Processor>> = LazyLock::new(|| {
            let modelled = PROVIDERS.iter().filter(|(_, provider)| provider.model().is_some());
            modelled.map(|(name, _)| Processor(name)).collect()
        });
        &ALL
    }

    pub fn named(name: &str) -> Self {
        *Self::all().iter().find(|one| one.0 == name).expect("it has a model")
    }

    /// Its name as a `provider`.
    pub fn name(self) -> &'static str {
        self.0
    }

    pub fn provider(self) -> &'static dyn Provider {
        providers::named(self.0).expect("it is in the registry")
    }

    pub fn model(self) -> &'static Model {
        self.provider().model().expect("it has a model")
    }

    /// It sells subscriptions and products, and has an API that lists them.
    pub fn sells(self) -> bool {
        self.provider().api().is_some()
    }

    pub fn options(self) -> Options {
        let made = self.keys().map(|keys| (keys.setting, &*keys.genuine));
        self.model()
            .options
            .iter()
            .copied()
            .chain(made)
            .map(|(key, value)| (key.into(), value.into()))
            .collect()
    }

    pub(super) fn keys(self) -> Option<&'static Keys> {
        self.model().keys.map(|keys| keys())
    }
}

impl ValueEnum for Processor {
    fn value_variants<'a>() -> &'a [Self] {
        Self::all()
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(self.0.into())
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
        if processor.provider().settings().contains(&"certificate_url") {
            let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
            options.insert("certificate_url".into(), format!("http://{free}"));
        }
        let scheme = scheme(processor, &options, Self::SECRET)?;
        scheme.prepare_to_sign()?;
        Ok(Self { processor, scheme, options })
    }

    /// Signs with a secret that the source does not have.
    pub fn forger(&self) -> Result<Box<dyn Scheme>> {
        let mut options = self.options.clone();
        options
            .extend(self.processor.keys().map(|keys| (keys.setting.into(), keys.forged.clone())));
        scheme(self.processor, &options, "ee11ee11ee11ee11")
    }

    /// A source that hears it, as lines of TOML.
    pub fn settings(&self, source: &str) -> String {
        let common = [("provider", self.processor.name()), ("since", "2020-01-01T00:00:00Z")];
        let secret = self.processor.keys().is_none().then_some(("secrets", Self::SECRET));
        let own = self.options.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let lines = common
            .into_iter()
            .chain(secret)
            .chain(own)
            .map(|(key, value)| format!("sources.{source}.{key} = {value:?}\n"));
        lines.chain([format!("sources.{source}.livemode = false\n")]).collect()
    }
}

fn scheme(processor: Processor, options: &Options, secret: &str) -> Result<Box<dyn Scheme>> {
    let credentials = Credentials {
        secrets: vec![secret.into()],
        options: options.clone(),
        livemode: Some(false),
        ..Credentials::default()
    };
    processor.provider().scheme(&credentials)
}
