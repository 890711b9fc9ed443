//! Events of the app stores. Times are days from now, and the subscription's id is 100.

use std::sync::LazyLock;

use super::*;

static START: LazyLock<i64> = LazyLock::new(now);

pub fn millis(days: f64) -> i64 {
    *START * 1000 + (days * 86_400_000.0) as i64
}

/// `ada`'s transaction for the month that begins on that day.
pub fn apple_month(id: u32, day: f64, changes: Value) -> Value {
    let info = json!({
        "transactionId": id.to_string(), "originalTransactionId": "100", "bundleId": "com.example.app", "environment": "Sandbox",
        "productId": "ios.pro", "purchaseDate": millis(day), "expiresDate": millis(day + 30.0), "appAccountToken": "ada",
        "price": 9990, "currency": "USD", "inAppOwnershipType": "PURCHASED",
    });
    with(info, changes)
}

pub fn apple_purchase(id: u32, product: &str, changes: Value) -> Value {
    let fields =
        json!({"originalTransactionId": id.to_string(), "productId": product, "expiresDate": null});
    with(apple_month(id, -2.0, fields), changes)
}

/// `renewal` changes a subscription that is set to renew when this transaction ends.
pub fn apple(name: &str, day: f64, status: u8, transaction: &Value, renewal: Value) -> Value {
    let mut data = json!({"bundleId": "com.example.app", "environment": "Sandbox", "transactionInfo": transaction});
    if transaction["expiresDate"].is_number() {
        let usual = json!({"autoRenewStatus": 1, "renewalDate": transaction["expiresDate"], "environment": "Sandbox"});
        data = with(data, json!({"status": status, "renewalInfo": with(usual, renewal)}));
    }
    let id = format!("{name} {day} {}", transaction["transactionId"]);
    json!({"notificationType": name, "notificationUUID": id, "signedDate": millis(day), "data": data})
}

/// About `ada`'s month from Google Play that began on the day `from`.
pub fn revenuecat(name: &str, day: f64, from: f64, changes: Value) -> Value {
    let price = if name.contains("PURCHASE") || name == "RENEWAL" { 9.99 } else { 0.0 };
    let event = json!({
        "type": name, "event_timestamp_ms": millis(day), "app_user_id": "ada", "store": "PLAY_STORE", "environment": "PRODUCTION",
        "product_id": "pro:monthly", "entitlement_ids": ["premium", "extras"], "period_type": "NORMAL",
        "transaction_id": format!("GPA.100..{from}"), "original_transaction_id": "GPA.100", "purchased_at_ms": millis(from),
        "expiration_at_ms": millis(from + 30.0), "currency": "EUR", "price": price * 1.1, "price_in_purchased_currency": price,
    });
    let event = with(event, changes);
    json!({"api_version": "1.0", "event": with(event.clone(), json!({"id": sender::id_for(event.to_string().as_bytes())}))})
}

pub fn transfer(day: f64, from: &str, to: &str) -> Value {
    let id = format!("transfer {day}");
    let event = json!({"type": "TRANSFER", "id": id, "event_timestamp_ms": millis(day), "store": "PLAY_STORE", "environment": "PRODUCTION"});
    json!({"event": with(event, json!({"transferred_from": [from], "transferred_to": [to]}))})
}

/// A server with the sources `stripe`, `apple` and `revenuecat`, and one plan that all three sell.
pub struct Stores {
    pub app: App,
    endpoints: [Endpoint; 2],
}

impl std::ops::Deref for Stores {
    type Target = App;

    fn deref(&self) -> &App {
        &self.app
    }
}

impl Stores {
    pub async fn start() -> Self {
        Self::start_with("").await
    }

    pub async fn start_with(more: &str) -> Self {
        let endpoints =
            ["apple", "revenuecat"].map(|name| Endpoint::open(Processor::named(name)).unwrap());
        let both_modes = endpoints[1]
            .settings("revenuecat")
            .replace("sources.revenuecat.livemode = false\n", "");
        let app = App::start(
            &(endpoints[0].settings("apple")
                + &both_modes.replace("\"APP_STORE\"", "['play_store', 'PROMOTIONAL']")
                + more),
        )
        .await;
        app.sql(
            r#"SELECT set_policy(test_mode => true, grace => '20 days'),
                define_plan('pro', '{price_1,ios.pro,revenuecat:premium}', '{export}', allowance => '{"tokens": 100}'),
                define_plan('max', '{ios.max}', allowance => '{"tokens": 1000}'), define_plan('pass', '{ios.pass}', lasts => '30 days'),
                define_plan('life', '{ios.life,forever}'), define_plan('pack', '{ios.pack}', credits => '{"gems": 100}')"#,
        )
        .await;
        Self { app, endpoints }
    }

    /// Sends each event to its own source, and waits for it to be dealt with.
    pub async fn hear(&self, events: &[&Value]) {
        for event in events {
            let answer = match ["notificationUUID", "event"]
                .iter()
                .position(|field| event.get(field).is_some())
            {
                Some(at) => {
                    let Endpoint { processor, scheme, .. } = &self.endpoints[at];
                    Sender::to(self.server.public, processor.name())
                        .unwrap()
                        .send(&**scheme, event.to_string().into())
                        .await
                }
                None => self.send(event).await,
            };
            assert_eq!(answer.status, 200, "{}", answer.text);
            self.drain().await;
        }
        self.check("SELECT last_error FROM dead_letters", "").await;
    }

    /// Each plan that a user has, with its state and its days left, as in `pro leaving 20`.
    pub async fn held(&self, user: &str) -> String {
        let days = "round(extract(epoch FROM until - now()) / 86400)";
        self.sql(&format!(
            "SELECT concat_ws(' ', plan, state, {days}) FROM access('{user}') ORDER BY 1"
        ))
        .await
        .replace('\n', ", ")
    }

    /// The story has these results after each of its events, and ends the same backwards and shuffled.
    pub async fn play(story: &[(Value, &str)], more_sql: &str, expected: &str) {
        for order in 0..3 {
            let (stores, mut events) = (Self::start().await, Vec::from_iter(story));
            match order {
                1 => events.reverse(),
                2 => fastrand::Rng::with_seed(story.len() as u64).shuffle(&mut events),
                _ => {}
            }
            for (event, held) in events {
                stores.hear(&[event]).await;
                assert!(
                    order > 0 || stores.held("ada").await == *held,
                    "{}, not {held}, after {event}",
                    stores.held("ada").await
                );
            }
            assert_eq!(stores.held("ada").await, story[story.len() - 1].1, "in order {order}");
            stores.check(more_sql, expected).await;
            assert_has(
                &stores.run(&["rebuild", "--dry-run"]).await.success(),
                "0 objects would change, 0 ledger entries",
            );
        }
    }
}
