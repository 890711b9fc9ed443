//! Adyen, as its own sources describe it.

use crate::support::*;

/// `references` are its own and its original.
fn told(code: &str, references: [&str; 2], second: u8, more: Value) -> Value {
    let item = json!({
        "eventCode": code, "pspReference": references[0], "originalReference": references[1], "success": "true",
        "eventDate": format!("2026-01-01T00:00:0{second}Z"), "amount": {"value": 800, "currency": "EUR"},
    });
    json!({"live": "false", "notificationItems": [{"NotificationRequestItem": with(item, more)}]})
}

fn refused() -> Value {
    json!({"success": "false"})
}

#[tokio::test]
async fn a_voided_refund_takes_no_money_whichever_comes_first() {
    let shop = Seller::start(Processor::named("adyen"), "").await;
    let refund = |id| told("REFUND_WITH_DATA", [id, ""], 1, json!({}));
    let no_amount = json!({"amount": {"value": 0, "currency": "EUR"}});
    shop.hear(&[
        &refund("R1"),
        &told("VOID_PENDING_REFUND", ["V1", "R1"], 2, json!({})),
        &told("VOID_PENDING_REFUND", ["V2", "R2"], 2, no_amount),
        &refund("R2"),
        &refund("R3"),
        &told("VOID_PENDING_REFUND", ["V3", "R3"], 2, refused()),
    ])
    .await;
    let refunds = "SELECT id, status, amount, uncertain FROM refunds ORDER BY 1";
    shop.check(refunds, "R1|cancelled|800|f\nR2|cancelled|800|f\nR3|succeeded|800|f").await;
    shop.check("SELECT sum(amount) FROM ledger", "-800").await;
    let rebuilt = shop.run(&["rebuild", "--dry-run"]).await;
    assert_has(&rebuilt.success(), "0 objects would change, 0 ledger entries");
}

#[tokio::test]
async fn a_capture_that_is_then_refused_is_undone_under_either_mode() {
    let shop = Seller::start(Processor::named("adyen"), "").await;
    // The source captures iDEAL at once. A refusal is a capture's reference and a time.
    for (id, method, has_capture, refusal, expected) in [
        ("P1", "visa", true, ("C", 3), "capture_failed|0|t"),
        ("P2", "ideal", true, ("C", 3), "capture_failed|0|t"),
        ("P3", "visa", true, ("C", 2), "capture_failed|0|t"),
        ("P4", "visa", true, ("C", 1), "captured|800|f"),
        ("P5", "visa", true, ("Other", 3), "captured|800|f"),
        ("P6", "visa", false, ("C", 3), "authorised|0|f"),
        ("P7", "ideal", false, ("C", 3), "captured|800|t"),
    ] {
        shop.hear(&[&told("AUTHORISATION", [id, ""], 0, json!({"paymentMethod": method}))]).await;
        if has_capture {
            shop.hear(&[&told("CAPTURE", [&format!("C{id}"), id], 2, json!({}))]).await;
        }
        shop.hear(&[&told("CAPTURE", [&format!("{}{id}", refusal.0), id], refusal.1, refused())])
            .await;
        let payment =
            format!("SELECT status, amount_captured, uncertain FROM payments WHERE id = '{id}'");
        shop.check(&payment, expected).await;
    }
    shop.check("SELECT sum(amount) FROM ledger", "2400").await;
}

#[tokio::test]
async fn each_step_of_an_arbitration_gives_its_dispute_a_status() {
    let shop = Seller::start(Processor::named("adyen"), "").await;
    for (id, steps) in [
        (
            "D1",
            [
                ("PREARBITRATION_DECLINED", "pre_arbitration|f"),
                ("PREARBITRATION_ISSUER_WITHDRAWN", "won|f"),
            ],
        ),
        ("D2", [("PREARBITRATION_ACCEPTED", "lost|t"), ("SECOND_CHARGEBACK", "lost|f")]),
        ("D3", [("SCHEME_ARBITRATION", "arbitration|f"), ("SCHEME_ARBITRATION_WON", "won|f")]),
    ] {
        let opening = [
            ("CHARGEBACK", "charged_back|f"),
            ("CHARGEBACK_REVERSED", "reversed|f"),
            ("PREARBITRATION_OPEN", "pre_arbitration|f"),
        ];
        for (code, expected) in opening.into_iter().chain(steps) {
            shop.hear(&[&told(code, [id, "P1"], 1, json!({}))]).await;
            shop.check(
                &format!("SELECT status, uncertain FROM disputes WHERE id = '{id}'"),
                expected,
            )
            .await;
        }
    }
    shop.check("SELECT sum(amount) FROM ledger", "-800").await;
}
