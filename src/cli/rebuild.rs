//! `tallyhook rebuild`.

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::output::{say, say_json};
use crate::billing::Entry;
use crate::config::Config;
use crate::db::schema;
use crate::payload::one_line;
use crate::rebuild::Rebuilt;
use crate::rebuild::{self, Rebuild};
use crate::replica::context::{Context, POLL_EVERY};
use crate::replica::signals::Signals;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this source [default: each in the config]
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    /// Print what would change, change nothing, and exit 1 if anything would
    #[arg(long)]
    dry_run: bool,
    /// Print only the counts, as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Counts {
    source: String,
    events: usize,
    objects: usize,
    objects_changed: usize,
    ledger_entries: usize,
    finished: bool,
}

pub async fn run(
    config: Config,
    Arguments { source, dry_run, json: as_json }: Arguments,
) -> Result<()> {
    config.require_sources()?;
    let context = Context::new(config);
    let sources = context.config.chosen_sources(source.as_deref())?;
    schema::require_current(context.config.database()?).await?;
    Signals::listen()?.cancel_on_next(context.stopping.clone());

    let (pool, mut all) = (rebuild::pool(&super::own_pool(&context.config)?), Vec::new());
    for source in sources {
        let style = ProgressStyle::with_template("{spinner} {prefix} [{elapsed}] {wide_msg}")?;
        let bar = ProgressBar::new_spinner().with_style(style).with_prefix(source.name.clone());
        bar.enable_steady_tick(POLL_EVERY);
        let mut counts = Counts { source: source.name.clone(), ..Counts::default() };
        let report = |rebuilt: Rebuilt| {
            counts.add(&rebuilt);
            bar.set_message(counts.describe(dry_run));
            if !as_json {
                lines(&rebuilt).for_each(|line| bar.suspend(|| say(&one_line(&line))));
            }
        };
        let finished =
            Rebuild { context: &context, pool: &pool, source, dry_run }.run(report).await;
        bar.finish_and_clear();
        counts.finished = finished?;
        if !as_json {
            say(&format!("{}: {}", source.name, counts.describe(dry_run)));
        }
        all.push(counts);
    }
    if as_json {
        say_json(&all)?;
    }
    let resumes = if dry_run { "" } else { "; the next run resumes here" };
    ensure!(all.iter().all(|counts| counts.finished), "interrupted{resumes}");
    let changes: usize =
        all.iter().map(|counts| counts.objects_changed + counts.ledger_entries).sum();
    ensure!(
        !dry_run || changes == 0,
        "stored state differs from what its events say; `tallyhook rebuild` corrects it"
    );
    Ok(())
}

impl Counts {
    fn add(&mut self, rebuilt: &Rebuilt) {
        self.events += rebuilt.events;
        self.objects += rebuilt.objects;
        self.objects_changed += rebuilt.differences.len() + rebuilt.refiled.len();
        self.ledger_entries += rebuilt.entries.len();
    }

    fn describe(&self, dry_run: bool) -> String {
        let Self { events, objects, objects_changed, ledger_entries, .. } = self;
        let (changed, posted) =
            if dry_run { ("would change", "would be posted") } else { ("changed", "posted") };
        format!(
            "{events} events and {objects} objects read; {objects_changed} objects {changed}, {ledger_entries} ledger entries {posted}"
        )
    }
}

/// One line for each row and each ledger entry.
fn lines(rebuilt: &Rebuilt) -> impl Iterator<Item = String> {
    let rows = rebuilt.differences.iter().map(|difference| {
        let fields = difference
            .fields
            .iter()
            .map(|(name, values)| format!("{name} {} -> {}", values[0], values[1]));
        let what =
            if difference.missing { "missing".into() } else { Vec::from_iter(fields).join(", ") };
        format!("{} {}: {what}", difference.key.kind, difference.key.id)
    });
    let refiled = (rebuilt.refiled.iter())
        .map(|(account, id)| format!("{id}: account {account} -> the source's own"));
    refiled.chain(rows).chain(rebuilt.entries.iter().map(
        |Entry { payment, kind, amount, currency, effective_at }| {
            format!(
                "ledger {}: {} {amount} {currency} at {}",
                payment.id,
                kind.as_str(),
                effective_at.to_rfc3339()
            )
        },
    ))
}
