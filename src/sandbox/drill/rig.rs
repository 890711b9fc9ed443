//! What the drill runs on: a throwaway Postgres, a server in a child process, and a fake API.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sqlx::postgres::PgPoolOptions;
use sqlx::{
    AssertSqlSafe, Connection, PgConnection, PgPool, query, query_as, query_scalar, raw_sql,
};
use tempfile::NamedTempFile;
use tokio::process::Command;

use crate::db;
use crate::http::sender::{self, Answer, Sender};
use crate::jobs::VANISHED;
use crate::sample::{Endpoint, Event, FakeApi, Generator, History, Processor};
use crate::sandbox::Postgres;
use crate::sandbox::replica::{self, Replica};

const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Rig {
    pub server: Replica,
    pub database: PgPool,
    pub postgres: Postgres,
    pub api: FakeApi,
    /// That of `proved_source`, which is another account.
    pub proved_api: FakeApi,
    pub endpoint: Endpoint,
    /// Named after the provider. It has no API key, so that no fetch can hide a wrong row.
    pub source: &'static str,
    pub healed_source: String,
    /// Stripe's only. It reads the balance too.
    pub proved_source: String,
    pub rng: fastrand::Rng,
    /// The body of each event that got a 2xx, by id.
    pub acknowledged: BTreeMap<String, Vec<u8>>,
    /// The first error of each of the user's handlers that failed.
    pub failed_handlers: BTreeMap<String, String>,
    config: NamedTempFile,
}

impl Rig {
    /// `scripts` are the user's SQL files, by name.
    pub async fn start(
        processor: Processor,
        seed: u32,
        scripts: &[(String, String)],
    ) -> Result<Self> {
        let (postgres, endpoint) = (Postgres::throwaway().await?, Endpoint::open(processor)?);
        let api = FakeApi::start(processor)?;
        let proved_api = FakeApi::start(processor)?.of_account("acct_with_balance");
        let (url, config) = (postgres.url("postgres"), NamedTempFile::new()?);
        let source = processor.name();
        let [healed_source, proved_source] =
            ["api", "balance"].map(|part| format!("{source}_with_{part}"));
        let mut settings = format!(
            r#"
            database.url = "{url}"
            server = {{ listen = "127.0.0.1:0", drain = "0s" }}
            admin.listen = "127.0.0.1:0"
            worker = {{ max_attempts = 3, retry_base = "20ms", handler_timeout = "5s" }}
            {}"#,
            endpoint.settings(source)
        );
        let with_api = |source: &str, api: &FakeApi, balance: bool| {
            let reconcile =
                format!("{{ grace = '2h', requests_per_second = 1000, balance = {balance} }}");
            format!(
                "{}sources.{source}.api_key = {:?}\nsources.{source}.api_url = '{}'\nsources.{source}.reconcile = {reconcile}\n",
                endpoint.settings(source),
                api.key(),
                api.url
            )
        };
        settings.extend(processor.sells().then(|| with_api(&healed_source, &api, false)));
        settings.extend(
            (processor == Processor::STRIPE).then(|| with_api(&proved_source, &proved_api, true)),
        );
        std::fs::write(&config, settings)?;
        let server = Replica::start(command(&config)?.arg("serve")).await?;
        for (name, text) in scripts {
            // A connection of its own, since a dump changes settings such as `search_path`.
            let mut connection = PgConnection::connect(&url).await?;
            let load = raw_sql(AssertSqlSafe(text.clone())).execute(&mut connection);
            let loaded = tokio::time::timeout(SCRIPT_TIMEOUT, load).await;
            let loaded = loaded.with_context(|| format!("{name} took over a minute to load"))?;
            loaded.map_err(db::Error::from).with_context(|| format!("cannot load {name}"))?;
        }
        let database = PgPoolOptions::new().max_connections(3).connect(&url).await?;
        raw_sql(include_str!("drill.sql")).execute(&database).await?;
        Ok(Self {
            server,
            database,
            postgres,
            api,
            proved_api,
            endpoint,
            source,
            healed_source,
            proved_source,
            rng: fastrand::Rng::with_seed(seed.into()),
            acknowledged: BTreeMap::new(),
            failed_handlers: BTreeMap::new(),
            config,
        })
    }

    pub fn history(&mut self, customers: u64) -> History {
        let first = self.rng.u64(..1 << 60);
        Generator::new(self.endpoint.processor).play(first..first + customers)
    }

    pub fn sender(&self, source: &str) -> Result<Sender> {
        Sender::to(self.server.public, source)
    }

