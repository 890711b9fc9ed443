//! A database of the test's own, and a server on it.

use std::ops::Deref;
use std::sync::Arc;

use nix::sys::resource::Resource::RLIMIT_NOFILE;
use nix::sys::resource::{getrlimit, setrlimit};
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, Column, Connection, PgConnection, PgPool, Row, TypeInfo};
use tallyhook::internal::{Postgres, replica};
use tempfile::NamedTempFile;
use tokio::process::Command;
use tokio::sync::{Mutex, OnceCell};

use super::*;

pub const SECRET: &str = "whsec_dGVzdC1vbmx5LW5vdC1yZWFs";
pub const TOKEN: &str = "admin-token-for-tests";

/// `pg_locks` shows every test's database, and copies of one template share their tables' numbers.
const OUR_LOCKS: &str = "CREATE VIEW our_locks AS SELECT * FROM pg_locks
    WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())";

static SHARED: OnceCell<Arc<Postgres>> = OnceCell::const_new();
static CHECKING: Mutex<()> = Mutex::const_new(());
static TEMPLATE: OnceCell<String> = OnceCell::const_new();

async fn shared_postgres() -> Arc<Postgres> {
    let start = async || {
        // Some tests hold a thousand connections.
        let (soft, hard) = getrlimit(RLIMIT_NOFILE).unwrap();
        setrlimit(RLIMIT_NOFILE, soft.max(10_000).min(hard), hard).unwrap();
        let postgres = Postgres::throwaway().await.unwrap();
        // It never crashes, and no database is in use for long enough to need a vacuum.
        for setting in ["fsync", "full_page_writes", "autovacuum"] {
            switch(&postgres, setting, "off").await;
        }
        Arc::new(postgres)
    };
    SHARED.get_or_init(start).await.clone()
}

async fn switch(postgres: &Postgres, setting: &str, value: &str) {
    let mut admin = PgConnection::connect(&postgres.url("postgres")).await.unwrap();
    let alter = format!("ALTER SYSTEM SET {setting} = {value}");
    sqlx::raw_sql(AssertSqlSafe(alter)).execute(&mut admin).await.unwrap();
    let has_it = "SELECT pg_reload_conf() AND current_setting($1) = $2";
    until("Postgres has reloaded", async || {
        sqlx::query_scalar(has_it).bind(setting).bind(value).fetch_one(&mut admin).await.unwrap()
    })
    .await;
}

/// When a handler runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// In its event's transaction.
    Inside,
    AfterCommit,
}

/// Makes two tests of each of these functions, which take a `Mode`.
#[macro_export]
macro_rules! in_both_modes {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn inside() {
                super::$test(super::Inside).await;
            }

            #[tokio::test]
            async fn after_commit() {
                super::$test(super::AfterCommit).await;
            }
        }
    )*};
}

pub struct Database {
    pub pool: PgPool,
    pub url: String,
    pub postgres: Arc<Postgres>,
    pub config: NamedTempFile,
}

/// How a command ended, with both of its outputs.
pub struct Ran {
    pub ok: bool,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub async fn of(command: &mut Command) -> Self {
        let output = command.kill_on_drop(true).output().await.unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|b| String::from_utf8_lossy(&b).into());
        Self { ok: output.status.success(), out, err }
    }

    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.ok, "{}{}", self.out, self.err);
        self.out
    }

    #[track_caller]
    pub fn failure(self) -> String {
        assert!(!self.ok, "it succeeded: {}", self.out);
        self.out + &self.err
    }
}

impl Database {
    pub async fn new(settings: &str) -> Self {
        Self::on(shared_postgres().await, "template1", settings).await
    }

    /// With the schema in place and no server. Copying a database is far quicker than migrating one.
    pub async fn migrated(settings: &str) -> Self {
        let migrate = async || {
            let database = Self::new("").await;
            database.run(&["migrate"]).await.success();
            database.sql(OUR_LOCKS).await;
            // Migrating leaves many dead rows in these, which every copy would read.
            database.sql("VACUUM FULL pg_attribute, pg_class, pg_depend, pg_description, pg_proc, pg_rewrite").await;
            database.pool.close().await;
            database.url.rsplit('/').next().unwrap().to_owned()
        };
        Self::on(shared_postgres().await, TEMPLATE.get_or_init(migrate).await, settings).await
    }

