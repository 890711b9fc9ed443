//! `tallyhook dead-letters`.

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use serde_json::json;

use super::output::{or_dash, say, say_json, say_table};
use crate::db::Pool;
use crate::health::durations::ago;
use crate::health::operations::{self, Action};
use crate::payload::one_line;

#[derive(Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// List the open dead letters, oldest first
    List {
        /// Only this source's
        #[arg(long, value_name = "NAME")]
        source: Option<String>,
        /// The most to list
        #[arg(long, default_value_t = 1000, value_name = "COUNT")]
        limit: u32,
    },
    /// Show one, with its event's payload
    Show {
        /// The dead letter's id
        id: i64,
    },
    /// Try again
    Replay {
        #[command(flatten)]
        which: Which,
        /// Why, for the audit log
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
        /// Also run messages whose object's status has since moved on
        #[arg(long)]
        even_if_overtaken: bool,
    },
    /// Close, applying nothing
    Resolve {
        #[command(flatten)]
        which: Which,
        /// Why, for the audit log
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Which {
    /// The dead letters' ids
    #[arg(value_name = "ID")]
    ids: Vec<i64>,
    /// Every open dead letter
    #[arg(long)]
    all: bool,
}

pub async fn run(pool: &Pool, Arguments { json, verb }: Arguments) -> Result<()> {
    match verb {
        Verb::List { source, limit } => list(pool, source.as_deref(), limit as usize, json).await,
        Verb::Show { id } => show(pool, id, json).await,
        Verb::Replay { which, note, even_if_overtaken } => {
            let action =
                if even_if_overtaken { Action::ReplayEvenIfOvertaken } else { Action::Replay };
            close(pool, action, which, note, json).await
        }
        Verb::Resolve { which, note } => close(pool, Action::Resolve, which, note, json).await,
    }
}

async fn list(pool: &Pool, source: Option<&str>, limit: usize, as_json: bool) -> Result<()> {
    let mut letters = operations::dead_letters(pool, source, limit as i64 + 1).await?;
    if letters.len() > limit {
        letters.truncate(limit);
        eprintln!("There are more than these {limit}; raise --limit.");
    }
    if as_json {
        return say_json(&letters);
    }
    if letters.is_empty() {
        say("No dead letters.");
        return Ok(());
    }
    let rows = letters.into_iter().map(|letter| {
        [
            letter.id.to_string(),
            letter.source,
            letter.event_id,
            letter.r#type,
            or_dash(letter.handler.or(letter.destination).or(letter.queue)),
            letter.attempts.to_string(),
            ago(letter.died_at),
            letter.last_error.chars().take(100).collect(),
        ]
    });
    say_table(["ID", "SOURCE", "EVENT", "TYPE", "FAILED IN", "ATTEMPTS", "DIED", "ERROR"], rows);
    Ok(())
}

async fn show(pool: &Pool, id: i64, as_json: bool) -> Result<()> {
    let found = operations::dead_letter(pool, id).await?;
    let (letter, payload) =
        found.with_context(|| format!("there is no open dead letter with id {id}"))?;
    let mut fields = json!(letter);
    if as_json {
        fields["payload"] = payload;
        return say_json(&fields);
    }
    for (name, value) in fields.as_object().into_iter().flatten().filter(|(_, v)| !v.is_null()) {
        let text = value.as_str().map_or_else(|| value.to_string(), one_line);
        say(&format!("{name:12} {text}"));
    }
    say("");
    say_json(&payload)
}

async fn close(
    pool: &Pool,
    action: Action,
    which: Which,
    note: Option<String>,
    as_json: bool,
) -> Result<()> {
    let mut ids = match which.all {
        true => operations::dead_letter_ids(pool).await?,
        false => which.ids,
    };
    ids.sort_unstable();
    ids.dedup();
    let overtaken = operations::close_letters(pool, action, &ids, note.as_deref(), "cli").await?;
    ids.retain(|id| overtaken.binary_search(id).is_err());
    let done = if action == Action::Resolve { "resolved" } else { "replayed" };
    if as_json {
        let mut report = json!({done: ids});
        if !overtaken.is_empty() {
            report["overtaken"] = json!(overtaken);
        }
        return say_json(&report);
    }
    say(&format!("Dead letters {done}: {}.", ids.len()));
    if !overtaken.is_empty() {
        let advice = "Resolve them, or add --even-if-overtaken.";
        say(&format!("Overtaken, and left open: {}. {advice}", overtaken.len()));
    }
    Ok(())
}
