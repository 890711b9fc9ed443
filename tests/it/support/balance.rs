//! A source that reads Stripe's balance, and small balance transactions.

use super::*;

pub fn balance_settings(api: &FakeApi) -> String {
    api_settings("stripe", api).replace("grace =", "balance = true, grace =")
}

impl App {
    /// Gets the calls that prove the API key out of the way.
    pub async fn prove_key(&self, api: &FakeApi) {
        let customer = json!({"object": "customer", "id": "cus_proof", "created": EPOCH});
        put(api, "", "customers", customer.clone());
        self.apply(&[&event("evt_proof", "customer.created", 0, customer)]).await;
        self.reconcile().await;
    }

    /// After its first sweep, the balance is read only when `reconcile` tells it to.
    pub async fn with_balance(settings: &str) -> (Self, FakeApi) {
        let api = FakeApi::start(Processor::STRIPE).unwrap();
        let app = Self::start(&(balance_settings(&api) + settings)).await;
        app.until("SELECT bool_or(last_reconciled_at IS NOT NULL) FROM health", "t").await;
        (app, api)
    }
}

impl Database {
    /// Returns the summary.
    pub async fn reconcile(&self) -> Value {
        parse(&self.run(&["reconcile", "--json"]).await.success())[0].take()
    }
}

/// In dollars, at `EPOCH`.
pub fn transaction(id: &str, source: &str, category: &str, amount: i64, fee: i64) -> Value {
    json!({
        "object": "balance_transaction", "id": id, "source": source, "reporting_category": category, "type": category,
        "amount": amount, "fee": fee, "net": amount - fee, "currency": "usd", "created": EPOCH,
    })
}

pub fn put_transactions<const N: usize>(api: &FakeApi, transactions: [Value; N]) {
    transactions.into_iter().for_each(|one| put(api, "", "balance_transactions", one));
}

/// A Paddle event, some seconds into 2026.
pub fn paddle_event(name: &str, second: i64, data: Value) -> Value {
    let at = chrono::DateTime::from_timestamp(EPOCH + second, 0).unwrap();
    json!({"event_id": format!("evt_{second}"), "event_type": name, "occurred_at": at, "data": data})
}

/// 120 euros with tax. Once it is completed, it has a fee, and is paid out in dollars.
pub fn paddle_sale(id: &str, status: &str) -> Value {
    let totals = json!({"total": "12000", "grand_total": "12000", "tax": "2000", "fee": null, "earnings": null});
    let payout_totals = (status == "completed").then(|| {
        json!({"total": "13200", "grand_total": "13200", "tax": "2200", "fee": "710", "earnings": "10290",
            "currency_code": "USD", "exchange_rate": "1.1"})
    });
    json!({
        "id": id, "status": status, "customer_id": "ctm_1", "currency_code": "EUR", "created_at": "2026-01-01T00:00:00Z",
        "details": {"totals": totals, "payout_totals": payout_totals},
    })
}
