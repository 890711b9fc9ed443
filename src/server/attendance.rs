//! Tells the database which destinations, Rust handlers and sources this replica has, so that
//! replicas with other configs write their messages too.

use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use crate::db::schema::Registration;
use crate::db::{Plans, Pool, Result};
use crate::messages::recipients;
use crate::messages::routes::OwnRecipients;
use crate::replica::context::Context;
use crate::sources::replicas;

/// The view `attendance` allows three of these.
const EVERY: Duration = Duration::from_secs(2);
const START_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn begin(context: &Context, own: &OwnRecipients, database: &Pool) -> Result<()> {
    let pool = database.share(1, START_TIMEOUT, Plans::Fresh);
    recipients::set_retries(&pool, context.config.retries).await?;
    attend(context, own, &pool).await
}

pub async fn keep_up(context: Arc<Context>, own: Arc<OwnRecipients>, pool: Pool) {
    while context.rest(EVERY).await {
        if let Some(error) =
            attend(&context, &own, &pool).await.err().filter(|error| !error.is_transient())
        {
            warn!(%error, "Cannot register this replica's recipients; the next pass will retry");
        }
    }
}

async fn attend(context: &Context, own: &OwnRecipients, pool: &Pool) -> Result<()> {
    let sources = Vec::from_iter(context.config.sources.values().map(Registration::from));
    replicas::attend(pool, &own.stated, &sources).await
}
