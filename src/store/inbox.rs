//! The one way in: new rows in `events`.

use std::collections::HashSet;

use sha2::{Digest, Sha256};
use sqlx::query;

use super::rows::column;
use super::{Pool, Result, Tx};
use crate::billing::NewEvent;
use crate::billing::Origin;

/// What one verified request, or one read of the API, brought.
pub struct Arrival {
    pub source: String,
    pub origin: Origin,
    /// The connected account that was being read, for events that do not name it.
    pub account: Option<String>,
    pub events: Vec<NewEvent>,
    /// The hash and bytes of the body, unless the one event's payload is just that.
    pub body: Option<(Vec<u8>, Vec<u8>)>,
}

impl Arrival {
    pub fn new(source: &str, origin: Origin, events: Vec<NewEvent>, body: Vec<u8>) -> Self {
        let is_payload =
            |event: &NewEvent| event.payload.as_ref().is_some_and(|text| text.as_bytes() == body);
        let body = (!events.iter().all(is_payload)).then(|| (Sha256::digest(&body).to_vec(), body));
        Self { source: source.into(), origin, account: None, events, body }
    }

    pub fn bytes(&self) -> usize {
        self.events.iter().flat_map(|event| &event.payload).map(String::len).sum::<usize>()
            + self.body.as_ref().map_or(0, |(_, bytes)| bytes.len())
    }
}

/// `ON CONFLICT` alone would wait for a worker that is updating the duplicate, so known events are
/// left out first. Ids follow the order of arrival. Rows go in by key, so that two replicas with
/// the same events cannot deadlock.
pub(super) const INSERT: &str = "INSERT INTO tallyhook.events (id, source, origin, account, body_hash, event_id, type, object_id,
        occurred_at, fingerprint, payload, last_error, alone)
    SELECT id, source, origin, account, body_hash, event_id, type, object_id,
        coalesce(occurred_at, now()), fingerprint, payload::json, unreadable,
        tallyhook.must_isolate(payload)
    FROM (
        SELECT nextval('tallyhook.events_id_seq') AS id, new.*
        FROM unnest($1::text[], $2::text[], $3::text[], $4::bytea[], $5::text[], $6::text[], $7::text[],
            $8::timestamptz[], $9::text[], $10::text[], $11::text[])
            AS new(source, origin, account, body_hash, event_id, type, object_id, occurred_at,
                fingerprint, payload, unreadable)
        WHERE NOT EXISTS (
                SELECT FROM tallyhook.events e WHERE e.event_id = new.event_id AND e.source = new.source OFFSET 0)
            AND (new.fingerprint IS NULL OR NOT EXISTS (
                SELECT FROM tallyhook.events e WHERE e.fingerprint = new.fingerprint AND e.source = new.source OFFSET 0))
    ) numbered
    ORDER BY coalesce(fingerprint, event_id) COLLATE \"C\", source COLLATE \"C\", id
    ON CONFLICT DO NOTHING
    RETURNING source, event_id";

/// Without a payload to look in, the time tells two events of one former id apart.
const FORMERLY_STORED: &str = "SELECT ARRAY(SELECT new.place
    FROM unnest($1::bigint[], $2::text[], $3::text[], $4::text[], $5::timestamptz[])
        AS new(place, source, event_id, mark, occurred_at)
    WHERE EXISTS (
        SELECT FROM tallyhook.events e WHERE e.event_id = new.event_id AND e.source = new.source
            AND coalesce(strpos(e.payload::text, new.mark) > 0, e.occurred_at = new.occurred_at) OFFSET 0))";