    pub async fn deliver(&mut self, source: &str, events: &[Event]) -> Result<Vec<Answer>> {
        let bodies = events.iter().map(Event::bytes).collect();
        let answers = self.sender(source)?.send_all(&*self.endpoint.scheme, bodies, 16).await;
        self.note(events, &answers);
        Ok(answers)
    }

    pub fn note(&mut self, events: &[Event], answers: &[Answer]) {
        let stored = events.iter().zip(answers).filter(|(_, answer)| answer.is_acknowledgement());
        // A signature may be inside the body.
        let sent = |event: &Event| {
            sender::sign(&*self.endpoint.scheme, None, event.bytes()).map(|signed| signed.body)
        };
        let bodies = Vec::from_iter(
            stored.map(|(event, _)| (event.id.clone(), sent(event).unwrap_or_default())),
        );
        self.acknowledged.extend(bodies);
    }

    /// Sends again whatever got no 2xx, as a processor does. Returns how many that was.
    pub async fn redeliver(&mut self, events: &[Event]) -> Result<usize> {
        let (started, mut first_count) = (Instant::now(), None);
        loop {
            let owed = events.iter().filter(|event| !self.acknowledged.contains_key(&event.id));
            let owed: Vec<Event> = owed.cloned().collect();
            let count = *first_count.get_or_insert(owed.len());
            if owed.is_empty() {
                return Ok(count);
            }
            ensure!(started.elapsed() < DRAIN_TIMEOUT, "the server did not recover");
            self.deliver(self.source, &owed).await?;
        }
    }

    pub async fn restart(&mut self) -> Result<()> {
        self.server = Replica::start(command(&self.config)?.arg("serve")).await?;
        Ok(())
    }

    pub async fn reconcile(&self, source: &str) -> Result<()> {
        let mut reconcile = command(&self.config)?;
        reconcile
            .args(["reconcile", "--source", source])
            .env(format!("TALLYHOOK_SOURCES__{source}__RECONCILE__GRACE"), "0s");
        let output = reconcile.output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }

    pub async fn count(&self, sql: &'static str, events: &[Event]) -> Result<usize> {
        let ids: Vec<&str> = events.iter().map(|event| event.id.as_str()).collect();
        Ok(query_scalar::<_, i64>(sql).bind(ids).fetch_one(&self.database).await? as usize)
    }

    /// Waits until no event is pending, and all is announced.
    pub async fn drain(&mut self) -> Result<()> {
        let started = Instant::now();
        loop {
            let pending = "SELECT (SELECT count(*) FROM tallyhook.events WHERE status = 'pending')
                 + (SELECT count(*) FROM tallyhook.stale_sales) + (SELECT count(*) FROM tallyhook.notices) + (SELECT count(*) FROM tallyhook.announcements)
                 + (SELECT count(*) FROM tallyhook.waiting_messages JOIN tallyhook.handlers ON name = handler WHERE NOT paused)";
            let pending: i64 = query_scalar(pending).fetch_one(&self.database).await?;
            if !self.set_aside_failing_handlers().await? && pending == 0 {
                return Ok(());
            }
            ensure!(
                started.elapsed() < DRAIN_TIMEOUT,
                "{pending} events were not processed in time"
            );
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Notes and pauses the user's failing handlers, so that they fail one verdict and not all.
    async fn set_aside_failing_handlers(&mut self) -> Result<bool> {
        // A replayed event keeps its handler's name, and has no error until it fails again.
        // An attempt that the drill's own kill cut short is no failure, unless it was the last.
        let failing = "SELECT failed_handler, min(last_error) FROM tallyhook.events
             WHERE status IN ('pending', 'dead') AND failed_handler <> 'tallyhook_drill'
                AND last_error IS NOT NULL
             GROUP BY 1
             UNION ALL
             SELECT handler, min(last_error) FROM tallyhook.jobs JOIN tallyhook.handlers ON name = handler
             WHERE status IN ('pending', 'dead') AND attempts > 0 AND last_error IS NOT NULL AND NOT paused
                AND (status = 'dead' OR last_error <> $1)
             GROUP BY 1";
        let failing: Vec<(String, String)> =
            query_as(failing).bind(VANISHED).fetch_all(&self.database).await?;
        for (name, error) in &failing {
            self.failed_handlers.entry(name.clone()).or_insert(error.clone());
            query("SELECT tallyhook.pause_handler($1)").bind(name).execute(&self.database).await?;
            let replay =
                query("SELECT tallyhook.replay(id) FROM tallyhook.dead_letters WHERE handler = $1");
            replay.bind(name).execute(&self.database).await?;
        }
        Ok(!failing.is_empty())
    }
}

fn command(config: &NamedTempFile) -> Result<Command> {
    Ok(replica::command(&std::env::current_exe()?, config.path()))
}
