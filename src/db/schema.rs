//! What must hold before a replica starts.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use sqlx::query;

use super::{Error, Plans, Pool, migrate};
use crate::billing::{Books, Timestamp};
use crate::config::{DatabaseUrl, Source};

/// A database that starts beside us gets this long.
const START_TIMEOUT: Duration = Duration::from_secs(5);

/// How many migrations the database lacks, once it is known to be usable.
pub async fn missing(url: &DatabaseUrl) -> Result<usize> {
    let pool = Pool::new(url, 1, Duration::from_secs(10), Plans::Fresh);
    let started = std::time::Instant::now();
    let mut tx = loop {
        match pool.begin().await {
            Err(error @ Error::Connect(_)) if error.is(&["28", "3D"]) => bail!(error),
            Err(_) if started.elapsed() < START_TIMEOUT => {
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

    let missing = match migrate::count_missing(&mut tx).await {
        Err(error) if error.downcast_ref().is_some_and(|error: &Error| error.is(&["42501"])) => {
            bail!(
                "{error}; as the schema's owner, run SELECT tallyhook.grant_access('ROLE', 'server')"
            )
        }
        missing => missing?,
    };
    tx.rollback().await?;
    Ok(missing)
}

/// Returns how many migrations were missing. Replicas that start together take turns.
pub async fn migrate(url: &DatabaseUrl) -> Result<usize> {
    let missing = missing(url).await?;
    if missing > 0 {
        migrate::apply(url).await?;
    }
    Ok(missing)
}

pub async fn require_current(url: &DatabaseUrl) -> Result<()> {
    let missing = missing(url).await?;
    ensure!(
        missing == 0,
        "the database lacks {missing} of tallyhook's migrations; run `tallyhook migrate`"
    );
    Ok(())
}

/// Unlike `require_current`, any role may ask.
pub async fn require_installed(url: &DatabaseUrl) -> Result<()> {
    let pool = Pool::new(url, 1, Duration::from_secs(10), Plans::Fresh);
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

#[derive(Serialize)]
pub struct Registration<'a> {
    pub source: &'a str,
    pub provider: &'a str,
    pub since: Option<Timestamp>,
    pub reconcile_seconds: Option<f64>,
    pub books: Option<Books>,
    pub reading: Option<String>,
}

impl<'a> From<&'a Source> for Registration<'a> {
    fn from(source: &'a Source) -> Self {
        Self {
            source: &source.name,
            provider: source.provider_name,
            since: source.since,
            reconcile_seconds: source
                .reconciliation
                .as_ref()
                .map(|one| one.events_every.as_secs_f64()),
            books: source.provider().books(&source.reader.options),
            reading: source.provider().reading(&source.reader.options),
        }
    }
}

/// Records a source. Unless given, `since` is its first start.
pub async fn register(pool: &Pool, source: Registration<'_>) -> Result<()> {
    let renamed = query("SELECT source FROM tallyhook.former_names WHERE name = $1");
    if let Some(name) = pool.value::<String>(renamed.bind(source.source)).await? {
        bail!(
            "source `{}` has been renamed to `{name}`; give it that name in the config",
            source.source
        );
    }
    let upsert = query(
        "INSERT INTO tallyhook.sources AS s (source, provider, since, reconcile_every, books, reading, rebuilt_reading)
         VALUES ($1, $2, coalesce($3, date_trunc('second', now())), make_interval(secs => $4), $5, $6, $6)
         ON CONFLICT (source) DO UPDATE SET since = coalesce($3, s.since), reconcile_every = excluded.reconcile_every,
             provider = CASE WHEN s.last_received_at IS NULL THEN excluded.provider ELSE s.provider END,
             (books, reading) = (
                 SELECT CASE WHEN is_its THEN excluded.books ELSE s.books END, CASE WHEN is_its THEN $6 ELSE s.reading END
                 FROM (SELECT s.provider = $2 OR s.last_received_at IS NULL) p(is_its)),
             reconcile_error = CASE WHEN $4 IS NOT NULL THEN s.reconcile_error END
         RETURNING provider",
    );
    let upsert = upsert
        .bind(source.source)
        .bind(source.provider)
        .bind(source.since)
        .bind(source.reconcile_seconds);
    let upsert = upsert.bind(source.books.map(sqlx::types::Json)).bind(&source.reading);
    let recorded: String = pool.value(upsert).await?.unwrap_or_default();
    ensure!(
        recorded == source.provider,
        "source `{}` holds {recorded} events, so its `provider` cannot become {}; use another name",
        source.source,
        source.provider
    );
    Ok(())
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

pub async fn role(pool: &Pool) -> super::Result<String> {
    Ok(pool.value(query("SELECT current_user::text")).await?.unwrap_or_default())
}

pub async fn sources_with_webhooks(pool: &Pool) -> super::Result<Vec<String>> {
    let select = query(
        "SELECT ARRAY(SELECT source FROM tallyhook.sources WHERE last_received_at IS NOT NULL)",
    );
    Ok(pool.value(select).await?.unwrap_or_default())
}
