//! A source's own account, and the connected accounts that its events have named.

use serde::{Deserialize, Serialize};
use sqlx::query;

use crate::db::rows::row;
use crate::db::{Pool, Result, Tx};

row! {
    #[derive(PartialEq, Serialize)]
    pub struct SeenAccount {
        pub source: String,
        pub account: String,
        pub context: Option<String>,
    }
}

#[derive(Deserialize)]
pub struct OwnAccount {
    pub id: String,
    /// Some rows may still be stored under `id`.
    pub has_misfiled: bool,
}

pub async fn note(tx: &mut Tx<'_>, accounts: &[SeenAccount]) -> Result<()> {
    // An upsert would lock the row of a busy account in every transaction.
    let insert = "WITH seen AS (
             SELECT source, account, max(context) AS context
             FROM jsonb_to_recordset($1) AS a(source text, account text, context text) GROUP BY 1, 2
         ), filled AS (
             UPDATE tallyhook.accounts a SET context = seen.context FROM seen
             WHERE (a.source, a.account) = (seen.source, seen.account) AND a.context IS NULL AND seen.context IS NOT NULL
         )
         INSERT INTO tallyhook.accounts SELECT * FROM seen ORDER BY 1, 2 ON CONFLICT DO NOTHING";
    tx.execute_for(insert, accounts).await
}

/// One that was set aside is tried once a day, in case the key was at fault.
pub async fn connected(pool: &Pool, source: &str) -> Result<Vec<SeenAccount>> {
    let select = query(
        "SELECT source, a.account, context FROM tallyhook.accounts a JOIN tallyhook.sources s USING (source)
         WHERE source = $1 AND a.account IS DISTINCT FROM s.account AND (gone_at > now() - interval '1 day') IS NOT TRUE
         ORDER BY a.account",
    );
    pool.rows(select.bind(source)).await
}

pub async fn set_aside(pool: &Pool, source: &str, account: &str, error: &str) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.accounts SET gone_at = now(), last_error = $3 WHERE source = $1 AND account = $2",
    );
    pool.execute(update.bind(source).bind(account).bind(error)).await.map(drop)
}

row! {
    pub struct SetAside {
        pub source: String,
        pub account: String,
        pub last_error: String,
    }
}

pub async fn all_set_aside(pool: &Pool) -> Result<Vec<SetAside>> {
    let select = query(
        "SELECT source, account, last_error FROM tallyhook.accounts
         WHERE gone_at > now() - interval '1 day' AND last_error IS NOT NULL ORDER BY 1, 2",
    );
    pool.rows(select).await
}

pub async fn set_own(pool: &Pool, source: &str, id: &str) -> Result<()> {
    let update = query(
        "WITH unread AS (DELETE FROM tallyhook.balance_periods WHERE source = $1 AND account = $2)
         UPDATE tallyhook.sources SET account = $2 WHERE source = $1 AND account IS DISTINCT FROM $2",
    );
    pool.execute(update.bind(source).bind(id)).await.map(drop)
}

/// Each source whose own account has been taken for a connected one, and that account.
pub async fn taken_for_connected(pool: &Pool) -> Result<Vec<(String, String)>> {
    let select = "SELECT source, account FROM tallyhook.sources JOIN tallyhook.accounts USING (source, account)";
    pool.rows(query(select)).await
}

/// Ends that, if no row is left under the account's id.
pub async fn finish_refiling(pool: &Pool, source: &str) -> Result<()> {
    let delete = query(
        "DELETE FROM tallyhook.accounts a USING tallyhook.sources s
         WHERE s.source = $1 AND (a.source, a.account) = (s.source, s.account)
             AND NOT EXISTS (SELECT FROM tallyhook.stored_objects o WHERE (o.source, o.account) = (a.source, a.account))",
    );
    pool.execute(delete.bind(source)).await.map(drop)
}

pub async fn own(tx: &mut Tx<'_>, source: &str) -> Result<Option<String>> {
    tx.value(query("SELECT (SELECT account FROM tallyhook.sources WHERE source = $1)").bind(source))
        .await
}

/// Those of `ids` that are stored under a wrong account, each with the id of its payment or its own.
pub async fn misfiled(
    tx: &mut Tx<'_>,
    source: &str,
    ids: &[String],
) -> Result<Vec<(String, String)>> {
    let select = query(
        "SELECT id, group_id FROM tallyhook.misfiled WHERE source = $1 AND id = ANY ($2) AND is_certain",
    );
    tx.rows(select.bind(source).bind(ids)).await
}

/// Returns the former account and the id of each object that moved. See `sources/accounts.sql`.
pub async fn refile(
    tx: &mut Tx<'_>,
    source: &str,
    ids: &[&str],
    are_own: bool,
) -> Result<Vec<(String, String)>> {
    tx.rows(
        query("SELECT * FROM tallyhook.refile($1, $2, $3)").bind(source).bind(ids).bind(are_own),
    )
    .await
}
