//! Apple signs for every developer with one key, so only the ids inside a notification tie it to us.

use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use axum::http::HeaderMap;
use serde_json::{Value, json};

use super::chain::Verifier;
use super::jws::{PARTS, open_notification};
use super::stand_in::StandIn;
use crate::payload::fields::Fields;
use crate::signature::{Credentials, Matches, Rejection, Scheme, Signed};

/// The application and the environment that a notification is for.
pub struct Addressee<'a> {
    ids: &'a Value,
    /// `None` for Xcode's environments, which Apple does not sign.
    pub livemode: Option<bool>,
}

pub fn livemode_of(environment: &Value) -> Option<bool> {
    [(true, "Production"), (false, "Sandbox")]
        .into_iter()
        .find(|(_, name)| environment == name)
        .map(|(livemode, _)| livemode)
}

pub fn addressee(notification: &Value) -> Option<Addressee<'_>> {
    let holder = ["data", "summary", "externalPurchaseToken", "appData"]
        .into_iter()
        .find(|name| notification[name].is_object())?;
    let ids = &notification[holder];
    let livemode = match holder {
        "externalPurchaseToken" => {
            Some(!ids.text("externalPurchaseId").is_some_and(|id| id.starts_with("SANDBOX")))
        }
        _ => livemode_of(&ids["environment"]),
    };
    Some(Addressee { ids, livemode })
}

pub struct AppleScheme {
    verifier: Verifier,
    bundle_id: String,
    app_id: Option<u64>,
    livemode: Option<bool>,
    root_certificate: Option<String>,
    stand_in: OnceLock<StandIn>,
}

impl AppleScheme {
    pub fn new(Credentials { options, livemode, .. }: &Credentials) -> Result<Self> {
        let bundle_id = options
            .get("bundle_id")
            .context("`bundle_id` is missing: it is your app's, such as com.example.app")?
            .clone();
        let app_id = options.get("app_id").map(|id| id.parse()).transpose().ok();
        let app_id = app_id.filter(|id| id.is_some() || *livemode == Some(false));
        let app_id = app_id.context(
            "`app_id` must be the number that App Store Connect calls your app's Apple ID",
        )?;
        let root_certificate = options.get("root_certificate").cloned();
        ensure!(
            root_certificate.is_none() || *livemode == Some(false),
            "`root_certificate` lets others than Apple sign, so it needs `livemode = false`"
        );
        Ok(Self {
            verifier: Verifier::new(options)?,
            bundle_id,
            app_id,
            livemode: *livemode,
            root_certificate,
            stand_in: OnceLock::new(),
        })
    }

    /// The sandbox does not know an app's number.
    fn is_ours(&self, notification: &Value) -> bool {
        let Some(Addressee { ids, livemode: Some(livemode) }) = addressee(notification) else {
            return false;
        };
        let is_of_mode = |part: &Value| {
            livemode_of(part.get("environment").unwrap_or(&part["receiptType"])) == Some(livemode)
        };
        let mut parts = PARTS
            .iter()
            .filter_map(|(holder, _, name)| Some((*name, notification[holder].get(name)?)));
        self.livemode.is_none_or(|only| only == livemode)
            && ids["bundleId"] == self.bundle_id
            && (!livemode || ids["appAppleId"].as_u64() == self.app_id)
            && parts.all(|(name, part)| {
                is_of_mode(part) && (name == "renewalInfo" || part["bundleId"] == self.bundle_id)
            })
    }

    fn stand_in(&self) -> Result<&StandIn> {
        if let Some(stand_in) = self.stand_in.get() {
            return Ok(stand_in);
        }
        let root = self.root_certificate.as_deref().context(
            "only Apple can sign for this source; to try it, give a test source a `root_certificate` whose file also holds its key",
        )?;
        let made = StandIn::under(root).context("in `root_certificate`")?;
        Ok(self.stand_in.get_or_init(|| made))
    }
}

#[async_trait]
impl Scheme for AppleScheme {
    /// A retry keeps its first date, so there is no tolerance.
    async fn verify(
        &self,
        _: &HeaderMap,
        body: &[u8],
        now_unix: i64,
    ) -> Result<Matches, Rejection> {
        #[derive(serde::Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Body {
            signed_payload: String,
        }
        // As a list, the same text would pass for that struct.
        let body = serde_json::from_slice::<Body>(body)
            .ok()
            .filter(|_| body.trim_ascii().starts_with(b"{"))
            .ok_or(Rejection::Missing)?;
        let notification =
            open_notification(&body.signed_payload, |token| self.verifier.open(token, now_unix))?;
        self.is_ours(&notification).then(Matches::new).ok_or(Rejection::OtherApp)
    }

    /// It takes a notification as it is stored, with its parts decoded. One that is signed already is left alone.
    fn sign(&self, _: &str, body: Vec<u8>, _: i64) -> Result<Signed> {
        let notification: Value = serde_json::from_slice(&body)?;
        let body = match notification.get("signedPayload") {
            Some(_) => body,
            None => json!({"signedPayload": self.stand_in()?.sign_notification(notification)?})
                .to_string()
                .into(),
        };
        Ok(Signed { headers: Vec::new(), body })
    }
}

/// No test can sign for production, since only Apple's root is believed there.
#[test]
fn production_needs_the_apps_number_and_each_part_must_be_of_the_same_environment() {
    let options = [("bundle_id", "app"), ("app_id", "7")]
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .into();
    let scheme = AppleScheme::new(&Credentials { options, ..Credentials::default() }).unwrap();
    for (environment, app_id, inner, is_ours) in [
        ("Production", json!(7), "Production", true),
        ("Production", json!(8), "Production", false),
        ("Production", json!(null), "Production", false),
        ("Production", json!(7), "Sandbox", false),
        ("Sandbox", json!(null), "Sandbox", true),
        ("Sandbox", json!(7), "Production", false),
        ("Xcode", json!(7), "Xcode", false),
    ] {
        let transaction = json!({"bundleId": "app", "environment": inner});
        let data = json!({"bundleId": "app", "appAppleId": app_id, "environment": environment, "transactionInfo": transaction});
        assert_eq!(scheme.is_ours(&json!({"data": data})), is_ours, "{data}");
    }
}
