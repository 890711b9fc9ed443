//! Tells the database which destinations, Rust handlers and sources this replica has, so that
//! replicas with other configs write their messages too.

use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use super::handler::Handler;
use super::shared::Shared;
use crate::config::{Config, DatabaseUrl, Destination, Format};
use crate::store::recipients::{self, Configured, RecipientKind};
use crate::store::schema::Registration;
use crate::store::{Plans, Pool, Result, replicas};

/// The view `attendance` allows three of these.
const EVERY: Duration = Duration::from_secs(2);
const START_TIMEOUT: Duration = Duration::from_secs(10);

pub fn recipients_of(config: &Config, handlers: &[Box<dyn Handler>]) -> Vec<Configured> {
    let rust = handlers.iter().map(|handler| Configured {
        kind: RecipientKind::Handler,
        name: handler.name().into(),
        pattern: handler.pattern().into(),
        livemode: handler.livemode(),
        sources: None,
        origins: None,
        is_relay: false,
        is_ordered: true,
    });
    let destination = |one: &Destination| Configured {
        kind: RecipientKind::Destination,
        name: one.name.clone(),
        pattern: one.on.clone(),
        livemode: one.livemode,
        sources: one.sources.clone(),
        origins: Some(one.origins.clone()),
        is_relay: one.format == Format::Relay,
        is_ordered: one.is_ordered,
    };
    rust.chain(config.destinations.iter().map(destination)).collect()
}

pub async fn begin(shared: &Shared, database: &DatabaseUrl) -> Result<()> {
    let pool = Pool::new(database, 1, START_TIMEOUT, Plans::Fresh);
    recipients::set_retries(&pool, shared.context.config.retries).await?;
    attend(shared, &pool).await
}

pub async fn keep_up(shared: Arc<Shared>) {
    while shared.context.rest(EVERY).await {
        if let Some(error) =
            attend(&shared, &shared.pool).await.err().filter(|error| !error.is_transient())
        {
            warn!(%error, "Cannot register this replica's recipients; the next pass will retry");
        }
    }
}

async fn attend(shared: &Shared, pool: &Pool) -> Result<()> {
    let sources = Vec::from_iter(shared.context.config.sources.values().map(Registration::from));
    replicas::attend(pool, &shared.configured, &sources).await
}
