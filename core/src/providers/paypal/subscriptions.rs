//! PayPal's subscriptions. A renewal is told only by its sale, and cancelling drops the date up to
//! which the subscription is paid, so both are kept as facts.

use chrono::{Months, TimeDelta};
use serde_json::Value;

use crate::billing::{Item, Kind, Snapshot, Standing, State, Timestamp};
use crate::payload::fields::{Fields, step};

/// The latest payment, and the latest date on which the next was said to be due.
const PAID_AT: &str = "paid_at";
const DUE_AT: &str = "due_at";
/// Before a plan's id: the longest time that has been seen from a regular payment to the next date.
const GAP: &str = "gap:";
/// The same during a trial.
const TRIAL_GAP: &str = "trial_gap";
/// Whether its trial is over, and the last payment that was known then.
const TRIAL: &str = "trial";
/// When a trial began that has been in force.
const TRIAL_FROM: &str = "trial_from";
/// Before its time, each payment that failed.
const FAILED: &str = "failed:";
/// PayPal bills at 10:00 UTC, so a payment within this of a due date is the one that was due.
const BILLING_SLACK: TimeDelta = TimeDelta::hours(20);
const STATUSES: &[&[&str]] = &[
    &["APPROVAL_PENDING", "PENDING"],
    &["APPROVED"],
    &["ACTIVE", "SUSPENDED"],
    &["CANCELLED", "EXPIRED"],
];

/// Old agreements write it with small letters.
fn status(state: &State) -> Option<String> {
    state.status.as_ref().map(|status| status.to_uppercase())
}

pub fn read(resource: &Value, event_type: &str, own: &mut Snapshot) {
    let (state, billing, old) =
        (&mut own.state, &resource["billing_info"], &resource["agreement_details"]);
    let (status, plan_id) = (status(state), resource.id("plan_id").or(resource.id("plan.id")));
    let place = step(status.as_deref(), STATUSES);
    let paid_at = billing.time("last_payment.time").or(old.time("last_payment_date"));
    let failures = billing["failed_payments_count"].as_i64().unwrap_or(0);
    let failed_at = billing.time("last_failed_payment.time").or_else(|| {
        let is_failing = event_type.ends_with(".PAYMENT.FAILED") || failures > 0;
        Some(own.as_of).filter(|_| is_failing)
    });
    let is_in_good_order =
        status.as_deref() == Some("ACTIVE") && failures == 0 && failed_at <= paid_at;
    let due_at = billing
        .time("next_billing_time")
        .or(old.time("next_billing_date"))
        .filter(|_| is_in_good_order);
    let completed = |tenure: &str| {
        let cycles =
            billing.list("cycle_executions").iter().filter(|cycle| cycle["tenure_type"] == tenure);
        cycles.map(|cycle| cycle["cycles_completed"].as_i64().unwrap_or(0)).max()
    };
    let is_on_trial = completed("TRIAL").is_some() && completed("REGULAR").unwrap_or(0) == 0;

    // After a suspension, the next date lies several periods after the last payment.
    let has_skipped = resource
        .time("status_update_time")
        .zip(paid_at)
        .is_some_and(|(changed, paid)| changed > paid + BILLING_SLACK);

    for (name, time) in [(PAID_AT, paid_at), (DUE_AT, due_at)] {
        time.into_iter().for_each(|time| state.facts.note(name, [time.timestamp()]));
    }
    if let Some(at) = failed_at.map(|at| at.timestamp()) {
        state.facts.note(format!("{FAILED}{at}"), [at]);
    }
    match due_at.zip(paid_at).map(|(due, paid)| due - paid) {
        Some(gap) if is_on_trial => state.facts.note(TRIAL_GAP, [gap.num_seconds()]),
        // A change of plan leaves the dates of the old one until the next payment.
        Some(gap) if gap > BILLING_SLACK && !has_skipped && !event_type.ends_with(".UPDATED") => {
            state.facts.note(
                format!("{GAP}{}", plan_id.as_deref().unwrap_or_default()),
                [gap.num_seconds()],
            );
        }
        _ => {}
    }
    // Of two counts the larger stays, so one regular cycle ends the trial for good.
    if completed("TRIAL").is_some() {
        state.facts.note(TRIAL, [i64::from(!is_on_trial), paid_at.map_or(0, |at| at.timestamp())]);
    }
    let started_at = resource
        .time("start_time")
        .filter(|_| is_on_trial && (place == Some(2) || completed("TRIAL") > Some(0)));
    started_at.into_iter().for_each(|at| state.facts.note(TRIAL_FROM, [at.timestamp()]));
    state.reference = resource.text("custom_id");
    // A free trial's only event may say that the next billing is today.
    state.trial_end = due_at
        .filter(|due| is_on_trial && started_at.is_none_or(|start| *due > start + BILLING_SLACK));
    state.paused = Some(status.as_deref() == Some("SUSPENDED"));
    state.ended_at = resource.time("status_update_time").filter(|_| place == Some(3));
    let quantity =
        resource["quantity"].as_str().and_then(|quantity| quantity.parse().ok()).or(Some(1));
    state.items = vec![Item { price_id: plan_id, product_id: None, quantity }];
    own.evidence.steps = vec![place, completed("REGULAR")];
    own.in_progress = place != Some(3);
}

