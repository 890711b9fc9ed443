//! Signature schemes, and the two shapes that most processors share.

pub mod secret;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use aws_lc_rs::hmac;
use axum::http::HeaderMap;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use subtle::ConstantTimeEq;

/// What a scheme is built from. Each takes the parts that it needs.
#[derive(Default)]
pub struct Credentials {
    pub secrets: Vec<String>,
    pub tolerance: Duration,
    /// Set if the source takes events of one mode only.
    pub livemode: Option<bool>,
    pub options: Options,
}

/// A source's settings that only its own provider understands, by name.
pub type Options = BTreeMap<String, String>;

/// The entries of a setting that is a list.
pub fn list_in<'a>(options: &'a Options, name: &str) -> impl Iterator<Item = &'a str> {
    options
        .get(name)
        .into_iter()
        .flat_map(|list| list.split(','))
        .map(str::trim)
        .filter(|entry| !entry.is_empty())
}

/// The places, among a source's secrets, of those that a request was signed with.
pub type Matches = BTreeSet<usize>;

pub fn matches(places: impl Iterator<Item = usize>) -> Result<Matches, Rejection> {
    Some(Matches::from_iter(places)).filter(|places| !places.is_empty()).ok_or(Rejection::Mismatch)
}

#[async_trait]
pub trait Scheme: Send + Sync {
    /// It may use the network, as for a certificate, and then must set itself a deadline.
    async fn verify(
        &self,
        headers: &HeaderMap,
        body: &[u8],
        now_unix: i64,
    ) -> Result<Matches, Rejection>;

    /// Where a signature could also fit another body, the signed id that only one body may use.
    fn transmission_id<'a>(&self, _headers: &'a HeaderMap) -> Option<&'a str> {
        None
    }

    /// Whether it accepts what a simulator signs, which can look like a live request.
    fn accepts_simulator(&self) -> bool {
        false
    }

    /// Starts whatever a server needs in order to verify what `sign` makes.
    fn prepare_to_sign(&self) -> Result<()> {
        Ok(())
    }

    /// Signs as the processor would. `id` is for schemes that carry the event's id in a header.
    fn sign(&self, id: &str, body: Vec<u8>, now_unix: i64) -> Result<Signed>;
}

pub struct Signed {
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Rejection {
    #[error("the signature is missing")]
    Missing,
    #[error("the signature is malformed")]
    Malformed,
    #[error("the signature matches none of this source's secrets")]
    Mismatch,
    #[error("the signature or its certificates are not the store's")]
    Untrusted,
    #[error("it is signed for another app or environment than this source's")]
    OtherApp,
    #[error("the signature has already been used with another body")]
    Reused,
    #[error("the signature's timestamp is older than the tolerance")]
    Stale,
    #[error("the signature's timestamp is further in the future than the tolerance")]
    Future,
    #[error("the Basic credentials are missing or wrong")]
    Credentials,
    /// The request may be good, so the processor is asked to send it again.
    #[error("the signature cannot be checked now; try again")]
    Unavailable,
}

impl Rejection {
    pub fn code(self) -> &'static str {
        match self {
            Self::Missing => "missing_signature",
            Self::Malformed => "malformed_signature",
            Self::Mismatch | Self::Reused | Self::Untrusted | Self::OtherApp => "wrong_signature",
            Self::Stale => "stale_timestamp",
            Self::Future => "future_timestamp",
            Self::Credentials => "wrong_credentials",
            Self::Unavailable => "unavailable",
        }
    }
}

#[derive(Clone, Copy)]
pub enum Algorithm {
    Sha256Hex,
    Sha256Base64,
    Sha512Hex,
}

pub struct Keys {
    algorithm: Algorithm,
    /// Each with the place of its secret, which may give several.
    keys: Vec<(usize, hmac::Key)>,
}

impl Keys {
    pub fn new(algorithm: Algorithm, keys: impl Iterator<Item = (usize, Vec<u8>)>) -> Self {
        let hash = match algorithm {
            Algorithm::Sha512Hex => hmac::HMAC_SHA512,
            _ => hmac::HMAC_SHA256,
        };
        Self {
            algorithm,
            keys: keys.map(|(place, key)| (place, hmac::Key::new(hash, &key))).collect(),
        }
    }

    /// Keys that are the secrets' own text.
    pub fn text(algorithm: Algorithm, credentials: &Credentials) -> Self {
        Self::new(
            algorithm,
            credentials.secrets.iter().map(|secret| secret.clone().into()).enumerate(),
        )
    }

    /// One encoded signature for each key.
    pub fn sign(&self, parts: &[&[u8]]) -> Vec<String> {
        let encode = |mac| match self.algorithm {
            Algorithm::Sha256Base64 => STANDARD.encode(mac),
            _ => hex::encode(mac),
        };
        self.keys.iter().map(|(_, key)| encode(mac(key, parts))).collect()
    }