    /// On a Postgres that the test may stop.
    pub async fn alone(settings: &str) -> Self {
        Self::on(Arc::new(Postgres::throwaway().await.unwrap()), "template1", settings).await
    }

    async fn on(postgres: Arc<Postgres>, template: &str, settings: &str) -> Self {
        let name = format!("test_{}", fastrand::u64(..));
        let mut admin = PgConnection::connect(&postgres.url("postgres")).await.unwrap();
        let create = AssertSqlSafe(format!("CREATE DATABASE {name} TEMPLATE {template}"));
        sqlx::raw_sql(create).execute(&mut admin).await.unwrap();
        let url = postgres.url(&name);
        let options =
            format!("{url}?application_name=test&options=-c%20search_path%3Dpublic,tallyhook");
        let pool = PgPoolOptions::new().max_connections(4).connect_lazy(&options).unwrap();
        let database = Self { pool, url, postgres, config: NamedTempFile::new().unwrap() };
        database.configure(settings);
        database
    }

    /// `settings` are TOML. A dotted key among them replaces the usual value.
    pub fn configure(&self, settings: &str) {
        let usual = [
            ("database.url", &*self.url),
            ("server.listen", "127.0.0.1:0"),
            ("server.drain", "0s"),
            ("admin.listen", "127.0.0.1:0"),
            ("admin.token", TOKEN),
            ("worker.max_attempts", "3"),
            ("worker.retry_base", "10ms"),
            ("sources.stripe.provider", "stripe"),
            ("sources.stripe.secrets", SECRET),
            ("sources.stripe.since", "2020-01-01T00:00:00Z"),
        ];
        let kept = usual.iter().filter(|(key, _)| !settings.contains(&format!("{key} =")));
        let text: String = kept.map(|(key, value)| format!("{key} = \"{value}\"\n")).collect();
        std::fs::write(&self.config, text + settings).unwrap();
    }

    pub fn url_at(&self, addresses: &str) -> String {
        self.url.replace(&format!("127.0.0.1:{}", self.postgres.port), addresses)
    }

    /// Starts a standby, and makes every commit wait for it.
    pub async fn synchronous_standby(&self) -> Postgres {
        let standby = self.postgres.standby().await.unwrap();
        self.sql("ALTER SYSTEM SET synchronous_standby_names = '*'").await;
        self.sql("SELECT pg_reload_conf()").await;
        self.until("SELECT sync_state FROM pg_stat_replication", "sync").await;
        standby
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = replica::command(PROGRAM.as_ref(), self.config.path());
        command.args(arguments);
        command
    }

    pub async fn run(&self, arguments: &[&str]) -> Ran {
        let is_shared = SHARED.get().is_some_and(|shared| Arc::ptr_eq(shared, &self.postgres));
        if !is_shared || arguments[0] != "check" {
            return Ran::of(&mut self.command(arguments)).await;
        }
        // `check` fails a database that is not durable.
        let _turn = CHECKING.lock().await;
        switch(&self.postgres, "fsync", "on").await;
        let ran = Ran::of(&mut self.command(arguments)).await;
        switch(&self.postgres, "fsync", "off").await;
        ran
    }

    pub async fn replica(&self, flags: &[&str]) -> Replica {
        Replica::start(self.command(&["serve"]).args(flags)).await.unwrap()
    }

    pub async fn serve(self) -> App {
        App { server: self.replica(&[]).await, database: self }
    }

    /// A line for each row, with `|` between its values. A null is `NULL` and empty text is `''`, so
    /// that neither passes for no rows. `tallyhook` is on the search path.
    pub async fn try_sql(&self, sql: &str) -> Result<String, String> {
        let rows = sqlx::raw_sql(AssertSqlSafe(sql.to_owned())).fetch_all(&self.pool).await;
        let line = |row: &sqlx::postgres::PgRow| {
            let cell = |at| match row.get_unchecked::<Option<&str>, _>(at) {
                None => "NULL",
                Some("") if row.column(at).type_info().name() != "VOID" => "''",
                Some(text) => text,
            };
            (0..row.len()).map(cell).collect::<Vec<_>>().join("|")
        };
        let rows = rows.map_err(|error| error.to_string())?;
        Ok(rows.iter().map(line).collect::<Vec<_>>().join("\n"))
    }

