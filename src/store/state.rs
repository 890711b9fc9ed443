//! Reading and writing billing state, under the locks of `queue::lock_objects`.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::query;
use sqlx::types::Json;

use super::{Result, Tx, column};
use crate::billing::{EntryKind, Key, Object, Timestamp};

/// What to look up for a set of events. Ids match in any source; the caller tells them apart.
#[derive(Default)]
pub struct Wanted<'a> {
    pub objects: Vec<&'a str>,
    /// Payments, whose refunds, disputes and ledger entries are wanted too.
    pub payments: Vec<&'a str>,
    pub maybe_erased: Vec<&'a str>,
    /// Ids of events that may have been processed as a twin, and of those that twins may name.
    pub twins: Vec<&'a str>,
    pub named_by_twins: Vec<&'a str>,
}

#[derive(Deserialize)]
pub struct Known {
    pub objects: Vec<Object>,
    pub posted: Vec<Posted>,
    /// Source and id.
    pub erased: Vec<(String, String)>,
    /// Source, and the id that a processed pair of twins shares.
    pub twins: Vec<(String, String)>,
    /// Source, object id and time of events that are dead or resolved.
    pub unapplied: Vec<(String, String, Timestamp)>,
    /// Source and id of objects with an event waiting its turn to run alone.
    pub in_line: Vec<(String, String)>,
    pub handlers: Vec<SqlHandler>,
    pub since: HashMap<String, Timestamp>,
    pub backend: Backend,
}

#[derive(Deserialize)]
pub struct Posted {
    pub payment: Key,
    pub kind: EntryKind,
    pub currency: String,
    pub amount: i64,
}

#[derive(Clone, Deserialize)]
pub struct SqlHandler {
    pub name: String,
    pub pattern: String,
    pub function: String,
    pub paused: bool,
}

/// Who is running a transaction.
#[derive(Clone, Deserialize, sqlx::FromRow)]
pub struct Backend {
    pub pid: i32,
    pub transaction: String,
}

pub async fn load(tx: &mut Tx<'_>, wanted: &Wanted<'_>) -> Result<Known> {
    let select = query(
        "SELECT json_build_object(
             'objects', ARRAY(
                 SELECT to_json(o) FROM (
                     SELECT source, account, livemode, kind, id, as_of, version, undecided, settled, state, memory
                     FROM tallyhook.stored_objects WHERE id = ANY ($1)
                     UNION ALL
                     SELECT source, account, livemode, kind, id, as_of, version, undecided, settled, state, memory
                     FROM tallyhook.stored_objects WHERE payment_id = ANY ($2)
                 ) o),
             'posted', ARRAY(
                 SELECT json_build_object('kind', kind, 'currency', currency, 'amount', amount,
                     'payment', json_build_object('source', source, 'account', coalesce(account, ''),
                         'livemode', livemode, 'kind', 'payment', 'id', payment_id))
                 FROM tallyhook.ledger WHERE payment_id = ANY ($2)),
             'erased', ARRAY(SELECT json_build_array(source, id) FROM tallyhook.erasures WHERE id = ANY ($3)),
             'twins', ARRAY(
                 SELECT json_build_array(source, event_id) FROM tallyhook.processed_events WHERE event_id = ANY ($4)
                 UNION ALL
                 SELECT json_build_array(source, twin_event_id) FROM tallyhook.processed_events WHERE twin_event_id = ANY ($5)),
             'unapplied', ARRAY(
                 SELECT json_build_array(source, object_id, occurred_at) FROM tallyhook.events
                 WHERE status IN ('dead', 'resolved') AND object_id = ANY ($1)),
             'in_line', ARRAY(
                 SELECT json_build_array(s.source, o.id) FROM unnest($1) o(id), LATERAL (
                     SELECT source FROM tallyhook.events
                     WHERE status = 'pending' AND alone AND last_error IS NULL AND object_id BETWEEN o.id AND o.id
                     ORDER BY object_id, id LIMIT 1
                 ) s),
             'handlers', ARRAY(SELECT to_json(h) FROM tallyhook.handlers h ORDER BY name),
             'since', (SELECT coalesce(json_object_agg(source, since), '{}') FROM tallyhook.sources),
             'backend', json_build_object('pid', pg_backend_pid(), 'transaction', pg_current_xact_id()::text))",
    )
    .bind(&wanted.objects)
    .bind(&wanted.payments)
    .bind(&wanted.maybe_erased)
    .bind(&wanted.twins)
    .bind(&wanted.named_by_twins);
    Ok(tx.value::<Json<Known>>(select).await?.0)
}

