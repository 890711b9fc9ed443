//! `tallyhook check`: tests everything that can be tested without changing anything.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use chrono::Utc;

use super::output::say;
use super::warnings::{self, Warning};
use crate::config::Config;
use crate::http::api_client::ApiError;
use crate::payload::one_line;
use crate::providers::{Account, Api};
use crate::reconcile::Upstream;
use crate::store::intake::Intake;
use crate::store::{Plans, Pool, alerts, operations, schema};

#[derive(Default)]
struct Report {
    failures: usize,
}

impl Report {
    fn add(&mut self, subject: &str, result: Result<String>) {
        self.failures += usize::from(result.is_err());
        say(&one_line(&match result {
            Ok(finding) => format!("ok    {subject}: {finding}"),
            Err(error) => format!("FAIL  {subject}: {error:#}"),
        }));
    }
}

pub async fn run(config: &Config) -> Result<()> {
    let mut report = Report::default();
    let (sources, destinations) = (config.sources.len(), config.destinations.len());
    let counted = format!("sources: {sources}, destinations: {destinations}");
    report.add("config", config.require_sources().map(|()| counted));
    config
        .ignored_parameters()
        .iter()
        .for_each(|sentence| say(&format!("warn  config: {sentence}")));
    if let Err(error) = database(config, &mut report).await {
        report.add("database", Err(error));
    }
    for (name, source) in &config.sources {
        let subject = format!("source {name}");
        if let Some(advice) = source.provider().advice(&source.reader.options) {
            say(&format!("warn  {subject}: {advice}"));
        }
        match &source.reconciliation {
            Some(settings) => {
                api(
                    &subject,
                    &*Upstream::connect(source, settings)?.api,
                    settings.balance,
                    &mut report,
                )
                .await
            }
            None if source.provider().api().is_some() => {
                report.add(&subject, Ok("no `api_key`, so lost webhooks will not heal".into()))
            }
            None => report.add(&subject, Ok(format!("provider {}", source.provider_name))),
        }
    }
    ensure!(report.failures == 0, "checks failed: {}", report.failures);
    Ok(())
}

async fn database(config: &Config, report: &mut Report) -> Result<()> {
    let missing = schema::missing(config.database()?).await?;
    if missing > 0 {
        schema::missing(config.migrate_database()?).await?;
        let finding = format!("reachable; `serve` or `migrate` will apply migrations: {missing}");
        report.add("database", Ok(finding));
        return Ok(());
    }
    let pool = Pool::new(config.database()?, 1, Duration::from_secs(10), Plans::Fresh);
    let intake = Intake::new(config.database()?, config.timeouts.commit);
    // After a commit that got no answer, the second try finds out whether a standby is the cause.
    if intake.probe().await.is_err() {
        intake.probe().await?;
    }
    ensure!(
        schema::is_durable(&pool).await?,
        "`fsync` is off, so a crash can lose acknowledged events"
    );
    report.add("database", Ok("writable, durable and up to date".into()));

    for (name, function, callable) in schema::handlers(&pool).await? {
        let gone = || anyhow!("{function}(jsonb) does not exist, or this role may not call it");
        report.add(&format!("handler {name}"), callable.then(|| function.clone()).ok_or_else(gone));
    }
    for row in operations::destination_health(&pool).await? {
        if row.pending > 0 && !config.destinations.iter().any(|one| one.name == row.destination) {
            let error =
                anyhow!("it is not in this config, and has deliveries waiting: {}", row.pending);
            report.add(&format!("destination {}", row.destination), Err(error));
        }
    }
    for alert in alerts::list(&pool).await? {
        say(&one_line(&format!("warn  alert {}: {}", alert.name, alert.detail)));
    }
    for Warning { source, message } in warnings::find(&pool).await? {
        say(&one_line(&format!("warn  source {source}: {message}")));
    }
    Ok(())
}

/// Each kind needs a permission of its own.
async fn api(subject: &str, api: &dyn Api, reads_balance: bool, report: &mut Report) {
    if !api.has_own_account() {
        return report
            .add(subject, Ok("an organization's key is not tried without `account`".into()));
    }
    let (failures, account) = (report.failures, Account::default());
    let mut listings = api.all_listings();
    listings.dedup_by(|a, b| a.split('?').next() == b.split('?').next());
    let last_minute = || Utc::now() - Duration::from_mins(1)..=Utc::now();
    if let Some(balance) = api.balance().filter(|_| reads_balance) {
        listings.extend([balance.entries_in(last_minute()), balance.payouts_in(last_minute())]);
    }
    for listing in [None].into_iter().chain(listings.iter().map(Some)) {
        let error = match listing {
            None => api.list_events(&account, last_minute(), None).await.err(),
            Some(listing) => match api.list(&account, listing, None).await {
                Err(error) if error.is_refusal() && api.is_optional(listing) => {
                    say(&one_line(&format!(
                        "warn  {subject}: a backfill will go without a list: {error}"
                    )));
                    None
                }
                page => page.err(),
            },
        };
        let others_may_work = matches!(error, None | Some(ApiError::Forbidden { .. }));
        error.into_iter().for_each(|error| report.add(subject, Err(error.into())));
        if !others_may_work {
            break;
        }
    }
    if report.failures == failures {
        let balance = if reads_balance { ", and the balance" } else { "" };
        report.add(
            subject,
            Ok(format!("the API key reads events and every kind that has a table{balance}")),
        );
    }
}
