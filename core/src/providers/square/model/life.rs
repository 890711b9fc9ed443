//! A life at Square, where only an unpaid invoice tells of a failure.

use serde_json::{Value, json};

use super::{DAY, bill, change, money, open, open_customer, open_dispute, pay};
use crate::model::History;
use crate::model::life::{Act, Scene, Step, Teller};
use crate::model::plot::{text, time};
use crate::model::story::Story;

pub const TELLER: Teller = Teller {
    tell,
    has: |step| {
        !matches!(
            step,
            Step::Start { on_trial: true } | Step::Upgrade { .. } | Step::GiveUp | Step::End
        )
    },
};

fn tell(mut story: Story, scenes: &[Scene]) -> History {
    let customer = open_customer(&mut story, 1.0);
    let (mut subscription, mut invoice, mut paid, mut disputes) =
        (Value::Null, Value::Null, Vec::new(), Vec::new());
    for scene in scenes {
        let (act, terms) = story.enter(scene);
        match act {
            Act::Update => {
                let last_day = &text(&time(terms.end - DAY))[..10];
                let facts = json!({
                    "status": if terms.has_ended() { "CANCELED" } else { "ACTIVE" }, "customer_id": customer, "timezone": "UTC",
                    "plan_variation_id": format!("plan_{}", terms.plan), "charged_through_date": last_day,
                    "canceled_date": terms.is_cancelled.then_some(last_day),
                });
                match subscription.is_null() {
                    true => subscription = open(&mut story, "subscriptions", facts),
                    false => {
                        change(&mut story, "subscriptions", &mut subscription, facts, "updated")
                    }
                }
            }
            Act::Bill(_, price) => invoice = bill(&mut story, &subscription, price),
            Act::Collect => {
                paid.push(pay(
                    &mut story,
                    json!({"customer_id": customer, "order_id": invoice["order_id"]}),
                    terms.price,
                    0,
                ));
                disputes.push(Value::Null);
                change(
                    &mut story,
                    "invoices",
                    &mut invoice,
                    json!({"status": "PAID"}),
                    "payment_made",
                );
            }
            Act::Decline => {
                change(&mut story, "invoices", &mut invoice, json!({}), "scheduled_charge_failed")
            }
            Act::Refund { payment, amount } => {
                open(
                    &mut story,
                    "refunds",
                    json!({"status": "COMPLETED", "payment_id": paid[payment]["id"], "amount_money": money(amount)}),
                );
            }
            Act::Dispute { payment } => {
                disputes[payment] = open_dispute(&mut story, &paid[payment])
            }
            Act::Win { payment } => change(
                &mut story,
                "disputes",
                &mut disputes[payment],
                json!({"state": "WON"}),
                "state.updated",
            ),
        }
    }
    story.history
}