/// Writes rows. One that comes without `data` keeps what it has.
pub async fn save(tx: &mut Tx<'_>, rows: &[(&Object, Option<&str>)]) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let upsert = query(
        "INSERT INTO tallyhook.stored_objects AS o
             (id, source, kind, account, livemode, as_of, version, undecided, settled, state, memory, data)
         SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::boolean[], $6::timestamptz[],
             $7::bigint[], $8::boolean[], $9::boolean[], $10::jsonb[], $11::jsonb[], $12::text[])
         ON CONFLICT (id, source, kind, account, livemode) DO UPDATE SET as_of = excluded.as_of,
             version = excluded.version, undecided = excluded.undecided, settled = excluded.settled,
             state = excluded.state, memory = excluded.memory, data = coalesce(excluded.data, o.data)",
    )
    .bind(column(rows, |(object, _)| object.key.id.as_str()))
    .bind(column(rows, |(object, _)| object.key.source.as_str()))
    .bind(column(rows, |(object, _)| object.key.kind.as_str()))
    .bind(column(rows, |(object, _)| object.key.account.as_str()))
    .bind(column(rows, |(object, _)| object.key.livemode))
    .bind(column(rows, |(object, _)| object.as_of))
    .bind(column(rows, |(object, _)| object.version))
    .bind(column(rows, |(object, _)| object.undecided))
    .bind(column(rows, |(object, _)| object.settled))
    .bind(column(rows, |(object, _)| Json(&object.state)))
    .bind(column(rows, |(object, _)| Json(&object.memory)))
    .bind(column(rows, |(_, data)| *data));
    tx.execute(upsert).await.map(drop)
}

#[derive(Serialize)]
pub struct Entry {
    #[serde(flatten)]
    pub payment: Key,
    pub entry_kind: EntryKind,
    pub amount: i64,
    pub currency: String,
    pub event_id: String,
    pub effective_at: Option<Timestamp>,
}

pub async fn post(tx: &mut Tx<'_>, entries: &[Entry]) -> Result<()> {
    let insert = "INSERT INTO tallyhook.ledger (source, account, livemode, payment_id, kind, amount, currency, event_id, effective_at)
         SELECT source, nullif(account, ''), livemode, id, entry_kind, amount, currency, event_id, effective_at
         FROM jsonb_to_recordset($1) AS e(source text, account text, livemode boolean, id text, entry_kind text,
             amount bigint, currency text, event_id text, effective_at timestamptz)";
    tx.execute_for(insert, entries).await
}

#[derive(Serialize)]
pub struct Drift {
    #[serde(flatten)]
    pub key: Key,
    pub before: Option<Value>,
    pub after: Value,
}

pub async fn record_drift(tx: &mut Tx<'_>, drift: &[Drift]) -> Result<()> {
    let insert = "INSERT INTO tallyhook.drift (source, account, livemode, kind, object_id, before, after)
         SELECT source, nullif(account, ''), livemode, kind, id, before, after
         FROM jsonb_to_recordset($1) AS d(source text, account text, livemode boolean, kind text, id text, before jsonb, after jsonb)";
    tx.execute_for(insert, drift).await
}

/// Repeats an erasure, after one more event about the erased.
pub async fn scrub(tx: &mut Tx<'_>, source: &str, id: &str) -> Result<()> {
    tx.execute(query("SELECT tallyhook.scrub($1, $2)").bind(source).bind(id)).await.map(drop)
}

/// Every object with one of these ids, and whether it is uncertain.
pub async fn find(tx: &mut Tx<'_>, ids: &[String]) -> Result<Vec<(Object, bool)>> {
    let select = query(
        "SELECT to_json(o), undecided OR EXISTS (
             SELECT FROM tallyhook.events e WHERE e.object_id = o.id AND e.source = o.source
                 AND e.status IN ('dead', 'resolved') AND e.occurred_at >= o.as_of OFFSET 0)
         FROM (
             SELECT source, account, livemode, kind, id, as_of, version, undecided, settled, state, memory
             FROM tallyhook.stored_objects WHERE id = ANY ($1)
         ) o",
    );
    let rows: Vec<(Json<Object>, bool)> = tx.rows(select.bind(ids)).await?;
    Ok(rows.into_iter().map(|(object, uncertain)| (object.0, uncertain)).collect())
}
