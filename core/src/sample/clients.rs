//! tallyhook's own API clients, against the fakes.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{FakeApi, Processor, Resource, Twist};
use crate::billing::Timestamp;
use crate::http::api_client::{ApiClient, ApiError};
use crate::providers::{self, Account, Api, Pointer};

/// Tallyhook's own client for it, with this key and these settings.
fn client(fake: &FakeApi, key: &str, settings: &[(&str, &str)]) -> Box<dyn Api> {
    let name = fake.processor.name();
    let options = settings.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect();
    let account = settings.iter().find(|(key, _)| *key == "account").map(|(_, id)| *id);
    let client = Arc::new(ApiClient::new(&fake.url, key, 10_000.0).unwrap());
    (providers::named(name).unwrap().api().unwrap().connect)(client, &options, account)
}

fn put(fake: &FakeApi, collection: &'static str, value: Value) {
    fake.put("", &Resource { collection, created: Timestamp::default(), value });
}

#[tokio::test]
async fn a_key_names_what_it_reads_unless_it_may_not_ask() {
    let key = FakeApi::KEY;
    for (processor, key, settings, owner) in [
        (Processor::STRIPE, key, None, Some(FakeApi::ACCOUNT)),
        (Processor::STRIPE, key, Some(("account", "acct_mistaken")), Some(FakeApi::ACCOUNT)),
        (Processor::STRIPE, FakeApi::ORGANIZATION_KEY, Some(("account", "acct_a")), Some("acct_a")),
        (Processor::STRIPE, FakeApi::ORGANIZATION_KEY, None, None),
        (Processor::PADDLE, key, None, None),
        (Processor::named("polar"), key, None, Some("org-1")),
        (Processor::named("polar"), "polar_pat_1", None, None),
        (Processor::named("lemonsqueezy"), key, None, Some("9")),
        (Processor::named("lemonsqueezy"), key, Some(("store_id", "9")), Some("9")),
        (Processor::named("lemonsqueezy"), key, Some(("store_id", "10")), Some("10")),
        (Processor::named("lemonsqueezy"), key, Some(("store_id", "11")), None),
    ] {
        let fake = FakeApi::start(processor).unwrap();
        put(&fake, "customers", json!({"id": "1", "organization_id": "org-1"}));
        let api = client(&fake, key, settings.as_slice());
        assert_eq!(api.key_owner().await.unwrap().as_deref(), owner, "{key} {settings:?}");
        for status in [403, 404].into_iter().filter(|_| key == FakeApi::KEY) {
            fake.twist(move |_| Some(Twist::Refuse(status, &[])));
            let api = client(&fake, key, settings.as_slice());
            assert_eq!(api.key_owner().await.unwrap(), None);
        }
    }
}

#[tokio::test]
async fn an_odd_reply_is_never_an_empty_list_nor_an_object() {
    for (processor, endless) in [
        (Processor::STRIPE, json!({"data": [], "has_more": true})),
        (Processor::PADDLE, json!({"data": [], "meta": {"pagination": {"has_more": true}}})),
        (Processor::named("polar"), json!({"items": [], "pagination": {"max_page": 2}})),
        (Processor::named("lemonsqueezy"), json!({"data": [], "links": {"next": "2"}})),
    ] {
        let (fake, own) = (FakeApi::start(processor).unwrap(), Account::default());
        let api = client(&fake, FakeApi::KEY, &[]);
        let answer = |body: Value| fake.twist(move |_| Some(Twist::Answer(body.clone())));
        for (body, cause) in [(endless, "more follows"), (json!({"message": "Busy"}), "no list")] {
            answer(body);
            for listing in api.all_listings() {
                let error = api.list(&own, &listing, None).await.err().unwrap();
                assert!(error.to_string().contains(cause), "{listing}: {error}");
            }
        }
        assert!(api.webhook_endpoints().await.is_err());
        let pointer = Pointer { id: "sub_1".into(), kind: Some("subscription".into()), path: None };
        let other = json!({"id": "sub_2", "type": "subscriptions", "attributes": {}});
        for body in [Value::Null, json!({"message": "Busy"}), json!({"data": other}), other] {
            answer(body);
            let found = api.retrieve(&own, &pointer).await;
            assert!(matches!(found, Err(ApiError::Failed { .. })), "{}", processor.name());
        }
    }
}

#[tokio::test]
async fn a_subscription_whose_items_are_refused_does_not_end_its_list() {
    let fake = FakeApi::start(Processor::STRIPE).unwrap();
    for (id, has_more) in [("sub_1", false), ("sub_2", true), ("sub_3", false)] {
        let items = json!({"data": [], "has_more": has_more});
        put(&fake, "subscriptions", json!({"object": "subscription", "id": id, "items": items}));
    }
    fake.twist(|call| call.path.ends_with("_items").then_some(Twist::Refuse(403, &[])));
    let api = client(&fake, FakeApi::KEY, &[]);
    let page = api.list(&Account::default(), &api.swept_listings()[0], None).await.unwrap();
    assert_eq!((page.items.len(), page.skipped.len()), (2, 1));
    let refusal = &page.skipped[0];
    assert!(!api.all_listings().iter().any(|listing| api.is_not_offered(listing, refusal)));
}
