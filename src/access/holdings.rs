//! Keeps `holdings` in step with the objects. `access/evidence.sql` reads and writes for it.

use std::collections::BTreeMap;

use serde_json::json;
use sqlx::query;
use tallyhook_core::access::Inference;

use super::notices::notices;
use super::review::{Review, is_provisional, review};
use crate::billing::{FetchReason, Key, Leads, Origin, Touch};
use crate::db::rows::json_text;
use crate::db::{Merged, Pool, Result, Tx};
use crate::ingest::inbox::{self, Arrival};
use crate::providers::Fetched;

const NOTE: &str = "noticed AS (
    INSERT INTO tallyhook.notices (silent, source, kind, id, became_paid, origin, event_id, occurred_at)
    SELECT origin IS NULL, source, kind, id, became_paid, coalesce(origin, 'fetched'), coalesce(event_id, ''),
        coalesce(occurred_at, now())
    FROM json_to_recordset($1::json)
        AS n(source text, kind text, id text, became_paid boolean, origin text, event_id text, occurred_at timestamptz)
    WHERE kind = 'shop_order' OR (SELECT announcing FROM tallyhook.stored_policy WHERE only_row))";

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Events,
    /// A holder keeps its rows until all of its evidence has been rebuilt.
    Rebuild,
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
        let reviews = review(tx, source, &leads_of(&touches), false).await?;
        if reviews.iter().any(Review::is_outdated) {
            has_drafts = true;
            bind_rows(
                merged.select("tallyhook.draft_holdings($1, $2, $3::json)"),
                source,
                &reviews,
            );
        }
    }
    Ok(has_drafts)
}

pub async fn drop_drafts(tx: &mut Tx<'_>) -> Result<()> {
    tx.execute(query("SELECT tallyhook.drop_drafts()")).await.map(drop)
}

/// Brings news of a price, or of new `order_keys`, to some more holders. Returns whether there were any.
pub async fn refresh_stale(pool: &Pool) -> Result<bool> {
    let mut tx = pool.begin().await?;
    let select = query(
        "SELECT coalesce((SELECT min(source) FROM tallyhook.stale_prices),
             (SELECT source FROM tallyhook.stale_sales LIMIT 1 FOR UPDATE SKIP LOCKED))",
    );
    let stale: Option<String> = tx.value(select).await?;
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
    let mut reviews = match leads == Leads::default() && !touches.is_empty() {
        true => Vec::new(),
        false => review(tx, source, &leads, true).await?,
    };
    reviews.retain(|one| occasion != Occasion::Rebuild || !one.must_wait());
    store_inferences(tx, touches, &reviews).await?;
    let settled = reviews.iter().filter(|one| {
        occasion == Occasion::Rebuild && is_provisional(&one.before) && !is_provisional(&one.after)
    });
    let settled = Vec::from_iter(settled.map(|one| one.id.as_str()));
    if !settled.is_empty() {
        bind_rows(
            merged.select("tallyhook.settle_holdings($1, $2, $3::json, $4)"),
            source,
            &reviews,
        )
        .bind(settled);
    } else if reviews.iter().any(Review::is_outdated) {
        bind_rows(merged.select("tallyhook.store_holdings($1, $2, $3::json)"), source, &reviews);
    }
    let notices = notices(source, touches, &reviews);
    if !notices.is_empty() {
        merged.with(NOTE).bind(json_text(&notices));
    }
    merged.run(tx).await.map(drop)
}

fn bind_rows<'m>(merged: &'m mut Merged, source: &str, reviews: &[Review]) -> &'m mut Merged {
    let outdated = Vec::from_iter(reviews.iter().filter(|one| one.is_outdated()));
    let ids = Vec::from_iter(outdated.iter().map(|one| one.id.as_str()));
    merged
        .bind(source)
        .bind(ids)
        .bind(json_text(&Vec::from_iter(outdated.iter().flat_map(|one| &one.after))))
}

/// Each becomes an event, and so changes its object and sends its messages as any other would.
async fn store_inferences(tx: &mut Tx<'_>, touches: &[&Touch], reviews: &[Review]) -> Result<()> {
    let all = reviews
        .iter()
        .flat_map(|one| one.inferences.iter().map(|inference| (&one.evidence, inference)));
    for (evidence, Inference { key, status, at }) in Vec::from_iter(all) {
        let Key { source, account, livemode, kind, id } = key.clone();
        let (account, object) = (
            Some(account).filter(|id| !id.is_empty()),
            json!({"kind": kind, "id": id, "status": status}),
        );
        let is_news =
            touches.iter().any(|touch| touch.event.is_some() && evidence.contains(&touch.key.id));
        let reason = if is_news { FetchReason::Inferred } else { FetchReason::InferredOfPast };
        let inferred = Fetched {
            reason,
            account: account.clone(),
            livemode,
            as_of: *at,
            read_by: *at,
            object,
        };
        let events = vec![inferred.into_event(format!("inferred.{kind}"), Some(id))];
        let arrival = Arrival {
            source,
            origin: Origin::Fetched,
            account,
            livemode: None,
            events,
            body: None,
        };
        inbox::insert(tx, &[&arrival]).await?;
    }
    Ok(())
}
