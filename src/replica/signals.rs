//! The signals that stop a process.

use anyhow::Result;
use futures_util::future::{BoxFuture, Fuse, FutureExt};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub enum Stop {
    /// SIGTERM: a balancer needs time to notice before the port closes.
    AfterDrain,
    /// Ctrl-C: there is no balancer to wait for.
    Now,
}

pub enum Signals {
    System {
        terminate: Signal,
        interrupt: Signal,
    },
    /// An embedding program's own signal, which counts as one SIGTERM.
    Own(Fuse<BoxFuture<'static, ()>>),
}

impl Signals {
    pub fn listen() -> Result<Self> {
        let [terminate, interrupt] = [SignalKind::terminate(), SignalKind::interrupt()].map(signal);
        Ok(Self::System { terminate: terminate?, interrupt: interrupt? })
    }

    pub fn own(shutdown: impl Future<Output = ()> + Send + 'static) -> Self {
        Self::Own(shutdown.boxed().fuse())
    }

    /// `systemctl reload`, `logrotate` and a closed terminal send SIGHUP, which would kill a server undrained.
    pub fn outlast_hangups(&self) -> Result<()> {
        if let Self::System { .. } = self {
            let mut hangups = signal(SignalKind::hangup())?;
            tokio::spawn(async move {
                while hangups.recv().await.is_some() {
                    tracing::info!("Ignoring SIGHUP; a new config needs a restart");
                }
            });
        }
        Ok(())
    }

    pub fn cancel_on_next(mut self, stopping: CancellationToken) {
        tokio::spawn(async move {
            self.next().await;
            stopping.cancel();
        });
    }

    pub async fn next(&mut self) -> Stop {
        match self {
            Self::System { terminate, interrupt } => tokio::select! {
                _ = terminate.recv() => Stop::AfterDrain,
                _ = interrupt.recv() => Stop::Now,
            },
            Self::Own(shutdown) => shutdown.map(|()| Stop::AfterDrain).await,
        }
    }
}
