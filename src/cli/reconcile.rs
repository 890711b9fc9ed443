//! `tallyhook reconcile` and `tallyhook backfill`. They store events, and the server's workers
//! apply those, since only the server has all the handlers and destinations.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::output::{say, say_json};
use crate::config::{Config, Reconciliation, Source};
use crate::db::{Pool, schema};
use crate::reconcile::{self, Job, Pass, Summary, Upstream, await_workers, sweeps};
use crate::replica::context::{Context, POLL_EVERY};
use crate::replica::signals::Signals;
use crate::server::register_sources;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this source [default: each that has an `api_key`]
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(config: Config, job: Job, arguments: Arguments) -> Result<()> {
    crate::replica::logging::start(&config);
    config.require_sources()?;
    let context = Context::new(config);
    let config = &context.config;
    let chosen = config.chosen_sources(arguments.source.as_deref())?;
    let keyed: Vec<_> =
        chosen.iter().filter_map(|one| Some((*one, one.reconciliation.as_ref()?))).collect();
    let advice = config.advice("STRIPE_API_KEY", "give the source an `api_key`");
    ensure!(!keyed.is_empty(), "no API key: {advice}");
    schema::require_current(config.database()?).await?;
    register_sources(config).await?;

    Signals::listen()?.cancel_on_next(context.stopping.clone());
    let pool = reconcile::pool(&super::own_pool(config)?);
    let (mut reports, mut failures) = (Vec::new(), Vec::new());
    for (source, settings) in keyed {
        let (summary, result) = sweep(&context, &pool, source, settings, job).await?;
        let (name, finished) = (&source.name, result.is_ok());
        let waiting = *result.as_ref().unwrap_or(&0);
        let mut report = json!(summary);
        (report["source"], report["finished"], report["waiting"]) =
            (json!(name), json!(finished), json!(waiting));
        reports.push(report);
        if !arguments.json {
            say(&format!("{name}: {}", describe(&summary, job)));
            if waiting > 0 {
                say(&format!("{name}: {waiting} events wait for `tallyhook serve` to apply them"));
            }
        }
        failures
            .extend(result.err().map(|error| format!("source {name} did not finish: {error:#}")));
    }
    if arguments.json {
        say_json(&reports)?;
    }
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

/// A sweep that finished says how many events no worker has applied.
async fn sweep(
    context: &Context,
    pool: &Pool,
    source: &Source,
    settings: &Reconciliation,
    job: Job,
) -> Result<(Summary, Result<i64>)> {
    // No API says how many objects there are, so the bar has counts and no end.
    let style = ProgressStyle::with_template("{spinner} {prefix} [{elapsed}] {wide_msg}")?;
    let bar = ProgressBar::new_spinner().with_style(style).with_prefix(source.name.clone());
    bar.enable_steady_tick(POLL_EVERY);
    bar.set_message("waiting for another sweep to end");
    let lease = loop {
        if let Some(lease) = sweeps::take_lease(pool, &source.name, Duration::ZERO).await? {
            break lease;
        }
        ensure!(context.rest(POLL_EVERY * 2).await, "interrupted");
    };
    let progress = |summary: &Summary| bar.set_message(describe(summary, job));
    let upstream = Upstream::connect(source, settings)?;
    let mut pass = Pass::new(context, pool, source, settings, &upstream, &lease, &progress);
    progress(&pass.summary);
    let finish = async {
        let swept = pass.run(job).await;
        bar.set_message("waiting for the workers");
        let applied = context.stopping.run_until_cancelled(await_workers(pool, &source.name)).await;
        swept?;
        Ok(applied.context("interrupted")??)
    };
    let result = finish.await;
    bar.finish_and_clear();
    Ok((pass.summary, result))
}

fn describe(summary: &Summary, job: Job) -> String {
    let Summary { events_listed, recovered, objects_read, differences, not_found, .. } = summary;
    let mut objects = format!("{objects_read} objects read, {differences} new or different");
    if summary.lists_skipped + summary.objects_skipped > 0 {
        objects += &format!(
            ", {} objects and {} lists skipped",
            summary.objects_skipped, summary.lists_skipped
        );
    }
    let requests = match summary.payments_fetched {
        0 => summary.requests.to_string(),
        count => format!("{count} payments fetched to prove the ledger; {}", summary.requests),
    };
    match job {
        Job::Backfill => format!("{objects}; {requests} requests"),
        _ => format!(
            "{events_listed} events listed, {recovered} recovered; {objects}, {not_found} not found; {requests} requests"
        ),
    }
}
