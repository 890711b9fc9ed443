//! Loses some of a Stripe history's money events, and compares the books with the truth.

use std::collections::BTreeMap;

use serde_json::Value;
use sqlx::{PgPool, query_as};

use super::{Audit, Event, History};

impl History {
    /// Takes out a share of the events about charges, refunds and disputes, as if Stripe had never
    /// raised them. Returns how many that was.
    pub fn lose_money_events(&mut self, share: f64, rng: &mut fastrand::Rng) -> usize {
        let is_money = |event: &Event| {
            ["charge.", "refund."].iter().any(|start| event.r#type.starts_with(start))
        };
        self.events.extract_if(.., |event| is_money(event) && rng.f64() < share).count()
    }

    pub fn collection(&self, name: &str) -> impl Iterator<Item = &Value> {
        self.resources.iter().filter(move |one| one.collection == name).map(|one| &one.value)
    }

    /// The ledger and the balance are exact, no break is left, and just the automatic payouts tie out.
    pub async fn audit_books(
        &self,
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
        let mut compare =
            |what: &str, expected: BTreeMap<_, _>, mut found: BTreeMap<_, _>| {
                audit.rows += expected.len();
                for (key, expected) in expected {
                    let found = found.remove(&key);
                    if found != Some(expected) {
                        audit.misses.push(format!("{what} {key} is {found:?}, not {expected:?}"));
                    }
                }
                audit.misses.extend(found.iter().map(|(key, found)| {
                    format!("{what} {key} is {found:?}, and should not be there")
                }));
            };

        let totals = self.truth.ledger.iter().filter(|(_, sum)| **sum != 0);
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
            self.collection("balance_transactions")
                .map(|one| (id(one), one["net"].as_i64()))
                .collect(),
            rows(format!("SELECT id, net FROM tallyhook.balance_entries WHERE {ours}")).await?,
        );
        let tied_amount =
            |payout: &Value| payout["amount"].as_i64().filter(|_| payout["automatic"] == true);
        compare(
            "the amount that ties out of",
            self.collection("payouts").map(|payout| (id(payout), tied_amount(payout))).collect(),
            rows(format!(
                "SELECT id, entries_net * ties_out::int FROM tallyhook.payouts WHERE {ours}"
            ))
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
}
