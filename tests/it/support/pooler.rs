//! PgBouncer in transaction mode. `TALLYHOOK_PGBOUNCER` names one that is not on the path.

use std::net::{TcpListener, TcpStream};

use tempfile::NamedTempFile;
use tokio::process::{Child, Command};

use super::{Database, until};

pub struct Pooler {
    pub port: u16,
    _process: Child,
    _config: NamedTempFile,
}

impl Pooler {
    pub async fn start(database: &Database, prepared_statements: u32) -> Self {
        // Below the ports of outgoing connections, which could otherwise take it first.
        let is_free = |port: &u16| TcpListener::bind(("127.0.0.1", *port)).is_ok();
        let port = (fastrand::u16(10_000..19_000)..).find(is_free).unwrap();
        let url = url::Url::parse(&database.url).unwrap();
        let (config, password) = (NamedTempFile::new().unwrap(), url.password().unwrap());
        let text = format!(
            "[databases]\n* = host=127.0.0.1 port={} user=postgres password={password}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = transaction\nmax_prepared_statements = {prepared_statements}\nmax_client_conn = 500\n\
             default_pool_size = 30\nserver_login_retry = 1\n",
            database.postgres.port
        );
        std::fs::write(&config, text).unwrap();
        let mut command =
            Command::new(std::env::var("TALLYHOOK_PGBOUNCER").unwrap_or("pgbouncer".into()));
        if nix::unistd::Uid::effective().is_root() {
            command.args(["--user", "nobody"]);
        }
        let process = command.arg("--quiet").arg(config.path()).kill_on_drop(true).spawn().unwrap();
        until("PgBouncer listens", async || TcpStream::connect(("127.0.0.1", port)).is_ok()).await;
        Self { port, _process: process, _config: config }
    }
}
