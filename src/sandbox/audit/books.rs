//! Compares the books with the truth.

use std::collections::BTreeMap;

use serde_json::Value;
use sqlx::{PgPool, query_as};

use crate::sample::{Audit, History};

/// The ledger and the balance are exact, no break is left, and just the automatic payouts tie out.
pub async fn books(
    history: &History,
    database: &PgPool,
    source: &str,
    account: &str,
) -> sqlx::Result<Audit> {
    let ours = "source = $1 AND coalesce(account, '') = $2";
    let rows = async |sql: String| {
        let select = query_as(sqlx::AssertSqlSafe(sql)).bind(source).bind(account);
        Ok::<_, sqlx::Error>(BTreeMap::<String, Option<i64>>::from_iter(
            select.fetch_all(database).await?,
        ))
    };
    let id = |object: &Value| object["id"].as_str().unwrap_or_default().to_owned();
    let mut audit = Audit::default();
    let mut compare = |what: &str, expected: BTreeMap<_, _>, mut found: BTreeMap<_, _>| {
        audit.rows += expected.len();
        for (key, expected) in expected {
            let found = found.remove(&key);
            if found != Some(expected) {
                audit.misses.push(format!("{what} {key} is {found:?}, not {expected:?}"));
            }
        }
        audit.misses.extend(
            found
                .iter()
                .map(|(key, found)| format!("{what} {key} is {found:?}, and should not be there")),
        );
    };

    let totals = history.truth.ledger.iter().filter(|(_, sum)| **sum != 0);
    compare(
            "the ledger's",
            totals.map(|((id, kind), sum)| (format!("{kind} of {id}"), Some(*sum))).collect(),
            rows(format!(
                "SELECT kind || ' of ' || payment_id, sum(amount)::bigint FROM tallyhook.ledger WHERE {ours}
                 GROUP BY 1 HAVING sum(amount) <> 0"
            ))
            .await?,
        );
    compare(
        "the net of",
        history
            .collection("balance_transactions")
            .map(|one| (id(one), one["net"].as_i64()))
            .collect(),
        rows(format!("SELECT id, net FROM tallyhook.balance_entries WHERE {ours}")).await?,
    );
    let tied_amount =
        |payout: &Value| payout["amount"].as_i64().filter(|_| payout["automatic"] == true);
    compare(
        "the amount that ties out of",
        history.collection("payouts").map(|payout| (id(payout), tied_amount(payout))).collect(),
        rows(format!("SELECT id, entries_net * ties_out::int FROM tallyhook.payouts WHERE {ours}"))
            .await?,
    );
    compare(
            "the break in",
            BTreeMap::new(),
            rows(format!("SELECT kind || ' of ' || payment_id, ours - theirs FROM tallyhook.ledger_breaks WHERE {ours}"))
                .await?,
        );
    Ok(audit)
}
