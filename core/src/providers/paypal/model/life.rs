//! A life at PayPal, where only its sale tells of a renewal, and a cancellation ends a subscription at once.

use serde_json::{Value, json};

use super::{money, old_money, raise, sell};
use crate::model::History;
use crate::model::life::{Act, Scene, Status, Step, Teller};
use crate::model::plot::time;
use crate::model::story::{Story, merge};

pub const TELLER: Teller = Teller {
    tell,
    has: |step| !matches!(step, Step::Upgrade { .. } | Step::PayAfterEnd | Step::End),
};

const RETRY_AFTER: i64 = 5 * 86_400;

fn tell(mut story: Story, scenes: &[Scene]) -> History {
    let first = scenes[0].terms;
    let tenures = &["REGULAR", "TRIAL"][..if first.status == Status::Trial { 2 } else { 1 }];
    let cycle = |tenure: &&str| json!({"tenure_type": tenure, "total_cycles": i32::from(*tenure == "TRIAL"), "frequency": {"interval_unit": "MONTH", "interval_count": 1}});
    let cycles = Value::from_iter(tenures.iter().rev().map(cycle));
    let plan = json!({"id": story.id("P-"), "product_id": format!("prod_{}", first.plan), "status": "ACTIVE", "billing_cycles": cycles});
    raise(&mut story, "BILLING.PLAN.CREATED", "plan", &plan);
    let executions = tenures.iter().map(
        |tenure| json!({"tenure_type": tenure, "cycles_completed": i32::from(*tenure == "TRIAL")}),
    );
    let mut subscription = json!({
        "id": story.id("I-"), "plan_id": plan["id"], "custom_id": story.reference(1.0), "subscriber": {"payer_id": story.id("PY")},
        "create_time": story.now, "start_time": story.now, "billing_info": {"cycle_executions": Value::from_iter(executions)},
    });
    let (mut sales, mut cases) = (Vec::new(), Vec::new());
    for scene in scenes {
        let (act, terms) = story.enter(scene);
        match act {
            Act::Update => {
                let is_new = subscription["status"].is_null()
                    && (terms.status == Status::Trial || !sales.is_empty());
                let (status, name, next) = match terms.status {
                    Status::Expired => continue,
                    _ if is_new => ("ACTIVE", "ACTIVATED", Some(terms.end)),
                    _ if terms.is_cancelled => ("CANCELLED", "CANCELLED", None),
                    Status::Failing => {
                        ("ACTIVE", "PAYMENT.FAILED", Some(story.unix() + RETRY_AFTER))
                    }
                    Status::GivenUp => ("SUSPENDED", "SUSPENDED", None),
                    _ => continue,
                };
                subscription["billing_info"]["next_billing_time"] = json!(next.map(time));
                if subscription["status"] != status {
                    merge(
                        &mut subscription,
                        json!({"status": status, "status_update_time": story.now}),
                    );
                }
                raise(
                    &mut story,
                    &format!("BILLING.SUBSCRIPTION.{name}"),
                    "subscription",
                    &subscription,
                );
            }
            Act::Bill(..) => {}
            Act::Collect => {
                let now = story.now;
                sales.push(sell(&mut story, &mut subscription, terms.price, now));
                cases.push(Value::Null);
            }
            Act::Decline => merge(
                &mut subscription["billing_info"],
                json!({"failed_payments_count": 1, "last_failed_payment": {"time": story.now}}),
            ),
            Act::Refund { payment, amount } => {
                let refund = json!({"id": story.id("R"), "state": "completed", "sale_id": sales[payment]["id"], "amount": old_money(amount), "create_time": story.now});
                raise(&mut story, "PAYMENT.SALE.REFUNDED", "refund", &refund);
            }
            Act::Dispute { payment } => {
                cases[payment] = json!({
                    "dispute_id": story.id("PP-D-"), "status": "OPEN", "dispute_life_cycle_stage": "CHARGEBACK", "dispute_amount": money(terms.price),
                    "disputed_transactions": [{"seller_transaction_id": sales[payment]["id"]}], "create_time": story.now, "update_time": story.now,
                });
                raise(&mut story, "CUSTOMER.DISPUTE.CREATED", "dispute", &cases[payment]);
            }
            Act::Win { payment } => {
                let outcome = json!({"outcome_code": "RESOLVED_SELLER_FAVOUR"});
                merge(
                    &mut cases[payment],
                    json!({"status": "RESOLVED", "dispute_outcome": outcome, "update_time": story.now}),
                );
                raise(&mut story, "CUSTOMER.DISPUTE.RESOLVED", "dispute", &cases[payment]);
            }
        }
    }
    story.history
}
