//! Fetches and remembers PayPal's certificates. An unverified request names the URL, so nothing but
//! PayPal's own paths is ever fetched, and only so often. TLS to those hosts is what vouches for them.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tracing::warn;
use x509_parser::pem::parse_x509_pem;

use crate::http::client;
use crate::signature::Rejection;

pub const HOSTS: [&str; 4] =
    ["api.paypal.com", "api-m.paypal.com", "api.sandbox.paypal.com", "api-m.sandbox.paypal.com"];
pub const PATH: &str = "/v1/notifications/certs/";
pub const NAMES: [&str; 2] =
    ["messageverificationcerts.paypal.com", "messageverificationcerts.sandbox.paypal.com"];
const ID_BYTES_MAX: usize = 100;
const BYTES_MAX: usize = 16 << 10;
const TIMEOUT: Duration = Duration::from_millis(2500);
const FETCHES_PER_MINUTE_MAX: usize = 20;
const KEPT_MAX: usize = 32;
/// PayPal retries for three days, perhaps with a signature from before its certificate ran out.
const RETRY_SECONDS: i64 = 4 * 86_400;

pub struct Certificates {
    /// The setting `certificate_url`, which is asked instead of PayPal.
    pub stand_in: Option<SocketAddr>,
    /// The newest comes last.
    kept: Mutex<VecDeque<Certificate>>,
    /// The fetches of the last minute. It is held during one, so that a burst shares it.
    fetches: tokio::sync::Mutex<VecDeque<Instant>>,
}

#[derive(Clone)]
struct Certificate {
    url: String,
    public_key: Vec<u8>,
    valid: std::ops::RangeInclusive<i64>,
}

impl Certificates {
    pub fn new(stand_in: Option<&String>) -> Result<Self> {
        let address = |url: &String| {
            let address: Option<SocketAddr> = url
                .strip_prefix("http://")
                .and_then(|rest| rest.trim_end_matches('/').parse().ok());
            address.filter(|address| address.ip().is_loopback()).context(
                "`certificate_url` is for tests, and must be a loopback address such as http://127.0.0.1:8099",
            )
        };
        Ok(Self {
            stand_in: stand_in.map(address).transpose()?,
            kept: Mutex::default(),
            fetches: Default::default(),
        })
    }

    pub async fn public_key(&self, url: &str, now_unix: i64) -> Result<Vec<u8>, Rejection> {
        let id = id_in(url).ok_or(Rejection::Malformed)?;
        let certificate = match self.find(url) {
            Some(certificate) => certificate,
            None => tokio::time::timeout(TIMEOUT, self.fetch_in_turn(url, id))
                .await
                .unwrap_or(Err(Rejection::Unavailable))?,
        };
        certificate
            .valid
            .contains(&now_unix)
            .then_some(certificate.public_key)
            .ok_or(Rejection::Mismatch)
    }

    fn find(&self, url: &str) -> Option<Certificate> {
        self.kept.lock().unwrap().iter().find(|certificate| certificate.url == url).cloned()
    }

    async fn fetch_in_turn(&self, url: &str, id: &str) -> Result<Certificate, Rejection> {
        let mut fetches = self.fetches.lock().await;
        if let Some(certificate) = self.find(url) {
            return Ok(certificate);
        }
        fetches.retain(|at| at.elapsed() < Duration::from_mins(1));
        if fetches.len() >= FETCHES_PER_MINUTE_MAX {
            return Err(Rejection::Unavailable);
        }
        fetches.push_back(Instant::now());
        let certificate = self.fetch(url, id).await.map_err(|error| {
            warn!(
                url,
                error = format!("{error:#}"),
                "Cannot fetch PayPal's certificate; answering 503"
            );
            Rejection::Unavailable
        })?;
        let mut kept = self.kept.lock().unwrap();
        kept.push_back(certificate.clone());
        // The one that runs out first goes, so that old certificates cannot push out today's.
        if kept.len() > KEPT_MAX {
            let oldest = (0..kept.len()).min_by_key(|&at| *kept[at].valid.end());
            kept.remove(oldest.unwrap_or_default());
        }
        Ok(certificate)
    }

    async fn fetch(&self, url: &str, id: &str) -> Result<Certificate> {
        let from = self
            .stand_in
            .map_or_else(|| url.into(), |address| format!("http://{address}{PATH}{id}"));
        let describe = |error| anyhow::Error::msg(client::describe(error));
        let response = client::build(&from, TIMEOUT)?.get(&from).send().await.map_err(describe)?;
        ensure!(response.status() == 200, "the answer was {}", response.status());
        let pem = client::read_up_to(response, BYTES_MAX).await.map_err(describe)?;
        ensure!(pem.len() < BYTES_MAX, "it is over {BYTES_MAX} bytes");
        let (_, pem) = parse_x509_pem(&pem).ok().context("it is not PEM")?;
        let leaf = pem.parse_x509().ok().context("it is not a certificate")?;
        let mut names = leaf.subject().iter_common_name().filter_map(|name| name.as_str().ok());
        ensure!(names.any(|name| NAMES.contains(&name)), "it does not have PayPal's name");
        let validity = leaf.validity();
        Ok(Certificate {
            url: url.into(),
            public_key: leaf.public_key().subject_public_key.data.to_vec(),
            valid: validity.not_before.timestamp()..=validity.not_after.timestamp() + RETRY_SECONDS,
        })
    }
}

/// The URL is matched as text, so it can have no port, user, query or dot segment.
fn id_in(url: &str) -> Option<&str> {
    let rest = url.strip_prefix("https://")?;
    let id = HOSTS.iter().find_map(|host| rest.strip_prefix(host)?.strip_prefix(PATH))?;
    let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    (is_plain && (1..=ID_BYTES_MAX).contains(&id.len())).then_some(id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_paypals_own_paths_are_certificates() {
        assert_eq!(
            id_in("https://api.paypal.com/v1/notifications/certs/CERT-36-a"),
            Some("CERT-36-a")
        );
        for url in [
            "http://api.paypal.com/v1/notifications/certs/CERT-1",
            "https://api.paypal.com.example.com/v1/notifications/certs/CERT-1",
            "https://api.paypal.com@example.com/v1/notifications/certs/CERT-1",
            "https://api.paypal.com:8443/v1/notifications/certs/CERT-1",
            "https://www.paypal.com/v1/notifications/certs/CERT-1",
            "https://api.paypal.com/v1/notifications/certs/../../files/1",
            "https://api.paypal.com/v1/notifications/certs/CERT-1?next=1",
            "https://api.paypal.com/v1/notifications/certs/",
        ] {
            assert_eq!(id_in(url), None, "{url}");
        }
    }
}
