//! The one way in: new rows in `events`.

use std::collections::HashSet;
use std::time::Duration;

use sha2::{Digest, Sha256};
use sqlx::query;

use crate::billing::{NewEvent, Origin};
use crate::db::Query;
use crate::db::rows::column;
use crate::db::{Pool, Result, Tx};

/// What one verified request, or one read of the API, brought.
pub struct Arrival {
    pub source: String,
    pub origin: Origin,
    /// The connected account that was being read, for events that do not name it.
    pub account: Option<String>,
    /// The mode that the request told outside its body.
    pub livemode: Option<bool>,
    pub events: Vec<NewEvent>,
    /// The hash and bytes of the body, unless the one event's payload is just that.
    pub body: Option<(Vec<u8>, Vec<u8>)>,
}

impl Arrival {
    pub fn new(source: &str, origin: Origin, events: Vec<NewEvent>, body: Vec<u8>) -> Self {
        let is_payload =
            |event: &NewEvent| event.payload.as_ref().is_some_and(|text| text.as_bytes() == body);
        let body = (!events.iter().all(is_payload)).then(|| (Sha256::digest(&body).to_vec(), body));
        Self { source: source.into(), origin, account: None, livemode: None, events, body }
    }

    pub fn bytes(&self) -> usize {
        self.events.iter().flat_map(|event| &event.payload).map(String::len).sum::<usize>()
            + self.body.as_ref().map_or(0, |(_, bytes)| bytes.len())
    }
}

pub const STORE: &str = "SELECT * FROM tallyhook.store_events($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15)";

/// Without a payload to look in, the time tells two events of one former id apart.
const FORMERLY_STORED: &str = "SELECT ARRAY(SELECT new.place
    FROM unnest($1::bigint[], $2::text[], $3::text[], $4::text[], $5::timestamptz[])
        AS new(place, source, event_id, mark, occurred_at)
    WHERE EXISTS (
        SELECT FROM tallyhook.events e WHERE e.event_id = new.event_id AND e.source = new.source
            AND coalesce(strpos(e.payload::text, new.mark) > 0, e.occurred_at = new.occurred_at) OFFSET 0))";

type Row<'a> = (&'a Arrival, &'a NewEvent);

async fn drop_formerly_stored(tx: &mut Tx<'_>, rows: &mut Vec<Row<'_>>) -> Result<()> {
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
    let mut rows = rows_of(arrivals);
    drop_formerly_stored(tx, &mut rows).await?;
    // The transaction's own timeout bounds any wait.
    Ok(count_new(arrivals, &tx.rows(store(arrivals, &rows, Duration::ZERO)).await?))
}

/// The same in a transaction of its own, and nearly always in one round trip.
pub async fn commit(pool: &Pool, arrivals: &[&Arrival]) -> Result<Vec<usize>> {
    let rows = rows_of(arrivals);
    if rows.iter().all(|(_, event)| event.former_id.is_none()) {
        return Ok(count_new(arrivals, &pool.call(store(arrivals, &rows, pool.timeout)).await?));
    }
    let mut tx = pool.begin().await?;
    let counts = insert(&mut tx, arrivals).await?;
    tx.commit().await.map(|()| counts)
}

fn rows_of<'a>(arrivals: &[&'a Arrival]) -> Vec<Row<'a>> {
    arrivals
        .iter()
        .flat_map(|arrival| arrival.events.iter().map(move |event| (*arrival, event)))
        .collect()
}

fn store(arrivals: &[&Arrival], rows: &[Row], lock_timeout: Duration) -> Query<'static> {
    let bodies = Vec::from_iter(arrivals.iter().filter_map(|arrival| arrival.body.as_ref()));
    query(STORE)
        .bind(column(rows, |(arrival, _)| arrival.source.as_str()))
        .bind(column(rows, |(arrival, _)| arrival.origin.as_str()))
        .bind(column(rows, |(arrival, _)| arrival.account.as_deref()))
        .bind(column(rows, |(arrival, _)| arrival.body.as_ref().map(|(hash, _)| hash.as_slice())))
        .bind(column(rows, |(_, event)| event.event_id.as_str()))
        .bind(column(rows, |(_, event)| event.event_type.as_str()))
        .bind(column(rows, |(_, event)| event.object_id.as_deref()))
        .bind(column(rows, |(_, event)| event.occurred_at))
        .bind(column(rows, |(_, event)| event.fingerprint.as_deref()))
        .bind(column(rows, |(_, event)| event.payload.as_deref()))
        .bind(column(rows, |(_, event)| event.unreadable.as_deref()))
        .bind(column(&bodies, |(hash, _)| hash.as_slice()))
        .bind(column(&bodies, |(_, bytes)| bytes.as_slice()))
        .bind(lock_timeout.as_millis() as i64)
        .bind(column(rows, |(arrival, _)| arrival.livemode))
}

/// An event that came twice counts for the first arrival that has it.
fn count_new(arrivals: &[&Arrival], stored: &[(String, String)]) -> Vec<usize> {
    let mut uncounted: HashSet<(&str, &str)> =
        stored.iter().map(|(source, id)| (source.as_str(), id.as_str())).collect();
    let mut counts = Vec::new();
    for Arrival { source, events, .. } in arrivals {
        counts.push(
            events.iter().filter(|event| uncounted.remove(&(source, &event.event_id))).count(),
        );
    }
    counts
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
