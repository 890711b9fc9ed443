//! Several writes sent as one statement, since sqlx cannot pipeline and each round trip costs.
//!
//! Every write sees the tables as they were before any of them, so no two may change the same row.

use std::time::Duration;

use serde::Serialize;
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::types::Json;
use sqlx::{Arguments, AssertSqlSafe, Decode, Encode, Postgres, Row, Type};

use super::{Result, Tx};

/// Each part numbers its parameters from `$1`, and is followed by the `bind` of each.
#[derive(Default)]
pub struct Merged {
    writes: Vec<String>,
    columns: Vec<String>,
    arguments: PgArguments,
}

impl Merged {
    /// Adds entries to the statement's `WITH` list: `name AS (…), …`.
    pub fn with(&mut self, writes: &'static str) -> &mut Self {
        self.writes.push(renumber(writes, self.arguments.len()));
        self
    }

    /// Adds a write that takes `rows` as one JSON array, unless there are none.
    pub fn with_rows<T: Serialize>(&mut self, write: &'static str, rows: &[T]) {
        if !rows.is_empty() {
            self.with(write).bind(Json(rows));
        }
    }

    /// Adds columns to the one row of the answer. They are worked out in order. One that counts a
    /// write's rows makes it happen, and a volatile function in a later column then sees its effect.
    pub fn select(&mut self, columns: &'static str) -> &mut Self {
        self.columns.push(renumber(columns, self.arguments.len()));
        self
    }

    pub fn bind<'t>(&mut self, value: impl Encode<'t, Postgres> + Type<Postgres>) -> &mut Self {
        self.arguments.add(value).expect("no batch is too large to encode");
        self
    }

    /// Runs them, and in the same round trip does `Tx::hand_over` for SQL handlers. Their caller in
    /// SQL resets the other settings, but a statement cannot set its own timeout.
    pub async fn run_and_hand_over(mut self, tx: &mut Tx<'_>, timeout: Duration) -> Result<Answer> {
        self.select("set_config('statement_timeout', $1, true)")
            .bind(timeout.as_millis().to_string());
        let answer = self.run(tx).await?;
        tx.allow(timeout);
        Ok(answer)
    }

    pub async fn run(self, tx: &mut Tx<'_>) -> Result<Answer> {
        let (writes, columns) = (self.writes.join(", "), self.columns.join(", "));
        let sql = match (writes.is_empty(), columns.is_empty()) {
            (true, true) => return Ok(Answer(None)),
            (true, false) => format!("SELECT {columns}"),
            (false, _) => format!("WITH {writes} SELECT {columns}"),
        };
        Ok(Answer(tx.fetch(sqlx::query_with(AssertSqlSafe(sql), self.arguments)).await?.pop()))
    }
}

pub struct Answer(Option<PgRow>);

impl Answer {
    /// `None` if no part asked for this column.
    pub fn get<T: for<'r> Decode<'r, Postgres> + Type<Postgres>>(
        &self,
        column: &str,
    ) -> Result<Option<T>> {
        let row = self.0.as_ref().filter(|row| row.try_column(column).is_ok());
        Ok(row.map(|row| row.try_get(column)).transpose()?)
    }
}

fn renumber(sql: &str, by: usize) -> String {
    let mut pieces = sql.split('$');
    let mut renumbered = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let rest = piece.trim_start_matches(|digit: char| digit.is_ascii_digit());
        let number: usize =
            piece[..piece.len() - rest.len()].parse().expect("each `$` is a parameter");
        renumbered += &format!("${}{rest}", number + by);
    }
    renumbered
}

#[test]
fn parameters_follow_those_of_earlier_parts() {
    assert_eq!(renumber("f($1::text[], $10) = $1", 9), "f($10::text[], $19) = $10");
}
