//! `tallyhook drill`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::output::{say, say_json};
use crate::payload::one_line;
use crate::replica::signals::Signals;
use crate::sample::Processor;
use crate::sandbox::drill::{self, Verdict};

#[derive(clap::Args)]
pub struct Arguments {
    /// The processor whose events are played
    #[arg(long, value_enum, value_name = "NAME", default_value = "stripe", ignore_case = true)]
    provider: Processor,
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

pub async fn run(arguments: Arguments) -> Result<()> {
    let mut signals = Signals::listen()?;
    tokio::select! {
        result = rehearse(arguments) => result,
        _ = signals.next() => bail!("interrupted"),
    }
}

async fn rehearse(Arguments { provider, seed, sql, json: as_json }: Arguments) -> Result<()> {
    let (seed, started) = (seed.unwrap_or_else(|| fastrand::u32(..1_000_000)), Instant::now());
    let read = |file: &PathBuf| {
        let text = std::fs::read_to_string(file)
            .with_context(|| format!("cannot read {}", file.display()))?;
        Ok((file.display().to_string(), text.trim_start_matches('\u{feff}').to_owned()))
    };
    let scripts: Vec<(String, String)> = sql.iter().map(read).collect::<Result<_>>()?;
    if !as_json {
        say(&format!("Drill with seed {seed}, on a throwaway Postgres.\n"));
    }
    let report = |verdict: &Verdict| {
        if !as_json {
            show(verdict)
        }
    };
    let verdicts = drill::rehearse(provider, seed, &scripts, report).await?;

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
