//! A fresh database with servers on it, and the basic measurements.

use std::net::SocketAddr;
use std::process::Stdio;
use std::time::{Duration, Instant};

use sqlx::{AssertSqlSafe, Connection, PgConnection, Row};
use tallyhook::internal::replica::Replica;
use tallyhook::internal::{FakeApi, Postgres};
use tokio::process::Command;

use crate::client::{self, CONNECTIONS};
use crate::traffic::SECRET;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_tallyhook");
const PEER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peer");
pub const TOKEN: &str = "the-benchmarks-admin-token";

pub struct Stand {
    pub url: String,
    pub servers: Vec<Replica>,
    pub database: PgConnection,
}

pub async fn run(connection: &mut PgConnection, sql: &str) -> Vec<sqlx::postgres::PgRow> {
    sqlx::raw_sql(AssertSqlSafe(sql.to_owned())).fetch_all(connection).await.unwrap()
}

pub async fn seconds(command: &mut Command) -> f64 {
    let started = Instant::now();
    assert!(command.stdout(Stdio::null()).status().await.unwrap().success());
    started.elapsed().as_secs_f64()
}

pub fn install_peer() {
    let installed =
        std::process::Command::new("npm").args(["ci", "--silent"]).current_dir(PEER).status();
    assert!(installed.is_ok_and(|status| status.success()), "the peer needs Node.js and npm");
}

/// Sized as a small production server would be. Durability is at its defaults.
pub async fn postgres() -> Postgres {
    let postgres = Postgres::throwaway().await.unwrap();
    let mut admin = PgConnection::connect(&postgres.url("postgres")).await.unwrap();
    for setting in ["shared_buffers = '2GB'", "min_wal_size = '2GB'", "max_wal_size = '8GB'"] {
        run(&mut admin, &format!("ALTER SYSTEM SET {setting}")).await;
    }
    postgres.stop().and_then(|()| postgres.start()).unwrap();
    postgres
}

impl Stand {
    pub async fn new(postgres: &Postgres) -> Self {
        Self::named(postgres, "bench").await
    }

    pub async fn named(postgres: &Postgres, name: &str) -> Self {
        let mut admin = PgConnection::connect(&postgres.url("postgres")).await.unwrap();
        run(&mut admin, &format!("DROP DATABASE IF EXISTS {name} WITH (FORCE)")).await;
        run(&mut admin, &format!("CREATE DATABASE {name}")).await;
        run(&mut admin, "CHECKPOINT").await;
        let url = postgres.url(name);
        Self { database: PgConnection::connect(&url).await.unwrap(), url, servers: Vec::new() }
    }

    /// `BENCH_PROGRAM` names another build to measure.
    pub async fn serve(&mut self, role: &str) {
        let mut command =
            self.command(&std::env::var("BENCH_PROGRAM").unwrap_or(PROGRAM.into()), role);
        self.servers.push(Replica::start(&mut command).await.unwrap());
    }

    pub async fn serve_destination(&mut self, url: &str) {
        let mut command = self.command(PROGRAM, "worker");
        for (key, value) in [("URL", url), ("SECRETS", "whsec_YmVuY2htYXJr"), ("ORDERED", "true")] {
            command.env(format!("TALLYHOOK_DESTINATIONS__SINK__{key}"), value);
        }
        self.servers.push(Replica::start(&mut command).await.unwrap());
    }

    fn command(&self, program: &str, role: &str) -> Command {
        self.configured(program, &["serve", "--role", role])
    }

    pub fn configured(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).kill_on_drop(true).env_clear().envs([
            ("DATABASE_URL", &*self.url),
            ("STRIPE_WEBHOOK_SECRET", SECRET),
            ("TALLYHOOK_SERVER__LISTEN", "127.0.0.1:0"),
            ("TALLYHOOK_ADMIN__LISTEN", "127.0.0.1:0"),
            ("TALLYHOOK_ADMIN__TOKEN", TOKEN),
        ]);
        command
    }

    /// A command that reads the simulated account as fast as it can.
    pub fn with_key(&self, api: &FakeApi, name: &str) -> Command {
        let mut command = self.configured(PROGRAM, &[name]);
        for (key, value) in [
            ("API_KEY", FakeApi::KEY),
            ("API_URL", &api.url),
            ("SINCE", "2026-01-01T00:00:00Z"),
            ("RECONCILE__REQUESTS_PER_SECOND", "10000"),
        ] {
            command.env(format!("TALLYHOOK_SOURCES__STRIPE__{key}"), value);
        }
        command
    }

    pub async fn serve_peer(&mut self) {
        let mut command = Command::new("node");
        command.args(["server.js", &self.url, SECRET]).current_dir(PEER).kill_on_drop(true);
        self.servers.push(Replica::start(command.env("NODE_ENV", "production")).await.unwrap());
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.servers.iter().map(|server| server.public).collect()
    }

    pub async fn run(&mut self, sql: &str) {
        run(&mut self.database, sql).await;
    }

    pub async fn number(&mut self, sql: &str) -> f64 {
        run(&mut self.database, &format!("SELECT ({sql})::float8")).await[0].get(0)
    }

    /// Returns once every event is processed, announced and handled. Asking costs little, however
    /// long the queues.
    pub async fn drain(&mut self) {
        let waiting = "(EXISTS (SELECT FROM tallyhook.events WHERE status = 'pending')
            OR EXISTS (SELECT FROM tallyhook.notices) OR EXISTS (SELECT FROM tallyhook.announcements)
            OR EXISTS (SELECT FROM tallyhook.waiting_messages))::int";
        self.run("SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off").await;
        while self.number(waiting).await > 0.0 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        self.run("RESET ALL").await;
    }

    /// Events a second, from the first request until nothing is left to do.
    pub async fn end_to_end(&mut self, requests: &[Vec<u8>]) -> f64 {
        let started = Instant::now();
        let connections = CONNECTIONS * self.servers.len();
        client::send(&self.addresses(), connections, None, requests.iter()).await;
        self.drain().await;
        requests.len() as f64 / started.elapsed().as_secs_f64()
    }

    pub async fn page_milliseconds(&self, path: &str) -> f64 {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let request = client.get(format!("http://{}{path}", self.servers[0].admin));
        let started = Instant::now();
        let page = request.bearer_auth(TOKEN).send().await.unwrap();
        page.error_for_status().unwrap().bytes().await.unwrap();
        started.elapsed().as_secs_f64() * 1000.0
    }

    pub async fn confirm(&mut self, table: &str, rows: usize) {
        assert_eq!(
            self.number(&format!("SELECT count(*) FROM {table}")).await,
            rows as f64,
            "{table}"
        );
    }

    /// `VmRSS` or `VmHWM` of the first server. Linux only.
    pub fn megabytes(&self, measure: &str) -> f64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.servers[0].pid().unwrap()))
                .unwrap_or_default();
        let line = status.lines().find(|line| line.starts_with(measure));
        line.and_then(|line| line.split_whitespace().nth(1)?.parse().ok()).unwrap_or(f64::NAN)
            / 1024.0
    }
}
