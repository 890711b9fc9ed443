//! The signals that stop a process.

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub enum Stop {
    /// SIGTERM: a balancer needs time to notice before the port closes.
    AfterDrain,
    /// Ctrl-C: there is no balancer to wait for.
    Now,
}

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub fn listen() -> Result<Self> {
        let [terminate, interrupt] = [SignalKind::terminate(), SignalKind::interrupt()].map(signal);
        Ok(Self { terminate: terminate?, interrupt: interrupt? })
    }

    pub fn cancel_on_next(mut self, stopping: CancellationToken) {
        tokio::spawn(async move {
            self.next().await;
            stopping.cancel();
        });
    }

    pub async fn next(&mut self) -> Stop {
        tokio::select! {
            _ = self.terminate.recv() => Stop::AfterDrain,
            _ = self.interrupt.recv() => Stop::Now,
        }
    }
}
