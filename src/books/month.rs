//! One month's money, for `tallyhook report`.

use std::time::Duration;

use chrono::NaiveDate;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{AssertSqlSafe, query};

use crate::billing::{Books, Timestamp};
use crate::db::Query;
use crate::db::rows::row;
use crate::db::{Pool, Result, Tx};

/// With more unproved money than this in the month, the sweep is behind, and breaks are not counted.
const UNPROVED_MAX: i64 = 2000;
/// How long whoever reads the entries may take over one batch.
const READER_TIMEOUT: Duration = Duration::from_mins(10);

row! {
    #[derive(Clone)]
    pub struct Month {
        /// As Postgres spells it.
        pub timezone: String,
        pub from: Timestamp,
        /// The next month's first moment.
        pub to: Timestamp,
    }
}

/// `None` unless Postgres has a zone of that name. It would also take `UTC+3`, and put it west of Greenwich.
pub async fn month(pool: &Pool, first_day: NaiveDate, timezone: &str) -> Result<Option<Month>> {
    let mut tx = pool.begin().await?;
    // `AT TIME ZONE` would take a name such as CET for an offset with no summer time.
    let set = query(
        "SELECT (SELECT set_config('timezone', name, true) FROM pg_timezone_names WHERE lower(name) = lower($1) LIMIT 1)",
    );
    let known: Option<String> = tx.value(set.bind(timezone)).await?;
    let select = query(
        r#"SELECT $1 AS timezone, $2::timestamptz AS "from", ($2 + interval '1 month')::timestamptz AS "to" WHERE $1 IS NOT NULL"#,
    );
    let month = tx.rows(select.bind(known).bind(first_day)).await?.pop();
    tx.commit().await.map(|()| month)
}

row! {
    pub struct Source {
        pub source: String,
        pub provider: String,
        pub books: Option<Json<Books>>,
        pub since: Timestamp,
        pub unapplied_events: i64,
        pub is_rebuilding: bool,
        /// Of the month.
        pub unpriced_payments: i64,
        pub resolved_events: i64,
    }
}

pub async fn sources(pool: &Pool, month: &Month, livemode: bool) -> Result<Vec<Source>> {
    let select = query(
        "SELECT s.*, coalesce(count, 0) AS unpriced_payments,
             (SELECT count(*) FROM tallyhook.resolved_money_events e WHERE e.source = s.source AND occurred_at >= $1 AND occurred_at < $2) AS resolved_events
         FROM tallyhook.book_sources s LEFT JOIN (
             SELECT source, count(*) FROM tallyhook.unpriced_payments WHERE created_at >= $1 AND created_at < $2 AND livemode = $3 GROUP BY source
         ) unpriced USING (source) ORDER BY source",
    );
    pool.rows(select.bind(month.from).bind(month.to).bind(livemode)).await
}

row! {
    /// The period for which an account's balance has been read.
    pub struct Period {
        pub source: String,
        pub account: String,
        pub read_from: Timestamp,
        pub read_through: Timestamp,
    }
}

/// What a report covers.
pub struct Scope {
    pub month: Month,
    pub livemode: bool,
    /// The sources whose balance comes from their API. Where that has not been read for any of the
    /// month, the ledger stands in for it.
    pub with_balance_api: Vec<String>,
}

impl Scope {
    fn query(&self, sql: String) -> Query<'_> {
        let query = query(AssertSqlSafe(sql)).bind(self.month.from).bind(self.month.to);
        query.bind(self.livemode).bind(&self.with_balance_api)
    }
}

const IN_MONTH: &str = "effective_at >= $1 AND effective_at < $2 AND livemode = $3";
const PERIODS: &str = "tallyhook.balance_periods
    WHERE read_from < $2 AND read_through >= $1 AND livemode = $3 AND source = ANY ($4)";

/// A condition on a `source` and an `account`.
fn ledger_stands_in() -> String {
    format!(
        "(source = ANY ($4) AND (source, coalesce(account, '')) NOT IN (SELECT source, account FROM {PERIODS}))"
    )
}

