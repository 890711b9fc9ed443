//! A source: one processor account's endpoint.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::settings::{self, SPAN_MAX, span_or};
use super::{check_name, check_url, choice};
use crate::billing::Timestamp;
use crate::providers::{self, Client, PROVIDERS, Provider};
use crate::signature::{Credentials, Scheme};

pub struct Source {
    pub name: String,
    pub provider_name: &'static str,
    pub provider: &'static dyn Provider,
    pub scheme: Box<dyn Scheme>,
    /// Events that say they are of the other mode are ignored.
    pub only_livemode: Option<bool>,
    /// The mode of events that do not say theirs.
    pub default_livemode: bool,
    pub since: Option<Timestamp>,
    /// Present with an API key.
    pub reconciliation: Option<Reconciliation>,
}

pub struct Reconciliation {
    pub client: Client,
    pub events_every: Duration,
    pub objects_every: Duration,
    pub grace: Duration,
}

impl Source {
    pub(super) fn check(name: &str, settings: settings::Source) -> Result<Self> {
        check_name(name)?;
        let names: Vec<_> = PROVIDERS.iter().map(|(name, _)| *name).collect();
        let provider_name = choice("provider", Some(settings.provider), &names)?;
        let provider = providers::named(provider_name).context("the provider is not registered")?;
        for (key, given) in [
            ("tolerance", settings.tolerance.is_some()),
            ("livemode", settings.livemode.is_some()),
            ("url", settings.url.is_some()),
            ("basic_auth", settings.basic_auth.is_some()),
            ("api_key", settings.api_key.is_some()),
            ("api_url", settings.api_url.is_some()),
            ("reconcile", settings.reconcile.is_some()),
        ] {
            let of_api =
                matches!(key, "api_key" | "api_url" | "reconcile") && provider.api().is_some();
            ensure!(
                !given || of_api || provider.settings().contains(&key),
                "provider {provider_name} cannot honour `{key}`"
            );
        }
        let credentials = Credentials {
            secrets: settings.secrets.0,
            tolerance: span_or(settings.tolerance, 300),
            url: settings.url.map(|url| url.0),
            basic_auth: settings.basic_auth.map(|pair| pair.0),
        };
        credentials.url.iter().try_for_each(|url| check_url("url", url))?;
        ensure!(
            credentials.basic_auth.iter().all(|pair| pair.contains(':')),
            "`basic_auth` must be user:password"
        );

        let api = provider.api().zip(settings.api_key.map(|key| key.0));
        let key_livemode = api.as_ref().and_then(|(api, key)| api.livemode(key));
        let modes = settings.livemode.zip(key_livemode);
        ensure!(
            modes.is_none_or(|(set, of_key)| set == of_key),
            "`api_key` is of the other mode than `livemode`"
        );
        let default_livemode = settings.livemode.or(key_livemode).unwrap_or(true);

        let reconciliation = api.map(|(api, key)| {
            ensure!(
                key.bytes().all(|byte| byte.is_ascii_graphic()),
                "`api_key` holds a space or an odd character"
            );
            let url =
                settings.api_url.map_or(api.default_url(default_livemode).into(), |url| url.0);
            check_url("api_url", &url)?;
            let reconcile = settings.reconcile.unwrap_or_default();
            let pace = reconcile.requests_per_second.unwrap_or(api.requests_per_second());
            ensure!(
                (0.01..=1e6).contains(&pace),
                "`reconcile.requests_per_second` must be between 0.01 and 1000000"
            );
            let grace = reconcile.grace.unwrap_or(Duration::from_mins(2));
            ensure!(grace <= SPAN_MAX, "`reconcile.grace` must be at most 100years");
            Ok(Reconciliation {
                client: Client::new(api, &url, &key, default_livemode, pace)?,
                events_every: span_or(reconcile.events_every, 15 * 60),
                objects_every: span_or(reconcile.objects_every, 24 * 3600),
                grace,
            })
        });
        Ok(Self {
            name: name.into(),
            provider_name,
            provider,
            scheme: provider.scheme(&credentials).context("cannot verify with these `secrets`")?,
            only_livemode: settings.livemode,
            default_livemode,
            since: settings.since,
            reconciliation: reconciliation.transpose()?,
        })
    }
}
