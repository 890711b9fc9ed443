//! Adyen. Its notifications report operations, not states, so none is stored as an object.

use anyhow::{Context, anyhow, ensure};
use async_trait::async_trait;
use axum::http::HeaderMap;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use super::content::{EventContent, Lineage};
use super::provider::{Envelope, Provider, Request};
use crate::billing::{FormerId, Kind};
use crate::payload::fields::{Fields, Shallow, required};
use crate::payload::{Unreadable, hash_id};
use crate::signature::{Algorithm, Credentials, Keys, Options, Rejection, Scheme, Signed, header};

const ITEMS: &str = "notificationItems";
const ITEM: &str = "NotificationRequestItem";
/// Adyen's other webhooks have no items, and sign the whole body into this header.
const BODY_SIGNATURE: &str = "hmacsignature";

pub struct Adyen;

impl Provider for Adyen {
    fn settings(&self) -> &'static [&'static str] {
        &["livemode", "basic_auth"]
    }

    fn scheme(&self, credentials: &Credentials) -> anyhow::Result<Box<dyn Scheme>> {
        let keys: Result<_, _> = credentials.secrets.iter().map(hex::decode).collect();
        let keys =
            keys.map_err(|_| anyhow!("a secret is not hexadecimal, as Adyen's HMAC keys are"))?;
        let basic_auth = credentials.options.get("basic_auth");
        ensure!(
            basic_auth.is_none_or(|pair| pair.contains(':')),
            "`basic_auth` must be user:password"
        );
        Ok(Box::new(AdyenScheme {
            keys: Keys::new(Algorithm::Sha256Base64, keys),
            authorization: basic_auth.map(|pair| format!("Basic {}", STANDARD.encode(pair))),
        }))
    }

    fn envelopes<'a>(&self, request: &Request<'a>) -> Result<Vec<Envelope<'a>>, Unreadable> {
        let body: Value = serde_json::from_str(request.json)?;
        if body.get(ITEMS).is_none() {
            // `eventId` is the reference of whatever caused the event, and one cause can have several.
            let former_id = body
                .id("eventId")
                .map(|event_id| FormerId { event_id, mark: body["type"].to_string() });
            let [kind, token] =
                ["type", "data.storedPaymentMethodId"].map(|path| signed_text(body.at(path)));
            return Ok(vec![Envelope {
                event_id: match &former_id {
                    Some(former) => format!("{}:{kind}:{token}", former.event_id),
                    None => hash_id(request.body),
                },
                former_id,
                event_type: body.text("type"),
                object_id: body.id("data.id"),
                occurred_at: body.time("timestamp").or(body.time("createdAt")),
                payload: request.json.into(),
                ..Envelope::default()
            }]);
        }
        let envelope = |wrapper: &Value| {
            let mut item = wrapper.map(ITEM);
            item.insert("live".into(), body["live"].clone());
            let item = Value::Object(item);
            let code = required(item.text("eventCode"), "eventCode")?;
            // With `success` in the id, a changed outcome is not dropped as a duplicate.
            let [reference, success] =
                ["pspReference", "success"].map(|key| signed_text(&item[key]));
            let (mut event_id, mut former_id) = (format!("{code}:{reference}:{success}"), None);
            // A report's reference is its file's name, which two merchant accounts can share.
            if code == "REPORT_AVAILABLE"
                || !reference.bytes().all(|byte| byte.is_ascii_alphanumeric())
            {
                let merchant = &item["merchantAccountCode"];
                let mark = format!(r#""merchantAccountCode":{merchant}"#);
                former_id = Some(FormerId { event_id: event_id.clone(), mark });
                event_id = format!("{event_id}:{}", signed_text(merchant));
            }
            Ok(Envelope {
                event_id,
                event_type: Some(code),
                object_id: item.id("originalReference").or(item.id("pspReference")),
                occurred_at: item.time("eventDate"),
                fingerprint: None,
                former_id,
                payload: item.to_string().into(),
            })
        };
        body.list(ITEMS).iter().map(envelope).collect()
    }

    fn lineage(&self, event: &Value) -> Lineage {
        // These keys have dots in them, and are not paths.
        let keys =
            ["shopperReference", "recurring.shopperReference", "tokenization.shopperReference"];
        let shopper = keys.iter().find_map(|key| event["additionalData"][key].id(""));
        let kind = event.get("pspReference").map(|_| "payment");
        Lineage::new(kind, [(Kind::Customer, shopper.or(event.id("data.shopperReference")))])
    }

    fn read(&self, event: Value, _: &Options) -> Result<EventContent, Unreadable> {
        let live = signed_text(&event["live"]).parse().ok();
        Ok(EventContent {
            livemode: live.or(event.text("environment").map(|name| name != "test")),
            ..EventContent::default()
        })
    }

    fn acknowledgement(&self) -> Option<&'static str> {
        Some("[accepted]")
    }
}

fn signed_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// The eight fields that Adyen signs, joined by colons with nothing escaped.
fn signed_string(item: &Shallow) -> Result<String, Rejection> {
    let amount = item.child("amount");
    let fields = [
        (item, "pspReference"),
        (item, "originalReference"),
        (item, "merchantAccountCode"),
        (item, "merchantReference"),
        (&amount, "value"),
        (&amount, "currency"),
        (item, "eventCode"),
        (item, "success"),
    ];
    let mut texts = Vec::new();
    for (holder, key) in fields {
        let text = signed_text(&holder.scalar(key));
        // Either would let one signature stand for other values than those signed.
        let nested = holder.raw(key).is_some_and(|raw| raw.starts_with(['{', '[']));
        if nested || text.contains(':') && key != "merchantReference" {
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
    async fn verify(&self, headers: &HeaderMap, body: &[u8], _: i64) -> Result<(), Rejection> {
        if let Some(expected) = &self.authorization {
            let offered = header(headers, "authorization").unwrap_or_default();
            if !bool::from(expected.as_bytes().ct_eq(offered.as_bytes())) {
                return Err(Rejection::Credentials);
            }
        }
        let json = crate::payload::json::clean(body).map(|json| json.text).unwrap_or_default();
        let request = Shallow::parse(&json).unwrap_or_default();
        if request.raw(ITEMS).is_none() {
            // An item's signature must not pass for a body's, and its signed string is never JSON.
            let signature = header(headers, BODY_SIGNATURE)?;
            return if json.starts_with('{') {
                self.keys.verify(&[body], &[signature])
            } else {
                Err(Rejection::Malformed)
            };
        }
        let items = request.elements(ITEMS).map_err(|_| Rejection::Malformed)?;
        if items.is_empty() {
            return Err(Rejection::Missing);
        }
        items.iter().try_for_each(|wrapper| {
            let item = Shallow::parse(wrapper.get()).map_err(|_| Rejection::Malformed)?.child(ITEM);
            let signature = item.child("additionalData").scalar("hmacSignature");
            let signature = signature.as_str().ok_or(Rejection::Missing)?;
            self.keys.verify(&[signed_string(&item)?.as_bytes()], &[signature])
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
            let signed = signed_string(&Shallow::parse(&item.to_string())?)?;
            let mut additional = item.map("additionalData");
            additional
                .insert("hmacSignature".into(), json!(self.keys.sign(&[signed.as_bytes()])[0]));
            item["additionalData"] = additional.into();
        }
        Ok(Signed { headers, body: request.to_string().into() })
    }
}
