//! A notification as neutral snapshots. They follow the state that it shows, and not its type.

use serde_json::Value;

use super::guide::GUIDE;
use crate::billing::{Extent, Kind, Snapshot, State, Timestamp};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, required};
use crate::providers::app_store::{Amount, TakenBack, Transaction, time_at};
use crate::providers::iso_decimals;

/// These may be about any of a subscription's transactions. All other types show its latest.
const ABOUT_A_PAYMENT: [&str; 4] =
    ["REFUND", "REFUND_REVERSED", "REFUND_DECLINED", "CONSUMPTION_REQUEST"];
/// `revocationPercentage` is in thousandths of a percent.
const WHOLE: i128 = 100_000;

fn is_about_a_payment(notification: &Value) -> bool {
    ABOUT_A_PAYMENT.iter().any(|name| notification["notificationType"] == *name)
}

/// A transaction that was fetched by itself says nothing of its subscription.
fn tells_of_subscription(notification: &Value) -> bool {
    let data = &notification["data"];
    data.at("transactionInfo.expiresDate").is_number()
        && (notification.get("notificationType").is_some() || !data["status"].is_null())
}

/// The object that a notification is about.
pub fn subject(notification: &Value) -> Option<(Kind, String)> {
    let info = notification.at("data.transactionInfo");
    match tells_of_subscription(notification) && !is_about_a_payment(notification) {
        true => Some((Kind::Subscription, info.id("originalTransactionId")?)),
        false => Some((Kind::Payment, info.id("transactionId")?)),
    }
}

pub fn read(notification: &Value) -> Result<Vec<Snapshot>, Unreadable> {
    let data = &notification["data"];
    let Some(info) = data.get("transactionInfo") else { return Ok(Vec::new()) };
    let transaction = transaction(
        info,
        required(
            time_at(notification, "signedDate").or(time_at(info, "signedDate")),
            "signedDate",
        )?,
    )?;
    let mut snapshots = Vec::from(transaction.payment_and_invoice());
    let is_latest = !is_about_a_payment(notification) || is_latest(&transaction, data);
    if tells_of_subscription(notification) && is_latest {
        let place = if is_about_a_payment(notification) { snapshots.len() } else { 0 };
        snapshots.insert(
            place,
            subscription(
                &Transaction { data, ..self::transaction(info, transaction.as_of)? },
                data,
            ),
        );
    }
    snapshots.push(customer(
        &transaction,
        &snapshots[0],
        info.text("appAccountToken").or(data.text("renewalInfo.appAccountToken")),
    ));
    Ok(snapshots)
}

fn transaction(info: &Value, as_of: Timestamp) -> Result<Transaction<'_>, Unreadable> {
    let original_id = required(info.id("originalTransactionId"), "originalTransactionId")?;
    let is_shared = info["inAppOwnershipType"] == "FAMILY_SHARED";
    let (thousandths, currency) = (info.unsigned_amount("price")?, info.currency("currency"));
    let share_of_price = |share: i128| {
        let (thousandths, currency) = thousandths.zip(currency.clone())?;
        let (scaled, unit) = (
            i128::from(thousandths) * share * 10_i128.pow(iso_decimals(&currency).into()),
            1000 * WHOLE,
        );
        Some(Amount { currency, minor_units: ((scaled + unit / 2) / unit).try_into().ok()? })
    };
    let taken_back = time_at(info, "revocationDate").map(|at| {
        match is_shared || info["revocationType"] == "FAMILY_REVOKE" {
            true => TakenBack::Revoked,
            false => {
                let share = info["revocationPercentage"]
                    .as_i64()
                    .map(i128::from)
                    .filter(|share| (0..WHOLE).contains(share));
                TakenBack::Refunded { at, amount: share_of_price(share.unwrap_or(WHOLE)) }
            }
        }
    });
    Ok(Transaction {
        store: "app_store".into(),
        id: required(info.id("transactionId"), "transactionId")?,
        customer_id: original_id.clone(),
        original_id,
        product_id: required(info.id("productId"), "productId")?,
        entitlement_ids: Vec::new(),
        quantity: info["quantity"].as_i64(),
        purchased_at: required(time_at(info, "purchaseDate"), "purchaseDate")?,
        expires_at: time_at(info, "expiresDate"),
        price: share_of_price(WHOLE),
        is_free: is_shared || is_trial(info),
        taken_back,
        as_of,
        data: info,
    })
}

fn is_trial(info: &Value) -> bool {
    info["offerDiscountType"] == "FREE_TRIAL"
}

/// To refund an earlier period changes nothing about the one that is running.
fn is_latest(Transaction { expires_at, as_of, .. }: &Transaction, data: &Value) -> bool {
    let has_successor = match time_at(data, "renewalInfo.renewalDate") {
        Some(renews_at) => *expires_at < Some(renews_at),
        None => *expires_at < Some(*as_of),
    };
    data["status"] == 5 || !has_successor && data.at("transactionInfo.isUpgraded") != true
}

fn subscription(transaction: &Transaction, data: &Value) -> Snapshot {
    let (info, renewal, as_of) =
        (&data["transactionInfo"], &data["renewalInfo"], transaction.as_of);
    let grace_end = time_at(renewal, "gracePeriodExpiresDate");
    let unstated = match () {
        () if transaction.expires_at > Some(as_of) => 1,
        () if grace_end > Some(as_of) => 4,
        () if renewal["isInBillingRetryPeriod"] == true => 3,
        () => 2,
    };
    let status = match data["status"].as_i64().unwrap_or(unstated) {
        _ if transaction.taken_back.is_some() => "revoked".into(),
        1 if is_trial(info) => "trialing".into(),
        1 => "active".into(),
        2 => "expired".into(),
        3 => "billing_retry".into(),
        4 => "grace_period".into(),
        5 => "revoked".into(),
        other => other.to_string(),
    };
    let mut snapshot = transaction.subscription(&GUIDE, &status);
    snapshot.created_at = time_at(info, "originalPurchaseDate").or(snapshot.created_at);
    let state = &mut snapshot.state;
    state.cancel_at_period_end = renewal["autoRenewStatus"].as_i64().map(|renews| renews == 0);
    state.paid_until = match status.as_str() {
        "grace_period" => grace_end.max(transaction.expires_at),
        "billing_retry" => transaction.expires_at.min(Some(as_of)),
        _ => None,
    };
    state.ended_at = match status.as_str() {
        "revoked" => time_at(info, "revocationDate"),
        "expired" => transaction.expires_at,
        _ => None,
    };
    snapshot
}

/// Apple has no customers, so each original transaction stands for one. It is the user's whom the latest token names.
fn customer(transaction: &Transaction, subject: &Snapshot, token: Option<String>) -> Snapshot {
    let user_id = token.filter(|token| !token.is_empty()).map(|token| token.to_lowercase());
    let mention = subject.about_other(
        Kind::Customer,
        transaction.customer_id.clone(),
        State { user_id, ..State::default() },
    );
    match mention.state.user_id {
        Some(_) => Snapshot {
            as_of: transaction.as_of,
            sequence: Some(transaction.sequence()),
            extent: Extent::Whole,
            ..mention
        },
        None => mention,
    }
}
