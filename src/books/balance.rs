//! The entries of the processor's balance, and how much of it has been read.

use std::collections::HashMap;

use serde_json::json;
use sqlx::query;

use crate::billing::{BalanceRow, Key, Timestamp};
use crate::db::Query;
use crate::db::rows::row;
use crate::db::{Merged, Pool, Result, Tx};

/// The balance of one account in one mode.
#[derive(Clone, Copy)]
pub struct BalanceKey<'a> {
    pub source: &'a str,
    pub account: &'a str,
    pub livemode: bool,
}

impl<'a> BalanceKey<'a> {
    /// A statement whose first three parameters are this key.
    pub fn query(self, sql: &'static str) -> Query<'a> {
        query(sql).bind(self.source).bind(self.account).bind(self.livemode)
    }
}

/// Every part sees the table as it was, so only money that is new or different becomes unproved.
const SAVE: &str = "
    holders AS (
        SELECT * FROM jsonb_to_recordset($1) AS h(id text, source text, kind text, account text, livemode boolean, rows jsonb)
    ), wanted AS (
        SELECT h.id, h.source, h.kind, h.account, h.livemode, e.* FROM holders h,
            jsonb_to_recordset(rows) AS e(category text, effective_at timestamptz, gross bigint, fee bigint, tax bigint,
                currency text, object_kind text, object_id text, payout_id text, type text, exchange_rate numeric)
    ), dropped AS (
        DELETE FROM tallyhook.stored_balance WHERE ctid = ANY (ARRAY(
            SELECT e.ctid FROM holders h, LATERAL (
                SELECT ctid, category FROM tallyhook.stored_balance
                WHERE (id, source, kind, account, livemode) = (h.id, h.source, h.kind, h.account, h.livemode) OFFSET 0) e
            WHERE NOT h.rows @> jsonb_build_array(jsonb_build_object('category', e.category))))
    ), entered AS (
        INSERT INTO tallyhook.stored_balance AS e SELECT * FROM wanted
        ON CONFLICT (id, source, kind, account, livemode, category) DO UPDATE
        SET effective_at = excluded.effective_at, gross = excluded.gross, fee = excluded.fee, tax = excluded.tax,
            currency = excluded.currency, object_kind = excluded.object_kind, object_id = excluded.object_id,
            payout_id = excluded.payout_id, type = excluded.type, exchange_rate = excluded.exchange_rate
        WHERE e IS DISTINCT FROM excluded
    ), moved AS (
        INSERT INTO tallyhook.unproved
        SELECT source, account, livemode, effective_at, object_id
        FROM wanted w JOIN tallyhook.balance_periods USING (source, account, livemode)
        WHERE category IN ('payment', 'refund', 'dispute') AND object_id IS NOT NULL AND (
            SELECT (gross, fee) IS NOT DISTINCT FROM (w.gross, w.fee) FROM tallyhook.stored_balance
            WHERE (id, source, kind, account, livemode, category) = (w.id, w.source, w.kind, w.account, w.livemode, w.category)
        ) IS NOT TRUE
    )";

/// Replaces the entries of these objects, which the caller has locked.
pub fn save(merged: &mut Merged, balance: &HashMap<Key, Vec<BalanceRow>>) {
    let holders = balance.iter().map(|(key, rows)| {
        let mut holder = json!(key);
        holder["rows"] = json!(rows);
        holder
    });
    merged.with_rows(SAVE, &Vec::from_iter(holders));
}

/// From now on, money that moves in this balance or in its ledger is noted as unproved.
pub async fn open_period(tx: &mut Tx<'_>, key: BalanceKey<'_>, from: Timestamp) -> Result<()> {
    let insert =
        "INSERT INTO tallyhook.balance_periods VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";
    tx.execute(key.query(insert).bind(from)).await.map(drop)
}

/// Every entry of this period has been read and applied.
pub async fn extend_period(
    pool: &Pool,
    key: BalanceKey<'_>,
    from: Timestamp,
    through: Timestamp,
) -> Result<()> {
    let update = "UPDATE tallyhook.balance_periods SET read_from = $4, read_through = $5
         WHERE (source, account, livemode) = ($1, $2, $3)";
    pool.execute(key.query(update).bind(from).bind(through)).await.map(drop)
}

/// Those of these entries that are not stored.
pub async fn missing(pool: &Pool, key: BalanceKey<'_>, ids: &[String]) -> Result<Vec<String>> {
    let select = "SELECT ARRAY(SELECT unnest($4::text[]) EXCEPT
         SELECT id FROM tallyhook.stored_balance WHERE id = ANY ($4) AND (source || '', account, livemode) = ($1, $2, $3))";
    Ok(pool.value(key.query(select).bind(ids)).await?.unwrap_or_default())
}

row! {
    /// How far a payout's list of entries has been read.
    pub struct Itemisation {
        pub payout_id: String,
        pub next_page: Option<String>,
        pub entries: i64,
    }
}

/// Has the entries of these payouts read, unless they have been. With `again`, so are those of a
/// payout that does not tie out.
pub async fn plan_itemisations(
    pool: &Pool,
    key: BalanceKey<'_>,
    payout_ids: &[String],
    again: bool,
) -> Result<()> {
    let upsert = "INSERT INTO tallyhook.itemisations AS i SELECT DISTINCT unnest($4::text[]), $1, $2
         ON CONFLICT (source, account, payout_id) DO UPDATE SET entries = 0, finished = false
         WHERE $5 AND i.finished AND (
             SELECT ties_out FROM tallyhook.payouts
             WHERE id = i.payout_id AND (source || '', coalesce(account, ''), livemode) = ($1, $2, $3)) IS NOT TRUE";
    pool.execute(key.query(upsert).bind(payout_ids).bind(again)).await.map(drop)
}

/// The first unfinished one after a payout's id.
pub async fn next_itemisation(
    pool: &Pool,
    key: BalanceKey<'_>,
    after: &str,
) -> Result<Option<Itemisation>> {
    let select = query(
        "SELECT payout_id, next_page, entries FROM tallyhook.itemisations
         WHERE source = $1 AND account = $2 AND payout_id > $3 AND NOT finished ORDER BY payout_id LIMIT 1",
    );
    Ok(pool.rows(select.bind(key.source).bind(key.account).bind(after)).await?.pop())
}

/// It is finished if it has no next page.
pub async fn save_itemisation(pool: &Pool, key: BalanceKey<'_>, read: &Itemisation) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.itemisations SET next_page = $4, entries = $5, finished = $4 IS NULL
         WHERE (source, account, payout_id) = ($1, $2, $3)",
    );
    let update = update.bind(key.source).bind(key.account).bind(&read.payout_id);
    pool.execute(update.bind(&read.next_page).bind(read.entries)).await.map(drop)
}
