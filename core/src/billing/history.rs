//! The order of a subscription's sightings that share a time, by the rules that decide any tie.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::tie::{TIE_CANDIDATES_MAX, Trust, possibly_last};
use super::{Evidence, Snapshot, Standing, Timestamp};

/// The sightings of one time, in their stored order.
pub type Moment = Vec<Seen>;

/// A stored [`Sighting`](super::Sighting).
#[derive(Deserialize)]
pub struct Seen {
    #[serde(flatten)]
    at: Place,
    terms: Value,
    previous_terms: Option<Value>,
    standing: Option<Standing>,
    period_end: Option<Timestamp>,
    is_first: bool,
    serial: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Place {
    row: String,
    place: usize,
}

/// The places that change in some moments that follow each other. The first moment keeps its order,
/// and only says how the second began.
pub fn places(moments: Vec<Moment>) -> Vec<Place> {
    let (mut moments, mut moved) = (moments.into_iter(), Vec::new());
    let mut shown = moments.next().and_then(|mut first| first.pop()).map(|seen| seen.terms);
    for moment in moments {
        for (place, seen) in in_order(moment, shown.take()).into_iter().enumerate() {
            shown = Some(seen.terms);
            moved.extend((seen.at.place != place).then_some(Place { place, ..seen.at }));
        }
    }
    moved
}

/// `shown` are the terms before that time. Where the evidence leaves a choice, content makes it, so
/// the order of arrival does not matter.
fn in_order(moment: Moment, shown: Option<Value>) -> Moment {
    let mut left = Vec::from_iter(moment.into_iter().map(|seen| (snapshot(&seen), seen)));
    left.sort_by_cached_key(|(Snapshot { data, evidence, .. }, seen)| {
        (
            !seen.is_first,
            evidence.steps.clone(),
            seen.serial.clone(),
            seen.previous_terms.is_some(),
            data.clone(),
        )
    });
    let evidence = Evidence { first: true, ..Evidence::default() };
    let start =
        shown.map(|terms| Snapshot { data: terms.to_string(), evidence, ..Snapshot::default() });
    let mut last_first = Vec::new();
    while (2..TIE_CANDIDATES_MAX).contains(&left.len()) {
        let candidates = Vec::from_iter(left.iter().map(|(one, _)| one).chain(&start));
        let last =
            possibly_last(&candidates, Trust::Chains).into_iter().rfind(|at| *at < left.len());
        last_first.push(left.remove(last.unwrap_or(left.len() - 1)));
    }
    left.into_iter().chain(last_first.into_iter().rev()).map(|(_, seen)| seen).collect()
}

fn snapshot(seen: &Seen) -> Snapshot {
    let evidence = Evidence {
        first: seen.is_first,
        steps: vec![Some((seen.standing == Some(Standing::Ended)).into())],
        // An event that changed none of the terms follows one that has the same.
        previous: Some(seen.previous_terms.as_ref().unwrap_or(&seen.terms).clone()),
        serial: seen.serial.clone(),
        ..Evidence::default()
    };
    // A tie would take equal data for two copies of one change. The row comes last, so content sorts first.
    let mut data = seen.terms.clone();
    data["~"] = json!([seen.previous_terms, seen.period_end, seen.at.row]);
    Snapshot { data: data.to_string(), evidence, ..Snapshot::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_of_changes_in_one_second_is_put_in_order_from_any_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        // The second goes there and back, so only the terms before it tell which came first.
        for chain in ["abcd", "aba", "bab", "abcab", "cbaa"] {
            let terms = Vec::from_iter(chain.chars().map(|status| json!({"status": status})));
            let seen = |at: usize| {
                let previous =
                    at.checked_sub(1).map(|at| &terms[at]).filter(|one| **one != terms[at]);
                let row = json!({
                    "row": at.to_string(), "place": 99, "terms": terms[at], "previous_terms": previous, "is_first": false,
                });
                serde_json::from_value::<Seen>(row).unwrap()
            };
            for _ in 0..50 {
                let mut tied = Vec::from_iter((1..terms.len()).map(seen));
                rng.shuffle(&mut tied);
                let rows = places(vec![vec![seen(0)], tied]).into_iter().map(|one| one.row);
                let statuses =
                    rows.map(|row| chain.as_bytes()[row.parse::<usize>().unwrap()] as char);
                assert_eq!(String::from_iter(statuses), chain[1..]);
            }
        }
    }
}
