//! Writing billing state, under the locks of `locks::lock_objects`.

pub mod events;
pub mod fetches;
pub mod joined;
pub mod links;
pub mod load;
pub mod record;

use std::collections::HashSet;

use serde::Serialize;
use serde_json::Value;
use sqlx::query;
use sqlx::types::Json;

use crate::billing::{Entry, FORMAT, Key, LedgerGroup, Object, Standing, Writes};
use crate::books::balance;
use crate::db::rows::{column, json_text};
use crate::db::{Merged, Result, Tx};

/// A smaller ledger group is worked out from its members each time.
const UNSUMMARISED_MEMBERS_MAX: usize = 100;

/// A row that comes without `data` keeps what it has.
pub const SAVE: &str = "saved AS (
    INSERT INTO tallyhook.stored_objects AS o
        (id, source, kind, account, livemode, as_of, version, undecided, settled, state, memory, data, format,
            invoice_id, standing)
    SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::boolean[], $6::timestamptz[],
        $7::bigint[], $8::boolean[], $9::boolean[], $10::jsonb[], $11::jsonb[], $12::text[], $13::smallint[],
        $14::text[], $15::text[])
    ON CONFLICT (id, source, kind, account, livemode) DO UPDATE SET as_of = excluded.as_of,
        version = excluded.version, undecided = excluded.undecided, settled = excluded.settled,
        state = excluded.state, memory = excluded.memory, data = coalesce(excluded.data, o.data),
        invoice_id = excluded.invoice_id, standing = excluded.standing
    RETURNING 1)";

const SUMMARISE: &str = "summarised AS (
    INSERT INTO tallyhook.ledger_groups
    SELECT id, source, account, livemode, $5, summary::json
    FROM unnest($1::text[], $2::text[], $3::text[], $4::boolean[], $6::text[]) g(id, source, account, livemode, summary)
    ON CONFLICT (payment_id, source, account, livemode) DO UPDATE SET format = excluded.format, summary = excluded.summary)";

/// `summarised` are the ledger groups that already have a summary, which must not go stale.
/// An outdated row stays due for a rebuild, since one more event does not
/// undo what an earlier release misread.
pub fn save(merged: &mut Merged, writes: &Writes, summarised: &HashSet<Key>) {
    let rows: Vec<&Object> = writes.objects.values().collect();
    if !rows.is_empty() {
        merged
            .with(SAVE)
            .bind(column(&rows, |row| row.key.id.as_str()))
            .bind(column(&rows, |row| row.key.source.as_str()))
            .bind(column(&rows, |row| row.key.kind.as_str()))
            .bind(column(&rows, |row| row.key.account.as_str()))
            .bind(column(&rows, |row| row.key.livemode))
            .bind(column(&rows, |row| row.as_of))
            .bind(column(&rows, |row| row.version))
            .bind(column(&rows, |row| row.ambiguous))
            .bind(column(&rows, |row| row.terminal))
            .bind(column(&rows, |row| Json(&row.state)))
            .bind(column(&rows, |row| Json(&row.guard_state)))
            .bind(column(&rows, |row| writes.data.get(&row.key).map(String::as_str)))
            .bind(column(&rows, |row| row.guard_state.format))
            .bind(column(&rows, |row| row.state.invoice_id.as_deref()))
            .bind(column(&rows, |row| row.guard_state.standing.map(Standing::as_str)));
        merged.select("(SELECT count(*) FROM saved)");
    }
    let is_large = |(key, group): &(&Key, &LedgerGroup)| {
        group.members > UNSUMMARISED_MEMBERS_MAX || summarised.contains(key)
    };
    let large = Vec::from_iter(writes.groups.iter().filter(is_large));
    if !large.is_empty() {
        merged
            .with(SUMMARISE)
            .bind(column(&large, |(key, _)| key.id.as_str()))
            .bind(column(&large, |(key, _)| key.source.as_str()))
            .bind(column(&large, |(key, _)| key.account.as_str()))
            .bind(column(&large, |(key, _)| key.livemode))
            .bind(FORMAT)
            .bind(column(&large, |(_, group)| json_text(group)));
    }
    balance::save(merged, &writes.balance);
}

/// Each entry comes with the id of the event that led to it.
pub fn post(merged: &mut Merged, entries: &[(Entry, impl AsRef<str>)]) {
    if entries.is_empty() {
        return;
    }
    merged.with(
        "posted AS (
             INSERT INTO tallyhook.ledger (source, account, livemode, payment_id, kind, amount, currency, effective_at, event_id)
             SELECT * FROM unnest($1::text[], $2::text[], $3::boolean[], $4::text[], $5::text[], $6::bigint[],
                 $7::text[], $8::timestamptz[], $9::text[])
             RETURNING 1)",
    )
    .bind(column(entries, |(entry, _)| entry.payment.source.as_str()))
    .bind(column(entries, |(entry, _)| Some(entry.payment.account.as_str()).filter(|id| !id.is_empty())))
    .bind(column(entries, |(entry, _)| entry.payment.livemode))
    .bind(column(entries, |(entry, _)| entry.payment.id.as_str()))
    .bind(column(entries, |(entry, _)| entry.kind.as_str()))
    .bind(column(entries, |(entry, _)| entry.amount))
    .bind(column(entries, |(entry, _)| entry.currency.as_str()))
    .bind(column(entries, |(entry, _)| entry.effective_at))
    .bind(column(entries, |(_, event_id)| event_id.as_ref()));
    merged.select("(SELECT count(*) FROM posted)");
}

#[derive(Serialize)]
pub struct Drift {
    #[serde(flatten)]
    pub key: Key,
    pub before: Option<Value>,
    pub after: Value,
}

pub fn record_drift(merged: &mut Merged, drift: &[Drift]) {
    let insert = "drifted AS (
         INSERT INTO tallyhook.drift (source, account, livemode, kind, object_id, before, after)
         SELECT source, nullif(account, ''), livemode, kind, id, before, after
         FROM jsonb_to_recordset($1) AS d(source text, account text, livemode boolean, kind text, id text, before jsonb, after jsonb))";
    merged.with_rows(insert, drift);
}

/// Every object with one of these ids. It takes no lock.
pub async fn find(tx: &mut Tx<'_>, ids: &[String]) -> Result<Vec<Object>> {
    let select = query(
        "SELECT to_json(ARRAY(SELECT o FROM (
             SELECT source, account, livemode, kind, id, as_of, version, undecided, settled, state, memory
             FROM tallyhook.stored_objects WHERE id = ANY ($1)) o))",
    );
    Ok(tx.value::<Json<_>>(select.bind(ids)).await?.0)
}

/// Those objects with these ids that are `uncertain`.
pub async fn uncertain(tx: &mut Tx<'_>, ids: &[&str]) -> Result<HashSet<Key>> {
    let select = query(
        "SELECT to_json(ARRAY(SELECT o FROM (
             SELECT source, coalesce(account, '') AS account, livemode, kind, id
             FROM tallyhook.objects WHERE id = ANY ($1) AND uncertain) o))",
    );
    Ok(tx.value::<Json<_>>(select.bind(ids)).await?.0)
}
