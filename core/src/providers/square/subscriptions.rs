//! Square's subscriptions. One stays `ACTIVE` however many of its invoices go unpaid, so each invoice
//! tells its subscription how it stands.

use chrono::{NaiveDate, TimeZone};
use chrono_tz::Tz;
use serde_json::Value;

use super::merges;
use crate::billing::{Bill, BillStatus, Ending, Item, Kind, Purpose, Snapshot, State, Timestamp};
use crate::payload::fields::Fields;

/// Before an invoice's id. The value is its version, how it stands, when it was made and when it is due.
const INVOICE: &str = "invoice:";
const UNDECIDED: i64 = 0;
const OWED: i64 = 1;
const SETTLED: i64 = 2;

/// The moment at which a date begins, or one of the days after it, in the object's own time zone.
fn midnight(object: &Value, date: &Value, days_later: u64) -> Option<Timestamp> {
    let zone: Tz =
        object["timezone"].as_str().and_then(|name| name.parse().ok()).unwrap_or(Tz::UTC);
    let date = date.as_str().filter(|date| date.len() == 10 && ("1970".."9998").contains(date))?;
    let day = date.parse::<NaiveDate>().ok()?.checked_add_days(chrono::Days::new(days_later))?;
    // Some zones skip midnight when summer time begins.
    (0..2).find_map(|hour| {
        Some(zone.from_local_datetime(&day.and_hms_opt(hour, 0, 0)?).earliest()?.to_utc())
    })
}

pub fn read(object: &Value, snapshot: &mut Snapshot) {
    let (state, status) = (&mut snapshot.state, object["status"].as_str().unwrap_or_default());
    // Square's pages differ on whether these dates are the last day or the one after, so each counts in full.
    let end_of = |field| midnight(object, &object[field], 1);
    let has_ended = matches!(status, "CANCELED" | "COMPLETED");
    state.current_period_end = end_of("charged_through_date");
    state.cancel_at = end_of("canceled_date").filter(|_| !has_ended);
    state.cancel_at_period_end = Some(state.cancel_at.is_some());
    state.ended_at = midnight(object, &object["canceled_date"], 0).filter(|_| has_ended);
    state.paused = Some(status == "PAUSED");
    // A cancellation waits for the period's end. These two do not.
    state.ending = matches!(status, "DEACTIVATED" | "COMPLETED").then_some(Ending::Early);
    merges::note_customer(state, snapshot.sequence.unwrap_or(0));
    let price_id = object.id("plan_variation_id").or(object.id("plan_id"));
    state.items = vec![Item { price_id, product_id: None, quantity: Some(1) }];
    snapshot.in_progress = !has_ended;
    snapshot.evidence.steps = vec![Some(i64::from(has_ended))];
}

pub fn bill(invoice: &Value, is_paid: bool) -> Option<Bill> {
    let status = match invoice["status"].as_str()? {
        _ if is_paid => Some(BillStatus::Paid),
        "DRAFT" | "SCHEDULED" => return None,
        "UNPAID" | "PARTIALLY_PAID" | "PARTIALLY_REFUNDED" | "PAYMENT_PENDING" | "FAILED" => {
            Some(BillStatus::Open)
        }
        "CANCELED" => Some(BillStatus::Void),
        _ => None,
    };
    Some(Bill::new(Purpose::Renewal, status))
}

/// What an invoice tells its subscription.
pub fn told_by(invoice: &Snapshot, object: &Value) -> Option<Snapshot> {
    let made_at = invoice.created_at?;
    let stands = match object["status"].as_str()? {
        "UNPAID" | "PARTIALLY_PAID" | "FAILED" => OWED,
        "PAID" | "PARTIALLY_REFUNDED" | "REFUNDED" | "CANCELED" => SETTLED,
        "DRAFT" | "SCHEDULED" | "PAYMENT_PENDING" => UNDECIDED,
        // A status that we do not know clears no debt.
        _ => return None,
    };
    let due_dates = object.list("payment_requests").iter().map(|request| &request["due_date"]);
    let due_at =
        due_dates.filter_map(|date| midnight(object, date, 0)).fold(made_at, Timestamp::max);
    let mut state = State { customer_id: invoice.state.customer_id.clone(), ..State::default() };
    merges::note_customer(&mut state, 0);
    let version = invoice.sequence.unwrap_or(invoice.as_of.timestamp_micros());
    state.facts.note(
        format!("{INVOICE}{}", invoice.id),
        [version, stands, made_at.timestamp(), due_at.timestamp()],
    );
    Some(invoice.about_other(Kind::Subscription, invoice.state.subscription_id.clone()?, state))
}

/// It is failing from when the oldest invoice fell due that is owed, and newer than any that is settled.
pub fn fold(state: &mut State) {
    let invoices = |state: &State, wanted| {
        Vec::from_iter(
            state
                .facts
                .under(INVOICE)
                .map(|(_, invoice)| invoice)
                .filter(|[_, stands, _, _]| *stands == wanted),
        )
    };
    let settled_through = invoices(state, SETTLED).iter().map(|[_, _, made_at, _]| *made_at).max();
    state.facts.forget(INVOICE, |[_, _, made_at, _]| Some(made_at) < settled_through);
    let due_at = invoices(state, OWED).iter().map(|[.., due_at]| *due_at).min();
    state.failing_since = due_at.and_then(|at| Timestamp::from_timestamp(at, 0));
    state.unclear = state.status.is_none();
    merges::fold(state);
}
