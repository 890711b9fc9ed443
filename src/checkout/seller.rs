//! The sources at which links can be made.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::OnceCell;

use super::error::Error;
use crate::config::{Config, Source};
use crate::http::api_client::ApiClient;
use crate::providers::checkout::CheckoutApi;

pub struct Seller {
    pub source: String,
    pub livemode: bool,
    pub api: Arc<dyn CheckoutApi>,
    account: OnceCell<Option<String>>,
}

impl Seller {
    pub fn new(source: &str, livemode: bool, api: Arc<dyn CheckoutApi>) -> Self {
        Self { source: source.into(), livemode, api, account: OnceCell::new() }
    }

    /// `None` without a `write_key`.
    pub fn of(source: &Source) -> anyhow::Result<Option<Self>> {
        let Some(writing) = &source.writing else { return Ok(None) };
        let client = Arc::new(ApiClient::urgent(&writing.url, &writing.key)?);
        let api = (writing.spec.connect)(client, &source.reader.options, source.account.as_deref());
        Ok(Some(Self::new(&source.name, source.reader.default_livemode, api)))
    }

    /// A sale in another account would send its webhooks elsewhere, and its buyer would get nothing.
    pub async fn require_account(&self, of_source: Option<&str>) -> Result<(), Error> {
        let Some(of_source) = of_source else { return Ok(()) };
        match self.account.get_or_try_init(|| self.api.account()).await? {
            Some(of_key) if of_key != of_source => {
                Err(Error::WrongAccount { of_key: of_key.clone(), of_source: of_source.into() })
            }
            _ => Ok(()),
        }
    }
}

pub struct Sellers(BTreeMap<String, Seller>);

impl Sellers {
    pub fn new(config: &Config, simulated: Vec<Seller>) -> anyhow::Result<Self> {
        let real: Vec<_> =
            config.sources.values().map(Seller::of).collect::<anyhow::Result<_>>()?;
        let all = simulated.into_iter().chain(real.into_iter().flatten());
        Ok(Self(all.map(|seller| (seller.source.clone(), seller)).collect()))
    }

    pub fn get(&self, source: &str) -> Option<&Seller> {
        self.0.get(source)
    }

    /// The one that is named, or else all. It is never empty.
    pub fn chosen(&self, config: &Config, name: Option<&str>) -> Result<Vec<&Seller>, Error> {
        let Some(name) = name else {
            let all = Some(Vec::from_iter(self.0.values())).filter(|all| !all.is_empty());
            return all.ok_or_else(|| Error::NoWriteKey("no source has a `write_key`".into()));
        };
        let source = config.sources.get(name).ok_or(Error::UnknownSource)?;
        let why_not = || match source.provider().checkout() {
            Some(spec) => format!("source `{name}` has no `write_key`, which is {}", spec.key),
            None => format!("tallyhook makes no links at {}", source.provider_name),
        };
        Ok(vec![self.get(name).ok_or_else(|| Error::NoWriteKey(why_not()))?])
    }
}
