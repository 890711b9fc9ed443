//! A source: one processor account's endpoint.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::checks::{check_name, choice};
use super::settings::{self, List, SPAN_MAX, Text, span_or};
use crate::billing::{Entries, Timestamp};
use crate::http::client::check_url;
use crate::providers::checkout::CheckoutSpec;
use crate::providers::{self, ApiSpec, PROVIDERS, Provider, Reader};
use crate::signature::{Credentials, Options, Scheme};

const API_SETTINGS: [&str; 3] = ["api_key", "api_url", "reconcile"];

pub struct Source {
    pub name: String,
    pub provider_name: &'static str,
    pub reader: Reader,
    pub since: Option<Timestamp>,
    /// The processor's id for its own account.
    pub account: Option<String>,
    /// Present with an API key.
    pub reconciliation: Option<Reconciliation>,
    /// Present with a `write_key`.
    pub writing: Option<Writing>,
    /// Neither its settings, its key nor its events say whether it is live.
    assumes_live: bool,
    credentials: Credentials,
}

pub struct Writing {
    pub spec: &'static CheckoutSpec,
    pub url: String,
    pub key: String,
}

pub struct Reconciliation {
    pub spec: &'static ApiSpec,
    pub url: String,
    pub key: String,
    pub requests_per_second: f64,
    pub events_every: Duration,
    pub objects_every: Duration,
    pub grace: Duration,
    /// Whether to read the processor's balance too.
    pub balance: bool,
}

impl Source {
    pub fn check(name: &str, settings: settings::Source) -> Result<Self> {
        check_name(name)?;
        let names: Vec<_> = PROVIDERS.iter().map(|(name, _)| *name).collect();
        let provider_name = choice("provider", Some(settings.provider.clone()), &names)?;
        let provider = providers::named(provider_name).context("the provider is not registered")?;
        let (options, secret) =
            (options(&settings, provider, provider_name)?, provider.guide().secret);
        ensure!(
            settings.secrets.is_some() || secret.is_empty(),
            "`secrets` is missing: it is {secret}"
        );

        if settings.reconcile.as_ref().is_some_and(|reconcile| reconcile.balance == Some(true)) {
            ensure!(
                provider.books(&options).is_some_and(|books| books.entries == Entries::Api),
                "provider {provider_name} cannot honour `reconcile.balance`; its fees come from its events"
            );
            ensure!(settings.api_key.is_some(), "`reconcile.balance` needs an `api_key`");
        }
        let api = provider.api().zip(settings.api_key.map(|key| key.0));
        let client_id = options.get("client_id");
        ensure!(
            api.as_ref().is_none_or(|(spec, key)| !spec.needs_client_id
                || client_id.is_some()
                || key.contains(':')),
            "`client_id` is missing: it is the id that goes with the secret in `api_key`"
        );
        let api_url = settings.api_url.as_ref().map(|url| url.0.trim_end_matches('/'));
        let write_key = settings.write_key.map(|key| key.0);
        let (mut livemode, mut told_by) = (settings.livemode, "livemode");
        for (name, key) in
            [("api_key", api.as_ref().map(|(_, key)| key)), ("write_key", write_key.as_ref())]
        {
            let Some((spec, key)) = provider.api().zip(key) else { continue };
            provider
                .check_key(key, &options)
                .with_context(|| format!("`{name}` cannot be used"))?;
            let is_sandbox = api_url == Some(spec.test_url) && spec.test_url != spec.live_url;
            match (
                livemode,
                (spec.livemode_of_key)(client_id.unwrap_or(key)).or(is_sandbox.then_some(false)),
            ) {
                (None, of_key) => (livemode, told_by) = (of_key, name),
                (known, of_key) => ensure!(
                    of_key.is_none() || of_key == known,
                    "`{name}` is of the other mode than `{told_by}`"
                ),
            }
        }
        let default_livemode = livemode.unwrap_or(true);
        api_url.map_or(Ok(()), |url| check_url("api_url", url))?;
        let usual_url =
            provider.api().map(|spec| if default_livemode { spec.live_url } else { spec.test_url });
        let url = api_url.or(usual_url).unwrap_or_default();
        let reconciliation = api.map(|(spec, key)| {
            Reconciliation::check(spec, url.into(), key, settings.reconcile.unwrap_or_default())
        });
        let writing = provider.checkout().zip(write_key).map(|(spec, key)| Writing {
            spec,
            url: url.into(),
            key,
        });
        if let Some(account) = &settings.account {
            ensure!(provider_name == "stripe", "`account` is a setting for Stripe only");
            let is_id = |rest: &str| {
                (1..100).contains(&rest.len())
                    && rest.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            };
            ensure!(
                account.strip_prefix("acct_").is_some_and(is_id),
                "`account` must be one account's id, such as acct_1A2b3C"
            );
        }
        let tolerance = span_or(settings.tolerance, 300);
        let source = Self {
            name: name.into(),
            provider_name,
            assumes_live: livemode.is_none() && provider.guide().has_silent_sandbox,
            credentials: Credentials {
                secrets: settings.secrets.map(|list| list.0).unwrap_or_default(),
                tolerance,
                livemode: settings.livemode,
                options: options.clone(),
            },
            reader: Reader {
                source: name.into(),
                provider,
                options,
                only_livemode: settings.livemode,
                default_livemode,
            },
            since: settings.since,
            account: settings.account,
            reconciliation: reconciliation.transpose()?,
            writing,
        };
        source.scheme()?;
        Ok(source)
    }

