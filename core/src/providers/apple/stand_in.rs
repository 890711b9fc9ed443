//! Signs in Apple's place, for `send` and the drill, with a chain that it makes under a test source's own root.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DnType, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PKCS_ECDSA_P384_SHA384,
};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use serde_json::{Value, json};

use super::chain::{ISSUER_MARKER, LEAF_MARKER};
use super::jws::{ALGORITHM, PARTS, SigningKey, pem_in};
use crate::billing::digest;

pub struct StandIn {
    key: SigningKey,
    header: Value,
    /// By the digest of each payload. No two signatures are alike, but a retry has the bytes of the first try.
    signatures: Mutex<HashMap<String, String>>,
}

/// For a certificate that signs others.
pub fn authority(name: &str) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, name);
    (parameters.is_ca, parameters.key_usages) =
        (IsCa::Ca(BasicConstraints::Unconstrained), vec![KeyUsagePurpose::KeyCertSign]);
    parameters
}

fn marked(mut parameters: CertificateParams, marker: &[u64]) -> CertificateParams {
    const NULL: [u8; 2] = [5, 0];
    parameters.custom_extensions.push(CustomExtension::from_oid_content(marker, NULL.into()));
    parameters.use_authority_key_identifier_extension = true;
    parameters
}

impl StandIn {
    pub fn under(root_certificate: &str) -> Result<Self> {
        let pem = pem_in(root_certificate)?;
        let root_key = PrivatePkcs8KeyDer::from_pem_slice(&pem)
            .ok()
            .context("it holds no private key, so nothing can be signed with it")?;
        let root = CertificateDer::from_pem_slice(&pem)?;
        let (issuer_key, leaf_key) = (
            KeyPair::generate_for(&PKCS_ECDSA_P384_SHA384)?,
            KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?,
        );
        let issuer_parameters = marked(authority("tallyhook's stand-in"), ISSUER_MARKER);
        let issuer = issuer_parameters.signed_by(
            &issuer_key,
            &Issuer::from_ca_cert_der(&root, KeyPair::try_from(&root_key)?)?,
        )?;
        let leaf = marked(CertificateParams::default(), LEAF_MARKER)
            .signed_by(&leaf_key, &Issuer::new(issuer_parameters, issuer_key))?;
        let chain = [leaf.der(), issuer.der(), &root].map(|der| STANDARD.encode(der));
        Ok(Self {
            key: SigningKey::from_pkcs8(&leaf_key.serialize_der())?,
            header: json!({"alg": ALGORITHM, "x5c": chain}),
            signatures: Mutex::default(),
        })
    }

    pub fn sign(&self, payload: &Value) -> Result<String> {
        let token = self.key.sign(&self.header, payload)?;
        let (text, signature) = token.rsplit_once('.').context("it has no signature")?;
        Ok(format!(
            "{text}.{}",
            self.signatures.lock().unwrap().entry(digest(text)).or_insert(signature.into())
        ))
    }

    pub fn sign_notification(&self, mut notification: Value) -> Result<String> {
        for (holder, signed, decoded) in PARTS {
            let Some(fields) = notification.get_mut(holder).and_then(Value::as_object_mut) else {
                continue;
            };
            if let Some(part) = fields.remove(decoded) {
                fields.insert(signed.into(), self.sign(&part)?.into());
            }
        }
        self.sign(&notification)
    }
}