/// The month's ledger entries, in the shape of balance entries whose fees are not known.
const LEDGER: &str = "(
    SELECT source, account, livemode, id, effective_at, currency, payment_id, kind,
        CASE WHEN kind = 'dispute_fee' THEN 'fee' ELSE kind END AS category,
        CASE WHEN kind = 'dispute_fee' THEN 0 ELSE amount END AS gross,
        CASE WHEN kind = 'dispute_fee' THEN -amount END AS fee, NULL::bigint AS tax
    FROM tallyhook.ledger) l";

/// Those that overlap the month.
pub async fn periods(pool: &Pool, scope: &Scope) -> Result<Vec<Period>> {
    pool.rows(
        scope.query(format!("SELECT source, account, read_from, read_through FROM {PERIODS}")),
    )
    .await
}

/// Of one category, in minor units. `fee` and `tax` leave out those that are unknown.
#[derive(Deserialize)]
pub struct Sum {
    pub source: String,
    pub account: String,
    pub currency: String,
    pub category: String,
    pub is_from_ledger: bool,
    pub entries: i64,
    pub gross: i128,
    pub fee: i128,
    pub tax: i128,
    pub unknown_fees: i64,
    pub unknown_taxes: i64,
}

pub async fn sums(pool: &Pool, scope: &Scope) -> Result<Vec<Sum>> {
    let sums = |relation| {
        format!(
            "(SELECT source, coalesce(account, '') AS account, currency, category, count(*) AS entries, sum(gross) AS gross,
                 coalesce(sum(fee), 0) AS fee, coalesce(sum(tax), 0) AS tax,
                 count(*) - count(fee) AS unknown_fees, count(*) - count(tax) AS unknown_taxes
             FROM {relation} GROUP BY source, account, currency, category)"
        )
    };
    let stands_in = ledger_stands_in();
    let balance = sums(format!("tallyhook.stored_balance WHERE {IN_MONTH}"));
    // Most ledgers are not needed, and that shows sooner in the few accounts than in the many entries.
    let ledger = sums(format!(
        "{LEDGER} WHERE {IN_MONTH} AND {stands_in} AND EXISTS (SELECT FROM tallyhook.book_accounts WHERE {stands_in})"
    ));
    let derived = sums(format!("tallyhook.ledger_as_balance WHERE {IN_MONTH}"));
    // `OFFSET 0` has the balance's condition tested on its sums, and not on each entry.
    let select = format!(
        "SELECT to_json(s) FROM (
             SELECT *, false AS is_from_ledger FROM ({balance} OFFSET 0) b WHERE NOT {stands_in}
             UNION ALL SELECT *, false FROM {derived} d UNION ALL SELECT *, true FROM {ledger} l) s"
    );
    pool.documents(scope.query(select)).await
}

/// What a balance held when the month began, in minor units.
#[derive(Deserialize)]
pub struct Opening {
    pub source: String,
    pub account: String,
    pub currency: String,
    /// `None` if some entry's fee or tax is not known.
    pub amount: Option<i128>,
}

/// Of the balances that have been read from their first entry.
pub async fn openings(pool: &Pool, scope: &Scope) -> Result<Vec<Opening>> {
    let select = format!(
        "SELECT to_json(o) FROM (
             SELECT source, account, currency, CASE WHEN count(fee + tax) = count(*) THEN sum(gross - fee - tax) END AS amount
             FROM tallyhook.stored_balance WHERE effective_at < $1 AND livemode = $3 GROUP BY 1, 2, 3 OFFSET 0
         ) o WHERE (source, account) IN (SELECT source, account FROM {PERIODS} AND read_from <= 'epoch')"
    );
    pool.documents(scope.query(select)).await
}

row! {
    /// What is wrong or open in one account and currency.
    pub struct Finding {
        pub source: String,
        pub account: String,
        /// `None` for `unproved` and `excused`.
        pub currency: Option<String>,
        /// `breaks`, `unproved`, `excused`, `payouts_not_tied` or `payouts_not_itemised`.
        pub name: String,
        pub count: i64,
    }
}

