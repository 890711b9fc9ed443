//! Each notification as a partial snapshot of a payment, a refund or a dispute, with itself as a fact.

use serde_json::Value;

use super::scheme::signed_text;
use crate::billing::{EntryKind, Extent, Kind, Movement, Snapshot, State, Timestamp};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, compact, required};

/// The codes of a dispute, in the order in which they can follow each other, each with its status.
pub const DISPUTE_STAGES: &[(&str, &str)] = &[
    ("REQUEST_FOR_INFORMATION", "inquiry"),
    ("NOTIFICATION_OF_CHARGEBACK", "notified"),
    ("CHARGEBACK", "charged_back"),
    ("DISPUTE_DEFENSE_PERIOD_ENDED", "lost"),
    ("CHARGEBACK_REVERSED", "reversed"),
    ("PREARBITRATION_OPEN", "pre_arbitration"),
    ("PREARBITRATION_DECLINED", "pre_arbitration"),
    ("ISSUER_RESPONSE_TIMEFRAME_EXPIRED", "won"),
    ("PREARBITRATION_ISSUER_WITHDRAWN", "won"),
    ("PREARBITRATION_WON", "won"),
    ("SCHEME_ARBITRATION", "arbitration"),
    ("PREARBITRATION_ACCEPTED", "lost"),
    ("PREARBITRATION_LOST", "lost"),
    ("SECOND_CHARGEBACK", "lost"),
    ("SCHEME_ARBITRATION_WON", "won"),
    ("SCHEME_ARBITRATION_LOST", "lost"),
];
/// Our code for a `CAPTURE` that did not succeed. It is kept beside the success that it may undo.
pub const CAPTURE_REFUSED: &str = "CAPTURE_REFUSED";
pub const VOID: &str = "VOID_PENDING_REFUND";

/// A fact's name is its code and reference, and its value is its time, its success and its amount.
/// So where a notification is repeated with another outcome, the later one counts.
#[derive(Clone, Copy)]
pub struct Operation<'a> {
    pub reference: &'a str,
    pub at: i64,
    pub amount: i64,
}

impl Operation<'_> {
    /// `sign` is positive towards the merchant.
    pub fn movement(self, kind: EntryKind, sign: i64, state: &State) -> Movement {
        let currency = state.currency.clone().unwrap_or_default();
        Movement {
            kind,
            amount: sign * self.amount,
            currency,
            at: Timestamp::from_timestamp(self.at, 0),
        }
    }
}

/// The operations with one of these codes that succeeded, oldest first.
pub fn succeeded<'a>(state: &'a State, codes: &[&str]) -> Vec<Operation<'a>> {
    let operation = |(name, [at, success, amount]): (&'a str, [i64; 3])| {
        let (code, reference) = name.split_once(':')?;
        (success == 1 && codes.contains(&code)).then_some(Operation { reference, at, amount })
    };
    let mut operations = Vec::from_iter(state.facts.under("").filter_map(operation));
    operations.sort_by_key(|operation| operation.at);
    operations
}

/// These keys have dots in them, and are not paths.
pub fn shopper(item: &Value) -> Option<String> {
    let keys = ["shopperReference", "recurring.shopperReference", "tokenization.shopperReference"];
    keys.iter().find_map(|key| item["additionalData"][key].id(""))
}

/// `None` for a notification that is about no payment, though it may have an amount.
pub fn read(item: &Value, is_automatic: bool) -> Result<Option<Snapshot>, Unreadable> {
    let (mut code, more) =
        (item["eventCode"].as_str().unwrap_or_default(), &item["additionalData"]);
    if code == "CANCEL_OR_REFUND" {
        code = match more["modification.action"].as_str() {
            Some("cancel") => "CANCELLATION",
            Some("refund") => "REFUND",
            _ => code,
        };
    }
    let success = signed_text(&item["success"]) == "true";
    let kind = match code {
        "AUTHORISATION"
        | "AUTHORISATION_ADJUSTMENT"
        | "CAPTURE"
        | "CAPTURE_FAILED"
        | "CANCELLATION"
        | "TECHNICAL_CANCEL"
        | "CANCEL_OR_REFUND"
        | "EXPIRE" => Kind::Payment,
        "REFUND" | "REFUND_WITH_DATA" | "REFUND_FAILED" | "REFUNDED_REVERSED" => Kind::Refund,
        VOID if success => Kind::Refund,
        _ if DISPUTE_STAGES.iter().any(|(known, _)| *known == code) => Kind::Dispute,
        "NOTIFICATION_OF_FRAUD" if item.id("originalReference").is_some() => "fraud_warning".into(),
        _ => return Ok(None),
    };
    let (reference, original) =
        (required(item.id("pspReference"), "pspReference")?, item.id("originalReference"));
    let as_of = required(item.time("eventDate"), "eventDate")?;
    // A cancellation need not say how much, and nothing else may leave it out.
    let is_ending =
        matches!(code, "CANCELLATION" | "TECHNICAL_CANCEL" | "CANCEL_OR_REFUND" | "EXPIRE" | VOID);
    let amount =
        required(item.amount("amount.value")?.or(is_ending.then_some(0)), "amount.value")?.abs();
    let mut state = State { currency: item.currency("amount.currency"), ..State::default() };
    required(state.currency.as_ref().map(drop).or((amount == 0).then_some(())), "amount.currency")?;
    let (name, happened) = match (code, success) {
        ("CAPTURE", false) => (CAPTURE_REFUSED, true),
        same => same,
    };
    state.facts.note(format!("{name}:{reference}"), [as_of.timestamp(), happened.into(), amount]);

    let is_first = matches!(code, "AUTHORISATION" | "REFUND" | "REFUND_WITH_DATA");
    let id = match kind {
        Kind::Payment if code == "AUTHORISATION" => reference,
        // A void's original is the refund that it cancels.
        _ if kind == Kind::Payment || code == VOID => original.unwrap_or(reference),
        _ => {
            state.payment_id = original;
            reference
        }
    };
    if code == "AUTHORISATION" {
        state.mode = Some(if is_automatic { "automatic" } else { "manual" }.into());
        (state.customer_id, state.reference) = (shopper(item), item.text("merchantReference"));
        let pairs = more.as_object().into_iter().flatten();
        state.metadata = pairs
            .filter_map(|(key, value)| Some((key.strip_prefix("metadata.")?.into(), value.clone())))
            .collect();
    }
    Ok(Some(Snapshot {
        kind,
        id,
        as_of,
        created_at: is_first.then_some(as_of),
        captured_at: matches!(code, "AUTHORISATION" | "CAPTURE").then_some(as_of),
        state,
        extent: Extent::Partial,
        data: compact(item),
        ..Snapshot::default()
    }))
}
