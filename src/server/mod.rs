//! Starts the stages of one replica, and stops them without losing a request.

mod attendance;
mod chores;
#[cfg(all(test, feature = "sandbox"))]
mod plans;
mod worker;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::checkout::{Checkouts, Seller};
use crate::config::Config;
use crate::db::{Plans, Pool, schema};
use crate::http::listener;
use crate::ingest::intake::{self, Intake};
use crate::messages::handler::Handler;
use crate::replica::context::Context;
use crate::replica::signals::{Signals, Stop};
use crate::sources::{accounts, keys};
use crate::{api, console, destinations, ingest, reconcile};
use chores::Chores;

/// For the work in hand, after the drain. What is cut off rolls back, and another replica does it.
const STOP_DEADLINE: Duration = Duration::from_secs(15);
const OPEN_FILES_WANTED: u64 = 10_000;

/// The part of the work that a replica does.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Role {
    /// Both halves
    #[default]
    All,
    /// Verify, commit and acknowledge
    Ingest,
    /// Apply, deliver and reconcile
    Worker,
}

#[derive(Default)]
pub struct Options {
    pub role: Role,
    pub no_migrate: bool,
    pub handlers: Vec<Box<dyn Handler>>,
    /// They stand in for processors, under `dev`.
    pub simulated: Vec<Seller>,
}

#[cfg_attr(
    not(feature = "sandbox"),
    expect(dead_code, reason = "only `dev` asks for the addresses")
)]
pub struct Server {
    pub public: SocketAddr,
    pub admin: SocketAddr,
    pub context: Arc<Context>,
    chores: Arc<Chores>,
    tasks: JoinSet<()>,
}

pub async fn serve(config: Config, options: Options, mut signals: Signals) -> Result<()> {
    signals.outlast_hangups()?;
    tokio::select! {
        server = Server::start(config, options) => server?.run(&mut signals).await,
        _ = signals.next() => Ok(()),
    }
}

/// Records the config's sources, which `health` and the sweeps go by.
pub async fn register_sources(config: &Config) -> Result<()> {
    let pool = Pool::new(config.database()?, 1, Duration::from_secs(10), Plans::Fresh);
    for source in config.sources.values() {
        schema::register(&pool, source.into()).await?;
        if let Some(account) = &source.account {
            // The objects of two accounts would be merged for good.
            let proved = keys::load(&pool, &source.name).await?.filter(|key| key.is_proved);
            if let Some(owner) = proved.and_then(|key| key.owner).filter(|owner| owner != account) {
                bail!(
                    "in `sources.{}`: `account` is {account}, but the source's own account is {owner}",
                    source.name
                );
            }
            accounts::set_own(&pool, &source.name, account).await?;
        }
    }
    Ok(())
}

fn bind(key: &str, address: SocketAddr) -> Result<TcpListener> {
    listener::bind(address).with_context(|| format!("cannot listen on {address} (`{key}`)"))
}

impl Server {
    pub async fn start(config: Config, options: Options) -> Result<Self> {
        let database = config.database()?.clone();
        config.require_sources()?;
        if !options.no_migrate {
            schema::migrate(config.migrate_database()?).await?;
        }
        schema::require_current(&database).await?;
        register_sources(&config).await?;
        let public_listener = bind("server.listen", config.server.listen)?;
        let admin_listener = bind("admin.listen", config.admin.listen)?;
        let (public, admin) = (public_listener.local_addr()?, admin_listener.local_addr()?);
        // The usual soft limit of 1,024 is below the listeners' own.
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, soft.max(OPEN_FILES_WANTED).min(hard), hard)?;

        let (context, mut tasks) = (Arc::new(Context::new(config)), JoinSet::new());
        let is_worker = options.role != Role::Ingest;
        // Webhooks have connections of their own, so that nothing else can keep them waiting.
        let connections = context.config.max_connections - intake::WRITERS;
        let pool =
            Pool::new(&database, connections, context.config.timeouts.statement, Plans::Fresh);
        if is_worker {
            worker::start(&mut tasks, &context, &pool, connections, options.handlers).await?;
            destinations::spawn(&mut tasks, &context, &pool)?;
            reconcile::spawn(&mut tasks, &context, &pool)?;
        }
        let chores = Chores::start(&mut tasks, context.clone(), &pool, is_worker);
        let intake = Arc::new(Intake::new(&database, context.config.timeouts.commit));
        let mut webhooks = match options.role {
            Role::Worker => ingest::closed_router(context.clone()),
            _ => ingest::router(context.clone(), intake.clone(), &pool)?,
        };
        let checkouts = Checkouts::new(context.clone(), &pool, options.simulated)?;
        let admin_state = api::Admin::start(&mut tasks, context.clone(), &pool, checkouts);
        if context.config.server.api {
            webhooks = webhooks
                .merge(api::application_routes(&admin_state).with_state(admin_state.clone()));
        }
        let private = api::router(&admin_state).merge(console::router(admin_state.clone()));
        let private = private.fallback(console::not_found).with_state(admin_state);
        let probes = api::probes(context.clone(), intake);
        for (socket, router) in [(public_listener, webhooks), (admin_listener, private)] {
            let router = router.merge(probes.clone());
            let (draining, stopping) = (context.draining.clone(), context.stopping.clone());
            tasks.spawn(listener::serve(
                socket,
                router,
                context.config.timeouts.request,
                draining,
                stopping,
            ));
        }
        let sources = context.config.source_names().join(",");
        info!(%public, %admin, sources, version = env!("CARGO_PKG_VERSION"), "Listening");
        Ok(Self { public, admin, context, chores, tasks })
    }

    pub async fn run(mut self, signals: &mut Signals) -> Result<()> {
        let stop = tokio::select! {
            stop = signals.next() => stop,
            // A replica that lacks a stage must not look healthy.
            ended = self.tasks.join_next() => bail!("a stage ended unexpectedly: {ended:?}"),
        };
        self.context.draining.cancel();
        if let Stop::AfterDrain = stop {
            let drain = self.context.config.server.drain;
            info!(?drain, "Draining: still serving, but no longer ready");
            tokio::select! {
                () = sleep(drain) => {}
                _ = signals.next() => {}
            }
        }
        self.context.stopping.cancel();
        let finish = async {
            while self.tasks.join_next().await.is_some() {}
            self.chores.count().await.ok();
        };
        match timeout(STOP_DEADLINE, finish).await {
            Ok(()) => info!("Stopped"),
            Err(_) => warn!("Stopped with work in hand; it rolls back and will be done again"),
        }
        Ok(())
    }
}
