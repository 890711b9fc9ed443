//! Sends the `tallyhook.*` messages. `access/announcements.sql` decides what there is to say.

use std::sync::Arc;
use std::time::Duration;

use sqlx::query;
use sqlx::types::Json;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::db::locks::{self, Lock};
use crate::db::{self, Plans, Pool, Result};
use crate::messages::routes::OwnRecipients;
use crate::replica::context::{Backlog, Context, POLL_EVERY};

/// The first pass looks at every subscription and order.
const TIMEOUT: Duration = Duration::from_mins(5);
const NOTICES_AT_ONCE: i32 = 500;
const MESSAGES_AT_ONCE: i32 = 1000;
const REST_AFTER_FAILURE: Duration = Duration::from_secs(1);
const HAS_NEW_LISTENER: &str = "SELECT NOT has_had_listener AND EXISTS (
    SELECT FROM tallyhook.registered_recipients WHERE tallyhook.asks_for_access(pattern)) FROM tallyhook.stored_policy";

/// Cancels `ready` once the database knows whether any replica's recipients listen. An event that was
/// applied before that would be taken in without a message.
pub async fn run(
    context: Arc<Context>,
    own: Arc<OwnRecipients>,
    quick: Pool,
    ready: CancellationToken,
) {
    let (pool, mut rest) = (quick.share(1, TIMEOUT, Plans::ByIndex), Duration::ZERO);
    while context.rest(rest).await
        && context.until(|pending| !ready.is_cancelled() || pending.announcements).await
    {
        let passed = async {
            if !ready.is_cancelled() && quick.value(query(HAS_NEW_LISTENER)).await? == Some(true) {
                pool.execute(query("SELECT tallyhook.start_announcing(true)")).await?;
            }
            ready.cancel();
            // A dead connection would hold up the slow pool for minutes.
            let is_due = quick.value(query("TABLE tallyhook.announcing_due")).await? == Some(true);
            Ok::<_, db::Error>(is_due && pass(&context, &own, &pool).await?)
        };
        rest = match passed.await {
            Ok(true) => Duration::ZERO,
            Ok(false) => POLL_EVERY,
            Err(error) => {
                if !error.is_transient() {
                    warn!(%error, "Cannot announce access, purchases and alerts; the next pass will retry");
                }
                REST_AFTER_FAILURE
            }
        };
    }
}

/// Returns whether more is waiting.
async fn pass(context: &Context, own: &OwnRecipients, pool: &Pool) -> Result<bool> {
    let mut tx = pool.begin().await?;
    if !locks::try_take(&mut tx, Lock::Announce).await? {
        return tx.rollback().await.map(|()| false);
    }
    let announce = query("SELECT tallyhook.announce($1) = $1 FROM tallyhook.recheck_start()");
    let has_more: bool = tx.value(announce.bind(NOTICES_AT_ONCE)).await?;
    let send = query("SELECT * FROM tallyhook.send_announcements($1, $2::text::json)");
    let (is_full, Json(backlogs)): (bool, Json<Vec<Backlog>>) =
        tx.rows(send.bind(MESSAGES_AT_ONCE).bind(&own.stated)).await?.pop().unwrap_or_default();
    tx.commit().await?;
    context.wake(backlogs);
    Ok(has_more || is_full)
}
