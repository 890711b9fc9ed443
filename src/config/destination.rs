//! A destination: a URL that is sent the messages it asks for.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::checks::RetryPolicy;
use super::checks::{WAIT_MAX, check_name, choice, retries};
use super::headers::Headers;
use super::settings::{self, Text, span_or};
use super::source::Source;
use crate::billing::Origin;
use crate::http::client::check_url;
use crate::providers::{Relay, standard_scheme};
use crate::signature::{Credentials, Scheme};

const CONCURRENCY_MAX: usize = 256;

pub struct Destination {
    pub name: String,
    pub url: String,
    pub headers: Headers,
    pub format: Format,
    pub timeout: Duration,
    pub concurrency: usize,
    pub retries: RetryPolicy,
    pub is_ordered: bool,
    pub origins: Vec<Origin>,
    /// Its patterns, with commas between.
    pub on: String,
    pub livemode: Option<bool>,
    /// `None` for every source, even one that only another replica has.
    pub sources: Option<Vec<String>>,
    credentials: Credentials,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Standard,
    Relay,
    Slack,
}

impl Destination {
    pub fn check(
        name: &str,
        settings: settings::Destination,
        known: &BTreeMap<String, Source>,
    ) -> Result<Self> {
        check_name(name)?;
        check_url("url", &settings.url.0)?;
        let mut sources = settings.sources.map(|list| list.0);
        let find = |name: &String| {
            known
                .get(name)
                .with_context(|| format!("`sources` names `{name}`, which is not a source"))
        };
        sources.iter().flatten().try_for_each(|name| find(name).map(drop))?;
        let format = match choice("format", settings.format, &["standard", "relay", "slack"])? {
            "relay" => Format::Relay,
            "slack" => Format::Slack,
            _ => Format::Standard,
        };
        if format == Format::Relay {
            // It needs each source's scheme.
            sources.get_or_insert_with(|| known.keys().cloned().collect());
        }
        let mut origins = vec![Origin::Webhook, Origin::Recovered, Origin::Fetched];
        if let Some(list) = settings.origins {
            let all = Vec::from_iter(origins.iter().map(|origin| origin.as_str()));
            let named = list.0.into_iter().map(|name| choice("origins", Some(Text(name)), &all));
            let named = named.collect::<Result<Vec<_>>>()?;
            origins.retain(|origin| named.contains(&origin.as_str()));
        }
        let usual = if format == Format::Slack { "tallyhook.alert.*" } else { "*" };
        let on = settings.on.map_or(vec![usual.into()], |list| list.0);
        ensure!(format == Format::Slack || settings.secrets.is_some(), "missing field `secrets`");
        let secrets = settings.secrets.map_or_else(Vec::new, |list| list.0);
        let ours =
            |pattern: &String| pattern.starts_with("became.") || pattern.starts_with("changed.");
        ensure!(
            format != Format::Relay || !on.iter().all(ours),
            "`on` matches nothing: a relay sends only the processor's own events"
        );
        let (timeout, concurrency) =
            (span_or(settings.timeout, 15), settings.concurrency.unwrap_or(8));
        ensure!(timeout <= WAIT_MAX, "`timeout` must be at most 1h");
        ensure!(
            (1..=CONCURRENCY_MAX).contains(&concurrency),
            "`concurrency` must be between 1 and {CONCURRENCY_MAX}"
        );
        let destination = Self {
            credentials: Credentials { secrets, ..Credentials::default() },
            name: name.into(),
            url: settings.url.0,
            headers: settings.headers.map(Headers::check).transpose()?.unwrap_or_default(),
            retries: retries(
                settings.max_attempts.unwrap_or(80),
                span_or(settings.retry_base, 5),
                settings.retry_max,
            )?,
            format,
            timeout,
            concurrency,
            on: on.join(","),
            livemode: settings.livemode,
            is_ordered: settings.ordered.unwrap_or(false),
            origins,
            sources,
        };
        destination.standard_scheme()?;
        destination.relays(known)?;
        Ok(destination)
    }

    /// What signs its messages, if its format is `standard`.
    pub fn standard_scheme(&self) -> Result<Option<Box<dyn Scheme>>> {
        let scheme = (self.format == Format::Standard).then(|| standard_scheme(&self.credentials));
        scheme.transpose().context("cannot sign with these `secrets`")
    }

    /// By source. It is empty unless the format is `relay`.
    pub fn relays(&self, known: &BTreeMap<String, Source>) -> Result<BTreeMap<String, Relay>> {
        let relay = |name: &String| {
            let (provider, provider_name) = (known[name].provider(), known[name].provider_name);
            let rules = provider.relay().with_context(|| {
                format!("provider {provider_name} cannot honour `format = \"relay\"`; leave `{name}` out of `sources`")
            })?;
            Ok((name.clone(), Relay::new(provider, rules, &self.credentials)?))
        };
        self.sources.iter().flatten().filter(|_| self.format == Format::Relay).map(relay).collect()
    }
}
