//! `tallyhook drill`: rehearses each failure mode against a real server on a throwaway Postgres,
//! and compares what is left with the truth.

mod rig;
mod scenes;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::json;

use crate::cli::{say, say_json};
use crate::server::Signals;
use crate::text::one_line;
use rig::Rig;

#[derive(clap::Args)]
pub struct Arguments {
    /// Repeat the histories and the faults of an earlier drill [default: a new seed]
    #[arg(long)]
    seed: Option<u32>,
    /// Load your own schema and handlers first, so that they are rehearsed too
    #[arg(long, value_name = "FILE")]
    sql: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Verdict {
    name: &'static str,
    question: &'static str,
    passed: bool,
    #[serde(flatten)]
    finding: Finding,
}

/// What one scene counted, and what was wrong.
#[derive(Default, Serialize)]
struct Finding {
    #[serde(serialize_with = "as_map")]
    counts: Vec<(&'static str, usize)>,
    misses: Vec<String>,
}

fn as_map<S: serde::Serializer>(
    counts: &[(&str, usize)],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(counts.iter().copied())
}

impl Finding {
    fn count(&mut self, name: &'static str, count: usize) {
        self.counts.push((name, count));
    }

    /// Counts something of which there should be `expected`.
    fn expect(&mut self, name: &'static str, count: usize, expected: usize) {
        self.count(name, count);
        if count != expected {
            self.misses
                .push(format!("{}: {count}, and should be {expected}", name.replace('_', " ")));
        }
    }
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let mut signals = Signals::listen()?;
    tokio::select! {
        result = rehearse(arguments) => result,
        _ = signals.next() => bail!("interrupted"),
    }
}

async fn rehearse(Arguments { seed, sql, json: as_json }: Arguments) -> Result<()> {
    let (seed, started) = (seed.unwrap_or_else(|| fastrand::u32(..1_000_000)), Instant::now());
    let read = |file: &PathBuf| {
        let text = std::fs::read_to_string(file)
            .with_context(|| format!("cannot read {}", file.display()))?;
        Ok((file.display().to_string(), text.trim_start_matches('\u{feff}').to_owned()))
    };
    let scripts: Vec<(String, String)> = sql.iter().map(read).collect::<Result<_>>()?;
    let rig = &mut Rig::start(seed, &scripts).await?;
    if !as_json {
        say(&format!("Drill with seed {seed}, on a throwaway Postgres.\n"));
    }
    let mut verdicts = Vec::new();
    let mut judge = |name, question, finding: Result<Finding>| {
        let broke = |error| Finding { misses: vec![format!("{error:#}")], ..Finding::default() };
        let finding = finding.unwrap_or_else(broke);
        let verdict = Verdict { name, question, passed: finding.misses.is_empty(), finding };
        if !as_json {
            show(&verdict);
        }
        verdicts.push(verdict);
    };
    judge("duplicates", "Is a duplicate a no-op?", scenes::duplicates(rig).await);
    judge("order", "Is the state right in any order?", scenes::order(rig).await);
    judge("failure", "Is a failure never acknowledged and lost?", scenes::failure(rig).await);
    judge(
        "slow_handler",
        "Do acknowledgements outrun a slow handler?",
        scenes::slow_handler(rig).await,
    );
    judge("forgery", "Is a forgery refused?", scenes::forgery(rig).await);
    judge("restart", "Does a restart lose nothing?", scenes::restart(rig).await);
    judge("dropped", "Does a dropped webhook lose nothing?", scenes::dropped(rig).await);
    judge("record", "Is every event on record?", scenes::record(rig).await);
    if !scripts.is_empty() {
        judge("handlers", "Do your handlers hold up?", scenes::handlers(rig).await);
    }

    let failed: Vec<_> =
        verdicts.iter().filter(|verdict| !verdict.passed).map(|verdict| verdict.name).collect();
    let seconds = (started.elapsed().as_secs_f64() * 10.0).round() / 10.0;
    match as_json {
        true => say_json(
            &json!({"seed": seed, "passed": failed.is_empty(), "seconds": seconds, "verdicts": verdicts}),
        )?,
        false => say(&format!(
            "\n{} of {} passed, in {seconds} s.",
            verdicts.len() - failed.len(),
            verdicts.len()
        )),
    }
    ensure!(
        failed.is_empty(),
        "the drill failed: {}; repeat it with --seed {seed}",
        failed.join(", ")
    );
    Ok(())
}

fn show(Verdict { question, passed, finding, .. }: &Verdict) {
    say(&format!("{}  {question}", if *passed { "PASS" } else { "FAIL" }));
    let counts =
        finding.counts.iter().map(|(name, count)| format!("{count} {}", name.replace('_', " ")));
    say(&format!("      {}", counts.collect::<Vec<_>>().join(", ")));
    for miss in finding.misses.iter().take(5) {
        say(&format!("      - {}", one_line(miss)));
    }
}
