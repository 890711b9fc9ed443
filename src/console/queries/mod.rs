//! The console's questions. Each comes back with the SQL to show for it.

pub mod corrections;
pub mod events;
pub mod letters;
pub mod lists;
pub mod people;
pub mod sessions;

use serde::Serialize;
use serde_json::Value;
use sqlx::{AssertSqlSafe, query};

use crate::db::{Pool, Result};

pub const PAGE_ROWS: usize = 50;

#[derive(Serialize)]
pub struct Rows {
    /// With its arguments written in, to paste into psql. What ran had them bound.
    pub sql: String,
    pub rows: Vec<Value>,
    pub paging: Option<Paging>,
}

/// Where a page stands in its list.
#[derive(Serialize)]
pub struct Paging {
    /// The parameter of the address that says how many rows to skip.
    parameter: &'static str,
    skipped: usize,
    size: usize,
    has_more: bool,
    /// Known if the whole list was read.
    total: Option<usize>,
}

pub struct Asker<'a> {
    pub pool: &'a Pool,
    /// Of the page's address.
    pub parameters: &'a [(String, String)],
}

impl Asker<'_> {
    async fn ask(&self, sql: &str, arguments: &[&str]) -> Result<Rows> {
        let select = query(AssertSqlSafe(format!("SELECT to_json(q) FROM ({sql}) q")));
        let rows = self
            .pool
            .documents(arguments.iter().fold(select, |select, text| select.bind(text)))
            .await?;
        Ok(Rows { sql: written_out(sql, arguments), rows, paging: None })
    }

    /// One page of an ordered list.
    async fn list(&self, parameter: &'static str, sql: &str, arguments: &[&str]) -> Result<Rows> {
        let page = |skipped, count| format!("{sql}\nLIMIT {count} OFFSET {skipped}");
        let mut skipped = self.skipped(parameter);
        let mut rows = self.ask(&page(skipped, PAGE_ROWS + 1), arguments).await?.rows;
        // The list has shrunk since the link was made.
        if rows.is_empty() && skipped > 0 {
            (skipped, rows) = (0, self.ask(&page(0, PAGE_ROWS + 1), arguments).await?.rows);
        }
        let paging = Paging {
            parameter,
            skipped,
            size: PAGE_ROWS,
            has_more: rows.len() > PAGE_ROWS,
            total: None,
        };
        rows.truncate(PAGE_ROWS);
        Ok(Rows {
            sql: written_out(&page(skipped, PAGE_ROWS), arguments),
            rows,
            paging: Some(paging),
        })
    }

    /// One page of a list that has been read whole.
    pub fn page_of(
        &self,
        parameter: &'static str,
        size: usize,
        sql: &str,
        all: &[impl Serialize],
    ) -> Rows {
        let skipped =
            Some(self.skipped(parameter)).filter(|skipped| *skipped < all.len()).unwrap_or(0);
        let paging = Paging {
            parameter,
            skipped,
            size,
            has_more: all.len() > skipped + size,
            total: Some(all.len()),
        };
        let rows = all[skipped..].iter().take(size).map(|row| serde_json::json!(row)).collect();
        Rows { sql: sql.into(), rows, paging: Some(paging) }
    }

    fn skipped(&self, parameter: &str) -> usize {
        let given = self.parameters.iter().find(|(name, _)| name == parameter);
        given.and_then(|(_, count)| count.parse::<u32>().ok()).unwrap_or(0) as usize
    }
}

/// There are at most nine arguments.
fn written_out(sql: &str, arguments: &[&str]) -> String {
    let sql = sql.replace("\n         ", "\n");
    let written = sql.split('$').enumerate().map(|(index, part)| match index {
        0 => part.into(),
        _ => format!(
            "'{}'{}",
            arguments[usize::from(part.as_bytes()[0] - b'1')].replace('\'', "''"),
            &part[1..]
        ),
    });
    written.collect::<String>() + ";"
}

/// A `WHERE` clause of the conditions whose arguments are not empty. `$?` stands for each one's own.
fn where_given<'a>(conditions: &[(&str, &'a str)]) -> (String, Vec<&'a str>) {
    let (mut sql, mut arguments) = (String::new(), Vec::new());
    for (condition, argument) in conditions.iter().filter(|(_, argument)| !argument.is_empty()) {
        arguments.push(*argument);
        let joiner = if arguments.len() == 1 { "WHERE" } else { "AND" };
        sql += &format!("\n{joiner} {}", condition.replace('?', &arguments.len().to_string()));
    }
    (sql, arguments)
}
