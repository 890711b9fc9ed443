//! The functions that support may call from the console.

use serde_json::Value;
use sqlx::{AssertSqlSafe, query};

use super::{Asker, written_out};
use crate::db::{Pool, Result};

pub struct Correction {
    action: &'static str,
    pub fields: &'static [&'static str],
    /// `{until}` is the end of the day that the third field names, in UTC.
    arguments: &'static str,
}

const CORRECTIONS: [Correction; 4] = [
    Correction {
        action: "link_user",
        fields: &["user_id", "source", "id", "kind"],
        arguments: "$1, $2, $3, nullif($4, '')",
    },
    Correction {
        action: "give_plan",
        fields: &["user_id", "plan", "until"],
        arguments: "$1, $2, {until}",
    },
    Correction { action: "take_plan", fields: &["user_id", "plan"], arguments: "$1, $2" },
    Correction {
        action: "give_credits",
        fields: &["user_id", "name", "until", "amount"],
        arguments: "$1, $2, $4::numeric, {until}",
    },
];

impl Correction {
    pub fn named(action: &str) -> Option<&'static Self> {
        CORRECTIONS.iter().find(|one| one.action == action)
    }

    fn sql(&self) -> String {
        let arguments = self
            .arguments
            .replace("{until}", "timezone('UTC', nullif($3, '')::date + interval '1 day')");
        format!("SELECT tallyhook.{}({arguments})", self.action)
    }

    pub fn written_out(&self, arguments: &[String]) -> String {
        written_out(&self.sql(), &Vec::from_iter(arguments.iter().map(String::as_str)))
    }

    /// Without a form it is rolled back. A form that has been sent before does nothing.
    pub async fn make(
        &self,
        pool: &Pool,
        arguments: &[String],
        note: &str,
        via: &str,
        form_id: Option<&str>,
    ) -> Result<()> {
        let mut tx = pool.begin().await?;
        let begin = query(
            "WITH form AS (INSERT INTO tallyhook.console_forms SELECT $1, $2, 1, 0 WHERE $1 IS NOT NULL ON CONFLICT DO NOTHING RETURNING id)
             SELECT $1 IS NULL OR EXISTS (TABLE form) FROM set_config('tallyhook.via', $3, true) via, set_config('tallyhook.note', $4, true) note",
        );
        if tx.value(begin.bind(form_id).bind(self.action).bind(via).bind(note)).await? {
            let call = query(AssertSqlSafe(self.sql()));
            tx.execute(arguments.iter().fold(call, |call, text| call.bind(text))).await?;
        }
        if form_id.is_some() { tx.commit().await } else { tx.rollback().await }
    }
}

/// What the form offers, and whether anything names this user yet.
pub async fn context(asker: &Asker<'_>, user_id: &str) -> Result<Value> {
    let sql = "SELECT ARRAY(SELECT name FROM tallyhook.plans ORDER BY 1) AS plans, tallyhook.is_user($1) AS is_known,
         ARRAY(SELECT DISTINCT jsonb_object_keys(allowance || credits) FROM tallyhook.plans ORDER BY 1) AS credit_names";
    Ok(asker.ask(sql, &[user_id]).await?.rows.remove(0))
}
