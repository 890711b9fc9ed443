//! Apple's signed JSON. A notification is one such token, with up to three more inside it.

use anyhow::{Context, Result, anyhow};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::Value;

use crate::signature::Rejection;

pub const ALGORITHM: &str = "ES256";
/// What holds each inner token, its field, and the field under which it is stored once decoded.
pub const PARTS: [(&str, &str, &str); 3] = [
    ("data", "signedTransactionInfo", "transactionInfo"),
    ("data", "signedRenewalInfo", "renewalInfo"),
    ("appData", "signedAppTransactionInfo", "appTransactionInfo"),
];

pub struct Token<'a> {
    pub header: Value,
    pub payload: Value,
    pub signed_text: &'a str,
    pub signature: Vec<u8>,
}

impl<'a> Token<'a> {
    pub fn parse(text: &'a str) -> Result<Self, Rejection> {
        let object = |part| {
            serde_json::from_slice(&URL_SAFE_NO_PAD.decode(part).ok()?)
                .ok()
                .filter(Value::is_object)
        };
        let parsed = || {
            let (signed_text, signature) = text.rsplit_once('.')?;
            let (header, payload) = signed_text.split_once('.')?;
            Some(Self {
                header: object(header)?,
                payload: object(payload)?,
                signed_text,
                signature: URL_SAFE_NO_PAD.decode(signature).ok()?,
            })
        };
        parsed().ok_or(Rejection::Malformed)
    }
}

/// The payload of a token that has been verified already.
pub fn peek(text: &str) -> Result<Value, Rejection> {
    Ok(Token::parse(text)?.payload)
}

type Opened = Result<Value, Rejection>;

pub fn open_notification(text: &str, open: impl Fn(&str) -> Opened) -> Opened {
    open_parts(open(text)?, open)
}

/// Puts each inner token's payload in its place.
pub fn open_parts(mut notification: Value, open: impl Fn(&str) -> Opened) -> Opened {
    for (holder, signed, decoded) in PARTS {
        let Some(fields) = notification.get_mut(holder).and_then(Value::as_object_mut) else {
            continue;
        };
        fields.remove(decoded);
        if let Some(token) = fields.remove(signed).filter(|token| !token.is_null()) {
            fields.insert(decoded.into(), open(token.as_str().ok_or(Rejection::Malformed)?)?);
        }
    }
    Ok(notification)
}

pub struct SigningKey(EcdsaKeyPair);

impl SigningKey {
    pub fn from_pkcs8(der: &[u8]) -> Result<Self> {
        EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, der)
            .map(Self)
            .map_err(|_| anyhow!("it is not a P-256 key"))
    }

    pub fn sign(&self, header: &Value, payload: &Value) -> Result<String> {
        let text = [header, payload].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let signature =
            self.0.sign(&SystemRandom::new(), text.as_bytes()).context("cannot sign")?;
        Ok(format!("{text}.{}", URL_SAFE_NO_PAD.encode(signature)))
    }
}

/// The text of a setting that holds PEM, or names a file that does. A variable's line ends may be written as `\n`.
pub fn pem_in(setting: &str) -> Result<Vec<u8>> {
    match setting.contains("-----BEGIN") {
        true => Ok(setting.replace("\\n", "\n").into()),
        // The error must not quote the setting, which may be a key that has lost its first line.
        false => {
            std::fs::read(setting).context("it is neither PEM text nor a file that can be read")
        }
    }
}
