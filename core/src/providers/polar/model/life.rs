//! A life at Polar.

use serde_json::{Value, json};

use super::{change, open, open_customer, open_order, pay, refund};
use crate::billing::Purpose;
use crate::model::History;
use crate::model::life::{Act, Scene, Status, Step, Teller};
use crate::model::plot::time;
use crate::model::story::{Story, merge};

pub const TELLER: Teller =
    Teller { tell, has: |step| !matches!(step, Step::PayAfterEnd | Step::Dispute { .. }) };

fn tell(mut story: Story, scenes: &[Scene]) -> History {
    let common = open_customer(&mut story, 1.0);
    let (mut subscription, mut order, mut paid) = (Value::Null, Value::Null, Vec::new());
    for scene in scenes {
        let (act, terms) = story.enter(scene);
        match act {
            Act::Update => {
                let status = match terms.status {
                    Status::Trial => "trialing",
                    Status::Active => "active",
                    Status::Failing => "past_due",
                    Status::GivenUp => "unpaid",
                    Status::Expired | Status::Ended => "canceled",
                };
                let ended_at = terms.has_ended().then(|| time(story.unix()));
                let mut facts = json!({
                    "status": status, "product_id": format!("prod_{}", terms.plan), "recurring_interval": "month",
                    "recurring_interval_count": 1, "current_period_start": time(terms.start), "current_period_end": time(terms.end),
                    "prices": [{"id": format!("price_{}", terms.plan)}], "cancel_at_period_end": terms.is_cancelled,
                    "ends_at": ended_at.clone().or(terms.is_cancelled.then(|| time(terms.end))), "ended_at": ended_at,
                    "past_due_at": (terms.status == Status::Failing).then(|| time(story.unix())),
                });
                if subscription.is_null() {
                    merge(&mut facts, common.clone());
                    subscription = open(&mut story, "subscriptions", facts, "created");
                } else {
                    change(&mut story, "subscriptions", &mut subscription, facts, &["updated"]);
                }
            }
            Act::Bill(purpose, total) => {
                let reason = match purpose {
                    Purpose::First => "subscription_create",
                    Purpose::Change => "subscription_update",
                    _ => "subscription_cycle",
                };
                let facts = json!({"billing_reason": reason, "subscription_id": subscription["id"], "product_id": subscription["product_id"]});
                order = open_order(&mut story, &common, facts, total, 0);
            }
            Act::Collect => {
                pay(&mut story, &mut order);
                paid.push(order.take());
            }
            Act::Refund { payment, amount } => {
                refund(&mut story, &mut paid[payment], amount, false)
            }
            Act::Decline | Act::Dispute { .. } | Act::Win { .. } => {}
        }
    }
    story.history
}
