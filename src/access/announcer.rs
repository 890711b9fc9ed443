//! Sends the `tallyhook.*` messages. `access/announcements.sql` decides what there is to say, and this
//! decides who is to hear it, in the same transaction.

use std::sync::Arc;
use std::time::Duration;

use sqlx::types::Json;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::announcements;
use crate::db::locks::{self, Lock};
use crate::db::{Merged, Pool, Result};
use crate::messages::subscribers::OwnRecipients;
use crate::messages::{self, recipients};
use crate::replica::context::{Context, POLL_EVERY};

/// The first pass looks at every subscription and order.
pub const TIMEOUT: Duration = Duration::from_mins(5);
const NOTICES_AT_ONCE: i32 = 500;
const MESSAGES_AT_ONCE: i32 = 1000;
const REST_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// Cancels `ready` once the database knows whether any replica's recipients listen. An event that was
/// applied before that would be taken in without a message.
pub async fn run(
    context: Arc<Context>,
    own: Arc<OwnRecipients>,
    pool: Pool,
    ready: CancellationToken,
) {
    let mut rest = Duration::ZERO;
    while context.rest(rest).await
        && context.until(|pending| !ready.is_cancelled() || pending.announcements).await
    {
        let passed = async {
            if !ready.is_cancelled() && has_listener(&pool).await? {
                announcements::start(&pool).await?;
            }
            ready.cancel();
            pass(&context, &own, &pool).await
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

/// Whether a destination or a Rust handler asks for access or purchases.
async fn has_listener(pool: &Pool) -> Result<bool> {
    let mut tx = pool.begin().await?;
    let registered = recipients::load(&mut tx).await?.registered;
    tx.rollback().await?;
    Ok(registered.iter().any(|one| one.interest().wants_access_or_purchases()))
}

/// Returns whether more is waiting.
async fn pass(context: &Context, own: &OwnRecipients, pool: &Pool) -> Result<bool> {
    if !announcements::is_due(pool).await? {
        return Ok(false);
    }
    let mut tx = pool.begin().await?;
    if !locks::try_take(&mut tx, Lock::Announce).await? {
        return tx.rollback().await.map(|()| false);
    }
    let notices = announcements::announce(&mut tx, NOTICES_AT_ONCE).await?;
    let taken = announcements::take(&mut tx, MESSAGES_AT_ONCE).await?;
    let is_full = notices == NOTICES_AT_ONCE || taken.len() == MESSAGES_AT_ONCE as usize;
    let sql = recipients::load(&mut tx).await?;
    let subscribers = own.with(&sql);
    let addressed =
        Vec::from_iter(taken.into_iter().filter_map(|(event_row, Json(head))| {
            subscribers.address_announcement(event_row, head)
        }));
    let mut merged = Merged::default();
    messages::record(&mut merged, &addressed);
    merged.run(&mut tx).await?;
    tx.commit().await?;
    context.wake(messages::backlogs(&addressed));
    Ok(is_full)
}
