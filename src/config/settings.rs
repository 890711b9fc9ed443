//! The settings as users write them, with their defaults. `config/tallyhook.toml` explains each.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::listen;
use crate::billing::Timestamp;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub database: Database,
    pub server: Server,
    pub admin: Admin,
    pub worker: Worker,
    pub sources: BTreeMap<String, Source>,
    pub destinations: BTreeMap<String, Destination>,
    pub retention: Retention,
    pub log: Log,
    #[cfg(feature = "sandbox")]
    pub test_timeouts: Timeouts,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Database {
    pub url: Option<Text>,
    pub migrate_url: Option<Text>,
    pub max_connections: Option<usize>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    #[serde(deserialize_with = "listen::public")]
    pub listen: SocketAddr,
    #[serde(with = "humantime_serde")]
    pub drain: Duration,
    pub max_body_bytes: usize,
    pub api: bool,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            listen: (listen::PUBLIC_HOST, 8080).into(),
            drain: Duration::from_secs(10),
            max_body_bytes: 4 << 20,
            api: false,
        }
    }
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Admin {
    #[serde(deserialize_with = "listen::admin")]
    pub listen: SocketAddr,
    pub token: Option<Text>,
    pub read_token: Option<Text>,
    pub app_token: Option<Text>,
}

impl Default for Admin {
    fn default() -> Self {
        Self {
            listen: (listen::ADMIN_HOST, 9090).into(),
            token: None,
            read_token: None,
            app_token: None,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Worker {
    pub max_attempts: Option<u32>,
    pub retry_base: Option<Span>,
    pub retry_max: Option<Span>,
    pub handler_timeout: Option<Span>,
}

#[derive(Deserialize)]
pub struct Source {
    pub provider: Text,
    pub secrets: Option<List>,
    pub tolerance: Option<Span>,
    pub livemode: Option<bool>,
    pub api_key: Option<Text>,
    pub write_key: Option<Text>,
    pub api_url: Option<Text>,
    pub since: Option<Timestamp>,
    pub account: Option<String>,
    pub reconcile: Option<Reconcile>,
    /// Any other key. The provider says which of them it knows.
    #[serde(flatten)]
    pub options: BTreeMap<String, config::Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Reconcile {
    pub events_every: Option<Span>,
    pub objects_every: Option<Span>,
    #[serde(with = "humantime_serde")]
    pub grace: Option<Duration>,
    pub requests_per_second: Option<f64>,
    pub balance: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    pub url: Text,
    pub secrets: Option<List>,
    pub headers: Option<Table>,
    pub on: Option<List>,
    pub livemode: Option<bool>,
    pub ordered: Option<bool>,
    pub origins: Option<List>,
    pub sources: Option<List>,
    pub format: Option<Text>,
    pub timeout: Option<Span>,
    pub concurrency: Option<usize>,
    pub max_attempts: Option<u32>,
    pub retry_base: Option<Span>,
    pub retry_max: Option<Span>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    pub payloads: Option<Span>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub format: Option<Text>,
}

/// The limits that are not settings. A build with `sandbox` reads them from `test_timeouts`, so
/// that tests need not wait them out.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    /// For a request's headers, and again for its body.
    #[serde(with = "humantime_serde")]
    pub request: Duration,
    /// For storing a webhook. Processors allow five seconds.
    #[serde(with = "humantime_serde")]
    pub commit: Duration,
    /// For a worker's own statements. It also bounds how long a silent database holds a worker.
    #[serde(with = "humantime_serde")]
    pub statement: Duration,
    /// How long a worker may be out of touch before others take over its event.
    #[serde(with = "humantime_serde")]
    pub lease: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            request: Duration::from_secs(10),
            commit: Duration::from_millis(3500),
            statement: Duration::from_secs(7),
            lease: Duration::from_secs(5),
        }
    }
}

pub const SPAN_MAX: Duration = Duration::from_hours(24 * 36_525);

/// A duration above zero.
#[derive(Clone, Copy)]
pub struct Span(pub Duration);

pub fn span_or(span: Option<Span>, seconds: u64) -> Duration {
    span.map_or(Duration::from_secs(seconds), |span| span.0)
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match humantime_serde::deserialize(deserializer)? {
            span if (Duration::from_millis(1)..=SPAN_MAX).contains(&span) => Ok(Self(span)),
            _ => Err(D::Error::custom("must be between 1ms and 100years")),
        }
    }
}

/// Text that is not blank, without the white space that pasting leaves around it.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Text(pub String);

impl TryFrom<String> for Text {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.trim() {
            "" => Err("must not be blank"),
            text => Ok(Self(text.into())),
        }
    }
}

/// As an enum, it fails without quoting what it was given.
#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a table of names, each with text that is not blank")]
pub enum Table {
    Entries(BTreeMap<String, Text>),
}

/// A list that is not empty. The environment gives it as one string: with commas, or as a file has it.
#[derive(Deserialize)]
#[serde(try_from = "Listed")]
pub struct List(pub Vec<String>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a list of strings")]
enum Listed {
    Joined(String),
    Items(Vec<String>),
}

impl TryFrom<Listed> for List {
    type Error = &'static str;

    fn try_from(listed: Listed) -> Result<Self, Self::Error> {
        let items = match listed {
            Listed::Joined(text) if text.trim_start().starts_with('[') => {
                let file =
                    config::File::from_str(&format!("list = {text}"), config::FileFormat::Toml);
                let parsed = config::Config::builder()
                    .add_source(file)
                    .build()
                    .and_then(|file| file.get("list"));
                return Listed::Items(
                    parsed.map_err(|_| "begins with `[`, and is not a list of quoted strings")?,
                )
                .try_into();
            }
            Listed::Joined(text) => text.split(',').map(String::from).collect(),
            Listed::Items(items) if items.is_empty() => return Err("must not be empty"),
            Listed::Items(items) => items,
        };
        let items: Result<_, _> =
            items.into_iter().map(|item| Text::try_from(item).map(|text| text.0)).collect();
        items.map(Self).map_err(|_| "must not hold a blank entry")
    }
}

#[test]
fn the_timeouts_keep_the_manuals_promises() {
    let Timeouts { request, commit, statement, lease } = Timeouts::default();
    let grace = Duration::from_secs(1);
    assert_eq!(request, Duration::from_secs(10));
    assert!(commit < Duration::from_secs(4), "a 503 comes within 4 seconds");
    assert!(
        statement + grace + lease < Duration::from_secs(15),
        "service resumes within 15 seconds"
    );
}
