//! A life at Paddle.

use serde_json::json;

use super::Account;
use crate::billing::Purpose;
use crate::model::History;
use crate::model::life::{Act, Scene, Status, Step, Teller};
use crate::model::story::Story;

pub const TELLER: Teller = Teller { tell, has: |step| step != Step::PayAfterEnd };

fn tell(story: Story, scenes: &[Scene]) -> History {
    let mut account = Account::new(story, 1.0);
    let (mut id, mut transaction, mut paid, mut chargebacks) =
        (String::new(), String::new(), Vec::new(), Vec::new());
    for scene in scenes {
        let (act, terms) = account.story.enter(scene);
        match act {
            Act::Update => {
                let status = match terms.status {
                    Status::Trial => "trialing",
                    Status::Active => "active",
                    Status::Failing => "past_due",
                    _ => "canceled",
                };
                let item = json!({"price_id": format!("pri_{}", terms.plan), "product_id": format!("pro_{}", terms.plan), "quantity": 1});
                let [start, end] =
                    [terms.start, terms.end].map(|at| (!terms.has_ended()).then_some(at));
                let facts = json!({
                    "customer_id": account.customer, "status": status, "items": [item], "current_period_start": start,
                    "current_period_end": end, "cancel_at_period_end": terms.is_cancelled && !terms.has_ended(),
                    "ended_at": terms.has_ended().then(|| account.story.unix()),
                });
                match id.is_empty() {
                    true => id = account.open("sub", "subscription", facts),
                    false => account.change(&id, facts, "updated"),
                }
            }
            Act::Bill(purpose, total) => {
                let start =
                    if purpose == Purpose::Change { account.story.unix() } else { terms.start };
                transaction = account.open_bill(&id, purpose, total, [start, terms.end]);
            }
            Act::Collect => {
                account.collect(&transaction);
                paid.push(transaction.clone());
                chargebacks.push(String::new());
            }
            Act::Decline => account.decline(&transaction),
            Act::Refund { payment, amount } => {
                account.refund(&paid[payment], amount, None, |_| "approved")
            }
            Act::Dispute { payment } => chargebacks[payment] = account.charge_back(&paid[payment]),
            Act::Win { payment } => account.reverse(&paid[payment], &chargebacks[payment]),
        }
    }
    account.story.history
}
