//! A shop with users: its plans, and the events of its subscriptions and orders.

use super::*;

pub const DAY: i64 = 86_400;
pub const ACCESS_AND_PURCHASES: &str = "tallyhook.access.*, tallyhook.purchase.*";
/// Sample events are in test mode.
pub const PLANS: &str = "SELECT set_policy(user_keys => '{metadata.user_id,reference}', test_mode => true);
    SELECT define_plan('pro', '{prod_1}', '{export}'), define_plan('lifetime', '{prod_life}', '{export}')";

pub async fn shop(settings: &str) -> App {
    let app = App::start(settings).await;
    app.sql(PLANS).await;
    app
}

/// A time in SQL, this many seconds after `EPOCH`.
pub fn at(second: i64) -> String {
    format!("to_timestamp({})", EPOCH + second)
}

/// At that second, the subscription `sub_1` of the user `ada` has this status and these other fields.
pub fn adas(second: i64, status: &str, changes: Value) -> Value {
    let object = with(subscription("sub_1", status), json!({"metadata": {"user_id": "ada"}}));
    let object = with(object, changes);
    let id = format!("evt_{}_{second}_{status}", object["id"].as_str().unwrap());
    event(&id, "customer.subscription.updated", second, object)
}

pub fn after(previous: Value, mut event: Value) -> Value {
    event["data"]["previous_attributes"] = previous;
    event
}

/// `ada` pays 1,000 for `prod_life` in the checkout `cs_1`, through the intent `pi_1`.
pub fn adas_order(changes: Value) -> Value {
    let order = json!({
        "payment_intent": "pi_1", "amount_total": 1000, "currency": "usd", "metadata": {"product_id": "prod_life"},
    });
    let object = with(with(paid_checkout("cs_1", "ada"), order), changes);
    event(
        &format!("evt_{}", object["id"].as_str().unwrap()),
        "checkout.session.completed",
        0,
        object,
    )
}

pub fn order_charge() -> Value {
    event(
        "evt_ch_1",
        "charge.succeeded",
        0,
        charge(json!({"payment_intent": "pi_1", "customer": null})),
    )
}

pub fn order_refund(number: i64, amount: i64) -> Value {
    let mut event = refund(number, amount);
    event["data"]["object"]["payment_intent"] = json!("pi_1");
    event
}

pub fn order_dispute(second: i64, status: &str) -> Value {
    let dispute = json!({
        "object": "dispute", "id": "dp_1", "charge": "ch_1", "payment_intent": "pi_1", "amount": 1000,
        "currency": "usd", "status": status, "created": EPOCH,
    });
    event(&format!("evt_dp_{second}"), "charge.dispute.updated", second, dispute)
}

/// Has the fake API list these products, quantities and totals for a checkout.
pub fn put_lines(api: &FakeApi, order: &str, lines: &[(&str, i64, i64)]) {
    for (number, (product, quantity, total)) in lines.iter().enumerate() {
        let line = json!({
            "object": "item", "id": format!("li_{number:04}"), "order": order, "quantity": quantity, "amount_total": total,
            "price": {"id": product.replace("prod", "price"), "product": product, "recurring": null},
        });
        put(api, "", "line_items", line);
    }
}

/// Every order of the events. Each has ids and a user of its own, which end in its number.
pub fn every_order(events: &[Value]) -> Vec<Vec<Value>> {
    let mut orders: Vec<Vec<&Value>> = vec![Vec::new()];
    for event in events {
        for order in std::mem::take(&mut orders) {
            orders.extend(
                (0..=order.len()).map(|at| [&order[..at], &[event], &order[at..]].concat()),
            );
        }
    }
    orders.iter().enumerate().map(|(number, order)| renamed(number, order)).collect()
}

/// The same events, with ids and a user that end in this number.
pub fn renamed(number: usize, events: &[impl serde::Serialize]) -> Vec<Value> {
    let mut text = json!(events).to_string().replace("\"ada\"", &format!("\"ada{number}\""));
    for prefix in ["evt_", "sub_", "cus_", "cs_", "pi_", "ch_", "re_", "dp_", "in_", "inpay_"] {
        text = text.replace(&format!("\"{prefix}"), &format!("\"{prefix}{number}x"));
    }
    serde_json::from_str(&text).unwrap()
}

impl App {
    /// Applies the lists side by side, each in its own order, and lets the announcer see every step.
    pub async fn apply_side_by_side(&self, lists: &[Vec<Value>]) {
        for step in 0..lists[0].len() {
            send_all(&self.server, "stripe", encode(lists.iter().map(|list| list[step].clone())))
                .await;
            self.settle().await;
        }
    }
}

impl Database {
    /// Access, purchases and their messages equal the truth. Returns a summary.
    pub async fn audit_access(&self, history: &History) -> String {
        self.drain().await;
        let audit = audit::access(&history.truth.access, &mut self.pool.acquire().await.unwrap())
            .await
            .unwrap();
        assert!(audit.misses.is_empty() && audit.uncertain * 5 < audit.rows, "{audit:#?}");
        format!("{} grants, none wrong, {} uncertain", audit.rows, audit.uncertain)
    }

    /// Orders and stock equal the truth. Returns a summary.
    pub async fn audit_orders(&self, history: &History) -> String {
        let audit =
            audit::orders(&history.truth, &mut self.pool.acquire().await.unwrap()).await.unwrap();
        assert!(audit.misses.is_empty() && audit.uncertain * 2 < audit.rows, "{audit:#?}");
        format!("{} orders, none wrong, {} uncertain", audit.rows, audit.uncertain)
    }

    /// Waits until all that has happened is announced, and the handlers have had it.
    pub async fn settle(&self) {
        let work = "SELECT EXISTS (SELECT FROM events WHERE status = 'pending') OR EXISTS (SELECT FROM notices)
            OR EXISTS (SELECT FROM stale_sales) OR EXISTS (SELECT FROM announcements) OR EXISTS (SELECT FROM waiting_messages)";
        self.until(work, "f").await;
    }

    /// What the witness has seen since the last call: the end of each type, the user, and these fields.
    /// Only the messages of one subject are sure to come in order, so all are listed as they were announced.
    pub async fn news(&self, fields: &str) -> String {
        self.settle().await;
        self.check("SELECT n FROM (
            SELECT n, event_row > lag(event_row) OVER (PARTITION BY subject ORDER BY n) AS is_late
            FROM seen JOIN jobs ON message_id = message ->> 'id' AND handler = 'witness' WHERE event_row < 0) s WHERE is_late", "").await;
        self.sql(&format!(
            "WITH taken AS (DELETE FROM seen RETURNING *)
             SELECT substring(message ->> 'type' FROM 11), message ->> 'user_id',
                 (SELECT string_agg(coalesce(message -> 'object' ->> f, '-'), ' ') FROM unnest('{{{fields}}}'::text[]) f)
             FROM taken LEFT JOIN jobs j ON message_id = message ->> 'id' AND handler = 'witness' ORDER BY j.id, n"
        ))
        .await
    }
}
