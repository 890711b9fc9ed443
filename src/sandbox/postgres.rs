//! A private Postgres on loopback, which ends when this process does, however that happens.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{Uid, User};

use super::binaries;
use super::home::{closed_ancestor, default_folder, write_private};
use crate::signature::secret::random_token;

/// Below the ports that the system hands to outgoing connections, so a restart finds it free.
const PORTS: std::ops::Range<u16> = 20_000..32_000;
/// Waits for its input to close, which even `kill -9` of our process brings about.
const GUARDIAN: &str =
    r#"trap '' INT TERM HUP; read _; "$0" stop -s -D "$1" -m "$2"; [ -z "$3" ] || rm -rf "$3""#;

pub struct Postgres {
    programs: PathBuf,
    folder: PathBuf,
    /// Postgres refuses to run as root.
    user: Option<User>,
    password: String,
    guardian: Option<Child>,
    pub port: u16,
}

impl Postgres {
    /// Starts the server whose data is in `folder`, and makes one first if there is none.
    pub async fn kept(folder: &Path) -> Result<Self> {
        Self::open(folder.into(), false, None).await
    }

    /// Starts a new server, whose data goes when it does.
    pub async fn throwaway() -> Result<Self> {
        Self::open_throwaway(None).await
    }

    /// Starts a throwaway server that streams from this one.
    pub async fn standby(&self) -> Result<Self> {
        Self::open_throwaway(Some(self)).await
    }

    async fn open_throwaway(primary: Option<&Self>) -> Result<Self> {
        let usual = std::env::temp_dir();
        let closed = Uid::effective().is_root() && closed_ancestor(&usual).is_some();
        let parent = if closed { "/tmp".into() } else { usual };
        Self::open(parent.join(format!("tallyhook-{}", &random_token()[..12])), true, primary).await
    }

