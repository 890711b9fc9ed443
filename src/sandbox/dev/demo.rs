//! `dev --demo`: sample customers and plans, a handler, a few forgeries, and dead letters worth replaying.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use chrono::Utc;
use sqlx::{Connection, PgConnection, raw_sql};
use tokio::task::JoinHandle;
use tracing::{info, warn};

use crate::config::{Config, Reconciliation, Source};
use crate::db::{self, Plans, Pool};
use crate::http::sender::Sender;
use crate::reconcile::{self, Job, Pass, Upstream, sweeps};
use crate::replica::context::{Context, POLL_EVERY};
use crate::sample::{Audit, FakeApi, Generator, Processor};
use crate::sandbox::Postgres;
use crate::sandbox::audit;
use crate::server::Server;
use crate::signature::Signed;

/// Failures reach `dead_letters` at once.
pub const SETTINGS: [(&str, &str); 2] =
    [("worker.max_attempts", "2"), ("worker.retry_base", "200ms")];
/// The planned failures would scroll the greeting, and its token, off the screen.
pub const LOG_FILTER: &str =
    "warn,tallyhook=info,tallyhook::jobs::runner=off,tallyhook::apply::batch=off";
const FIRST_CUSTOMERS: u64 = 40;
const TRANSACTIONS_PER_PAYOUT: usize = 20;
const SWEEP_EVERY: Duration = Duration::from_secs(30);
/// One more comes every three seconds, for an hour.
const LATER_CUSTOMERS: u64 = 1200;
const LATER_EVERY: Duration = Duration::from_secs(3);

pub async fn fresh_database(postgres: &Postgres) -> Result<String> {
    let mut connection = PgConnection::connect(&postgres.url("postgres")).await?;
    raw_sql("DROP DATABASE IF EXISTS demo WITH (FORCE)").execute(&mut connection).await?;
    raw_sql("CREATE DATABASE demo").execute(&mut connection).await?;
    connection.close().await?;
    Ok(postgres.url("demo"))
}

/// Has the first of Stripe's sources read a stand-in's API, for its fees and payouts. No real API knows the sample objects.
pub fn stand_in_for_apis(config: &mut Config) -> Result<FakeApi> {
    let api = FakeApi::start(Processor::STRIPE)?;
    config.sources.values_mut().for_each(|source| source.reconciliation = None);
    if let Some(source) =
        config.sources.values_mut().find(|source| source.provider_name == "stripe")
    {
        source.reconciliation = source.provider().api().map(|spec| Reconciliation {
            spec,
            url: api.url.clone(),
            key: api.key().into(),
            requests_per_second: 1000.0,
            events_every: SWEEP_EVERY,
            objects_every: Duration::from_hours(24),
            grace: SWEEP_EVERY / 10,
            balance: true,
        });
        source.reader.default_livemode = false;
    }
    Ok(api)
}

async fn backfill(context: &Context, source: &Source) -> Result<()> {
    let Some(settings) = &source.reconciliation else { return Ok(()) };
    let pool = reconcile::pool(&Pool::new(
        context.config.database()?,
        1,
        context.config.timeouts.statement,
        Plans::Fresh,
    ));
    let lease = loop {
        match sweeps::take_lease(&pool, &source.name, Duration::ZERO).await? {
            Some(lease) => break lease,
            None => tokio::time::sleep(POLL_EVERY).await,
        }
    };
    let upstream = Upstream::connect(source, settings)?;
    Pass::new(context, &pool, source, settings, &upstream, &lease, &|_| ()).run(Job::Backfill).await
}

pub async fn start(server: &Server, api: FakeApi) -> Result<JoinHandle<()>> {
    let context = server.context.clone();
    let sampled = |source: &Source| {
        let processors = [Processor::STRIPE, Processor::PADDLE];
        Some((
            source.name.clone(),
            processors.into_iter().find(|one| one.name() == source.provider_name)?,
        ))
    };
    let found = context.config.sources.values().find_map(sampled);
    let (name, processor) =
        found.context("--demo needs a source whose provider is stripe or paddle")?;
    let mut database = db::connect(context.config.database()?).await?;
    raw_sql(include_str!("demo.sql")).execute(&mut database).await?;
    audit::prepare(&mut database).await?;
    let sender = Sender::to(server.public, &name)?;
    Ok(tokio::spawn(async move {
        if let Err(error) = play(context, &name, processor, sender, database, api).await {
            warn!(%error, "The sample traffic has stopped");
        }
    }))
}

async fn play(
    context: Arc<Context>,
    source: &str,
    processor: Processor,
    sender: Sender,
    mut database: PgConnection,
    api: FakeApi,
) -> Result<()> {
    let scheme = &*context.config.sources[source].scheme()?;
    let send = async |seeds: std::ops::Range<u64>| {
        let (start, gap_max) = (Utc::now() - Duration::from_secs(12), Duration::from_secs(1));
        let is_first = seeds.start == 0;
        let mut history = Generator { start, gap_max, ..Generator::new(processor) }.play(seeds);
        if processor == Processor::STRIPE {
            if is_first {
                history.pay_out_every(TRANSACTIONS_PER_PAYOUT);
            }
            api.load("", &history);
        }
        let mut bodies: Vec<Vec<u8>> = history.events.iter().map(|event| event.bytes()).collect();
        bodies.extend_from_within(..bodies.len() / 10);
        bodies.chunks_mut(4).for_each(fastrand::shuffle);
        sender.send_all(scheme, bodies, 4).await;
        history.truth
    };
    let truth = send(0..FIRST_CUSTOMERS).await;
    sender.post(Signed { headers: Vec::new(), body: "{}".into() }).await;
    sender.post(Signed { body: "edited".into(), ..scheme.sign("forged", "{}".into(), 0)? }).await;

    // Once the failures have died, their cause is put right, so that a replay succeeds.
    let busy = "SELECT EXISTS (SELECT FROM tallyhook.events WHERE status = 'pending')
        OR EXISTS (SELECT FROM tallyhook.waiting_messages)";
    while sqlx::query_scalar(busy).fetch_one(&mut database).await? {
        tokio::time::sleep(POLL_EVERY).await;
    }
    backfill(&context, &context.config.sources[source]).await?;
    raw_sql("UPDATE demo.licences SET available = 1000000").execute(&mut database).await?;
    let Audit { rows, uncertain, misses } = audit::access(&truth.access, &mut database).await?;
    info!(grants = rows, uncertain, wrong = misses.len(), "Compared access with the truth");
    misses.iter().for_each(|miss| warn!(miss, "Access differs from the truth"));
    database.close().await?;
    for seed in FIRST_CUSTOMERS..FIRST_CUSTOMERS + LATER_CUSTOMERS {
        tokio::time::sleep(LATER_EVERY).await;
        send(seed..seed + 1).await;
    }
    Ok(())
}
