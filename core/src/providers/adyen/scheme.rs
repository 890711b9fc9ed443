//! Adyen's signatures, which are inside each item, and cover eight of its fields.

use anyhow::{Context, anyhow, ensure};
use async_trait::async_trait;
use axum::http::HeaderMap;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use crate::payload::fields::Fields;
use crate::payload::{Raw, extract_fields};
use crate::signature::{Algorithm, Credentials, Keys, Matches, Rejection, Scheme, Signed, header};

pub const ITEMS: &str = "notificationItems";
pub const ITEM: &str = "NotificationRequestItem";
/// Adyen's other webhooks have no items, and sign the whole body into this header.
pub const BODY_SIGNATURE: &str = "hmacsignature";

pub fn build(credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
    let keys: Result<Vec<_>, _> = credentials.secrets.iter().map(hex::decode).collect();
    let keys =
        keys.map_err(|_| anyhow!("a secret is not hexadecimal, as Adyen's HMAC keys are"))?;
    let basic_auth = credentials.options.get("basic_auth");
    ensure!(basic_auth.is_none_or(|pair| pair.contains(':')), "`basic_auth` must be user:password");
    Ok(Box::new(AdyenScheme {
        keys: Keys::new(Algorithm::Sha256Base64, keys.into_iter().enumerate()),
        authorization: basic_auth.map(|pair| format!("Basic {}", STANDARD.encode(pair))),
    }))
}

pub fn signed_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// The eight fields that Adyen signs, joined by colons with nothing escaped.
fn signed_string(item: &str) -> Result<String, Rejection> {
    let paths = [
        "pspReference",
        "originalReference",
        "merchantAccountCode",
        "merchantReference",
        "amount.value",
        "amount.currency",
        "eventCode",
        "success",
    ];
    let fields = extract_fields(item, paths).map_err(|_| Rejection::Malformed)?;
    let mut texts = Vec::new();
    for (field, path) in fields.into_iter().zip(paths) {
        let text = signed_text(&field.scalar());
        // Either would let one signature stand for other values than those signed.
        if field.is_nested() || text.contains(':') && path != "merchantReference" {
            return Err(Rejection::Malformed);
        }
        texts.push(text);
    }
    Ok(texts.join(":"))
}

struct AdyenScheme {
    keys: Keys,
    authorization: Option<String>,
}

#[async_trait]
impl Scheme for AdyenScheme {
    async fn verify(&self, headers: &HeaderMap, body: &[u8], _: i64) -> Result<Matches, Rejection> {
        if let Some(expected) = &self.authorization {
            let offered = header(headers, "authorization").unwrap_or_default();
            if !bool::from(expected.as_bytes().ct_eq(offered.as_bytes())) {
                return Err(Rejection::Credentials);
            }
        }
        let json = crate::payload::json::clean(body).map(|json| json.text).unwrap_or_default();
        let [items] = extract_fields(&json, [ITEMS]).unwrap_or([Raw(None)]);
        if items.0.is_none() {
            // An item's signature must not pass for a body's, and its signed string is never JSON.
            let signature = header(headers, BODY_SIGNATURE)?;
            return if json.starts_with('{') {
                self.keys.verify(&[body], &[signature])
            } else {
                Err(Rejection::Malformed)
            };
        }
        let items = items.elements().ok_or(Rejection::Malformed)?;
        if items.is_empty() {
            return Err(Rejection::Missing);
        }
        items.iter().try_fold(Matches::new(), |matches, wrapper| {
            let [item] = extract_fields(wrapper, [ITEM]).map_err(|_| Rejection::Malformed)?;
            let item = item.0.ok_or(Rejection::Missing)?;
            let [signature] = extract_fields(item, ["additionalData.hmacSignature"])
                .map_err(|_| Rejection::Malformed)?;
            let signature = signature.scalar();
            let signature = signature.as_str().ok_or(Rejection::Missing)?;
            Ok(&matches | &self.keys.verify(&[signed_string(item)?.as_bytes()], &[signature])?)
        })
    }

    fn sign(&self, _: &str, body: Vec<u8>, _: i64) -> anyhow::Result<Signed> {
        let mut headers =
            Vec::from_iter(self.authorization.clone().map(|value| ("authorization", value)));
        let mut request: Value = serde_json::from_str(&crate::payload::json::clean(&body)?.text)?;
        let Some(items) = request.get_mut(ITEMS).and_then(Value::as_array_mut) else {
            headers.push((BODY_SIGNATURE, self.keys.sign(&[&body]).swap_remove(0)));
            return Ok(Signed { headers, body });
        };
        for wrapper in items {
            let item = wrapper.get_mut(ITEM).context("an item has no NotificationRequestItem")?;
            let signed = signed_string(&item.to_string())?;
            let mut additional = item.map("additionalData");
            additional
                .insert("hmacSignature".into(), json!(self.keys.sign(&[signed.as_bytes()])[0]));
            item["additionalData"] = additional.into();
        }
        Ok(Signed { headers, body: request.to_string().into() })
    }
}
