//! Starts the half of a replica that applies events and runs jobs.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::task::JoinSet;

use super::attendance;
use crate::access::announcer;
use crate::apply::handover::Handlers;
use crate::apply::{self, Applier, shards};
use crate::db::{self, Plans, Pool, Tx};
use crate::destinations::late;
use crate::handlers::{self, supervisor::Supervisor};
use crate::jobs::Fate;
use crate::jobs::fault::Fault;
use crate::jobs::runner::{Ability, Done, Run, Runner, Work};
use crate::messages::Owed;
use crate::messages::handler::Handler;
use crate::messages::routes::OwnRecipients;
use crate::replica::context::Context;
use crate::replica::pending;

const RUNS_MAX: usize = 8;
/// For any lock but an object's, such as that of a row which `erase` is changing. It is below
/// Postgres's `deadlock_timeout`, so that in a deadlock the worker is the one to give way.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

/// `database` has `connections`, of which handlers that hang may take half.
pub async fn start(
    tasks: &mut JoinSet<()>,
    context: &Arc<Context>,
    database: &Pool,
    connections: usize,
    handlers: Vec<Box<dyn Handler>>,
) -> db::Result<()> {
    let (timeout, runs) = (context.config.timeouts.statement, RUNS_MAX.min(connections / 2));
    let share =
        |size| database.share(size, timeout, Plans::ByIndex).with_lock_timeout(LOCK_TIMEOUT);
    let own = Arc::new(OwnRecipients::new(&context.config, handlers));
    attendance::begin(context, &own, database).await?;
    tasks.spawn(attendance::keep_up(context.clone(), own.clone(), share(1)));

    let applier = Applier::new(context.clone(), own.clone());
    let ready = context.stopping.child_token();
    shards::spawn(tasks, &applier, share(shards::LOOPS), &ready);
    let spare = database.share(1, timeout / 2, Plans::Fresh);
    let work = Transactions {
        applier,
        own: own.clone(),
        spare,
        watch_every: context.config.timeouts.lease,
    };
    let runner = Runner::new(context.clone(), share(runs), work);
    tasks.spawn(ready.clone().cancelled_owned().then(move |()| runner.serve(runs)));
    tasks.spawn(pending::poll(context.clone(), share(1)));
    tasks.spawn(late::relay(context.clone(), own.clone(), share(1)));
    tasks.spawn(announcer::run(context.clone(), own, share(1), ready));
    Ok(())
}

/// The two kinds of job that run in a transaction: events, and messages for handlers.
struct Transactions {
    applier: Arc<Applier>,
    own: Arc<OwnRecipients>,
    /// For looking in on the runs.
    spare: Pool,
    watch_every: Duration,
}

impl Work for Transactions {
    type Findings = Vec<Owed>;

    fn ability(&self, recipient: &str) -> Option<Ability> {
        let is_rust = |name: &str| self.own.handler(name).is_some();
        if let Some(name) = recipient.strip_prefix("handler:") {
            let handlers = vec![name.into()];
            return Some(Ability { handlers, is_here: is_rust(name), may_share: !is_rust(name) });
        }
        let handlers = Handlers::of_recipient(recipient)?.names().to_vec();
        let may_share = !handlers.iter().any(|name| is_rust(name));
        Some(Ability { handlers, is_here: true, may_share })
    }

    async fn run(
        &self,
        tx: &mut Tx<'_>,
        run: Run<'_>,
        owed: &mut Vec<Owed>,
    ) -> Result<Done, Fault> {
        let supervisor = Supervisor { pool: &self.spare, run: &run, watch_every: self.watch_every };
        if let Some(handlers) = Handlers::of_recipient(run.recipient) {
            return apply::jobs::run(&self.applier, tx, supervisor, &handlers, owed).await;
        }
        let name = &run.recipient["handler:".len()..];
        handlers::messages::run(tx, supervisor, name, self.own.handler(name)).await
    }

    async fn follow_failure(
        &self,
        tx: &mut Tx<'_>,
        recipient: &str,
        event_row: i64,
        fate: Fate,
        owed: &Vec<Owed>,
    ) -> db::Result<()> {
        if Handlers::of_recipient(recipient).is_none() {
            return Ok(());
        }
        apply::jobs::follow_failure(&self.applier, tx, event_row, owed, fate == Fate::Dead).await
    }
}
