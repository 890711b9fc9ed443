//! Which of several snapshots that share one timestamp may be the last.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;

use super::snapshot::{Evidence, Snapshot};

/// Past this many events for one object at one time, the tie is not examined: it is ambiguous.
pub const TIE_CANDIDATES_MAX: usize = 32;
/// Up to this many, whole orders are tried as well. The work doubles with each one more.
const CHAIN_CANDIDATES_MAX: usize = 10;

/// A set of candidates, by index.
type Set = u64;

fn members(set: Set) -> impl Iterator<Item = usize> {
    (0..Set::BITS as usize).filter(move |index| set >> index & 1 == 1)
}

fn set_of(size: usize, belongs: impl Fn(usize) -> bool) -> Set {
    (0..size).filter(|&index| belongs(index)).fold(0, |set, index| set | 1 << index)
}

/// How much of the evidence to go by. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Trust {
    Certainties,
    /// Old values that match another snapshot, and figures that nearly always grow.
    Hints,
    /// Whole orders of the events. One missing link can make the wrong order the only one.
    Chains,
}

/// The indexes of the candidates that may be the last. Never empty, unless `candidates` is.
pub fn possibly_last(candidates: &[&Snapshot], trust: Trust) -> Vec<usize> {
    let size = candidates.len();
    let scales_hold = !candidates.iter().any(|candidate| candidate.evidence.reversal);
    let relation = |holds: &dyn Fn(&Snapshot, &Snapshot) -> bool| -> Vec<Set> {
        let successors = |a: usize| set_of(size, |b| a != b && holds(candidates[a], candidates[b]));
        (0..size).map(successors).collect()
    };
    let surely_after = relation(&|a, b| surely_before(&a.evidence, &b.evidence, scales_hold));
    let fits_after: Vec<Set> = (0..size).map(|a| fitting_after(a, candidates)).collect();
    let grew_after = relation(&|a, b| less(a.evidence.trend, b.evidence.trend));

    // A hint never outweighs a certainty.
    let mut after: Vec<Set> = (0..size)
        .map(|a| {
            let surely_earlier = set_of(size, |b| surely_after[b] >> a & 1 == 1);
            let hinted = if trust >= Trust::Hints { fits_after[a] | grew_after[a] } else { 0 };
            surely_after[a] | hinted & !surely_earlier
        })
        .collect();
    // If a is before b, and b is before c, then a is before c.
    for via in 0..size {
        for a in 0..size {
            if after[a] >> via & 1 == 1 {
                after[a] |= after[via];
            }
        }
    }
    // A candidate may be last if all that seem to follow it also seem to come before it.
    let mut last = set_of(size, |a| members(after[a]).all(|b| after[b] >> a & 1 == 1));

    if last.count_ones() > 1 && size <= CHAIN_CANDIDATES_MAX && trust == Trust::Chains {
        // An event that lists no old values can follow any other, and so can a second copy of the
        // same object.
        let may_follow = relation(&|a, b| b.evidence.previous.is_none() || a.data == b.data);
        let next: Vec<Set> = may_follow.iter().zip(&fits_after).map(|(a, b)| a | b).collect();
        let ends = chain_ends(&next, &surely_after) & last;
        if ends != 0 {
            last = ends;
        }
    }
    members(last).collect()
}

/// The other candidates whose old values are this one's values.
fn fitting_after(index: usize, candidates: &[&Snapshot]) -> Set {
    let fields: LazyCell<BTreeMap<String, &RawValue>, _> =
        LazyCell::new(|| serde_json::from_str(&candidates[index].data).unwrap_or_default());
    let has = |(key, old): (&String, &Value)| {
        let own = fields.get(key).and_then(|raw| serde_json::from_str(raw.get()).ok());
        contains(&own.unwrap_or_default(), old)
    };
    set_of(candidates.len(), |other| {
        let previous = candidates[other].evidence.previous.as_ref().and_then(Value::as_object);
        other != index
            && previous.is_some_and(|previous| !fields.is_empty() && previous.iter().all(has))
    })
}

fn less<T: Ord>(a: Option<T>, b: Option<T>) -> bool {
    a.zip(b).is_some_and(|(a, b)| a < b)
}

fn surely_before(a: &Evidence, b: &Evidence, scales_hold: bool) -> bool {
    let behind =
        |a: &Evidence, b: &Evidence| a.steps.iter().zip(&b.steps).any(|(a, b)| less(*a, *b));
    // A `created` event can hold an object that has already moved on. It is then not the first.
    let ahead = behind(b, a) || less(b.trend, a.trend);
    less(a.serial.as_ref(), b.serial.as_ref())
        || scales_hold && behind(a, b)
        || a.first && !b.first && !ahead
}

/// The candidates that can end an unbroken chain through all of them.
fn chain_ends(may_follow: &[Set], surely_after: &[Set]) -> Set {
    let size = may_follow.len();
    // For each set of candidates already placed, those that can be the latest of it.
    let mut ends: Vec<Set> = vec![0; 1 << size];
    for placed in 0..ends.len() {
        let open = match placed {
            0 => Set::MAX,
            _ => members(ends[placed]).fold(0, |open, end| open | may_follow[end]),
        };
        for next in (0..size).filter(|next| (open & !(placed as Set)) >> next & 1 == 1) {
            if surely_after[next] & placed as Set == 0 {
                ends[placed | 1 << next] |= 1 << next;
            }
        }
    }
    ends[ends.len() - 1]
}

/// Whether `whole` has every value of `part`. An absent key counts as null.
fn contains(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::Object(_), Value::Object(part)) => {
            part.iter().all(|(key, value)| contains(&whole[key], value))
        }
        (Value::Array(whole), Value::Array(part)) => {
            whole.len() == part.len() && whole.iter().zip(part).all(|(a, b)| contains(a, b))
        }
        _ => whole == part,
    }
}