pub async fn findings(pool: &Pool, scope: &Scope) -> Result<Vec<Finding>> {
    let select = format!(
        "WITH unproved AS MATERIALIZED (
             SELECT source, account, count(*) FROM tallyhook.unproved_payments WHERE {IN_MONTH} GROUP BY 1, 2
         )
         SELECT source, account, NULL AS currency, 'unproved' AS name, count FROM unproved WHERE count > $5
         UNION ALL
         SELECT u.source, u.account, c.currency, 'breaks', count(DISTINCT p.payment_id)
         FROM unproved u, LATERAL (
             SELECT DISTINCT payment_id FROM tallyhook.unproved_payments
             WHERE (source, account) = (u.source, u.account) AND {IN_MONTH} AND u.count <= $5
         ) p, tallyhook.compare_payment(u.source, u.account, $3, p.payment_id) c
         WHERE c.verdict = 'break' GROUP BY 1, 2, 3
         UNION ALL
         SELECT source, account, NULL, 'excused', count(*)
         FROM (SELECT DISTINCT source, account, payment_id FROM tallyhook.excused WHERE {IN_MONTH} LIMIT $5) e
         WHERE EXISTS (SELECT FROM tallyhook.compare_payment(source, account, $3, payment_id) WHERE verdict <> 'agrees') GROUP BY 1, 2
         UNION ALL
         SELECT source, coalesce(account, ''), currency,
             CASE WHEN ties_out IS NULL THEN 'payouts_not_itemised' ELSE 'payouts_not_tied' END, count(*)
         FROM (
             SELECT * FROM tallyhook.payouts WHERE created_at >= $1 AND created_at < $2 AND livemode = $3
                 AND source = ANY ($4) AND NOT {} OFFSET 0) p
         WHERE currency IS NOT NULL AND (NOT ties_out OR ties_out IS NULL AND status NOT IN ('failed', 'canceled'))
         GROUP BY 1, 2, 3, 4",
        ledger_stands_in()
    );
    pool.rows(scope.query(select).bind(UNPROVED_MAX)).await
}

/// A row of `balance_entries`, or a ledger entry that stands in for one.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    /// In the report's time zone.
    pub effective_at: String,
    pub source: String,
    pub account: Option<String>,
    pub id: String,
    pub category: String,
    pub currency: String,
    pub gross: i64,
    pub fee: Option<i64>,
    pub tax: Option<i64>,
    pub net: Option<i64>,
    pub payment_id: Option<String>,
    pub customer_id: Option<String>,
    pub payout_id: Option<String>,
    pub r#type: Option<String>,
}

/// The month's entries in the order of time, as of one moment.
pub struct Entries<'a>(Tx<'a>);

impl<'a> Entries<'a> {
    pub async fn open(pool: &'a Pool, scope: &Scope) -> Result<Self> {
        let stands_in = ledger_stands_in();
        let declare = format!(
            "DECLARE entries NO SCROLL CURSOR FOR SELECT to_json(e) FROM (
                 SELECT effective_at, source, account, id, category, currency, gross, fee, tax, net,
                     payment_id, customer_id, payout_id, type
                 FROM tallyhook.balance_entries WHERE {IN_MONTH} AND NOT {stands_in}
                 UNION ALL
                 SELECT effective_at, source, account, 'ledger:' || id, category, currency, gross, fee, tax, gross - fee,
                     payment_id, (
                         SELECT customer_id FROM tallyhook.payments p
                         WHERE p.id = l.payment_id AND (p.source, p.livemode) = (l.source, l.livemode)
                             AND p.account IS NOT DISTINCT FROM l.account
                     ), NULL, kind
                 FROM {LEDGER} WHERE {IN_MONTH} AND {stands_in}
             ) e ORDER BY effective_at, source, id, category"
        );
        let mut tx = pool.begin().await?;
        tx.hand_over(READER_TIMEOUT, true).await?;
        let set = query("SELECT set_config('timezone', $1, true), set_config('jit', 'off', true)");
        tx.execute(set.bind(&scope.month.timezone)).await?;
        tx.execute(scope.query(declare).persistent(false)).await?;
        Ok(Self(tx))
    }

    /// Empty at the end.
    pub async fn next_batch(&mut self) -> Result<Vec<Entry>> {
        let rows: Vec<(Json<Entry>,)> = self.0.rows(query("FETCH 2000 FROM entries")).await?;
        Ok(rows.into_iter().map(|(entry,)| entry.0).collect())
    }

    pub async fn close(self) -> Result<()> {
        self.0.rollback().await
    }
}
