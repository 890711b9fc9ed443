//! Brings the schema up to date while other replicas go on serving.
//!
//! Tables change through `migrations/`, each file once and in a transaction of its own. Views and
//! functions live beside their features' Rust. When any of them changes they are all replaced, in the
//! transaction of the last migration.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use sha2::{Digest, Sha384};
use sqlx::{AssertSqlSafe, Connection, query, query_scalar, raw_sql};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::lock_order::LockOrder;
use super::locks::{self, Lock};
use super::{Error, Plans, Pool, Tx, connect, constants};
use crate::config::DatabaseUrl;

macro_rules! files {
    ($folder:literal: $($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../", $folder, "/", $name, ".sql")))),*]
    };
}

/// By name. Never edit one that has been released.
const MIGRATIONS: &[(&str, &str)] = files!("migrations":
    "0001_events", "0002_billing", "0003_effects", "0004_reconciliation",
    "0005_operations", "0006_comments", "0007_formats_and_lanes", "0008_access_and_consumers", "0009_books",
    "0010_indexes", "0011_console", "0012_email_index", "0013_tables", "0014_columns", "0015_indexes",
    "0016_handover", "0017_rows", "0018_jobs"
);
/// In the order in which they depend on each other.
const DEFINITIONS: &[(&str, &str)] = files!("src":
    "db/arguments", "state/identity", "sources/accounts", "state/events", "ingest/intake", "ingest/secrets", "state/views",
    "jobs/jobs", "jobs/order", "jobs/dead_letters", "apply/queue",
    "messages/recipients", "messages/messages", "messages/queues", "handlers/handlers",
    "access/history", "orders/evidence", "access/evidence", "access/users", "access/tokens", "access/terms", "access/plans", "access/grants",
    "access/teams", "access/questions", "credits/cycles", "credits/balances", "credits/spends", "access/summary", "access/browser",
    "access/subscribers", "checkout/customers", "checkout/links", "access/checkouts", "access/upgrade",
    "orders/orders", "access/announcements", "messages/past", "messages/second_chances", "books/books", "health/health", "health/timeline", "sources/replicas", "sources/sources",
    "health/thresholds", "health/mistakes", "health/alerts", "health/progress", "erasure/erasure", "replica/pending",
    "console/support", "console/console", "db/overloads", "db/roles", "db/comments"
);
const RETIRED: &str = include_str!("retired.sql");
/// Rises with each release that changes one of those, so that an older binary leaves newer ones alone.
const REVISION: i32 = 4;

const TIMEOUT: Duration = Duration::from_hours(1);
/// Every other user of a table queues behind a migration that waits to lock it. This is how long
/// they may be held up, and `REST` is how long they then have to catch up.
const LOCK_TIMEOUT: Duration = Duration::from_millis(250);
const REST: Duration = Duration::from_secs(1);
const TURN_POLL: Duration = Duration::from_millis(100);
const WARN_EVERY: Duration = Duration::from_secs(10);

/// `IF NOT EXISTS` would want the right to create schemas even where one was made for us.
const CREATE_HISTORY: &str = "
    DO $$ BEGIN IF to_regnamespace('tallyhook') IS NULL THEN CREATE SCHEMA tallyhook; END IF; END $$;
    CREATE TABLE tallyhook.migrations (
        version bigint PRIMARY KEY,
        description text NOT NULL,
        installed_on timestamptz NOT NULL DEFAULT now(),
        success boolean NOT NULL,
        checksum bytea NOT NULL,
        execution_time bigint NOT NULL
    )";

/// No new function is open to PUBLIC by itself, and a running replica can use each new table at once.
const APPLY_GRANTS: &str = "
    DO $$ BEGIN
        REVOKE ALL ON ALL FUNCTIONS IN SCHEMA tallyhook FROM PUBLIC;
        IF to_regproc('tallyhook.apply_grants') IS NOT NULL THEN PERFORM tallyhook.apply_grants(); END IF;
    END $$";

#[derive(Clone, Copy)]
struct Migration {
    version: i64,
    name: &'static str,
    sql: &'static str,
}

/// What the database lacks.
struct Missing {
    history: bool,
    migrations: Vec<Migration>,
    definitions: bool,
    /// What is no longer defined has yet to be dropped.
    retirement: bool,
}

enum Progress {
    Done,
    Made,
    /// Another replica is migrating.
    NotOurTurn,
}

/// What the database records once the definitions are replaced, and once the retired ones are gone too.
fn checksums_of_definitions() -> [Vec<u8>; 2] {
    let all = DEFINITIONS.iter().fold(constants::functions(), |all, (_, sql)| all + sql);
    [checksum(&all), checksum(&(all + RETIRED))]
}

fn checksum(sql: &str) -> Vec<u8> {
    Sha384::digest(sql).to_vec()
}

async fn has_table(tx: &mut Tx<'_>, name: &str) -> Result<bool> {
    // Unlike `to_regclass`, this sees what another replica committed since our transaction began.
    let select = query(
        "SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = 'tallyhook' AND tablename = $1)",
    );
    Ok(tx.value(select.bind(name)).await?)
}

async fn find_missing(tx: &mut Tx<'_>) -> Result<Missing> {
    let history = !has_table(tx, "migrations").await?;
    let applied: Vec<(i64, Vec<u8>)> = match history {
        true => Vec::new(),
        false => tx.rows(query("SELECT version, checksum FROM tallyhook.migrations")).await?,
    };
    let mut migrations = Vec::new();
    for (&(name, sql), version) in MIGRATIONS.iter().zip(1..) {
        match applied.iter().find(|(applied, _)| *applied == version) {
            Some((_, stored)) => ensure!(
                *stored == checksum(sql),
                "the database's migration {name} differs from this build's, so another build made it"
            ),
            None => migrations.push(Migration { version, name, sql }),
        }
    }
    let recorded: Option<(i32, Vec<u8>)> = match has_table(tx, "definitions").await? {
        true => tx.rows(query("SELECT revision, checksum FROM tallyhook.definitions")).await?.pop(),
        false => None,
    };
    let ((revision, stored), [replaced, retired]) =
        (recorded.unwrap_or_default(), checksums_of_definitions());
    let retirement = revision < REVISION || revision == REVISION && stored != retired;
    let definitions = retirement && (revision, stored) != (REVISION, replaced);
    Ok(Missing { history, migrations, definitions, retirement })
}

/// A change to views and functions alone counts as one.
pub async fn count_missing(tx: &mut Tx<'_>) -> Result<usize> {
    let missing = find_missing(tx).await?;
    Ok(missing.migrations.len().max(missing.retirement.into()))
}

pub async fn apply(url: &DatabaseUrl) -> Result<()> {
    let pool = Pool::new(url, 2, TIMEOUT, Plans::Fresh).with_lock_timeout(LOCK_TIMEOUT);
    let (order, mut warned) = (LockOrder::default(), None::<Instant>);
    let all_steps = async {
        loop {
            match step(&pool, url, &order).await {
                Ok(Progress::Done) => return Ok(()),
                Ok(Progress::Made) => {}
                Ok(Progress::NotOurTurn) => sleep(TURN_POLL).await,
                Err(error) if error.downcast_ref().is_some_and(is_contention) => {
                    if warned.is_none_or(|at| at.elapsed() > WARN_EVERY) {
                        warned = Some(Instant::now());
                        let pids = lock_holders(&pool).await.unwrap_or_default();
                        warn!(
                            ?pids,
                            "Waiting to migrate until other transactions let go of tallyhook's tables"
                        );
                    }
                    sleep(REST).await;
                }
                Err(error) => return Err(error),
            }
        }
    };
    let ended = CancellationToken::new();
    let all_steps = timeout(TIMEOUT, all_steps).inspect(|_| ended.cancel());
    tokio::join!(all_steps, order.learn(&pool, &ended)).0.context("migrating took over an hour")?
}

/// Why Postgres would refuse this pool's role the migrations, if it would.
pub async fn obstacle(pool: &Pool) -> Result<Option<String>, Error> {
    let select = query(
        "SELECT CASE
             WHEN current_setting('transaction_read_only')::boolean THEN 'the database is read-only, or a standby'
             WHEN schema IS NULL THEN CASE WHEN NOT has_database_privilege(current_database(), 'CREATE') THEN format(
                 'the role %1$I may not create a schema. Set `database.migrate_url`, or run: CREATE SCHEMA tallyhook AUTHORIZATION %1$I',
                 current_user) END
             WHEN other_owner IS NOT NULL THEN format(
                 'the role %I does not own the tables and functions. Set `database.migrate_url` to connect as %s', current_user, other_owner)
             WHEN NOT (has_schema_privilege(schema, 'CREATE') AND has_schema_privilege(schema, 'USAGE')) THEN format(
                 'the role %I may not create tables in the schema tallyhook. Set `database.migrate_url` to connect as its owner', current_user)
             WHEN to_regclass('tallyhook.migrations') IS NULL AND EXISTS (SELECT FROM pg_class WHERE relnamespace = schema)
                 THEN 'the schema tallyhook has tables that tallyhook did not make'
         END
         FROM to_regnamespace('tallyhook') schema, LATERAL (
             SELECT min(owner::regrole::text) FROM (
                 SELECT relowner FROM pg_class WHERE relnamespace = schema UNION SELECT proowner FROM pg_proc WHERE pronamespace = schema
             ) owners(owner) WHERE NOT pg_has_role(owner, 'USAGE')
         ) others(other_owner)",
    );
    Ok(pool.value(select).await?.flatten())
}

fn is_contention(error: &Error) -> bool {
    error.is_lock_timeout() || error.is_deadlock()
}

async fn lock_holders(pool: &Pool) -> Option<Vec<i32>> {
    let select = query(
        "SELECT ARRAY(SELECT DISTINCT pid FROM pg_locks l JOIN pg_class c ON c.oid = l.relation
         WHERE c.relnamespace = 'tallyhook'::regnamespace AND granted AND pid IS NOT NULL
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))",
    );
    pool.value(select).await.ok()?
}

