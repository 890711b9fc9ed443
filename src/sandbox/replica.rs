//! A `tallyhook serve` in a child process, so that it can be killed as a real one can.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;
use tokio::process::{Child, Command};

const START_TIMEOUT: Duration = Duration::from_secs(60);

/// Dropping it kills it.
pub struct Replica {
    child: Child,
    log: NamedTempFile,
    pub public: SocketAddr,
    pub admin: SocketAddr,
}

/// A command that takes its settings from `config` alone, never from our own environment.
pub fn command(program: &Path, config: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("TALLYHOOK_CONFIG", config).stdin(Stdio::null()).kill_on_drop(true);
    command
}

impl Replica {
    /// Runs `command`, and returns once it listens.
    pub async fn start(command: &mut Command) -> Result<Self> {
        let log = NamedTempFile::new()?;
        let output = File::options().append(true).open(log.path())?;
        let mut child = command.stdout(output.try_clone()?).stderr(output).spawn()?;
        let started = Instant::now();
        loop {
            let ended = child.try_wait()?;
            let text = fs::read_to_string(log.path())?;
            let line = text.split_inclusive('\n').find(|line| line.contains("Listening"));
            let words = line.unwrap_or_default().split(['=', ' ', '"']);
            if let [public, admin] =
                words.filter_map(|word| word.parse().ok()).collect::<Vec<_>>()[..]
            {
                return Ok(Self { child, log, public, admin });
            }
            if ended.is_some() {
                bail!("the server did not start: {}", text.trim());
            }
            ensure!(started.elapsed() < START_TIMEOUT, "the server did not start in time: {text}");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap_or_default()
    }

    /// `kill -9`.
    pub async fn kill(&mut self) {
        self.child.kill().await.ok();
    }

    /// Sends SIGTERM, as a deploy does.
    pub fn terminate(&self) {
        self.child.id().map(|pid| kill(Pid::from_raw(pid as i32), Signal::SIGTERM));
    }

    pub async fn wait(&mut self) -> Result<ExitStatus> {
        Ok(self.child.wait().await?)
    }

    pub fn pid(&self) -> Option<u32> {
        self.child.id()
    }
}
