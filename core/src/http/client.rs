//! Outbound requests: no redirects, a deadline, and replies read only so far.

use std::time::Duration;

use anyhow::{Result, ensure};
use chrono::{DateTime, Utc};
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::redirect::Policy;
use reqwest::{Client, Response};
use url::{Host, Url};

/// A client for one URL. The proxy variables apply, except to loopback.
pub fn build(url: &str, timeout: Duration) -> Result<Client> {
    let url = Url::parse(url)?;
    let mut builder = Client::builder()
        .user_agent(concat!("tallyhook/", env!("CARGO_PKG_VERSION")))
        .redirect(Policy::none())
        .timeout(timeout);
    let loopback = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    if loopback {
        builder = builder.no_proxy();
    }
    if loopback && url.scheme() == "http" {
        // It will never need the system's certificates, which are slow to load.
        builder = builder.tls_certs_only([]);
    }
    Ok(builder.build()?)
}

/// The cause of a failure, without the URL, which may hold a secret.
pub fn describe(error: reqwest::Error) -> String {
    match error.is_timeout() {
        true => "timed out".into(),
        false => format!("{:#}", anyhow::Error::from(error.without_url())),
    }
}

pub async fn read_up_to(mut response: Response, bytes_max: usize) -> reqwest::Result<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() < bytes_max
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk[..chunk.len().min(bytes_max - body.len())]);
    }
    Ok(body)
}

/// `Retry-After`, as seconds, as a date, or as a Unix time in milliseconds, which some APIs send.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    const MILLISECONDS_IN_2001: u64 = 1_000_000_000_000;
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let until = match text.parse() {
        Ok(seconds @ ..MILLISECONDS_IN_2001) => return Some(Duration::from_secs(seconds)),
        Ok(time) => DateTime::from_timestamp_millis(time.try_into().unwrap_or(i64::MAX))
            .unwrap_or(DateTime::<Utc>::MAX_UTC),
        Err(_) => DateTime::parse_from_rfc2822(text).ok()?.to_utc(),
    };
    (until - Utc::now()).to_std().ok()
}

/// For a setting named `key`.
pub fn check_url(key: &str, url: &str) -> Result<()> {
    let scheme = Url::parse(url).map(|url| url.scheme().to_owned());
    ensure!(
        matches!(scheme.as_deref(), Ok("http" | "https")),
        "`{key}` must be an http:// or https:// URL"
    );
    Ok(())
}
