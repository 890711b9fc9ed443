//! Small Stripe events, and the sending of them.

use super::*;

/// The statement with which a handler records its message.
pub const RECORD: &str = "INSERT INTO seen (message) VALUES (message)";
/// 2026-01-01.
pub const EPOCH: i64 = 1_767_225_600;

pub fn now() -> i64 {
    chrono::Utc::now().timestamp()
}

/// An event `second` seconds after `EPOCH`.
pub fn event(id: &str, event_type: &str, second: i64, object: Value) -> Value {
    json!({
        "id": id, "object": "event", "type": event_type, "created": EPOCH + second,
        "livemode": false, "api_version": "2025-03-31.basil", "data": {"object": object},
    })
}

pub fn with(mut value: Value, changes: Value) -> Value {
    value.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    value
}

pub fn live(mut event: Value) -> Value {
    (event["livemode"], event["data"]["object"]["livemode"]) = (json!(true), json!(true));
    event
}

/// The same event, as of this Unix time.
pub fn dated(at: i64, event: Value) -> Value {
    with(event, json!({"created": at}))
}

/// `evt_sub_N` creates the active subscription `sub_N` of the user N.
pub fn subscribed(number: usize) -> Value {
    let object = subscription(&format!("sub_{number}"), "active");
    let object = with(object, json!({"metadata": {"user_id": number.to_string()}}));
    event(&format!("evt_sub_{number}"), "customer.subscription.created", 0, object)
}

/// `evt_N` creates `cus_N`.
pub fn signup(number: usize) -> Value {
    let customer = json!({"object": "customer", "id": format!("cus_{number}"), "created": EPOCH});
    event(&format!("evt_{number}"), "customer.created", 0, customer)
}

pub fn subscription(id: &str, status: &str) -> Value {
    let item =
        json!({"id": "si_1", "price": {"id": "price_1", "product": "prod_1"}, "quantity": 1});
    json!({
        "object": "subscription", "id": id, "customer": "cus_1", "status": status, "created": EPOCH,
        "livemode": false, "items": {"object": "list", "has_more": false, "data": [item]},
    })
}

/// `sub_1` has this status at that second.
pub fn subscription_is(id: &str, second: i64, status: &str) -> Value {
    event(id, "customer.subscription.updated", second, subscription("sub_1", status))
}

pub fn charge(changes: Value) -> Value {
    let charge = json!({
        "object": "charge", "id": "ch_1", "customer": "cus_1", "status": "succeeded", "created": EPOCH,
        "amount": 1000, "amount_captured": 1000, "amount_refunded": 0, "captured": true, "currency": "usd",
    });
    with(charge, changes)
}

/// `evt_re_N` makes the refund `re_N` of `ch_1`, at second N.
pub fn refund(number: i64, amount: i64) -> Value {
    let refund = json!({
        "object": "refund", "id": format!("re_{number}"), "charge": "ch_1", "amount": amount, "currency": "usd",
        "status": "succeeded", "created": EPOCH + number,
    });
    event(&format!("evt_re_{number}"), "refund.created", number, refund)
}

pub fn paid_checkout(id: &str, reference: &str) -> Value {
    json!({
        "object": "checkout.session", "id": id, "status": "complete", "payment_status": "paid",
        "mode": "payment", "client_reference_id": reference, "created": EPOCH, "livemode": false,
    })
}

pub fn bodies(events: &[Event]) -> Vec<Vec<u8>> {
    events.iter().map(Event::bytes).collect()
}

pub fn encode(events: impl IntoIterator<Item = Value>) -> Vec<Vec<u8>> {
    events.into_iter().map(|event| event.to_string().into()).collect()
}

pub async fn send(server: &Replica, body: Vec<u8>) -> sender::Answer {
    let scheme = scheme("stripe", SECRET).unwrap();
    Sender::to(server.public, "stripe").unwrap().send(&*scheme, body).await
}

/// Sends concurrently to the source that is named after its provider, and expects 200s.
pub async fn send_all(server: &Replica, provider: &str, bodies: Vec<Vec<u8>>) {
    let scheme = scheme(provider, SECRET).unwrap();
    let sender = Sender::to(server.public, provider).unwrap();
    for answer in sender.send_all(&*scheme, bodies, 16).await {
        assert_eq!(answer.status, 200, "{}", answer.text);
    }
}

/// A source that is named after its provider.
pub fn source(provider: &str) -> String {
    format!("sources.{provider}.provider = '{provider}'\nsources.{provider}.secrets = '{SECRET}'\n")
}

pub fn api_settings(source: &str, api: &FakeApi) -> String {
    format!(
        "sources.{source}.api_key = {:?}\nsources.{source}.api_url = '{}'
         sources.{source}.reconcile = {{ grace = '0s', requests_per_second = 10000 }}\n",
        api.key(),
        api.url
    )
}

/// Has the fake API hold `value`.
pub fn put(api: &FakeApi, account: &str, collection: &'static str, value: Value) {
    let created = chrono::DateTime::from_timestamp(value["created"].as_i64().unwrap_or(EPOCH), 0);
    api.put(
        account,
        &tallyhook::internal::Resource { collection, created: created.unwrap(), value },
    );
}

pub fn calls_to(api: &FakeApi, path: &str) -> usize {
    api.calls().iter().filter(|call| call.path == path).count()
}
