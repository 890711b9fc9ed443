//! Whether the database can be migrated and written, and what in it needs attention.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::findings::{Findings, Verdict};
use crate::access;
use crate::cli::warnings::{self, Warning};
use crate::config::{Config, DatabaseUrl};
use crate::db::{Plans, Pool, migrate, schema};
use crate::health::{alerts, operations};
use crate::ingest::intake::Intake;
use crate::messages::recipients::{self, Listener};

const TIMEOUT: Duration = Duration::from_secs(10);

pub fn pool(database: &DatabaseUrl) -> Pool {
    Pool::new(database, 1, TIMEOUT, Plans::Fresh)
}

/// Returns the handlers and queues that it has.
pub async fn check(config: &Config, findings: &mut Findings) -> Result<Vec<Listener>> {
    let pool = pool(config.database()?);
    let missing = schema::missing(config.database()?).await?;
    if missing > 0 {
        return check_migrating(config, &pool, missing, findings).await.map(|()| Vec::new());
    }
    let intake = Intake::new(config.database()?, config.timeouts.commit);
    // After a commit that got no answer, the second try finds out whether a standby is the cause.
    if intake.probe().await.is_err() {
        intake.probe().await?;
    }
    ensure!(
        schema::is_durable(&pool).await?,
        "`fsync` is off, so a crash can lose acknowledged events"
    );
    findings.add(Verdict::Ok, "database", "writable, durable and up to date");

    for (name, function, callable) in schema::handlers(&pool).await? {
        let (verdict, finding) = match callable {
            true => (
                Verdict::Unknown,
                "can be called; only running it shows whether it may use its tables",
            ),
            false => (Verdict::Failure, "does not exist, or this role may not call it"),
        };
        findings.add(verdict, &format!("handler {name}"), format!("{function}(jsonb) {finding}"));
    }
    for row in operations::destination_health(&pool).await? {
        if row.pending > 0 && !config.destinations.iter().any(|one| one.name == row.destination) {
            let finding = format!(
                "it is not in this config, and has deliveries waiting: {}. If it is gone for good, call remove_destination",
                row.pending
            );
            findings.add(Verdict::Failure, &format!("destination {}", row.destination), finding);
        }
    }
    for (plan, product, source) in access::misnamed_products(&pool).await? {
        // A source that is yet to start is in the config, and not in the database.
        if !config.sources.contains_key(&source) {
            let finding =
                format!("`{product}` can never match, because there is no source named `{source}`");
            findings.add(Verdict::Failure, &format!("plan {plan}"), finding);
        }
    }
    for (subject, finding) in access::mistakes(&pool).await? {
        findings.add(Verdict::Failure, &subject, finding);
    }
    super::plans::check(config, &pool, findings).await?;
    for alert in alerts::list(&pool).await? {
        findings.add(Verdict::Warning, &format!("alert {}", alert.name), alert.detail);
    }
    for Warning { source, message } in warnings::find(&pool).await? {
        findings.add(Verdict::Warning, &format!("source {source}"), message);
    }
    let heard = schema::sources_with_webhooks(&pool).await?;
    for source in config.sources.keys().filter(|source| !heard.contains(source)) {
        findings.add(
            Verdict::Unknown,
            &format!("source {source}"),
            "no webhook has come yet to show that it can be verified",
        );
    }
    Ok(recipients::listeners(&pool).await?)
}

async fn check_migrating(
    config: &Config,
    server: &Pool,
    missing: usize,
    findings: &mut Findings,
) -> Result<()> {
    schema::missing(config.migrate_database()?).await?;
    let owner = pool(config.migrate_database()?);
    if let Some(obstacle) = migrate::obstacle(&owner).await? {
        findings.add(
            Verdict::Failure,
            "database",
            format!("it lacks migrations, and `migrate` will be refused: {obstacle}"),
        );
        return Ok(());
    }
    findings.add(
        Verdict::Ok,
        "database",
        format!("reachable; `serve` or `migrate` will apply migrations: {missing}"),
    );
    let (role, migrating_role) = (schema::role(server).await?, schema::role(&owner).await?);
    if role != migrating_role {
        let advice = format!(
            "once migrated, {role} needs its level: SELECT tallyhook.grant_access('{role}', 'server')"
        );
        findings.add(Verdict::Unknown, "database", advice);
    }
    findings.add(
        Verdict::Unknown,
        "database",
        "commits, handlers and queues are checked once it is migrated",
    );
    Ok(())
}