    async fn open(folder: PathBuf, throwaway: bool, primary: Option<&Self>) -> Result<Self> {
        let major = fs::read_to_string(folder.join("data/PG_VERSION")).ok();
        let major = major.and_then(|text| text.trim().parse().ok());
        let programs = binaries::find(major, &default_folder().join("programs")).await?;
        let user = Uid::effective().is_root().then(unprivileged_user).transpose()?;
        fs::create_dir_all(&folder)?;
        if let Some(user) = &user {
            let needed = [folder.parent().unwrap_or(&folder), &programs];
            if let Some(closed) = needed.into_iter().find_map(closed_ancestor) {
                bail!("Postgres runs as `{}`, who cannot enter {}", user.name, closed.display());
            }
        }
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o700))?;
        let read = |name| fs::read_to_string(folder.join(name)).ok();
        let password = primary.map(|primary| primary.password.clone()).or(read("password"));
        let password = password.unwrap_or_else(random_token);
        let port = read("port").and_then(|text| text.parse().ok()).unwrap_or(fastrand::u16(PORTS));
        let mut postgres = Self { programs, folder, user, password, guardian: None, port };
        postgres.hand_over(&postgres.folder)?;
        postgres.guard(throwaway)?;
        match (major, primary) {
            (Some(_), _) => postgres.clear_leftovers()?,
            (None, None) => postgres.initialise(throwaway)?,
            (None, Some(primary)) => postgres.copy(primary)?,
        }
        // Another process may take a free port before Postgres does.
        for tries_left in (0..3).rev() {
            while TcpListener::bind(("127.0.0.1", postgres.port)).is_err() {
                postgres.port = fastrand::u16(PORTS);
            }
            fs::write(postgres.folder.join("port"), postgres.port.to_string())?;
            match postgres.start() {
                Err(_) if tries_left > 0 => {}
                started => return started.map(|()| postgres),
            }
        }
        unreachable!("the last try returns")
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://postgres:{}@127.0.0.1:{}/{database}", self.password, self.port)
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.programs.join(name)
    }

    fn hand_over(&self, path: &Path) -> Result<()> {
        let Some(user) = &self.user else { return Ok(()) };
        Ok(chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))?)
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        // In a group of its own, it outlives Ctrl-C for as long as the stages need it.
        command.current_dir("/").process_group(0).stdin(Stdio::null()).env("LC_ALL", "C");
        if let Some(user) = &self.user {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        command
    }

    fn guard(&mut self, throwaway: bool) -> Result<()> {
        // The guardian keeps this lock, so the next run waits until the last one's has finished.
        let lock = File::create(self.folder.join("guardian.lock"))?;
        lock.lock()?;
        let mut command = self.command("/bin/sh");
        command.args(["-c", GUARDIAN]).arg(self.program("pg_ctl")).arg(self.folder.join("data"));
        match throwaway {
            true => command.arg("immediate").arg(&self.folder),
            false => command.arg("fast"),
        };
        command.stdin(Stdio::piped()).stdout(lock).stderr(Stdio::null());
        self.guardian = Some(command.spawn()?);
        Ok(())
    }

    fn initialise(&self, throwaway: bool) -> Result<()> {
        let (password, unfinished) = (self.folder.join("password"), self.folder.join("new"));
        write_private(&password, self.password.as_bytes())?;
        self.hand_over(&password)?;
        fs::remove_dir_all(&unfinished).ok();
        let mut initdb = self.command(self.program("initdb"));
        // SCRAM would take a fifth of the tests' time.
        let method = if throwaway { "md5" } else { "scram-sha-256" };
        initdb.args(["-U", "postgres", "-E", "UTF8", "--locale=C", "-A", method]);
        initdb
            .args(throwaway.then_some("--no-sync"))
            .arg("--pwfile")
            .arg(password)
            .arg(&unfinished);
        self.run(initdb)?;
        Ok(fs::rename(unfinished, self.folder.join("data"))?)
    }

    fn copy(&self, primary: &Self) -> Result<()> {
        let mut backup = self.command(self.program("pg_basebackup"));
        backup.args([
            "--write-recovery-conf",
            "--no-sync",
            "--checkpoint=fast",
            "-h",
            "127.0.0.1",
            "-U",
            "postgres",
        ]);
        backup.args(["-p", &primary.port.to_string(), "-D"]).arg(self.folder.join("data"));
        backup.env("PGPASSWORD", &self.password);
        self.run(backup)
    }

    /// After the guardian itself was killed, or the machine lost power.
    fn clear_leftovers(&self) -> Result<()> {
        let pid_file = self.folder.join("data/postmaster.pid");
        if pid_file.exists() {
            match TcpStream::connect(("127.0.0.1", self.port)) {
                Ok(_) => self.stop()?,
                // Its process id may be somebody else's by now.
                Err(_) => fs::remove_file(pid_file)?,
            }
        }
        Ok(())
    }

    pub fn start(&self) -> Result<()> {
        let options = format!(
            "-p {} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' -c max_connections=300",
            self.port
        );
        let log = self.folder.join("log");
        self.control(&["start", "-o", &options, "-l", &log.to_string_lossy()]).with_context(|| {
            let text = fs::read_to_string(&log).unwrap_or_default();
            format!(
                "cannot start Postgres: {}",
                text.lines().rev().take(3).collect::<Vec<_>>().join("; ")
            )
        })
    }

    pub fn stop(&self) -> Result<()> {
        self.control(&["stop", "-m", "fast"])
    }

    /// Ends every process without a checkpoint, so that the next start recovers from the WAL.
    pub fn crash(&self) -> Result<()> {
        self.control(&["stop", "-m", "immediate"])
    }

    pub fn promote(&self) -> Result<()> {
        self.control(&["promote"])
    }

    fn control(&self, arguments: &[&str]) -> Result<()> {
        let mut command = self.command(self.program("pg_ctl"));
        command.args(arguments).args(["-w", "-D"]).arg(self.folder.join("data"));
        self.run(command)
    }

    fn run(&self, mut command: Command) -> Result<()> {
        let program = command.get_program().display().to_string();
        let output = command.output().with_context(|| format!("cannot run {program}"))?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{program} failed: {}", said.trim());
        Ok(())
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // Waiting closes its input first.
        self.guardian.take().map(|mut guardian| guardian.wait());
    }
}

fn unprivileged_user() -> Result<User> {
    let user = ["postgres", "nobody"].into_iter().find_map(|name| User::from_name(name).ok()?);
    user.context("Postgres cannot run as root, and there is no user `postgres` or `nobody`")
}
