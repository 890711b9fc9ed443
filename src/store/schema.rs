//! Migrations, and what must hold before a replica starts.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sqlx::postgres::PgConnectOptions;
use sqlx::{Connection, query};

use super::{Error, Plans, Pool, connect};
use crate::billing::Timestamp;

const MIGRATE_TIMEOUT: Duration = Duration::from_mins(15);
/// A database that starts beside us gets this long.
const START_PATIENCE: Duration = Duration::from_secs(5);

/// The versions of the migrations that the database lacks, once it is known to be usable.
pub async fn missing(options: &PgConnectOptions) -> Result<Vec<i64>> {
    let pool = Pool::new(options, 1, Duration::from_secs(10), Plans::Fresh);
    let started = std::time::Instant::now();
    let mut tx = loop {
        match pool.begin().await {
            Err(error @ Error::Connect(_)) if error.is(&["28", "3D"]) => bail!(error),
            Err(_) if started.elapsed() < START_PATIENCE => {
                tokio::time::sleep(Duration::from_millis(200)).await
            }
            tx => break tx?,
        }
    };
    let version: i32 =
        tx.value(query("SELECT current_setting('server_version_num')::int / 10000")).await?;
    ensure!(version >= 14, "tallyhook needs Postgres 14 or later, and this is {version}");
    let encoding: String = tx.value(query("SELECT current_setting('server_encoding')")).await?;
    ensure!(
        encoding == "UTF8",
        "tallyhook needs a database whose encoding is UTF8, and this one's is {encoding}"
    );

    let applied: Vec<i64> = match tx
        .value(query("SELECT ARRAY(SELECT version FROM tallyhook.migrations)"))
        .await
    {
        Err(error) if error.is(&["42P01", "3F000"]) => Vec::new(),
        Err(error) if error.is(&["42501"]) => bail!(
            "{error}; as the schema's owner, run SELECT tallyhook.grant_access('ROLE', 'server')"
        ),
        applied => applied?,
    };
    tx.rollback().await?;
    Ok(sqlx::migrate!()
        .iter()
        .map(|migration| migration.version)
        .filter(|version| !applied.contains(version))
        .collect())
}

pub async fn require_current(options: &PgConnectOptions) -> Result<()> {
    let missing = missing(options).await?.len();
    ensure!(
        missing == 0,
        "the database lacks {missing} of tallyhook's migrations; run `tallyhook migrate`"
    );
    Ok(())
}

/// Unlike `require_current`, any role may ask.
pub async fn require_installed(options: &PgConnectOptions) -> Result<()> {
    let pool = Pool::new(options, 1, Duration::from_secs(10), Plans::Fresh);
    let installed = pool.value(query("SELECT to_regnamespace('tallyhook') IS NOT NULL")).await?;
    ensure!(
        installed == Some(true),
        "the database has no tallyhook schema; run `tallyhook migrate`"
    );
    Ok(())
}

pub async fn is_durable(pool: &Pool) -> super::Result<bool> {
    Ok(pool.value(query("SELECT current_setting('fsync')::boolean")).await? == Some(true))
}

/// Returns how many migrations were missing. Replicas that start together take turns.
pub async fn migrate(options: &PgConnectOptions) -> Result<usize> {
    let missing = missing(options).await?.len();
    if missing > 0 {
        tokio::time::timeout(MIGRATE_TIMEOUT, apply(options))
            .await
            .context("migrating took over 15 minutes")??;
    }
    Ok(missing)
}

async fn apply(options: &PgConnectOptions) -> Result<()> {
    let mut connection = connect(options).await?;
    // Held until the connection closes. The class number spells "talm".
    query("SELECT pg_advisory_lock(1952541805, 0)").execute(&mut connection).await?;
    // `IF NOT EXISTS` would want the right to create schemas even where one was made for us.
    query("DO $$ BEGIN IF to_regnamespace('tallyhook') IS NULL THEN CREATE SCHEMA tallyhook; END IF; END $$")
        .execute(&mut connection)
        .await
        .map_err(Error::from)
        .context("cannot create the schema `tallyhook`")?;
    let mut migrator = sqlx::migrate!();
    migrator.dangerous_set_table_name("tallyhook.migrations");
    // The previous release keeps running, and restarting, on a newer schema.
    migrator.set_ignore_missing(true).set_locking(false);
    // One transaction, so that no function is ever open to PUBLIC.
    let mut tx = connection.begin().await?;
    migrator.run_direct(None, &mut *tx, false).await?;
    query("SELECT tallyhook.apply_grants()").execute(&mut *tx).await?;
    tx.commit().await?;
    Ok(connection.close().await?)
}

pub struct Registration<'a> {
    pub source: &'a str,
    pub provider: &'a str,
    pub since: Option<Timestamp>,
    pub reconcile_every: Option<Duration>,
}

/// Records a source. Unless given, `since` is its first start.
pub async fn register(pool: &Pool, source: Registration<'_>) -> Result<()> {
    let upsert = query(
        "INSERT INTO tallyhook.sources AS s (source, provider, since, reconcile_every)
         VALUES ($1, $2, coalesce($3, date_trunc('second', now())), make_interval(secs => $4))
         ON CONFLICT (source) DO UPDATE SET since = coalesce($3, s.since), reconcile_every = excluded.reconcile_every,
             provider = CASE WHEN s.last_received_at IS NULL THEN excluded.provider ELSE s.provider END,
             reconcile_error = CASE WHEN $4 IS NOT NULL THEN s.reconcile_error END
         RETURNING provider",
    );
    let every = source.reconcile_every.map(|every| every.as_secs_f64());
    let upsert = upsert.bind(source.source).bind(source.provider).bind(source.since).bind(every);
    let recorded: String = pool.value(upsert).await?.unwrap_or_default();
    ensure!(
        recorded == source.provider,
        "source `{}` holds {recorded} events, so its `provider` cannot become {}; use another name",
        source.source,
        source.provider
    );
    Ok(())
}

/// Fails unless a write could commit.
pub async fn probe(pool: &Pool) -> super::Result<()> {
    pool.execute(query("DELETE FROM tallyhook.events WHERE false")).await.map(drop)
}

/// Each SQL handler's name and function, and whether this role can call it.
pub async fn handlers(pool: &Pool) -> super::Result<Vec<(String, String, bool)>> {
    pool.rows(query(
        "SELECT h.name, h.function, EXISTS (
             SELECT FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
             WHERE format('%I.%I', n.nspname, p.proname) = h.function AND oidvectortypes(p.proargtypes) = 'jsonb'
                 AND has_schema_privilege(n.oid, 'USAGE') AND has_function_privilege(p.oid, 'EXECUTE'))
         FROM tallyhook.handlers h ORDER BY h.name",
    ))
    .await
}
