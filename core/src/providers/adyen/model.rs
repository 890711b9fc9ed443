//! Adyen, with manual capture except for iDEAL. Where its pages leave something open, a story takes
//! either reading.

use serde_json::{Value, json};

use crate::model::Model;
use crate::model::plot::{Return, Verdict, time};
use crate::model::story::{Story, merge};

pub const MODEL: Model = Model {
    play: |mut story| {
        play(&mut story);
        story.history
    },
    lives: None,
    api: None,
    salt: 7,
    options: &[("capture", "manual"), ("captured_at_once", "ideal")],
    keys: None,
    lists_events: false,
    signs_the_time: false,
};

/// `more` adds to the item, or changes it.
fn raise(story: &mut Story, code: &str, reference: &str, amount: i64, more: Value) {
    story.tick();
    let mut item = json!({
        "eventCode": code, "pspReference": reference, "success": "true", "eventDate": time(story.unix()),
        "amount": {"value": amount, "currency": "EUR"}, "merchantAccountCode": "Shop", "merchantReference": "order-1",
    });
    merge(&mut item, more);
    story.emit(
        code,
        json!({"live": "false", "notificationItems": [{"NotificationRequestItem": item}]}),
    );
}

fn play(story: &mut Story) {
    let (id, amount, is_at_once) = (story.id("PSP"), story.pick_one_off().1, story.chance(0.4));
    let (shopper, is_refused) = (story.id("shopper"), story.chance(0.1));
    let authorisation = json!({
        "success": (!is_refused).to_string(), "paymentMethod": if is_at_once { "ideal" } else { "visa" },
        "additionalData": {"shopperReference": shopper, "shopperEmail": story.customer_facts()["email"], "metadata.order_id": story.order_number()},
    });
    raise(story, "AUTHORISATION", &id, amount, authorisation);
    let (status, captured) =
        if is_refused { ("refused", 0) } else { capture(story, &id, amount, is_at_once) };
    story.book(&id, "payment", captured);
    let columns = json!({"status": status, "amount": amount, "amount_captured": captured, "customer_id": shopper, "metadata": {"order_id": story.order_number()}});
    story.is("payment", &json!(id), columns);
    // It has an amount, and is no payment.
    let other = story.id("ORD");
    raise(story, "ORDER_CLOSED", &other, amount, json!({}));

    for one in story.returns(captured) {
        match one {
            Return::Refund { amount, fails } => refund(story, &id, amount, fails),
            Return::Dispute(verdict) => dispute(story, &id, captured, verdict),
        }
    }
    let is_disputed =
        story.history.truth.ledger.get(&(id.clone(), "dispute".into())).is_some_and(|sum| *sum < 0);
    match status {
        "captured" => story.expect_order(&story.order_number(), &id, is_disputed),
        "authorised" => story.expect_unpaid_order(&story.order_number(), "authorized"),
        _ => story.expect_unpaid_order(&story.order_number(), "failed"),
    }
}

/// Returns the payment's status, and what was captured in the end.
fn capture(story: &mut Story, id: &str, amount: i64, is_at_once: bool) -> (&'static str, i64) {
    let of_payment = json!({"originalReference": id});
    let modify = |story: &mut Story, code: &str, amount| {
        let reference = story.id("MOD");
        raise(story, code, &reference, amount, of_payment.clone());
        reference
    };
    match story.rng.u8(..10) {
        0 => {
            modify(story, "CANCELLATION", amount);
            ("cancelled", 0)
        }
        1 => {
            let first = if is_at_once { story.id("MOD") } else { modify(story, "CAPTURE", amount) };
            let reference = if story.chance(0.5) { first } else { story.id("MOD") };
            raise(story, "CAPTURE_FAILED", &reference, amount, of_payment.clone());
            if story.chance(0.5) {
                return ("capture_failed", 0);
            }
            story.pause();
            modify(story, "CAPTURE", amount);
            ("captured", amount)
        }
        // The same capture is reported again, as one that did not succeed.
        5 => {
            let reference = modify(story, "CAPTURE", amount);
            let refusal = json!({"originalReference": id, "success": "false"});
            raise(story, "CAPTURE", &reference, amount, refusal);
            ("capture_failed", 0)
        }
        _ if is_at_once => ("captured", amount),
        2 => ("authorised", 0),
        3 | 4 => {
            (0..2).for_each(|_| _ = modify(story, "CAPTURE", amount / 4));
            raise(story, "EXPIRE", id, amount, json!({}));
            ("captured", amount / 4 * 2)
        }
        _ => {
            modify(story, "CAPTURE", amount);
            ("captured", amount)
        }
    }
}

fn refund(story: &mut Story, payment: &str, amount: i64, fails: bool) {
    let (id, of_payment) = (story.id("REF"), json!({"originalReference": payment}));
    let either =
        json!({"originalReference": payment, "additionalData": {"modification.action": "refund"}});
    match story.chance(0.8) {
        true => raise(story, "REFUND", &id, amount, of_payment.clone()),
        false => raise(story, "CANCEL_OR_REFUND", &id, amount, either),
    }
    if fails {
        let reference = if story.chance(0.7) { id } else { story.id("REF") };
        return raise(story, "REFUND_FAILED", &reference, amount, of_payment);
    }
    story.book(payment, "refund", -amount);
    story.is(
        "refund",
        &json!(id),
        json!({"status": "succeeded", "amount": amount, "payment_id": payment}),
    );
}

fn dispute(story: &mut Story, payment: &str, amount: i64, verdict: Verdict) {
    let (id, of_payment) = (story.id("DIS"), json!({"originalReference": payment}));
    raise(story, "NOTIFICATION_OF_CHARGEBACK", &id, amount, of_payment.clone());
    raise(story, "CHARGEBACK", &id, amount, of_payment.clone());
    // The later events name their payment only with a setting. Without it, their own reference is either.
    let (reference, more) =
        [(&*id, of_payment), (&*id, json!({})), (payment, json!({}))][story.rng.usize(..3)].clone();
    let codes: &[&str] = match verdict {
        Verdict::Open => &[],
        Verdict::Won => &[
            "CHARGEBACK_REVERSED",
            "PREARBITRATION_OPEN",
            "PREARBITRATION_DECLINED",
            "PREARBITRATION_WON",
        ],
        Verdict::Lost => &[
            "CHARGEBACK_REVERSED",
            "PREARBITRATION_OPEN",
            "PREARBITRATION_ACCEPTED",
            "SECOND_CHARGEBACK",
        ],
    };
    codes.iter().for_each(|code| raise(story, code, reference, amount, more.clone()));
    story.book(payment, "dispute", if verdict == Verdict::Won { 0 } else { -amount });
    story.is("dispute", &json!(id), json!({"amount": amount, "payment_id": payment}));
}