async fn step(pool: &Pool, url: &DatabaseUrl, order: &LockOrder) -> Result<Progress> {
    let mut tx = pool.begin().await?;
    let progress = match locks::try_take(&mut tx, Lock::Migrate).await? {
        true => step_in_turn(&mut tx, url, order).await,
        false => Ok(Progress::NotOurTurn),
    };
    match progress {
        Ok(_) => tx.commit().await?,
        // A pooler would keep the transaction of a connection that only closed.
        Err(_) => drop(tx.rollback().await),
    }
    progress
}

async fn step_in_turn(tx: &mut Tx<'_>, url: &DatabaseUrl, order: &LockOrder) -> Result<Progress> {
    let missing = find_missing(tx).await?;
    if missing.migrations.is_empty() && !missing.retirement {
        return Ok(Progress::Done);
    }
    tx.script(order.statements_for(missing.migrations.len() + usize::from(missing.definitions)))
        .await?;
    if missing.history {
        tx.script(CREATE_HISTORY.into()).await.context("cannot create the schema `tallyhook`")?;
    }
    if let Some(&migration) = missing.migrations.first() {
        run(tx, url, migration)
            .await
            .with_context(|| format!("in migration {}", migration.name))?;
    }
    let record =
        query("UPDATE tallyhook.definitions SET revision = $1, checksum = $2").bind(REVISION);
    let [replaced, retired] = checksums_of_definitions();
    if missing.migrations.len() <= 1 && find_missing(tx).await?.definitions {
        tx.script(constants::functions()).await?;
        for (name, sql) in DEFINITIONS {
            tx.script(sql.to_string()).await.with_context(|| format!("in {name}.sql"))?;
        }
        tx.execute(record.bind(replaced)).await?;
    } else if missing.migrations.is_empty() {
        tx.script(RETIRED.into()).await.context("in retired.sql")?;
        tx.execute(record.bind(retired)).await?;
    }
    tx.script(APPLY_GRANTS.into()).await?;
    Ok(Progress::Made)
}

