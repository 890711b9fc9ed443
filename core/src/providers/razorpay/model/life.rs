//! A life at Razorpay, where a cancellation ends a subscription at once.

use serde_json::{Value, json};

use super::{capture, fail, make, raise, refund, with};
use crate::model::History;
use crate::model::life::{Act, Scene, Status, Step, Teller};
use crate::model::story::{Story, merge};

pub const TELLER: Teller = Teller {
    tell,
    has: |step| {
        !matches!(
            step,
            Step::Start { on_trial: true } | Step::Upgrade { .. } | Step::PayAfterEnd | Step::End
        )
    },
};

fn tell(mut story: Story, scenes: &[Scene]) -> History {
    let (common, notes) =
        (json!({"customer_id": story.id("cust_"), "notes": []}), story.metadata(1.0));
    let facts = json!({"customer_id": common["customer_id"], "plan_id": format!("plan_{}", scenes[0].terms.plan), "paid_count": 0, "notes": notes});
    let mut subscription = make(&mut story, "sub_", "subscription", facts);
    let (mut owed, mut paid, mut disputes) = (Value::Null, Vec::new(), Vec::new());
    for scene in scenes {
        let (act, terms) = story.enter(scene);
        merge(&mut subscription, json!({"current_start": terms.start, "current_end": terms.end}));
        match act {
            Act::Update => {
                let status = match terms.status {
                    Status::Failing => "pending",
                    Status::GivenUp => "halted",
                    Status::Active if terms.is_cancelled => "cancelled",
                    _ => continue,
                };
                merge(
                    &mut subscription,
                    json!({"status": status, "ended_at": terms.is_cancelled.then(|| story.unix())}),
                );
                raise(&mut story, &format!("subscription.{status}"), &[&subscription]);
            }
            Act::Bill(..) => {
                owed = with(
                    &common,
                    json!({"invoice_id": story.id("inv_"), "order_id": story.id("order_")}),
                )
            }
            Act::Collect => {
                let payment = capture(&mut story, owed.take(), terms.price);
                merge(&mut subscription, json!({"status": "active", "paid_count": paid.len() + 1}));
                raise(&mut story, "subscription.charged", &[&subscription, &payment]);
                paid.push(payment);
                disputes.push(Value::Null);
            }
            Act::Decline => fail(&mut story, owed.clone(), terms.price),
            Act::Refund { payment, amount } => {
                refund(&mut story, &mut paid[payment], amount, false)
            }
            Act::Dispute { payment } => {
                let facts = json!({"status": "open", "phase": "chargeback", "payment_id": paid[payment]["id"], "amount": terms.price, "amount_deducted": 0});
                disputes[payment] = make(&mut story, "disp_", "dispute", facts);
                raise(&mut story, "payment.dispute.created", &[&disputes[payment], &paid[payment]]);
            }
            Act::Win { payment } => {
                disputes[payment]["status"] = json!("won");
                raise(&mut story, "payment.dispute.won", &[&disputes[payment], &paid[payment]]);
            }
        }
    }
    story.history
}
