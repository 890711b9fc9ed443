//! What a shop's orders should come to.

use serde_json::json;

use super::story::Story;

impl Story {
    /// The shop's own number for this customer's order.
    pub fn order_number(&self) -> String {
        format!("{}-order-{}", self.provider, self.seed)
    }

    /// One whose payment's money is all in the ledger by now. A dispute that is open may not have moved any.
    pub fn expect_order(&mut self, number: &str, payment: &str, is_disputed: bool) {
        let total = |kind: &str| {
            self.history.truth.ledger.get(&(payment.into(), kind.into())).map_or(0, |sum| *sum)
        };
        let (captured, refunded) = (total("payment"), -total("refund"));
        let (status, disputed) = match is_disputed {
            true => ("disputed", captured - refunded),
            false => (if refunded == captured { "refunded" } else { "paid" }, 0),
        };
        let row = json!({"status": status, "captured": captured, "refunded": refunded, "disputed": disputed, "payments": 1});
        self.history.truth.orders.insert(number.into(), row);
    }

    pub fn expect_unpaid_order(&mut self, number: &str, status: &str) {
        let row =
            json!({"status": status, "captured": 0, "refunded": 0, "disputed": 0, "payments": 0});
        self.history.truth.orders.insert(number.into(), row);
    }
}
