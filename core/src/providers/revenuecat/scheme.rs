//! RevenueCat sends a fixed `Authorization` value, and may also sign the body.

use anyhow::Result;
use async_trait::async_trait;
use axum::http::HeaderMap;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::signature::{
    Algorithm, Credentials, Keys, Matches, Rejection, Scheme, Signed, TimedScheme, header, list_in,
    matches,
};

pub const SIGNATURE_HEADER: &str = "x-revenuecat-webhook-signature";

pub struct RevenueCatScheme {
    secrets: Vec<String>,
    signature: Option<TimedScheme>,
}

impl RevenueCatScheme {
    pub fn new(Credentials { secrets, tolerance, options, .. }: &Credentials) -> Self {
        let signature = options.contains_key("signing_secrets").then(|| TimedScheme {
            header: SIGNATURE_HEADER,
            separator: ',',
            time_key: "t",
            signature_key: "v1",
            joiner: b".",
            keys: Keys::new(
                Algorithm::Sha256Hex,
                list_in(options, "signing_secrets").map(Vec::from).enumerate(),
            ),
            tolerance: *tolerance,
        });
        Self { secrets: secrets.clone(), signature }
    }
}

/// People type the value with `Bearer` in one place and without it in the other. A hash hides its length too.
fn digest(value: &str) -> [u8; 32] {
    Sha256::digest(value.strip_prefix("Bearer ").unwrap_or(value)).into()
}

#[async_trait]
impl Scheme for RevenueCatScheme {
    async fn verify(
        &self,
        headers: &HeaderMap,
        body: &[u8],
        now_unix: i64,
    ) -> Result<Matches, Rejection> {
        let sent = digest(header(headers, "authorization")?);
        let places = self
            .secrets
            .iter()
            .enumerate()
            .filter(|(_, secret)| digest(secret).ct_eq(&sent).into());
        let found = matches(places.map(|(place, _)| place))?;
        match &self.signature {
            Some(signature) => signature.verify(headers, body, now_unix).await.map(|_| found),
            None => Ok(found),
        }
    }

    fn sign(&self, id: &str, body: Vec<u8>, now_unix: i64) -> Result<Signed> {
        let mut signed = match &self.signature {
            Some(signature) => signature.sign(id, body, now_unix)?,
            None => Signed { headers: Vec::new(), body },
        };
        signed.headers.push(("authorization", self.secrets[0].clone()));
        Ok(signed)
    }
}