async fn drop_formerly_stored(
    tx: &mut Tx<'_>,
    rows: &mut Vec<(&Arrival, &NewEvent)>,
) -> Result<()> {
    let renamed =
        Vec::from_iter(rows.iter().zip(0_i64..).filter_map(|((arrival, event), place)| {
            Some((place, arrival.source.as_str(), event.former_id.as_ref()?, event.occurred_at))
        }));
    if renamed.is_empty() {
        return Ok(());
    }
    let select = query(FORMERLY_STORED)
        .bind(column(&renamed, |(place, ..)| *place))
        .bind(column(&renamed, |(_, source, ..)| *source))
        .bind(column(&renamed, |(.., former, _)| former.event_id.as_str()))
        .bind(column(&renamed, |(.., former, _)| former.mark.as_str()))
        .bind(column(&renamed, |(.., occurred_at)| *occurred_at));
    let stored: HashSet<i64> = tx.value::<Vec<i64>>(select).await?.into_iter().collect();
    let mut places = 0..;
    rows.retain(|_| places.next().is_some_and(|place| !stored.contains(&place)));
    Ok(())
}

/// Stores the events that are new, and returns how many of each arrival were.
pub async fn insert(tx: &mut Tx<'_>, arrivals: &[&Arrival]) -> Result<Vec<usize>> {
    let mut rows: Vec<(&Arrival, &NewEvent)> = arrivals
        .iter()
        .flat_map(|arrival| arrival.events.iter().map(move |event| (*arrival, event)))
        .collect();
    drop_formerly_stored(tx, &mut rows).await?;
    let insert = query(INSERT)
        .bind(column(&rows, |(arrival, _)| arrival.source.as_str()))
        .bind(column(&rows, |(arrival, _)| arrival.origin.as_str()))
        .bind(column(&rows, |(arrival, _)| arrival.account.as_deref()))
        .bind(column(&rows, |(arrival, _)| arrival.body.as_ref().map(|(hash, _)| hash.as_slice())))
        .bind(column(&rows, |(_, event)| event.event_id.as_str()))
        .bind(column(&rows, |(_, event)| event.event_type.as_str()))
        .bind(column(&rows, |(_, event)| event.object_id.as_deref()))
        .bind(column(&rows, |(_, event)| event.occurred_at))
        .bind(column(&rows, |(_, event)| event.fingerprint.as_deref()))
        .bind(column(&rows, |(_, event)| event.payload.as_deref()))
        .bind(column(&rows, |(_, event)| event.unreadable.as_deref()));
    let inserted: Vec<(String, String)> = tx.rows(insert).await?;

    let mut unclaimed: HashSet<(&str, &str)> =
        inserted.iter().map(|(source, id)| (source.as_str(), id.as_str())).collect();
    let mut counts = Vec::new();
    for arrival in arrivals {
        counts.push(
            arrival
                .events
                .iter()
                .filter(|event| unclaimed.remove(&(&arrival.source, &event.event_id)))
                .count(),
        );
    }
    let stored = arrivals.iter().zip(&counts).filter(|(_, count)| **count > 0);
    let bodies: Vec<_> = stored.filter_map(|(arrival, _)| arrival.body.as_ref()).collect();
    if !bodies.is_empty() {
        let insert = query(
            "INSERT INTO tallyhook.bodies SELECT * FROM unnest($1::bytea[], $2::bytea[]) ORDER BY 1 ON CONFLICT DO NOTHING",
        );
        tx.execute(
            insert
                .bind(column(&bodies, |body| &body.0[..]))
                .bind(column(&bodies, |body| &body.1[..])),
        )
        .await?;
    }
    Ok(counts)
}

/// Which of these event ids a source already has.
pub async fn known(tx: &mut Tx<'_>, source: &str, event_ids: &[&str]) -> Result<Vec<String>> {
    let select = query(
        "SELECT ARRAY(SELECT event_id FROM tallyhook.events WHERE event_id = ANY ($2) AND source = $1)",
    );
    tx.value(select.bind(source).bind(event_ids)).await
}

/// Ties a transmission id to the first body that it comes with. Returns whether that is this one.
pub async fn bind_transmission(pool: &Pool, source: &str, id: &str, body: &[u8]) -> Result<bool> {
    let upsert = query(
        "INSERT INTO tallyhook.transmissions AS t VALUES ($1, $2, $3)
         ON CONFLICT (id, source) DO UPDATE SET body_hash = t.body_hash RETURNING body_hash = $3",
    );
    let upsert = upsert.bind(id).bind(source).bind(Sha256::digest(body).to_vec());
    Ok(pool.value(upsert).await?.unwrap_or(false))
}
