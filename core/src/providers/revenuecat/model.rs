//! RevenueCat. A failure raises two events at once, and a transfer names no purchase.

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::model::request::{ALWAYS, PAGE_SIZE, Reply, Request};
use crate::model::shelves::Shelves;
use crate::model::store::{self, Beat, Sale, Status};
use crate::model::story::{Story, merge};
use crate::model::{Answers, Model};

pub const MODEL: Model = Model {
    play: |story| store::play(story, tell),
    lives: None,
    api: Some(Answers::new(answer)),
    salt: 10,
    options: &[
        ("project_id", "proj1"),
        ("stores", "APP_STORE"),
        ("signing_secrets", "a-signing-secret"),
    ],
    keys: None,
    lists_events: false,
    signs_the_time: true,
};

fn millis(seconds: i64) -> i64 {
    seconds * 1000
}

/// The id that the user's device had before they signed in.
fn anonymous_id(story: &Story, user_id: &str) -> String {
    format!("$RCAnonymousID:{}{}", story.seed, u8::from(user_id == story.user_id))
}

fn raise(story: &mut Story, r#type: &str, mut event: Value) -> String {
    merge(
        &mut event,
        json!({"type": r#type, "id": story.id(""), "event_timestamp_ms": millis(story.unix()), "environment": "SANDBOX"}),
    );
    story.emit(r#type, json!({"api_version": "1.0", "event": event}))
}

fn tell(story: &mut Story, beat: Beat, sale: &Sale) {
    let (charge, anonymous_id) = (&sale.charge, anonymous_id(story, &sale.user_id));
    let email = format!("{}.{}@example.com", sale.id, sale.user_id.len());
    let person = json!({
        "app_user_id": if story.chance(0.3) { &anonymous_id } else { &sale.user_id }, "original_app_user_id": anonymous_id,
        "aliases": [anonymous_id, sale.user_id], "subscriber_attributes": {"$email": {"value": email}},
    });
    let dollars = |sign: i64| (sign * charge.price) as f64 / 100.0;
    let (types, reason, price): (&[&str], _, _) = match beat {
        Beat::Buy if charge.expires_at.is_none() => (&["NON_RENEWING_PURCHASE"], "", dollars(1)),
        Beat::Buy => (&["INITIAL_PURCHASE"], "", dollars(1)),
        Beat::Renew => (&["RENEWAL"], "", dollars(1)),
        Beat::Upgrade => (&["RENEWAL", "PRODUCT_CHANGE"], "", dollars(1)),
        Beat::Cancel => (&["CANCELLATION"], "UNSUBSCRIBE", 0.0),
        Beat::Resume => (&["UNCANCELLATION"], "", 0.0),
        Beat::Fail => (&["BILLING_ISSUE", "CANCELLATION"], "BILLING_ERROR", 0.0),
        Beat::Expire => (&["EXPIRATION"], "UNSUBSCRIBE", 0.0),
        Beat::Refund => (&["CANCELLATION"], "CUSTOMER_SUPPORT", dollars(-1)),
        Beat::Reverse => (&["REFUND_REVERSED"], "", dollars(1)),
        Beat::Move => (&[], "", 0.0),
    };
    if beat == Beat::Buy {
        (0..2).for_each(|_| drop(raise(story, "EXPERIMENT_ENROLLMENT", person.clone())));
    } else if beat == Beat::Move {
        let from = [&sale.first_user_id, &self::anonymous_id(story, &sale.first_user_id)];
        raise(
            story,
            "TRANSFER",
            json!({"store": "APP_STORE", "transferred_from": from, "transferred_to": person["aliases"]}),
        );
    }
    for &r#type in types {
        let mut event = json!({
            "store": "APP_STORE", "product_id": charge.product_id, "entitlement_ids": ["premium"], "transaction_id": charge.id,
            "original_transaction_id": sale.id, "period_type": if charge.is_trial { "TRIAL" } else { "NORMAL" },
            "purchased_at_ms": millis(charge.purchased_at), "expiration_at_ms": charge.expires_at.map(|end| millis(charge.refunded_at.unwrap_or(end))),
            "currency": "USD", "price": price, "price_in_purchased_currency": price, "is_family_share": false,
        });
        match r#type {
            "CANCELLATION" => event["cancel_reason"] = reason.into(),
            "EXPIRATION" => event["expiration_reason"] = reason.into(),
            "BILLING_ISSUE" => {
                event["grace_period_expiration_at_ms"] = sale.grace_until.map(millis).into()
            }
            _ => {}
        }
        merge(&mut event, person.clone());
        let id = raise(story, r#type, event);
        // The API states no prices.
        if matches!(beat, Beat::Buy | Beat::Renew | Beat::Upgrade | Beat::Refund | Beat::Reverse)
            && r#type != "PRODUCT_CHANGE"
        {
            story.history.irreplaceable.insert(id);
            story.history.only_in_events.push(charge.id.clone());
        }
    }
    shelve(story, sale, &anonymous_id);
}

fn shelve(story: &mut Story, sale: &Sale, customer_id: &str) {
    let charge = &sale.charge;
    story.shelve("customers", &json!({"id": customer_id, "last_seen_at": millis(story.unix()), "_aliases": [{"id": customer_id}, {"id": sale.user_id}]}));
    let mut object = json!({
        "id": format!("rc{}", sale.id), "customer_id": customer_id, "product_id": format!("rc{}", charge.product_id), "environment": "sandbox",
        "store": "app_store", "ownership": "purchased", "entitlements": {"items": [{"lookup_key": "premium"}], "next_page": null}, "_first_id": sale.id,
    });
    let Some(expires_at) = charge.expires_at.map(|end| charge.refunded_at.unwrap_or(end)) else {
        let status = if charge.refunded_at.is_some() { "refunded" } else { "owned" };
        let fields = json!({"object": "purchase", "store_purchase_identifier": sale.id, "purchased_at": millis(charge.purchased_at), "quantity": 1, "status": status});
        merge(&mut object, fields);
        return story.shelve("purchases", &object);
    };
    let status = match sale.status {
        Status::Running if charge.is_trial => "trialing",
        Status::Running => "active",
        Status::InGrace => "in_grace_period",
        Status::Expired | Status::Refunded => "expired",
    };
    let fields = json!({
        "object": "subscription", "store_subscription_identifier": charge.id, "status": status, "gives_access": status != "expired",
        "starts_at": millis(sale.started_at), "current_period_starts_at": millis(charge.purchased_at), "ends_at": millis(expires_at),
        "auto_renewal_status": if sale.renews { "will_renew" } else { "will_not_renew" },
    });
    merge(&mut object, fields);
    story.shelve("subscriptions", &object);
    let transaction = json!({
        "id": charge.id, "purchased_at": millis(charge.purchased_at), "product_store_identifier": charge.product_id,
        "expiration_date": millis(expires_at), "effective_expiration_date": millis(sale.grace_until.unwrap_or(expires_at)), "_of": object["id"],
    });
    story.shelve("transactions", &transaction);
    story.is("subscription", &json!(sale.id), json!({"current_period_end": expires_at}));
}

fn answer(shelves: &Shelves, request: &Request) -> Reply {
    request.require_bearer(request.key)?;
    let path = request
        .path
        .strip_prefix("/v2/projects/proj1/")
        .ok_or(StatusCode::FORBIDDEN)?
        .replace("%24", "$")
        .replace("%3A", ":");
    let those = |collection, field: &str, id: &str| {
        let (all, _) = shelves.page(collection, ALWAYS, 0, usize::MAX);
        Ok(
            json!({"items": Vec::from_iter(all.into_iter().filter(|one| one[field] == id)), "next_page": null}),
        )
    };
    match Vec::from_iter(path.split('/'))[..] {
        ["customers"] => {
            let skip = request.number("starting_after").unwrap_or(0);
            let (items, total) = shelves.page("customers", ALWAYS, skip, PAGE_SIZE);
            let next = (skip + PAGE_SIZE < total)
                .then(|| format!("{}?limit=20&starting_after={}", request.path, skip + PAGE_SIZE));
            Ok(json!({"items": items, "next_page": next}))
        }
        ["customers", id, "aliases"] => {
            Ok(json!({"items": shelves.found("customers", id)?["_aliases"], "next_page": null}))
        }
        ["customers", id, list] => those(list, "customer_id", id),
        ["subscriptions", id, "transactions"] => those("transactions", "_of", id),
        ["products", id] => Ok(json!({"id": id, "store_identifier": id.trim_start_matches("rc")})),
        ["integrations", "webhooks"] => Ok(
            json!({"items": [{"url": "https://example.com/webhooks/revenuecat", "event_types": null}], "next_page": null}),
        ),
        [list] => those(
            list,
            "_first_id",
            request.parameters.values().next().ok_or(StatusCode::BAD_REQUEST)?,
        ),
        _ => Err(StatusCode::NOT_FOUND.into()),
    }
}
