//! A life at Stripe.

use serde_json::json;

use super::Account;
use crate::billing::Purpose;
use crate::model::History;
use crate::model::life::{Act, FIRST_PLAN, Scene, Status, Teller};
use crate::model::story::{Story, merge};

pub const TELLER: Teller = Teller { tell, has: |_| true };

fn tell(story: Story, scenes: &[Scene]) -> History {
    let mut account = Account::new(story, 1.0);
    let (mut id, mut invoice, mut charges, mut disputes) =
        (String::new(), String::new(), Vec::new(), Vec::new());
    for scene in scenes {
        let (act, terms) = account.enter(scene);
        match act {
            Act::Update => {
                let (status, reason) = match terms.status {
                    Status::Trial => ("trialing", None),
                    Status::Active => ("active", None),
                    Status::Failing => ("past_due", None),
                    Status::GivenUp => ("canceled", Some("payment_failed")),
                    Status::Expired | Status::Ended => ("canceled", Some("cancellation_requested")),
                };
                let mut facts = json!({
                    "customer_id": account.customer, "status": status, "_reason": reason, "items": [item(terms.plan)],
                    "current_period_start": terms.start, "current_period_end": terms.end, "_monthly": terms.price,
                    "cancel_at_period_end": terms.is_cancelled, "cancel_at": terms.is_cancelled.then_some(terms.end),
                });
                merge(&mut facts, json!({"ended_at": terms.has_ended().then(|| account.unix())}));
                match (id.is_empty(), terms.has_ended()) {
                    (true, _) => {
                        id = account.open(
                            "sub",
                            "subscription",
                            facts,
                            "customer.subscription.created",
                        )
                    }
                    (false, true) => account.change(&id, facts, "customer.subscription.deleted"),
                    (false, false) => account.change(&id, facts, "customer.subscription.updated"),
                }
            }
            Act::Bill(Purpose::Change, amount) => {
                let line = |plan, amount| json!({"item": item(plan), "amount": amount, "start": account.unix(), "end": terms.end, "proration": true});
                let lines = json!([line(FIRST_PLAN.0, -1000), line(terms.plan, amount + 1000)]);
                invoice = account.bill_for(&id, "subscription_update", amount, lines);
            }
            Act::Bill(Purpose::First, _) => invoice = account.bill(&id, "subscription_create"),
            Act::Bill(..) => invoice = account.bill(&id, "subscription_cycle"),
            Act::Collect => {
                charges.push(account.collect(&invoice));
                disputes.push(String::new());
            }
            Act::Decline => account.fail_to_collect(&invoice),
            Act::Refund { payment, amount } => account.refund(&charges[payment], amount, 0.0),
            Act::Dispute { payment } => {
                disputes[payment] = account.open_dispute(&charges[payment], "needs_response");
                account.withdraw(&disputes[payment]);
            }
            Act::Win { payment } => account.close_dispute(&disputes[payment], "won"),
        }
    }
    account.finish()
}

fn item(plan: &str) -> serde_json::Value {
    json!({"price_id": format!("price_{plan}"), "product_id": format!("prod_{plan}"), "quantity": 1})
}
