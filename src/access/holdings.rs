//! Keeps `holdings` in step with the objects. `access/evidence.sql` reads and writes for it.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Deserialize;
use sqlx::query;
use sqlx::types::Json;
use tallyhook_core::access::{self, Evidence, Holding};

use crate::billing::{Claims, Kind, Leads, Notice, Touch};
use crate::db::rows::json_text;
use crate::db::{Merged, Pool, Result, Tx};

pub const GATHER: &str = "SELECT tallyhook.gather($1, $2, $3)";

const NOTE: &str = "noticed AS (
    INSERT INTO tallyhook.notices (silent, source, kind, id, became_paid, origin, event_id, occurred_at)
    SELECT origin IS NULL, source, kind, id, became_paid, coalesce(origin, 'fetched'), coalesce(event_id, ''),
        coalesce(occurred_at, now())
    FROM json_to_recordset($1::json)
        AS n(source text, kind text, id text, became_paid boolean, origin text, event_id text, occurred_at timestamptz)
    WHERE (SELECT announcing FROM tallyhook.stored_policy WHERE only_row))";

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Events,
    /// A holder keeps its rows until all of its evidence has been rebuilt.
    Rebuild,
}

#[derive(Deserialize)]
struct Gathered {
    ids: Vec<String>,
    stored: Vec<Holding>,
    evidence: Evidence,
}

/// The holders of one id, whose rows are not what they should be.
struct Outdated {
    id: String,
    before: Vec<Holding>,
    after: Vec<Holding>,
    /// The ids of the objects that decided it.
    evidence: Vec<String>,
}

/// Stores what these changes come to, and leaves notices for the announcer. It takes each source's
/// lock, so it must be its transaction's last step.
pub async fn refresh(tx: &mut Tx<'_>, touches: &[Touch], occasion: Occasion) -> Result<()> {
    for (source, touches) in by_source(touches) {
        store(tx, source, &touches, occasion).await?;
    }
    Ok(())
}

/// Lets the handlers that run next in this transaction see what its changes come to. Returns whether
/// that took drafts, which `drop_drafts` must then remove.
pub async fn draft(tx: &mut Tx<'_>, touches: &[Touch], merged: &mut Merged) -> Result<bool> {
    let mut has_drafts = false;
    for (source, touches) in by_source(touches) {
        let outdated = find_outdated(tx, source, &leads_of(&touches), false).await?;
        if !outdated.is_empty() {
            has_drafts = true;
            bind_rows(
                merged.select("tallyhook.draft_holdings($1, $2, $3::json)"),
                source,
                &outdated,
            );
        }
    }
    Ok(has_drafts)
}

pub async fn drop_drafts(tx: &mut Tx<'_>) -> Result<()> {
    tx.execute(query("SELECT tallyhook.drop_drafts()")).await.map(drop)
}

/// Brings news of a price to some more of the holders that watch it. Returns whether there were any.
pub async fn spread_prices(pool: &Pool) -> Result<bool> {
    let mut tx = pool.begin().await?;
    let stale: Option<String> =
        tx.value(query("SELECT min(source) FROM tallyhook.stale_prices")).await?;
    if let Some(source) = &stale {
        store(&mut tx, source, &[], Occasion::Rebuild).await?;
    }
    tx.commit().await.map(|()| stale.is_some())
}

/// In the order in which every transaction takes their locks.
fn by_source(touches: &[Touch]) -> BTreeMap<&str, Vec<&Touch>> {
    let mut sources = BTreeMap::<_, Vec<_>>::new();
    touches
        .iter()
        .for_each(|touch| sources.entry(touch.key.source.as_str()).or_default().push(touch));
    sources
}

fn leads_of(touches: &[&Touch]) -> Leads {
    let mut leads = Leads::default();
    touches.iter().for_each(|touch| leads.extend(&touch.leads));
    leads
}

