//! What the announcer is to look at after some changes, and which event each is put down to.

use std::collections::{HashMap, HashSet};

use super::review::Review;
use crate::billing::{Claims, Kind, Leads, Notice, Touch};

/// In the order of the changes that caused them. A holder's cause is the last change of its evidence
/// that may be announced.
pub fn notices(source: &str, touches: &[&Touch], reviews: &[Review]) -> Vec<Notice> {
    let is_lines = |at: usize| touches[at].key.kind == Kind::lines();
    let weight = |at: &usize| (touches[*at].event.is_some(), !is_lines(*at), *at);
    let (mut causes, mut found) = (HashMap::<&str, usize>::new(), Vec::new());
    let mut newly_sold = HashSet::new();
    for (at, touch @ Touch { key, leads, claims, .. }) in touches.iter().copied().enumerate() {
        let Leads { holders, invoices, payments, sales, .. } = leads;
        for id in [holders, invoices, payments, sales].into_iter().flatten().chain([&key.id]) {
            let cause = causes.entry(id).or_insert(at);
            *cause = std::cmp::max_by_key(*cause, at, weight);
        }
        newly_sold
            .extend((touch.has_new_status && Kind::SALES.contains(&key.kind)).then_some(&key.id));
        found.extend(touch.became_paid.then_some((Some(at), "order", &key.id, true)));
        found.extend(claims.iter().map(|claim| (Some(at), claim.kind, &claim.id, false)));
    }
    for one in reviews {
        let cause = one
            .evidence
            .iter()
            .filter_map(|id| causes.get(id.as_str()).copied())
            .max_by_key(weight);
        let is_outdated = one.is_outdated();
        for row in one.before.iter().chain(&one.after) {
            if let Some(kind) = Claims::kind_for(&row.holder_kind).filter(|_| is_outdated) {
                let kind = if cause.is_some_and(is_lines) { "line_items" } else { kind };
                found.push((cause, kind, &one.id, false));
            } else if row.holder_kind == Kind::attempt() && (is_outdated || cause.is_some()) {
                // An order's user and its doubts are not in its rows.
                let is_news = one.evidence.iter().any(|id| newly_sold.contains(id));
                found.push((cause, "shop_order", &row.id, is_news));
            }
        }
    }
    let mut seen = HashSet::new();
    found.retain(|(cause, kind, id, _)| seen.insert((*cause, *kind, *id)));
    found.sort_by_key(|(cause, ..)| *cause);
    let notice = |(cause, kind, id, became_paid): (Option<usize>, _, &String, _)| Notice {
        source: source.into(),
        kind,
        id: id.clone(),
        became_paid,
        event: cause.and_then(|at| touches[at].event.clone()),
    };
    found.into_iter().map(notice).collect()
}
