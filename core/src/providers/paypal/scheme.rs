//! PayPal's signature. Its key signs for every merchant, so only the webhook's id ties a request to us.
//! It covers just a CRC32 of the body, which anybody can match, so each transmission may have only one.

use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use axum::http::HeaderMap;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use chrono::{DateTime, SecondsFormat};

use super::certificates::Certificates;
use super::stand_in::StandIn;
use crate::payload::ID_BYTES_MAX;
use crate::signature::{Credentials, Matches, Rejection, Scheme, Signed, header, matches};

pub const SIGNATURE_HEADER: &str = "paypal-transmission-sig";
const HEADERS: [&str; 5] = [
    "paypal-transmission-id",
    "paypal-transmission-time",
    SIGNATURE_HEADER,
    "paypal-cert-url",
    "paypal-auth-algo",
];
const ALGORITHM: &str = "SHA256withRSA";
/// PayPal's simulator signs anything with this id, for anybody.
const SIMULATORS_ID: &str = "WEBHOOK_ID";

pub struct PayPalScheme {
    webhook_ids: Vec<String>,
    is_test: bool,
    certificates: Certificates,
    stand_in: OnceLock<StandIn>,
}

impl PayPalScheme {
    pub fn new(credentials: &Credentials) -> Result<Self> {
        let certificates = Certificates::new(credentials.options.get("certificate_url"))?;
        ensure!(
            credentials.livemode == Some(false)
                || certificates.stand_in.is_some()
                || !credentials.secrets.iter().any(|id| id == SIMULATORS_ID),
            "anybody can have PayPal sign for the id {SIMULATORS_ID}, so it needs `livemode = false`"
        );
        Ok(Self {
            webhook_ids: credentials.secrets.clone(),
            is_test: credentials.livemode == Some(false),
            certificates,
            stand_in: OnceLock::new(),
        })
    }
}

fn signed_text(id: &str, time: &str, webhook_id: &str, body: &[u8]) -> String {
    format!("{id}|{time}|{webhook_id}|{}", crc32fast::hash(body))
}

#[async_trait]
impl Scheme for PayPalScheme {
    /// A retry may keep its first time, so there is no tolerance.
    async fn verify(
        &self,
        headers: &HeaderMap,
        body: &[u8],
        now_unix: i64,
    ) -> Result<Matches, Rejection> {
        let [id, time, signature, url, algorithm] = HEADERS.map(|name| header(headers, name));
        let (signature, id, time, url) = (signature?, id?, time?, url?);
        let signature = STANDARD.decode(signature).map_err(|_| Rejection::Malformed)?;
        // A bar would let one signature stand for another id.
        let is_plain = |text: &str| (1..=ID_BYTES_MAX).contains(&text.len()) && !text.contains('|');
        if algorithm? != ALGORITHM || !is_plain(id) || !is_plain(time) {
            return Err(Rejection::Malformed);
        }
        let key = self.certificates.public_key(url, now_unix).await?;
        let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, key);
        let is_for = |(_, webhook_id): &(usize, &String)| {
            key.verify(signed_text(id, time, webhook_id, body).as_bytes(), &signature).is_ok()
        };
        matches(self.webhook_ids.iter().enumerate().filter(is_for).map(|(place, _)| place))
    }

    fn transmission_id<'a>(&self, headers: &'a HeaderMap) -> Option<&'a str> {
        header(headers, HEADERS[0]).ok()
    }

    fn accepts_simulator(&self) -> bool {
        self.webhook_ids.iter().any(|id| id == SIMULATORS_ID)
    }

    fn prepare_to_sign(&self) -> Result<()> {
        let address = self.certificates.stand_in.context(
            "only PayPal can sign for this source; to try it, give a test source a `certificate_url` such as http://127.0.0.1:8099",
        )?;
        if self.stand_in.get().is_none() {
            self.stand_in.set(StandIn::serve(address)?).ok();
        }
        Ok(())
    }

    fn sign(&self, id: &str, body: Vec<u8>, now_unix: i64) -> Result<Signed> {
        let time = DateTime::from_timestamp(now_unix, 0)
            .unwrap_or_default()
            .to_rfc3339_opts(SecondsFormat::Secs, true);
        let (signature, url) = StandIn::sign(
            signed_text(id, &time, &self.webhook_ids[0], &body).as_bytes(),
            self.is_test,
        )?;
        let values = [id.into(), time, STANDARD.encode(signature), url, ALGORITHM.into()];
        Ok(Signed { headers: HEADERS.into_iter().zip(values).collect(), body })
    }
}
