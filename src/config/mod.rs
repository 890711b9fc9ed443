//! Settings from a file and the environment, checked and made ready to use.

mod checks;
mod database_url;
mod destination;
mod headers;
mod layers;
mod listen;
mod settings;
mod source;
mod variables;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

pub use checks::RetryPolicy;
use checks::{WAIT_MAX, choice, retries};
pub use database_url::{DatabaseUrl, Wanted};
pub use destination::{Destination, Format};
pub use layers::{Layers, asks_for_json_logs};
use settings::{Settings, Text, Timeouts, span_or};
pub use source::{Reconciliation, Source};

pub const BODY_BYTES_CEILING: usize = 32 << 20;
pub const FILE_VARIABLE: &str = "TALLYHOOK_CONFIG";

/// A checked configuration.
pub struct Config {
    database: Option<DatabaseUrl>,
    migrate_database: Option<DatabaseUrl>,
    pub(crate) max_connections: usize,
    /// The variables that stand for a source's settings are then ignored.
    has_file: bool,
    pub(crate) server: settings::Server,
    pub(crate) admin: settings::Admin,
    pub(crate) retries: RetryPolicy,
    pub(crate) handler_timeout: Duration,
    pub(crate) sources: BTreeMap<String, Source>,
    pub(crate) destinations: Vec<Destination>,
    pub(crate) retention: Option<Duration>,
    pub(crate) json_logs: bool,
    pub(crate) timeouts: Timeouts,
}

impl Config {
    /// Reads `file`, or else the one in `TALLYHOOK_CONFIG` if that is set, and the environment.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let named = std::env::var_os(FILE_VARIABLE);
        Layers::read(file.or(named.as_deref().map(Path::new)))?.resolve()
    }

    fn check(settings: Settings, has_file: bool) -> Result<Self> {
        let Settings { database, server, admin, worker, retention, log, .. } = settings;
        ensure!(
            (1..=BODY_BYTES_CEILING).contains(&server.max_body_bytes),
            "setting `server.max_body_bytes`: must be between 1 and {BODY_BYTES_CEILING}"
        );
        let handler_timeout = span_or(worker.handler_timeout, 30);
        for (key, wait) in
            [("server.drain", server.drain), ("worker.handler_timeout", handler_timeout)]
        {
            ensure!(wait <= WAIT_MAX, "setting `{key}`: must be at most 1h");
        }
        let tokens = [
            ("token", &admin.token),
            ("read_token", &admin.read_token),
            ("app_token", &admin.app_token),
        ];
        for (place, (name, token)) in tokens.iter().enumerate() {
            for (stronger, other) in &tokens[..place] {
                ensure!(
                    token
                        .as_ref()
                        .zip(other.as_ref())
                        .is_none_or(|(token, other)| token.0 != other.0),
                    "setting `admin.{name}`: must differ from `admin.{stronger}`"
                );
            }
        }
        ensure!(
            !server.api || tokens.iter().any(|(_, token)| token.is_some()),
            "setting `server.api`: needs `admin.app_token`"
        );
        let mut sources = BTreeMap::new();
        for (name, source) in settings.sources {
            let source =
                Source::check(&name, source).with_context(|| format!("in `sources.{name}`"))?;
            sources.insert(name, source);
        }
        source::check_together(&sources)?;
        let destinations = settings.destinations.into_iter().map(|(name, destination)| {
            Destination::check(&name, destination, &sources)
                .with_context(|| format!("in `destinations.{name}`"))
        });
        Ok(Self {
            max_connections: checks::max_connections(database.max_connections)?,
            database: database_url("database.url", database.url)?,
            migrate_database: database_url("database.migrate_url", database.migrate_url)?,
            retries: retries(
                worker.max_attempts.unwrap_or(12),
                span_or(worker.retry_base, 2),
                worker.retry_max,
            )
            .context("in `worker`")?,
            destinations: destinations.collect::<Result<_>>()?,
            retention: retention.payloads.map(|span| span.0),
            json_logs: choice("log.format", log.format, &["text", "json"])? == "json",
            has_file,
            server,
            admin,
            handler_timeout,
            #[cfg(feature = "sandbox")]
            timeouts: settings.test_timeouts,
            #[cfg(not(feature = "sandbox"))]
            timeouts: Timeouts::default(),
            sources,
        })
    }

    pub(crate) fn database(&self) -> Result<&DatabaseUrl> {
        self.database
            .as_ref()
            .context("no database: set DATABASE_URL, or `database.url` in the config file")
    }

    pub(crate) fn migrate_database(&self) -> Result<&DatabaseUrl> {
        self.migrate_database.as_ref().map_or_else(|| self.database(), Ok)
    }

    /// One sentence for each parameter of the URLs that has no effect.
    pub(crate) fn ignored_parameters(&self) -> Vec<String> {
        let urls = [("url", &self.database), ("migrate_url", &self.migrate_database)];
        let sentences = urls.into_iter().flat_map(|(key, url)| {
            let names = url.iter().flat_map(|url| &url.ignored);
            names.map(move |name| format!("the parameter `{name}` of `database.{key}` is ignored"))
        });
        sentences.collect()
    }

    /// How to give a source's setting. `variable` is named only where it would count.
    pub(crate) fn advice(&self, variable: &str, otherwise: &str) -> String {
        match self.has_file {
            true if std::env::var_os(variable).is_some() => {
                format!("{otherwise}; {variable} is ignored beside a config file")
            }
            true => otherwise.into(),
            false => format!("set {variable}, or {otherwise}"),
        }
    }

    pub(crate) fn require_sources(&self) -> Result<()> {
        let advice =
            self.advice("STRIPE_WEBHOOK_SECRET", "add `[sources.NAME]` to the config file");
        ensure!(!self.sources.is_empty(), "no source: {advice}");
        Ok(())
    }

    pub(crate) fn source(&self, name: &str) -> Result<&Source> {
        self.require_sources()?;
        let known = || self.source_names().join(", ");
        self.sources.get(name).with_context(|| {
            format!("there is no source named `{name}`; the config has {}", known())
        })
    }

    /// The one that is named, or else all of them.
    pub(crate) fn chosen_sources(&self, name: Option<&str>) -> Result<Vec<&Source>> {
        match name {
            Some(name) => Ok(vec![self.source(name)?]),
            None => Ok(self.sources.values().collect()),
        }
    }

    pub(crate) fn source_names(&self) -> Vec<&str> {
        self.sources.keys().map(String::as_str).collect()
    }
}

fn database_url(key: &str, url: Option<Text>) -> Result<Option<DatabaseUrl>> {
    url.map(|Text(url)| url.parse().map_err(|error| anyhow!("setting `{key}`: {error}")))
        .transpose()
}
