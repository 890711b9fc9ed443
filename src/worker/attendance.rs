//! Tells the database which destinations, Rust handlers and sources this replica has, so that
//! replicas with other configs write their messages too.

use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use super::shared::Shared;
use crate::config::DatabaseUrl;
use crate::store::schema::Registration;
use crate::store::{Plans, Pool, Result, recipients, replicas};

/// The view `attendance` allows three of these.
const EVERY: Duration = Duration::from_secs(2);
const START_TIMEOUT: Duration = Duration::from_secs(10);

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