async fn store(
    tx: &mut Tx<'_>,
    source: &str,
    touches: &[&Touch],
    occasion: Occasion,
) -> Result<()> {
    let (leads, mut merged) = (leads_of(touches), Merged::default());
    let mut outdated = match leads == Leads::default() && !touches.is_empty() {
        true => Vec::new(),
        false => find_outdated(tx, source, &leads, true).await?,
    };
    let is_provisional = |rows: &[Holding]| rows.iter().any(|row| row.is_provisional);
    if occasion == Occasion::Rebuild {
        let key = |row: &Holding| (row.account.clone(), row.livemode);
        outdated.retain(|one| {
            !is_provisional(&one.after) || one.before.iter().map(key).ne(one.after.iter().map(key))
        });
    }
    let settled = outdated.iter().filter(|one| {
        occasion == Occasion::Rebuild && is_provisional(&one.before) && !is_provisional(&one.after)
    });
    let settled = Vec::from_iter(settled.map(|one| one.id.as_str()));
    if !settled.is_empty() {
        bind_rows(
            merged.select("tallyhook.settle_holdings($1, $2, $3::json, $4)"),
            source,
            &outdated,
        )
        .bind(settled);
    } else if !outdated.is_empty() {
        bind_rows(merged.select("tallyhook.store_holdings($1, $2, $3::json)"), source, &outdated);
    }
    let notices = notices(source, touches, &outdated);
    if !notices.is_empty() {
        merged.with(NOTE).bind(json_text(&notices));
    }
    merged.run(tx).await.map(drop)
}

fn bind_rows<'m>(merged: &'m mut Merged, source: &str, outdated: &[Outdated]) -> &'m mut Merged {
    let ids = Vec::from_iter(outdated.iter().map(|one| one.id.as_str()));
    merged
        .bind(source)
        .bind(ids)
        .bind(json_text(&Vec::from_iter(outdated.iter().flat_map(|one| &one.after))))
}

async fn find_outdated(
    tx: &mut Tx<'_>,
    source: &str,
    leads: &Leads,
    is_final: bool,
) -> Result<Vec<Outdated>> {
    let Json(Gathered { ids, stored, mut evidence }) =
        tx.value(query(GATHER).bind(source).bind(Json(leads)).bind(is_final)).await?;
    let holders = loop {
        let (holders, wanted) = access::holders(source, &ids, &evidence);
        if wanted.is_empty() {
            break holders;
        }
        let select =
            query("SELECT tallyhook.more_evidence($1, $2)").bind(source).bind(Json(&wanted));
        let Json(found) = tx.value(select).await?;
        evidence.add(wanted, found);
    };
    let blank = |id: &String| Outdated {
        id: id.clone(),
        before: Vec::new(),
        after: Vec::new(),
        evidence: vec![id.clone()],
    };
    let mut all = BTreeMap::from_iter(ids.iter().map(|id| (id.clone(), blank(id))));
    for row in stored {
        all.get_mut(&row.holder_id).into_iter().for_each(|one| one.before.push(row.clone()));
    }
    for holder in holders {
        let one = all.get_mut(&holder.id).expect("it was asked for");
        one.after.extend(holder.holdings);
        one.evidence.extend(holder.evidence);
    }
    let place =
        |row: &Holding| (row.holder_kind.clone(), row.account.clone(), row.livemode, row.place);
    all.values_mut().for_each(|one| {
        [&mut one.before, &mut one.after].into_iter().for_each(|rows| rows.sort_by_key(place))
    });
    Ok(all.into_values().filter(|one| one.before != one.after).collect())
}

/// In the order of the changes that caused them. A holder's cause is the last change of its evidence
/// that may be announced.
fn notices(source: &str, touches: &[&Touch], outdated: &[Outdated]) -> Vec<Notice> {
    let is_lines = |at: usize| touches[at].key.kind == Kind::lines();
    let weight = |at: &usize| (touches[*at].event.is_some(), !is_lines(*at), *at);
    let (mut causes, mut found) = (HashMap::<&str, usize>::new(), Vec::new());
    for (at, Touch { key, leads, claims, became_paid, .. }) in touches.iter().copied().enumerate() {
        for id in
            leads.holders.iter().chain(&leads.invoices).chain(&leads.payments).chain([&key.id])
        {
            let cause = causes.entry(id).or_insert(at);
            *cause = std::cmp::max_by_key(*cause, at, weight);
        }
        found.extend(became_paid.then_some((Some(at), "order", &key.id, true)));
        found.extend(claims.iter().map(|claim| (Some(at), claim.kind, &claim.id, false)));
    }
    for one in outdated {
        let cause = one
            .evidence
            .iter()
            .filter_map(|id| causes.get(id.as_str()).copied())
            .max_by_key(weight);
        let kinds = one
            .before
            .iter()
            .chain(&one.after)
            .filter_map(|row| Claims::kind_for(&row.holder_kind));
        let kinds = kinds.map(|kind| if cause.is_some_and(is_lines) { "line_items" } else { kind });
        found.extend(kinds.map(|kind| (cause, kind, &one.id, false)));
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
