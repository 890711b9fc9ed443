//! What a story's subscriptions and orders should grant, worked out from its own facts.

use serde_json::{Value, json};

use super::Truth;
use super::story::{MONTH, Story, merge};

/// What can be bought once, and its price.
pub const ONE_OFFS: [(&str, i64); 3] = [("lifetime", 19_900), ("pass", 500), ("credits", 2000)];
/// In seconds, as `access.sql` defines them.
const STARTER_GRACE: i64 = 3560;
const GRACE: i64 = 7 * 86_400;
const PASS_LASTS: i64 = 3590;

/// One line of an order.
pub struct Sale<'a> {
    pub id: String,
    pub product_id: &'a str,
    pub quantity: i64,
    pub amount: i64,
    pub returned: i64,
    pub status: &'a str,
    pub paid_at: Option<i64>,
}

impl Story {
    /// Remembers when a subscription began to fail, and the period in which its pause began.
    pub(super) fn follow_subscription(&mut self, id: &str) {
        let (now, facts) = (self.now.timestamp(), self.facts.get_mut(id).expect("it was created"));
        let status = facts["status"].as_str().unwrap_or_default();
        if status == "unpaid" {
            return;
        }
        let is_paused =
            facts["_collection_paused"] == true && matches!(status, "active" | "trialing");
        let kept = |fact: &str, new: Option<i64>| facts[fact].as_i64().or(new);
        let failing_since = kept("_failing_since", Some(now)).filter(|_| status == "past_due");
        let paused_until =
            kept("_paused_until", facts["current_period_end"].as_i64()).filter(|_| is_paused);
        merge(facts, json!({"_failing_since": failing_since, "_paused_until": paused_until}));
    }

    pub fn expect_subscription(&mut self, id: &str) {
        let facts = &self.facts[id];
        let item = &facts["items"][0];
        let plan = plan_of(item["product_id"].as_str().unwrap_or_default());
        let ends_at = facts["cancel_at"].as_i64().or(facts["current_period_end"]
            .as_i64()
            .filter(|_| facts["cancel_at_period_end"] == true));
        let sooner = |until: i64| Some(ends_at.map_or(until, |ends_at| ends_at.min(until)));
        let grace = if plan == Some("starter") { STARTER_GRACE } else { GRACE };
        let (state, until) =
            match (facts["status"].as_str().unwrap_or_default(), facts["_paused_until"].as_i64()) {
                ("past_due", _) => ("grace", sooner(self.number(id, "_failing_since") + grace)),
                ("active" | "trialing", Some(until)) => ("paused", sooner(until)),
                ("active" | "trialing", None) if ends_at.is_some() => ("leaving", ends_at),
                ("active", None) => ("active", None),
                ("trialing", None) => ("trial", None),
                ("paused", _) => ("paused", None),
                ("incomplete", _) => ("pending", None),
                _ => ("ended", None),
            };
        let grant = json!({
            "user_id": self.owner(), "plan": plan, "quantity": item["quantity"], "state": state, "until": until,
        });
        self.expect_by_status(id, grant);
    }

    /// These stories take seconds for a month, so which payment is for which period has no true answer.
    /// Where that decides, another reason may overrule the status. `life.rs` has stories with true dates.
    fn expect_by_status(&mut self, id: &str, mut grant: Value) {
        let Truth { ledger, rows, access, .. } = &mut self.history.truth;
        let is_returned = |((payment, kind), sum): (&(String, String), &i64)| {
            *sum < 0
                && (kind == "dispute"
                    || ledger.get(&(payment.clone(), "payment".into())) == Some(&-sum))
        };
        let has_returns =
            ledger.iter().any(is_returned) || rows.keys().any(|(kind, _)| kind == "dispute");
        let mut reasons =
            Vec::from_iter((has_returns || grant["state"] == "ended").then_some("paid_period"));
        reasons.extend(["charged_back", "refunded"].into_iter().filter(|_| has_returns));
        grant["_unless"] = json!(reasons);
        // A month that is paid for may lie ahead of a failure or a pause.
        if grant["state"] == "grace" && !ledger.is_empty() {
            grant["_or_until_after"] = json!(self.settings.start.timestamp() + MONTH - 3 * 86_400);
        } else if grant["state"] == "paused" && !ledger.is_empty() {
            grant["_or_until_after"] = grant["until"].clone();
        }
        access.grants.insert(id.into(), grant);
    }

    /// For `grace`, `time` is when the failure began. Otherwise it is when access ends, if it does.
    pub fn expect_grant(
        &mut self,
        id: &str,
        plan: &str,
        quantity: i64,
        state: &str,
        time: Option<i64>,
    ) {
        let grace = if plan == "starter" { STARTER_GRACE } else { GRACE };
        let until = time.map(|time| if state == "grace" { time + grace } else { time });
        let grant = json!({"user_id": self.owner(), "plan": plan, "quantity": quantity, "state": state, "until": until});
        self.expect_by_status(id, grant);
    }

    pub fn expect_sale(&mut self, sale: Sale) {
        let plan = plan_of(sale.product_id);
        let state = match sale.status {
            "paid" => "owned",
            "failed" => "ended",
            other => other,
        };
        let until = sale
            .paid_at
            .filter(|_| state == "owned" && plan == Some("pass"))
            .map(|at| at + PASS_LASTS * sale.quantity);
        let grant = json!({
            "user_id": self.owner(), "plan": plan, "product_id": sale.product_id, "quantity": sale.quantity, "state": state,
            "until": until, "status": sale.status, "amount": sale.amount, "amount_returned": sale.returned,
            "paid_at": sale.paid_at,
        });
        self.history.truth.access.grants.insert(sale.id, grant);
    }

    fn owner(&self) -> Option<&str> {
        self.is_claimed.then_some(&self.user_id)
    }
}

/// Where products are numbered, the first of these is 101. `access.sql` has the same numbers.
const NUMBERED: [&str; 6] = ["starter", "pro", "team", "lifetime", "pass", "credits"];

pub fn number_of(name: &str) -> usize {
    101 + NUMBERED.iter().position(|known| *known == name).unwrap_or_default()
}

pub fn plan_of(product_id: &str) -> Option<&str> {
    let numbered = || NUMBERED.get(product_id.parse::<usize>().ok()?.checked_sub(101)?).copied();
    product_id
        .split_once('_')
        .map(|(_, name)| name)
        .or_else(numbered)
        .filter(|name| *name != "credits")
}