    pub fn provider(&self) -> &'static dyn Provider {
        self.reader.provider
    }

    pub fn secrets(&self) -> &[String] {
        &self.credentials.secrets
    }

    pub fn scheme(&self) -> Result<Box<dyn Scheme>> {
        self.provider().scheme(&self.credentials).context("cannot verify with these settings")
    }
}

pub fn check_together(sources: &BTreeMap<String, Source>) -> Result<()> {
    for (source, other) in
        sources.values().flat_map(|one| sources.values().map(move |other| (one, other)))
    {
        let checked = source.provider().check_beside(other.provider_name, &source.reader.options);
        checked.with_context(|| format!("in `sources.{}`", source.name))?;
    }
    // Of two sources at one processor, one is likely a sandbox, whose payments must not pass for real.
    for Source { name, provider_name, .. } in sources.values().filter(|one| one.assumes_live) {
        ensure!(
            sources.values().filter(|other| other.provider_name == *provider_name).count() == 1,
            "in `sources.{name}`: set `livemode` to true or false. Several sources use {provider_name}, whose events do not say whether they come from its sandbox"
        );
    }
    Ok(())
}

/// Refuses each setting that the provider cannot honour, and returns those that are its own.
fn options(settings: &settings::Source, provider: &dyn Provider, name: &str) -> Result<Options> {
    let common = [
        settings.secrets.as_ref().map(|_| "secrets"),
        settings.tolerance.map(|_| "tolerance"),
        settings.api_key.as_ref().map(|_| "api_key"),
        settings.write_key.as_ref().map(|_| "write_key"),
        settings.api_url.as_ref().map(|_| "api_url"),
        settings.reconcile.as_ref().map(|_| "reconcile"),
    ];
    let of_api = if provider.api().is_some() { &API_SETTINGS[..] } else { &[] };
    let of_checkout = provider.checkout().map(|_| "write_key");
    let of_scheme = (!provider.guide().secret.is_empty()).then_some("secrets");
    let known = [
        &["provider"],
        of_scheme.as_slice(),
        &["livemode", "since"],
        provider.settings(),
        of_api,
        of_checkout.as_slice(),
    ]
    .concat();
    for key in common.into_iter().flatten().chain(settings.options.keys().map(String::as_str)) {
        ensure!(
            known.contains(&key),
            "provider {name} cannot honour `{key}`; it takes {}",
            known.join(", ")
        );
    }
    let text = |(key, value): (&String, &config::Value)| {
        let text = match value.clone().into_string() {
            Ok(text) if !text.trim_start().starts_with('[') => Some(text),
            _ => value.clone().try_deserialize().ok().map(|List(entries)| entries.join(",")),
        };
        let text = text.and_then(|text| Text::try_from(text).ok());
        Ok((key.clone(), text.ok_or_else(|| anyhow!("`{key}` must be text, and not blank"))?.0))
    };
    settings.options.iter().map(text).collect()
}

impl Reconciliation {
    fn check(
        spec: &'static ApiSpec,
        url: String,
        key: String,
        settings: settings::Reconcile,
    ) -> Result<Self> {
        let requests_per_second = settings.requests_per_second.unwrap_or(spec.requests_per_second);
        ensure!(
            (0.01..=1e6).contains(&requests_per_second),
            "`reconcile.requests_per_second` must be between 0.01 and 1000000"
        );
        let grace = settings.grace.unwrap_or(Duration::from_mins(2));
        ensure!(grace <= SPAN_MAX, "`reconcile.grace` must be at most 100years");
        Ok(Self {
            spec,
            url,
            key,
            requests_per_second,
            events_every: span_or(settings.events_every, 15 * 60),
            objects_every: span_or(settings.objects_every, 24 * 3600),
            grace,
            balance: settings.balance.unwrap_or(false),
        })
    }
}