    pub async fn sql(&self, sql: &str) -> String {
        self.try_sql(sql).await.unwrap_or_else(|error| panic!("{error}: {sql}"))
    }

    pub async fn check(&self, sql: &str, expected: &str) {
        assert_eq!(self.sql(sql).await, expected, "{sql}");
    }

    pub async fn until(&self, sql: &str, expected: &str) {
        let started = Instant::now();
        loop {
            let found = self.try_sql(sql).await;
            if found.as_deref() == Ok(expected) {
                return;
            }
            assert!(started.elapsed() < patience(), "{sql} gives {found:?}, not {expected:?}");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Waits until these are the alerts: names, in order and with spaces between.
    pub async fn await_alerts(&self, names: &str) {
        self.until(
            "SELECT string_agg(name, ' ' ORDER BY name) FROM alerts HAVING count(*) > 0",
            names,
        )
        .await;
    }

    /// Waits for a backlog of any size, as long as it keeps shrinking.
    pub async fn drain(&self) {
        const STUCK: &str = "SELECT now(), to_jsonb(e) - 'payload', to_jsonb(j) FROM events e
            LEFT JOIN jobs j ON j.event_row = e.id WHERE e.status = 'pending' ORDER BY e.id LIMIT 5";
        let (mut fewest, mut since) = (u64::MAX, Instant::now());
        while fewest > 0 {
            let began = Instant::now();
            let pending =
                self.try_sql("SELECT count(*) FROM events WHERE status = 'pending'").await;
            match pending.as_deref().map(|count| count.parse().unwrap()) {
                Ok(count) if count < fewest => (fewest, since) = (count, Instant::now()),
                _ if since.elapsed() < patience() => {}
                _ => panic!("{pending:?} events stay pending: {:?}", self.try_sql(STUCK).await),
            }
            // Counting a long backlog again and again would take the machine from the workers.
            let rest = if fewest > 10_000 { began.elapsed() * 10 } else { Duration::ZERO };
            tokio::time::sleep(rest + Duration::from_millis(fewest.min(20))).await;
        }
    }

    /// Stores events as ingest would, in one transaction and in order, so that they form a backlog.
    pub async fn store(&self, events: impl IntoIterator<Item = Value>) {
        let insert = "INSERT INTO events (source, event_id, type, object_id, occurred_at, payload)
            SELECT 'stripe', e ->> 'id', e ->> 'type', e #>> '{data,object,id}', to_timestamp((e ->> 'created')::bigint), e
            FROM json_array_elements($1::json) e";
        let events = Value::from_iter(events).to_string();
        sqlx::query(insert).bind(events).execute(&self.pool).await.unwrap();
    }

    /// A transaction that has run `sql`, and holds its locks until it is dropped.
    pub async fn hold(&self, sql: &'static str) -> sqlx::Transaction<'static, sqlx::Postgres> {
        let mut holder = self.pool.begin().await.unwrap();
        sqlx::raw_sql(sql).execute(&mut *holder).await.unwrap();
        holder
    }

    /// Makes `body`, in PL/pgSQL, the handler `name`. It may write `message` into the table `seen`.
    pub async fn handler(&self, mode: Mode, name: &str, pattern: &str, body: &str) {
        let after_commit = mode == AfterCommit;
        self.sql(&format!(
            "CREATE TABLE IF NOT EXISTS seen (n serial, message jsonb);
             CREATE OR REPLACE FUNCTION {name}(message jsonb) RETURNS void LANGUAGE plpgsql
             AS $body$ BEGIN {body}; END $body$;
             SELECT add_handler('{name}', '{pattern}', '{name}', after_commit => {after_commit})"
        ))
        .await;
    }

    /// How many of tallyhook's rows a query reads, in functions too.
    pub async fn rows_read(&self, query: &str) -> i64 {
        let count = "SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_xact_user_tables WHERE schemaname = 'tallyhook'";
        let counts = self.sql(&format!("{count}; {query}; {count}")).await;
        let [before, after] = [counts.lines().next(), counts.lines().last()]
            .map(|line| line.unwrap().parse::<i64>().unwrap());
        after - before
    }

    /// Makes a role with this level, and returns its name.
    pub async fn role(&self, level: &str) -> String {
        let role = format!("{level}_{}", fastrand::u64(..));
        self.sql(&format!(
            "CREATE ROLE {role} LOGIN PASSWORD 'p'; SELECT grant_access('{role}', '{level}')"
        ))
        .await;
        role
    }

    /// Claims and acknowledges until the queue gives nothing, and returns its messages.
    pub async fn consume(&self, queue: &str) -> Vec<Value> {
        let mut messages = Vec::new();
        loop {
            let claimed = self
                .sql(&format!("SELECT message FROM claim('{queue}', 1000) WHERE ack(receipt)"))
                .await;
            // A claim also passes over a message that the server has locked for a moment.
            let is_drained = format!(
                "SELECT count(*) = 0 FROM due_jobs WHERE recipient = 'queue:{queue}' AND ahead IS NULL"
            );
            if claimed.is_empty() && self.sql(&is_drained).await == "t" {
                return messages;
            }
            messages.extend(claimed.lines().map(super::parse));
        }
    }

    /// Records each matching message in `seen`, so that it is there once its event is processed.
    pub async fn witness(&self, pattern: &str) {
        self.handler(Inside, "witness", pattern, RECORD).await;
    }

    /// State and ledger equal the truth. Returns how many rows are `uncertain`.
    pub async fn audit(&self, source: &str, history: &History) -> usize {
        self.drain().await;
        self.check("SELECT last_error FROM dead_letters", "").await;
        let audit = audit::state(&history.truth, &self.pool, source).await.unwrap();
        assert!(audit.rows > 0 && audit.misses.is_empty(), "{audit:#?}");
        audit.uncertain
    }
}

pub struct App {
    pub server: Replica,
    pub database: Database,
}

impl Deref for App {
    type Target = Database;

    fn deref(&self) -> &Database {
        &self.database
    }
}

impl App {
    pub async fn start(settings: &str) -> Self {
        Database::migrated(settings).await.serve().await
    }

    /// With a fake of Stripe's API, which the sweeps read only when `reconcile` tells them to.
    pub async fn with_api(settings: &str) -> (Self, FakeApi) {
        let api = FakeApi::start(Processor::STRIPE).unwrap();
        let app = Self::start(&(api_settings("stripe", &api) + settings)).await;
        app.until("SELECT bool_or(last_reconciled_at IS NOT NULL) FROM health", "t").await;
        (app, api)
    }

    pub async fn restart(&mut self, settings: &str) {
        self.server.kill().await;
        self.configure(settings);
        self.server = self.replica(&[]).await;
    }

    pub async fn send(&self, event: &Value) -> sender::Answer {
        send(&self.server, event.to_string().into()).await
    }

    /// Sends the events one by one, and waits for each to be dealt with.
    pub async fn apply(&self, events: &[&Value]) {
        for event in events {
            assert_eq!(self.send(event).await.status, 200);
            self.drain().await;
        }
    }

    /// Runs a command that posts to the server.
    pub async fn run_against_server(&self, arguments: &[&str]) -> Ran {
        Ran::of(
            self.command(arguments).env("TALLYHOOK_SERVER__LISTEN", self.server.public.to_string()),
        )
        .await
    }

    /// The words on a page of the console, without its markup or its SQL.
    pub async fn page_text(&self, path: &str) -> String {
        let (status, page) = self.admin(path).await;
        assert_eq!(status, 200, "{path}: {page}");
        text_of(&page)
    }

    pub async fn admin(&self, path: &str) -> (u16, String) {
        answer(http().get(format!("http://{}{path}", self.server.admin)).bearer_auth(TOKEN)).await
    }
}
