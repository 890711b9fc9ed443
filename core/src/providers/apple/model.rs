//! The App Store. Each notification shows a transaction as it now is, and is signed under a root of this process's own.

use std::sync::LazyLock;

use axum::http::StatusCode;
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256};
use serde_json::{Value, json};

use super::jws::peek;
use super::stand_in::{StandIn, authority};
use crate::billing::Timestamp;
use crate::model::request::{PAGE_SIZE, Reply, Request};
use crate::model::shelves::Shelves;
use crate::model::store::{self, Beat, Sale, Status};
use crate::model::story::{Story, merge};
use crate::model::{Answers, Keys, Model};

const BUNDLE_ID: &str = "com.example.app";

pub const MODEL: Model = Model {
    play: |story| store::play(story, tell),
    lives: None,
    api: Some(Answers::new(answer)),
    salt: 9,
    options: &[("bundle_id", BUNDLE_ID), ("key_id", "KEY1"), ("issuer_id", "issuer-1")],
    keys: Some(|| &KEYS),
    lists_events: true,
    signs_the_time: false,
};

static KEYS: LazyLock<Keys> = LazyLock::new(|| {
    let key = || KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).expect("a key can be made");
    let root = |key: KeyPair| {
        authority("A sample root").self_signed(&key).expect("it is valid").pem()
            + &key.serialize_pem()
    };
    Keys {
        setting: "root_certificate",
        genuine: root(key()),
        forged: root(key()),
        api_key: key().serialize_pem(),
    }
});
static SIGNER: LazyLock<StandIn> =
    LazyLock::new(|| StandIn::under(&KEYS.genuine).expect("it has its key"));

fn tell(story: &mut Story, beat: Beat, sale: &Sale) {
    let millis = |seconds: i64| seconds * 1000;
    let (charge, now) = (&sale.charge, millis(story.unix()));
    let mut info = json!({
        "transactionId": charge.id, "originalTransactionId": sale.id, "bundleId": BUNDLE_ID, "productId": charge.product_id,
        "purchaseDate": millis(charge.purchased_at), "originalPurchaseDate": millis(sale.started_at), "quantity": 1,
        "inAppOwnershipType": "PURCHASED", "appAccountToken": sale.user_id, "signedDate": now, "environment": "Sandbox",
        "currency": "USD", "price": charge.price * 10, "offerDiscountType": charge.is_trial.then_some("FREE_TRIAL"),
        "expiresDate": charge.expires_at.map(millis), "revocationDate": charge.refunded_at.map(millis),
    });
    info.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    story.shelve("transactions", &json!({"id": charge.id, "info": info}));
    let mut data =
        json!({"bundleId": BUNDLE_ID, "environment": "Sandbox", "transactionInfo": info});
    if let Some(expires_at) = charge.expires_at {
        let (number, status) = match sale.status {
            Status::Running => (1, if charge.is_trial { "trialing" } else { "active" }),
            Status::Expired => (2, "expired"),
            Status::InGrace => (4, "grace_period"),
            Status::Refunded => (5, "revoked"),
        };
        let renewal = json!({
            "originalTransactionId": sale.id, "autoRenewStatus": u8::from(sale.renews), "renewalDate": millis(expires_at),
            "gracePeriodExpiresDate": sale.grace_until.map(millis), "signedDate": now, "environment": "Sandbox",
        });
        merge(&mut data, json!({"status": number, "renewalInfo": renewal}));
        story.shelve("subscriptions", &json!({"id": sale.id, "data": data}));
        story.is(
            "subscription",
            &json!(sale.id),
            json!({"status": status, "current_period_end": expires_at}),
        );
    }
    let r#type = match (beat, charge.expires_at) {
        (Beat::Buy, None) => "ONE_TIME_CHARGE",
        (Beat::Buy, _) => "SUBSCRIBED",
        (Beat::Renew, _) => "DID_RENEW",
        (Beat::Upgrade, _) => "DID_CHANGE_RENEWAL_PREF",
        (Beat::Cancel | Beat::Resume, _) => "DID_CHANGE_RENEWAL_STATUS",
        (Beat::Fail, _) => "DID_FAIL_TO_RENEW",
        (Beat::Expire, _) => "EXPIRED",
        (Beat::Refund, _) => "REFUND",
        (Beat::Reverse, _) => "REFUND_REVERSED",
        // A new token raises nothing, and shows in whatever comes next.
        (Beat::Move, None) => "CONSUMPTION_REQUEST",
        (Beat::Move, _) => "PRICE_INCREASE",
    };
    let notification = json!({"notificationType": r#type, "notificationUUID": story.id(""), "version": "2.0", "signedDate": now, "data": data});
    story.shelve(
        "notifications",
        &json!({"id": notification["notificationUUID"], "body": notification}),
    );
    story.emit(r#type, notification);
}

fn answer(shelves: &Shelves, request: &Request) -> Reply {
    let claims = peek(request.authorization().trim_start_matches("Bearer "))
        .map_err(|_| StatusCode::UNAUTHORIZED)?;
    if claims["bid"] != BUNDLE_ID
        || claims["aud"] != "appstoreconnect-v1"
        || claims["exp"].as_i64() <= claims["iat"].as_i64()
    {
        return Err(StatusCode::UNAUTHORIZED.into());
    }
    let signed_now = |part: &Value| {
        let mut part = part.clone();
        part["signedDate"] = chrono::Utc::now().timestamp_millis().into();
        SIGNER.sign(&part).ok()
    };
    match request.path.trim_start_matches("/inApps/v1/").split_once('/') {
        Some(("notifications", "history")) => {
            let time = |name| {
                request.body[name]
                    .as_i64()
                    .and_then(Timestamp::from_timestamp_millis)
                    .ok_or(StatusCode::BAD_REQUEST)
            };
            let skip = request.number("paginationToken").unwrap_or(0);
            let (found, total) = shelves.page(
                "notifications",
                time("startDate")?..=time("endDate")?,
                skip,
                PAGE_SIZE,
            );
            let items = Vec::from_iter(found.iter().map(
                |one| json!({"signedPayload": SIGNER.sign_notification(one["body"].clone()).ok()}),
            ));
            Ok(
                json!({"notificationHistory": items, "hasMore": skip + PAGE_SIZE < total, "paginationToken": (skip + PAGE_SIZE).to_string()}),
            )
        }
        Some(("transactions", id)) => Ok(
            json!({"signedTransactionInfo": signed_now(&shelves.found("transactions", id)?["info"])}),
        ),
        Some(("subscriptions", id)) => {
            let data = &shelves.found("subscriptions", id)?["data"];
            let last = json!({
                "originalTransactionId": id, "status": data["status"],
                "signedTransactionInfo": signed_now(&data["transactionInfo"]), "signedRenewalInfo": signed_now(&data["renewalInfo"]),
            });
            Ok(
                json!({"environment": "Sandbox", "bundleId": BUNDLE_ID, "data": [{"subscriptionGroupIdentifier": "1", "lastTransactions": [last]}]}),
            )
        }
        _ => Err(StatusCode::NOT_FOUND.into()),
    }
}
