//! A Stripe subscription with its invoices and their money. Day 0 is today.

use std::sync::LazyLock;

use super::*;

static TODAY: LazyLock<i64> = LazyLock::new(|| now() - 3600);

pub fn day(number: i64) -> i64 {
    *TODAY + number * DAY
}

/// `step` orders the events of one day.
fn on(number: i64, step: i64, event_type: &str, object: Value) -> Value {
    let id = format!("evt_{}_{number}_{step}", object["id"].as_str().unwrap());
    dated(day(number) + step, event(&id, event_type, 0, object))
}

fn price(plan: &str) -> Value {
    json!({"id": format!("price_{plan}"), "product": format!("prod_{plan}"), "recurring": {"interval": "month"}})
}

/// On that day, `ada`'s subscription has this status and plan, and is in the month that began on `start`.
pub fn standing(number: i64, status: &str, plan: &str, start: i64, changes: Value) -> Value {
    let items = json!({"data": [{"id": "si_1", "price": price(plan), "quantity": 1}]});
    let own = json!({
        "items": items, "metadata": {"user_id": "ada"}, "created": day(-100), "current_period_start": day(start),
        "current_period_end": day(start + 30), "ended_at": (status == "canceled").then(|| day(number)),
    });
    let step = if status == "active" { 0 } else { 9 };
    on(
        number,
        step,
        "customer.subscription.updated",
        with(with(subscription("sub_1", status), own), changes),
    )
}

pub fn line(plan: &str, amount: i64, start: i64, end: i64) -> Value {
    json!({"type": "subscription", "price": price(plan), "quantity": 1, "amount": amount, "period": {"start": day(start), "end": day(end)}})
}

/// `in_N` is a renewal of `pro` for 1,000, made on day N. On the day `told`, it is `paid`, `failed`, `open` or `void`.
pub fn bill(number: i64, told: i64, what: &str, changes: Value) -> Value {
    let (event_type, status, step) = match what {
        "paid" => ("invoice.paid", "paid", 5),
        "failed" => ("invoice.payment_failed", "open", 3),
        "void" => ("invoice.voided", "void", 4),
        _ => ("invoice.finalized", "open", 1),
    };
    let invoice = json!({
        "object": "invoice", "id": format!("in_{number}"), "subscription": "sub_1", "customer": "cus_1", "status": status,
        "created": day(number), "billing_reason": "subscription_cycle", "currency": "usd", "total": 1000, "amount_due": 1000,
        "amount_paid": if what == "paid" { 1000 } else { 0 }, "lines": {"data": [line("pro", 1000, number, number + 30)]},
    });
    on(told, step, event_type, with(invoice, changes))
}

/// `ch_N` pays the invoice `in_N` on day N.
pub fn paying(number: i64, changes: Value) -> Value {
    let own = json!({"id": format!("ch_{number}"), "invoice": format!("in_{number}"), "created": day(number)});
    on(number, 2, "charge.updated", charge(with(own, changes)))
}

pub fn refunding(number: i64, told: i64, amount: i64) -> Value {
    let refund = json!({
        "object": "refund", "id": format!("re_{number}"), "charge": format!("ch_{number}"), "amount": amount, "currency": "usd",
        "status": "succeeded", "created": day(told),
    });
    on(told, 6, "refund.created", refund)
}

pub fn disputing(number: i64, told: i64, status: &str, amount: i64) -> Value {
    let dispute = json!({
        "object": "dispute", "id": format!("dp_{number}"), "charge": format!("ch_{number}"), "amount": amount, "currency": "usd",
        "status": status, "created": day(number + 1),
    });
    on(told, 7, "charge.dispute.updated", dispute)
}

/// The month that began on that day, in good order and paid by card.
pub fn paid_month(start: i64) -> Vec<Value> {
    vec![
        standing(start, "active", "pro", start, json!({})),
        paying(start, json!({})),
        bill(start, start, "paid", json!({})),
    ]
}