async fn run(tx: &mut Tx<'_>, url: &DatabaseUrl, migration: Migration) -> Result<()> {
    let (Migration { version, name, sql }, started) = (migration, Instant::now());
    if !sql.starts_with("-- no-transaction") {
        tx.script(sql.into()).await?;
    } else if tx.value(query("SELECT NOT EXISTS (SELECT FROM tallyhook.sources)")).await? {
        // No replica has run yet. A concurrent build would wait for any long query in the database.
        tx.script(sql.replace(" CONCURRENTLY", "")).await?;
    } else {
        // This transaction only holds our turn meanwhile.
        tx.script(format!(
            "SET LOCAL idle_in_transaction_session_timeout = {}",
            TIMEOUT.as_millis()
        ))
        .await?;
        build_indexes(url, sql).await?;
    }
    let insert = query(
        "INSERT INTO tallyhook.migrations (version, description, success, checksum, execution_time)
         VALUES ($1, $2, true, $3, $4)",
    );
    let insert = insert.bind(version).bind(name[5..].replace('_', " ")).bind(checksum(sql));
    tx.execute(insert.bind(started.elapsed().as_nanos() as i64)).await?;
    if version == MIGRATIONS.len() as i64 {
        // New columns need their comments, and may belong in views.
        tx.execute(query("UPDATE tallyhook.definitions SET checksum = ''")).await?;
    }
    Ok(())
}

/// Runs statements one by one, outside any transaction. None of them blocks reads or writes.
async fn build_indexes(url: &DatabaseUrl, sql: &'static str) -> Result<(), Error> {
    let mut connection = connect(url).await?;
    // A build that was interrupted leaves an invalid index, which `IF NOT EXISTS` would accept.
    let leftovers: Vec<String> = query_scalar(
        "SELECT format('DROP INDEX CONCURRENTLY IF EXISTS tallyhook.%I', relname)
         FROM pg_index JOIN pg_class c ON c.oid = indexrelid
         WHERE relnamespace = 'tallyhook'::regnamespace AND NOT indisvalid
             AND strpos($1, 'IF NOT EXISTS ' || relname) > 0",
    )
    .bind(sql)
    .fetch_all(&mut connection)
    .await?;
    for statement in leftovers.iter().map(String::as_str).chain(sql.split_terminator(";\n")) {
        raw_sql(AssertSqlSafe(statement)).execute(&mut connection).await?;
    }
    Ok(connection.close().await?)
}

#[test]
fn every_file_is_listed_and_numbered_in_order() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let list = |folder: &std::path::Path| folder.read_dir().into_iter().flatten().flatten();
    assert_eq!(list(&root.join("migrations")).count(), MIGRATIONS.len());
    let files = list(&root.join("src")).flat_map(|feature| list(&feature.path()));
    let definitions = files.filter(|file| file.path().extension().is_some_and(|end| end == "sql"));
    assert_eq!(definitions.count(), DEFINITIONS.len() + [RETIRED].len());
    for ((name, _), version) in MIGRATIONS.iter().zip(1..) {
        assert!(name.starts_with(&format!("{version:04}_")), "{name}");
    }
}
