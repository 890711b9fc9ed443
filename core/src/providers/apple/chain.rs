//! Verifies a token by its chain of certificates, as Apple's own libraries do when they are offline.

use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result};
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, UnixTime};
use serde_json::Value;
use webpki::{ALL_VERIFICATION_ALGS, EndEntityCert, KeyUsage, anchor_from_trusted_cert};
use x509_parser::oid_registry::Oid;
use x509_parser::parse_x509_certificate;
use x509_parser::prelude::X509Certificate;

use super::jws::{ALGORITHM, Token, pem_in};
use crate::payload::fields::Fields;
use crate::providers::app_store::time_at;
use crate::signature::{Options, Rejection};

/// Apple Root CA - G3, which is valid until 2039.
const APPLES_ROOT: &str = include_str!("root.pem");
/// Apple's root also vouches for any developer's certificates. Only the App Store's have these extensions.
pub const LEAF_MARKER: &[u64] = &[1, 2, 840, 113_635, 100, 6, 11, 1];
pub const ISSUER_MARKER: &[u64] = &[1, 2, 840, 113_635, 100, 6, 2, 1];
/// Apple's certificates name no purpose. One that does must allow any.
const ANY_PURPOSE: KeyUsage = KeyUsage::required_if_present(&[0x55, 0x1d, 0x25, 0]);
const REMEMBERED_MAX: usize = 8;

/// A chain that has been verified. That takes ten times as long as a token's own signature.
struct Proved {
    certificates: [String; 2],
    public_key: Vec<u8>,
    /// In Unix seconds.
    valid: RangeInclusive<i64>,
}

pub struct Verifier {
    root: CertificateDer<'static>,
    proved: Mutex<Vec<Proved>>,
}

impl Verifier {
    pub fn new(options: &Options) -> Result<Self> {
        let pem = options
            .get("root_certificate")
            .map_or(Ok(APPLES_ROOT.into()), |setting| pem_in(setting));
        let root = CertificateDer::from_pem_slice(&pem.context("in `root_certificate`")?).ok();
        let root = root
            .filter(|root| anchor_from_trusted_cert(root).is_ok())
            .context("`root_certificate` holds no PEM certificate")?;
        Ok(Self { root, proved: Mutex::default() })
    }

    /// Returns the token's payload. Its certificates must have been valid when it says that it was signed.
    pub fn open(&self, text: &str, now_unix: i64) -> Result<Value, Rejection> {
        let Token { header, payload, signed_text, signature } = Token::parse(text)?;
        // The third is the root, of which only our own copy is believed.
        let [Value::String(leaf), Value::String(issuer), _] = header.list("x5c") else {
            return Err(Rejection::Malformed);
        };
        if header["alg"] != ALGORITHM {
            return Err(Rejection::Malformed);
        }
        let signed_at =
            time_at(&payload, "signedDate").or(time_at(&payload, "receiptCreationDate"));
        let key = self
            .public_key([leaf, issuer], signed_at.map_or(now_unix, |at| at.timestamp()))
            .ok_or(Rejection::Untrusted)?;
        let verified = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, key)
            .verify(signed_text.as_bytes(), &signature);
        verified.map(|()| payload).map_err(|_| Rejection::Untrusted)
    }

    fn public_key(&self, certificates: [&String; 2], at: i64) -> Option<Vec<u8>> {
        let fits =
            |one: &&Proved| one.certificates.each_ref() == certificates && one.valid.contains(&at);
        if let Some(known) = self.proved.lock().unwrap().iter().find(fits) {
            return Some(known.public_key.clone());
        }
        let (chain, mut proved) = (self.prove(certificates, at)?, self.proved.lock().unwrap());
        proved.truncate(REMEMBERED_MAX - 1);
        proved.insert(0, chain);
        Some(proved[0].public_key.clone())
    }

    fn prove(&self, certificates: [&String; 2], at: i64) -> Option<Proved> {
        let [leaf, issuer] =
            certificates.map(|text| STANDARD.decode(text).ok().map(CertificateDer::from));
        let (leaf, issuers, anchors) =
            (leaf?, [issuer?], [anchor_from_trusted_cert(&self.root).ok()?]);
        let (end, time) = (
            EndEntityCert::try_from(&leaf).ok()?,
            UnixTime::since_unix_epoch(Duration::from_secs(at.try_into().ok()?)),
        );
        let path = end
            .verify_for_usage(
                ALL_VERIFICATION_ALGS,
                &anchors,
                &issuers,
                time,
                ANY_PURPOSE,
                None,
                None,
            )
            .ok()?;

        let [leaf, issuer, root] = [&leaf, &issuers[0], &self.root]
            .map(|der| parse_x509_certificate(der).ok().map(|(_, parsed)| parsed));
        let chain @ [leaf, issuer, _] = &[leaf?, issuer?, root?];
        let periods = chain.iter().map(|certificate| certificate.validity());
        let valid = periods.clone().map(|one| one.not_before.timestamp()).max()?
            ..=periods.map(|one| one.not_after.timestamp()).min()?;
        let is_the_stores = path.intermediate_certificates().count() == 1
            && has_extension(leaf, LEAF_MARKER)
            && has_extension(issuer, ISSUER_MARKER)
            && issuer.key_usage().ok()?.is_some_and(|usage| usage.value.key_cert_sign());
        (is_the_stores && valid.contains(&at)).then(|| Proved {
            certificates: certificates.map(String::clone),
            public_key: leaf.public_key().subject_public_key.data.to_vec(),
            valid,
        })
    }
}

fn has_extension(certificate: &X509Certificate, arcs: &[u64]) -> bool {
    Oid::from(arcs).is_ok_and(|oid| certificate.extensions().iter().any(|one| one.oid == oid))
}

#[test]
fn the_root_is_the_one_that_apple_publishes() {
    use sha2::{Digest, Sha256};
    let root = Verifier::new(&Options::new()).unwrap().root;
    assert_eq!(
        hex::encode(Sha256::digest(root)),
        "63343abfb89a6a03ebb57e9b3f5fa7be7c4f5c756f3017b3a8c488c3653e9179"
    );
}
