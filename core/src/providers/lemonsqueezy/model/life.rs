//! A life at Lemon Squeezy, which says when a subscription renews and not when its period began.

use serde_json::json;

use super::Customer;
use crate::billing::Purpose;
use crate::model::History;
use crate::model::grants::number_of;
use crate::model::life::{Act, FIRST_PLAN, Scene, Status, Step, Teller};
use crate::model::plot::time;
use crate::model::story::{Story, merge};

pub const TELLER: Teller = Teller {
    tell,
    has: |step| !matches!(step, Step::PayAfterEnd | Step::Dispute { .. } | Step::End),
};

const RETRY_AFTER: i64 = 3 * 86_400;

fn tell(mut story: Story, scenes: &[Scene]) -> History {
    let mut customer = Customer::new(&mut story, 1.0);
    let is_trial = scenes[0].terms.status == Status::Trial;
    customer.order(FIRST_PLAN.0, if is_trial { 0 } else { FIRST_PLAN.1 }, "subscription");
    let (mut subscription, mut owed, mut paid) = (None, None, Vec::new());
    for scene in scenes {
        let (act, terms) = customer.story.enter(scene);
        let now = customer.story.unix();
        match act {
            Act::Update => {
                let (status, ends_at) = match terms.status {
                    Status::Expired | Status::Ended => ("expired", Some(terms.end)),
                    _ if terms.is_cancelled => ("cancelled", Some(terms.end)),
                    Status::Trial => ("on_trial", None),
                    Status::Active => ("active", None),
                    Status::Failing => ("past_due", None),
                    Status::GivenUp => ("unpaid", None),
                };
                let renews_at = if terms.status == Status::Failing {
                    now + RETRY_AFTER
                } else {
                    terms.paid_through
                };
                let facts = json!({
                    "status": status, "order_id": customer.number + 2, "renews_at": time(renews_at), "ends_at": ends_at.map(time),
                    "product_id": number_of(terms.plan), "variant_id": number_of(terms.plan) + 100, "first_subscription_item": {"quantity": 1},
                });
                match &mut subscription {
                    None => {
                        subscription = Some(customer.open(
                            "subscriptions",
                            customer.number + 1,
                            facts,
                            "subscription_created",
                        ))
                    }
                    Some(subscription) => {
                        _ = customer.change(subscription, facts, "subscription_updated")
                    }
                }
            }
            Act::Bill(purpose, total) => {
                let reason = match purpose {
                    Purpose::First => "initial",
                    Purpose::Change => "updated",
                    _ => "renewal",
                };
                let id = json!((customer.number * 16 + paid.len() as u64).to_string());
                let mut facts = json!({"subscription_id": customer.number + 1, "billing_reason": reason, "currency": "USD", "total": total, "created_at": time(now)});
                merge(&mut facts, customer.common.clone());
                owed = Some(("subscription-invoices", id, facts));
            }
            Act::Collect | Act::Decline => {
                let is_paid = matches!(act, Act::Collect);
                let (status, event) = if is_paid {
                    ("paid", "subscription_payment_success")
                } else {
                    ("pending", "subscription_payment_failed")
                };
                customer.change(
                    owed.as_mut().expect("it was billed"),
                    json!({"status": status}),
                    event,
                );
                paid.extend(owed.take_if(|_| is_paid));
            }
            Act::Refund { payment, amount } => {
                let status =
                    if paid[payment].2["total"] == amount { "refunded" } else { "partial_refund" };
                let changes =
                    json!({"status": status, "refunded_amount": amount, "refunded_at": time(now)});
                customer.change(&mut paid[payment], changes, "subscription_payment_refunded");
            }
            Act::Dispute { .. } | Act::Win { .. } => {}
        }
    }
    story.history
}