/// What a sale that has come tells its subscription.
pub fn told_by(sale: &Snapshot) -> Option<Snapshot> {
    let mut state = State::default();
    state.facts.note(PAID_AT, [sale.created_at.unwrap_or(sale.as_of).timestamp()]);
    Some(sale.about_other(Kind::Subscription, sale.state.subscription_id.clone()?, state))
}

pub fn fold(state: &mut State) {
    let (paid_at, due_at) = (state.facts.time(PAID_AT), state.facts.time(DUE_AT));
    state.facts.forget(FAILED, |[at]| Some(at) <= paid_at.map(|paid| paid.timestamp()));
    let failed_at = state.facts.under(FAILED).map(|(_, [at])| at).min();
    state.failing_since = failed_at.and_then(|at| Timestamp::from_timestamp(at, 0));

    let plan_id = state.items.first().and_then(|item| item.price_id.as_deref()).unwrap_or_default();
    let was_trial_payment = paid_at.is_some_and(|paid| {
        state.facts.get(TRIAL).is_some_and(|[is_over, at]| {
            is_over == 0 && paid.timestamp() <= at + BILLING_SLACK.num_seconds()
        })
    });
    let gap = state.facts.get(&if was_trial_payment {
        TRIAL_GAP.into()
    } else {
        format!("{GAP}{plan_id}")
    });
    let is_trial_over = state.facts.get(TRIAL).is_some_and(|[is_over, _]| is_over == 1);
    let trial_from = state
        .facts
        .time(TRIAL_FROM)
        .filter(|start| !is_trial_over && paid_at <= Some(*start + BILLING_SLACK));
    state.trial_from = trial_from;
    let stated = due_at
        .filter(|due| paid_at.or(trial_from).is_none_or(|start| *due > start + BILLING_SLACK));
    let period_end =
        stated.or(paid_at.zip(gap).and_then(|(paid, [gap])| one_period_after(paid, gap)));
    (state.current_period_start, state.current_period_end) = (paid_at, period_end);
    let has_stopped =
        matches!(status(state).as_deref(), Some("SUSPENDED" | "CANCELLED" | "EXPIRED"));
    // Most plans are monthly.
    let guess = paid_at
        .and_then(|paid| paid.checked_add_months(Months::new(1)))
        .filter(|_| period_end.is_none());
    state.paid_until = period_end.or(guess).filter(|_| has_stopped);
    // The plan's interval is not the trial's.
    state.lacks_interval = paid_at.is_some() && stated.is_none() && !was_trial_payment;
    let is_guessed = has_stopped && guess.is_some() && was_trial_payment && trial_from.is_none();
    state.unclear = state.status.is_none() || is_guessed;
}

/// A gap is a whole number of months or of days, give or take the hour of billing.
fn one_period_after(paid_at: Timestamp, gap_seconds: i64) -> Option<Timestamp> {
    let days = gap_seconds as f64 / 86_400.0;
    let months = (days / 30.44).round();
    match months >= 1.0 && (days - months * 30.44).abs() <= 3.5 {
        true => paid_at.checked_add_months(Months::new(months as u32)),
        false => paid_at.checked_add_signed(TimeDelta::try_days(days.round() as i64)?),
    }
}

pub fn standing(state: &State) -> Option<Standing> {
    let is_on_trial =
        state.trial_end.is_some_and(|end| state.current_period_start < Some(end - BILLING_SLACK))
            || state.trial_from.is_some();
    Some(match super::guide::GUIDE.standing("subscription", &status(state)?)? {
        Standing::Active if state.failing_since.is_some() => Standing::Failing,
        Standing::Active if is_on_trial => Standing::Trial,
        listed => listed,
    })
}
