//! Money that is not yet proved against the balance. `books/books.sql` has the comparison itself.

use super::balance::BalanceKey;
use crate::billing::Timestamp;
use crate::db::rows::{column, row};
use crate::db::{Pool, Result, Tx};

/// Notes as unproved the balance's own among `count` ledger entries after an id. Returns the last id
/// that it looked at, unless there were no more.
pub async fn note_earlier_entries(
    tx: &mut Tx<'_>,
    key: BalanceKey<'_>,
    after: i64,
    count: i64,
) -> Result<Option<i64>> {
    let insert = "WITH page AS (
             SELECT id, source, account, livemode, effective_at, payment_id FROM tallyhook.ledger WHERE id > $4 ORDER BY id LIMIT $5
         ), noted AS (
             INSERT INTO tallyhook.unproved SELECT $1, $2, $3, effective_at, payment_id FROM page
             WHERE (source, coalesce(account, ''), livemode) = ($1, $2, $3)
         )
         SELECT max(id) FROM page";
    tx.value(key.query(insert).bind(after).bind(count)).await
}

row! {
    /// A row of `unproved`, as a comparison found it.
    pub struct Compared {
        pub effective_at: Timestamp,
        pub number: i64,
        pub payment_id: String,
        pub needs_fetch: bool,
    }
}

/// Compares the payments of the next `count` rows, in their order, and deletes the rows that leave
/// nothing to do. With `retry`, a break that a fetch has not healed needs another.
pub async fn compare(
    pool: &Pool,
    key: BalanceKey<'_>,
    after: Option<&Compared>,
    count: i64,
    retry: bool,
) -> Result<Vec<Compared>> {
    let select = "WITH page AS MATERIALIZED (
             SELECT effective_at, number, payment_id, fetched_at IS NOT NULL AS was_fetched FROM tallyhook.unproved_payments
             WHERE (source, account, livemode) = ($1, $2, $3) AND (effective_at, number) > (coalesce($4, (
                 SELECT read_from FROM tallyhook.balance_periods WHERE (source, account, livemode) = ($1, $2, $3))), $5)
             ORDER BY effective_at, number LIMIT $6
         ), payments AS MATERIALIZED (
             SELECT payment_id, ARRAY(SELECT verdict FROM tallyhook.compare_payment($1, $2, $3, payment_id)) AS verdicts
             FROM page GROUP BY payment_id
         ), judged AS (
             SELECT page.*, verdicts <@ '{agrees}' OR verdicts <@ '{agrees,unsure}' AND was_fetched AS is_done,
                 'break' = ANY (verdicts) AS is_broken, 'unsure' = ANY (verdicts) AS is_unsure
             FROM page JOIN payments USING (payment_id)
         ), excused AS (
             INSERT INTO tallyhook.excused SELECT effective_at, payment_id, $1, $2, $3 FROM judged WHERE is_done AND is_unsure ON CONFLICT DO NOTHING
         ), proved AS (
             DELETE FROM tallyhook.unproved WHERE ctid = ANY (ARRAY(
                 SELECT (SELECT ctid FROM tallyhook.unproved
                     WHERE (source, account, livemode, effective_at, number) = ($1, $2, $3, j.effective_at, j.number))
                 FROM judged j WHERE is_done))
         )
         SELECT effective_at, number, payment_id, NOT is_done AND (NOT was_fetched OR $7 AND is_broken) AS needs_fetch
         FROM judged ORDER BY effective_at, number";
    let select = key.query(select).bind(after.map(|row| row.effective_at));
    pool.rows(select.bind(after.map_or(0, |row| row.number)).bind(count).bind(retry)).await
}

/// What was fetched for these rows has been applied, so a break that is left is an alert.
pub async fn note_fetched(pool: &Pool, key: BalanceKey<'_>, rows: &[&Compared]) -> Result<()> {
    let update = "UPDATE tallyhook.unproved SET fetched_at = now() WHERE ctid = ANY (ARRAY(
         SELECT (SELECT ctid FROM tallyhook.unproved
             WHERE (source, account, livemode, effective_at, number) = ($1, $2, $3, r.effective_at, r.number) AND fetched_at IS NULL)
         FROM unnest($4::timestamptz[], $5::bigint[]) r(effective_at, number)))";
    let update = key.query(update).bind(column(rows, |row| row.effective_at));
    pool.execute(update.bind(column(rows, |row| row.number))).await.map(drop)
}
