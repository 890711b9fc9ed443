//! Choosing dead letters, and closing them.

use sqlx::{AssertSqlSafe, query};

use super::{Asker, Rows, where_given, written_out};
use crate::db::rows::row;
use crate::db::{Pool, Result};
use crate::health::operations::{self, Action};

/// Each transaction closes this many, to stay well within its deadline.
const CLOSED_AT_ONCE: usize = 2000;

/// What is empty matches all.
pub struct Choice<'a> {
    /// `(none)` stands for the messages that come from no source, such as a gift's.
    pub source: &'a str,
    pub failed_in: &'a str,
    /// The hash of an error, or of its pattern.
    pub error: &'a str,
    /// As Postgres writes an array.
    pub ids: String,
    /// Letters that died after the visitor looked are left alone.
    pub up_to: String,
}

impl Choice<'_> {
    fn filter(&self) -> (String, Vec<&str>) {
        where_given(&[
            ("coalesce(nullif(source, ''), '(none)') = $?", self.source),
            ("failed_in = $?", self.failed_in),
            ("$? IN (md5(last_error), md5(tallyhook.error_pattern(last_error)))", self.error),
            ("id = ANY ($?::bigint[])", &self.ids),
            ("id <= $?::bigint", &self.up_to),
        ])
    }

    /// The same as the form does, for psql.
    pub fn closing_sql(&self, function: &str) -> String {
        let (filter, arguments) = self.filter();
        written_out(
            &format!("SELECT tallyhook.{function}(id, 'your note') FROM tallyhook.letters{filter}"),
            &arguments,
        )
    }
}

/// Each row also has the `total` and the `last_id` of all the groups.
pub async fn groups(asker: &Asker<'_>, choice: &Choice<'_>) -> Result<Rows> {
    let (filter, arguments) = choice.filter();
    let sql = format!(
        "SELECT source, failed_in, pattern, md5(pattern) AS hash, min(last_error) AS example, count(*) AS variants,
             sum(count) AS count, min(first_at) AS first_at, max(last_at) AS last_at,
             sum(sum(count)) OVER () AS total, max(max(last_id)) OVER () AS last_id
         FROM (
         SELECT source, failed_in, last_error, tallyhook.error_pattern(last_error) AS pattern, count(*),
             min(died_at) AS first_at, max(died_at) AS last_at, max(id) AS last_id
         FROM tallyhook.letters{filter} GROUP BY 1, 2, 3
         ) errors GROUP BY 1, 2, 3 ORDER BY sum(count) DESC, 1, 2, 3"
    );
    asker.list("groups", &sql, &arguments).await
}

pub async fn list(asker: &Asker<'_>, choice: &Choice<'_>) -> Result<Rows> {
    let (filter, arguments) = choice.filter();
    let sql =
        format!("SELECT *, count(*) OVER () AS total FROM tallyhook.letters{filter}\nORDER BY id");
    asker.list("skip", &sql, &arguments).await
}

/// What a form asks for. A form that is sent twice has one `id`.
pub struct Form<'a> {
    pub id: &'a str,
    pub action: Action,
    pub note: Option<&'a str>,
    /// Names the tool in `audit_log`.
    pub via: &'a str,
}

/// Closes those that are still open, and adds them to the form's record.
pub async fn close(pool: &Pool, choice: &Choice<'_>, form: Form<'_>) -> Result<()> {
    let (filter, arguments) = choice.filter();
    let select = query(AssertSqlSafe(format!(
        "SELECT ARRAY(SELECT id FROM tallyhook.letters{filter} ORDER BY id)"
    )));
    let ids: Vec<i64> = pool
        .value(arguments.iter().fold(select, |select, text| select.bind(text)))
        .await?
        .unwrap_or_default();
    let record = |closed: usize, overtaken: usize| {
        let upsert = query(
            "WITH old AS (DELETE FROM tallyhook.console_forms WHERE sent_at < now() - interval '1 day' AND id <> $1)
             INSERT INTO tallyhook.console_forms AS f VALUES ($1, $2, $3, $4) ON CONFLICT (id)
             DO UPDATE SET closed = f.closed + $3, overtaken = greatest(f.overtaken, $4), was_reported = false",
        );
        let action = if form.action == Action::Resolve { "resolve" } else { "replay" };
        upsert.bind(form.id).bind(action).bind(closed as i64).bind(overtaken as i64)
    };
    let mut overtaken = 0;
    for some in ids.chunks(CLOSED_AT_ONCE) {
        let mut tx = pool.begin().await?;
        let lock = query(
            "SELECT ARRAY(SELECT id FROM tallyhook.dead_letters WHERE id = ANY ($1) ORDER BY id FOR UPDATE)",
        );
        let open: Vec<i64> = tx.value(lock.bind(some)).await?;
        let left = operations::close_letters_in(&mut tx, form.action, &open, form.note, form.via)
            .await?
            .len();
        overtaken += left;
        tx.execute(record(open.len() - left, overtaken)).await?;
        tx.commit().await?;
    }
    pool.execute(record(0, overtaken)).await.map(drop)
}

row! {
    #[derive(serde::Serialize)]
    pub struct Done {
        pub action: String,
        pub closed: i64,
        pub overtaken: i64,
    }
}

/// What a form has done, only once, so that a reload does not seem to do it again.
pub async fn report(pool: &Pool, form_id: &str) -> Result<Option<Done>> {
    let update =
        "UPDATE tallyhook.console_forms SET was_reported = true WHERE id = $1 AND NOT was_reported
         RETURNING action, closed, overtaken";
    Ok(pool.rows(query(update).bind(form_id)).await?.pop())
}
