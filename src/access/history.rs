//! Writing subscriptions' sightings, and the order of those that share a time.

use sqlx::types::Json;

use crate::billing::Sighting;
use crate::billing::history::{Moment, places};
use crate::db::rows::json_text;
use crate::db::{Answer, Merged, Result};

/// A sighting is written again by a rebuild, which may read its event better.
const SIGHT: &str = "sighted AS (
    INSERT INTO tallyhook.sightings AS s
    SELECT DISTINCT ON (id, at, event_row, source) * FROM json_to_recordset($1::json) AS new(id text, at timestamptz,
        event_row bigint, source text, account text, livemode boolean, terms jsonb, standing text, period_end timestamptz,
        is_first boolean, serial text, previous_terms jsonb, previous_standing text)
    WHERE event_row <> 0 OR NOT EXISTS (
        SELECT FROM tallyhook.sightings WHERE (subscription_id, at, source) = (new.id, new.at, new.source) OFFSET 0)
    ON CONFLICT (subscription_id, at, event_row, source) DO UPDATE SET account = excluded.account, terms = excluded.terms,
        standing = excluded.standing, period_end = excluded.period_end,
        previous_terms = excluded.previous_terms, previous_standing = excluded.previous_standing
    WHERE (s.terms, s.standing, s.account) IS DISTINCT FROM (excluded.terms, excluded.standing, excluded.account)
    RETURNING 1)";

const PLACE: &str = "placed AS (
    UPDATE tallyhook.sightings s SET place = new.place FROM jsonb_to_recordset($1) AS new(row tid, place integer)
    WHERE s.ctid = new.row)";

/// `put_in_order` must see the answer.
pub fn save(merged: &mut Merged, sightings: &[Sighting]) {
    if !sightings.is_empty() {
        let rows = json_text(&sightings);
        merged.with(SIGHT).bind(&rows);
        merged
            .select("(SELECT count(*) FROM sighted), tallyhook.ties_around($1::json) AS ties")
            .bind(rows);
    }
}

/// Returns the write that gives each tied sighting its place.
pub fn put_in_order(answer: &Answer) -> Result<Merged> {
    let histories: Option<Json<Vec<Vec<Moment>>>> = answer.get("ties")?;
    let histories = histories.into_iter().flat_map(|Json(histories)| histories);
    let mut merged = Merged::default();
    merged.with_rows(PLACE, &Vec::from_iter(histories.flat_map(places)));
    Ok(merged)
}
