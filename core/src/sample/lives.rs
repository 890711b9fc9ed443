//! The rules of access against the day-by-day model, over many lives at each processor.

use std::collections::BTreeSet;

use chrono::{DateTime, NaiveDate, TimeDelta};
use serde_json::json;

use super::properties::{histories, read, reader};
use super::{Event, Generator, Processor};
use crate::access::{self, Evidence, Grant, GrantState, History, Refunded, Row};
use crate::billing::{self, EntryKind, Key, Mirror, Origin};
use crate::model::grants::plan_of;
use crate::model::life::{Life, Step};

/// Applies events in their order, and gives all that is then stored to the rules.
fn grants(processor: Processor, events: &[Event]) -> Vec<Grant> {
    let reader = reader(processor);
    let parsed = Vec::from_iter(events.iter().map(|event| read(&reader, event)));
    let earlier = |row: i64, key: &Key| parsed[row as usize].snapshot_of(key);
    let (mut mirror, mut evidence, mut sightings) =
        (Mirror::default(), Evidence::default(), Vec::new());
    for (row, event) in (0..).zip(&parsed) {
        let applied = billing::apply(&mirror, &event.report(row, Origin::Webhook, None), &earlier);
        mirror.update(&applied.writes);
        sightings.extend(applied.writes.sightings);
        for entry in applied.entries.into_iter().filter(|entry| entry.kind == EntryKind::Refund) {
            let Key { id: payment_id, account, livemode, .. } = entry.payment;
            evidence.refunded.push(Refunded {
                payment_id,
                account,
                livemode,
                currency: entry.currency,
                amount: -entry.amount,
            });
        }
    }
    sightings.sort_by_key(|sighting| sighting.at);
    if let Some(Key { id, account, livemode, .. }) =
        sightings.first().map(|sighting| sighting.key.clone())
    {
        let seen = sightings.iter().map(|sighting| {
            let mut row = json!(sighting);
            (row["items"], row["previous_items"]) =
                (row["terms"]["items"].clone(), row["previous_terms"]["items"].clone());
            serde_json::from_value(row).unwrap()
        });
        evidence.histories.push(History {
            subscription_id: id,
            account,
            livemode,
            seen: seen.collect(),
        });
    }
    evidence.rows = mirror.objects.values().map(Row::from).collect();
    let ids = BTreeSet::from_iter(evidence.rows.iter().map(|row| row.id.clone()));
    let (holders, _) = access::holders(processor.name(), &Vec::from_iter(ids), &evidence);
    holders.into_iter().flat_map(|holder| holder.holdings).map(|holding| holding.grant).collect()
}

/// What the views make of the rows, with seven days of grace.
fn plans_on(day: NaiveDate, grants: &[Grant]) -> Vec<&str> {
    use GrantState::{Active, Grace, Leaving, Owned, Paused, Trial};
    let noon = day.and_hms_opt(12, 0, 0).unwrap().and_utc();
    let gives = |grant: &&Grant| {
        let grace =
            grant.failing_since.map(|since| since + TimeDelta::days(7)).max(grant.paid_until);
        let until = [grant.ends_at, grace, grant.cut_off_at].into_iter().flatten().min();
        matches!(grant.state, Trial | Active | Leaving | Grace | Paused | Owned)
            && until.map_or(grant.state != Paused, |until| noon < until)
    };
    let items = grants.iter().filter(gives).map(|grant| &grant.item);
    items.filter_map(|item| plan_of(item.product_id.as_ref().or(item.price_id.as_ref())?)).collect()
}

/// `hear` picks the events that arrive, if the life is to be tried. `is_right` takes the true plan and those that are given.
fn check(
    hear: impl Fn(&Life, Vec<Event>, &mut fastrand::Rng) -> Option<Vec<Event>>,
    is_right: impl Fn(Option<&str>, &[&str]) -> bool,
) {
    let mut misses = Vec::new();
    for &processor in Processor::all().iter().filter(|processor| processor.model().lives.is_some())
    {
        let mut wrong = Vec::new();
        for seed in 0..histories(300) {
            // Any day of a leap year.
            let start = DateTime::from_timestamp(1_704_067_200, 0).unwrap()
                + TimeDelta::days(seed as i64 % 366);
            let (life, history) =
                Generator { start, full_size: false, ..Generator::new(processor) }.life(seed);
            let mut rng = fastrand::Rng::with_seed(seed);
            let Some(mut events) = hear(&life, history.events, &mut rng) else { continue };
            events.extend_from_within(..events.len() / 5);
            rng.shuffle(&mut events);
            let grants = grants(processor, &events);
            let miss = life
                .plans_by_day()
                .into_iter()
                .find(|(day, plan)| !is_right(*plan, &plans_on(*day, &grants)));
            wrong.extend(miss.map(|(day, plan)| {
                (
                    life.steps.len(),
                    format!("seed {seed}: {day} is to give {plan:?}\n  {life:?}\n  {grants:?}"),
                )
            }));
        }
        wrong.sort();
        misses.extend(
            wrong
                .iter()
                .take(3)
                .map(|(_, miss)| format!("{}, one of {}, {miss}", processor.name(), wrong.len())),
        );
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
}

#[test]
fn each_day_gives_what_was_paid_for_in_any_order_of_events() {
    check(|_, events, _| Some(events), |plan, given| given == plan.as_slice());
}

fn is_not_locked_out(plan: Option<&str>, given: &[&str]) -> bool {
    plan.is_none() || !given.is_empty()
}

/// Any may be lost but those that no later event makes up for.
#[test]
fn lost_events_lock_nobody_out() {
    let lose_some = |life: &Life, mut events: Vec<Event>, rng: &mut fastrand::Rng| {
        let mut steps = life.steps.iter().rev().filter(|(_, step)| !step.is_return());
        let (last, step) = *steps.next()?;
        let mut vital = vec![last];
        // Only the period before says how long a plan was paid for.
        vital.extend(
            steps.next().filter(|_| step == Step::Upgrade { pays: false }).map(|(day, _)| day),
        );
        let undoing =
            life.steps.iter().filter(|(_, step)| matches!(step, Step::Win { .. } | Step::PayLate));
        vital.extend(undoing.map(|(day, _)| day));
        let is_vital = |event: &Event| {
            let (day, name) = (event.at.date_naive(), event.r#type.to_lowercase());
            let is_signup =
                day == life.steps[0].0 && (name.contains("subscription") || name.contains("plan"));
            // At Square an invoice is failing until it, or its payment, says otherwise.
            vital.contains(&day) || is_signup || name == "payment.updated"
        };
        events.retain(|event| is_vital(event) || rng.u8(..10) > 2);
        Some(events)
    };
    check(lose_some, is_not_locked_out);
}

#[test]
fn an_endpoint_that_is_sent_no_payments_locks_nobody_out() {
    let only_these = |life: &Life, mut events: Vec<Event>, _: &mut fastrand::Rng| {
        let is_sent = |name: &str| {
            name.contains("fail") || name.contains("subscription") && !name.contains("_payment_")
        };
        // Only its sales tell of PayPal's renewals, and only its invoices of Square's failures.
        let is_needed = |event: &Event| {
            event.body.get("resource").is_some() || event.body.get("merchant_id").is_some()
        };
        events.retain(|event| is_sent(&event.r#type) || is_needed(event));
        life.steps.iter().all(|(_, step)| *step != Step::PayAfterEnd).then_some(events)
    };
    check(only_these, is_not_locked_out);
}
