//! Runs a command under a clock that is a day ahead.

use tempfile::TempDir;
use tokio::process::Command;

use super::Ran;

const SHIM: &str = "#include <sys/syscall.h>
    #include <time.h>
    #include <unistd.h>
    int clock_gettime(clockid_t id, struct timespec *time) {
        int result = syscall(SYS_clock_gettime, id, time);
        if (id == CLOCK_REALTIME) time->tv_sec += 86400;
        return result;
    }";

pub struct FastClock(TempDir);

impl FastClock {
    /// It needs Linux, and the C compiler that building tallyhook needs.
    pub async fn build() -> Self {
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("ahead.c"), SHIM).unwrap();
        let mut compile = Command::new("cc");
        compile.args(["-shared", "-fPIC", "ahead.c", "-o", "ahead.so"]).current_dir(&folder);
        Ran::of(&mut compile).await.success();
        Self(folder)
    }

    pub fn set<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("LD_PRELOAD", self.0.path().join("ahead.so"))
    }
}