    /// Passes if any of `signatures` was made with any of the keys.
    pub fn verify(&self, parts: &[&[u8]], signatures: &[&str]) -> Result<Matches, Rejection> {
        let decode = |signature: &&str| match self.algorithm {
            Algorithm::Sha256Base64 => STANDARD.decode(signature).ok(),
            _ => hex::decode(signature).ok(),
        };
        let offered: Vec<Vec<u8>> = signatures.iter().filter_map(decode).collect();
        let made_with = |(_, key): &&(usize, hmac::Key)| {
            let expected = mac(key, parts);
            offered.iter().any(|signature| expected.as_ref().ct_eq(signature).into())
        };
        matches(self.keys.iter().filter(made_with).map(|(place, _)| *place))
    }
}

fn mac(key: &hmac::Key, parts: &[&[u8]]) -> hmac::Tag {
    let mut context = hmac::Context::with_key(key);
    parts.iter().for_each(|part| context.update(part));
    context.sign()
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Result<&'a str, Rejection> {
    headers.get(name).ok_or(Rejection::Missing)?.to_str().map_err(|_| Rejection::Malformed)
}

pub fn check_age(signed_at: &str, now_unix: i64, tolerance: Duration) -> Result<(), Rejection> {
    let signed_at: i64 = signed_at.parse().map_err(|_| Rejection::Malformed)?;
    match signed_at.abs_diff(now_unix) > tolerance.as_secs() {
        false => Ok(()),
        true if signed_at < now_unix => Err(Rejection::Stale),
        true => Err(Rejection::Future),
    }
}

/// One header holding one signature over the body.
pub struct BodyScheme {
    pub header: &'static str,
    pub keys: Keys,
    /// Signed ahead of the body.
    pub prefix: String,
    /// An unsigned header for the event's id.
    pub id_header: Option<&'static str>,
}

impl BodyScheme {
    pub fn new(header: &'static str, algorithm: Algorithm, credentials: &Credentials) -> Self {
        Self {
            header,
            keys: Keys::text(algorithm, credentials),
            prefix: String::new(),
            id_header: None,
        }
    }
}

#[async_trait]
impl Scheme for BodyScheme {
    async fn verify(&self, headers: &HeaderMap, body: &[u8], _: i64) -> Result<Matches, Rejection> {
        self.keys.verify(&[self.prefix.as_bytes(), body], &[header(headers, self.header)?])
    }

    fn sign(&self, id: &str, body: Vec<u8>, _: i64) -> Result<Signed> {
        let signature = self.keys.sign(&[self.prefix.as_bytes(), &body]).swap_remove(0);
        let mut headers = vec![(self.header, signature)];
        headers.extend(self.id_header.map(|name| (name, id.into())));
        Ok(Signed { headers, body })
    }
}

/// One header of `key=value` items: a time, and signatures over that time and the body.
pub struct TimedScheme {
    pub header: &'static str,
    pub separator: char,
    pub time_key: &'static str,
    pub signature_key: &'static str,
    /// Signed between the time and the body.
    pub joiner: &'static [u8],
    pub keys: Keys,
    pub tolerance: Duration,
}

#[async_trait]
impl Scheme for TimedScheme {
    async fn verify(
        &self,
        headers: &HeaderMap,
        body: &[u8],
        now_unix: i64,
    ) -> Result<Matches, Rejection> {
        // Unknown items are skipped, whatever bytes they hold.
        let line =
            String::from_utf8_lossy(headers.get(self.header).ok_or(Rejection::Missing)?.as_bytes());
        let values = |wanted: &'static str| {
            let items = line.split(self.separator).filter_map(|item| item.trim().split_once('='));
            items.filter(move |(key, _)| *key == wanted).map(|(_, value)| value)
        };
        let signed_at = values(self.time_key).next_back().ok_or(Rejection::Malformed)?;
        let signatures: Vec<&str> = values(self.signature_key).collect();
        if signatures.is_empty() {
            return Err(Rejection::Malformed);
        }
        let matches = self.keys.verify(&[signed_at.as_bytes(), self.joiner, body], &signatures)?;
        check_age(signed_at, now_unix, self.tolerance).map(|()| matches)
    }

    fn sign(&self, _: &str, body: Vec<u8>, now_unix: i64) -> Result<Signed> {
        let signed_at = now_unix.to_string();
        let mut line = format!("{}={signed_at}", self.time_key);
        for signature in self.keys.sign(&[signed_at.as_bytes(), self.joiner, &body]) {
            line += &format!("{}{}={signature}", self.separator, self.signature_key);
        }
        Ok(Signed { headers: vec![(self.header, line)], body })
    }
}
