//! Sends the `tallyhook.*` messages. `sql/announcements.sql` decides what there is to say, and this
//! decides who is to hear it, in the same transaction.

use std::sync::Arc;
use std::time::Duration;

use sqlx::types::Json;
use tracing::warn;

use super::lane::Work;
use super::shared::Shared;
use crate::billing::message::{Message, is_for_announcements, matches};
use crate::server::context::POLL_EVERY;
use crate::store::load::SqlHandler;
use crate::store::locks::{self, Lock};
use crate::store::messages::{self, Addressed};
use crate::store::{Pool, Result, announcements};

/// The first pass looks at every subscription and order.
pub const TIMEOUT: Duration = Duration::from_mins(5);
const NOTICES_AT_ONCE: i32 = 500;
const MESSAGES_AT_ONCE: i32 = 1000;
const REST_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub async fn run(shared: Arc<Shared>, pool: Pool) {
    let (mut must_start, mut rest) = (shared.wants_announcements, Duration::ZERO);
    while shared.context.rest(rest).await {
        let passed = async {
            if must_start {
                announcements::start(&pool).await?;
                must_start = false;
            }
            pass(&shared, &pool).await
        };
        rest = match passed.await {
            Ok(true) => Duration::ZERO,
            Ok(false) => POLL_EVERY,
            Err(error) => {
                if !error.is_transient() {
                    warn!(%error, "Cannot announce access and purchases; the next pass will retry");
                }
                REST_AFTER_FAILURE
            }
        };
    }
}

/// Returns whether more is waiting.
async fn pass(shared: &Shared, pool: &Pool) -> Result<bool> {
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
    let sql = announcements::handlers(&mut tx).await?;
    let addressed = Vec::from_iter(
        taken
            .into_iter()
            .filter_map(|(event_row, Json(head))| address(shared, &sql, event_row, head)),
    );
    messages::record(&mut tx, &addressed).await?;
    tx.commit().await?;

    let mut handlers = Vec::from_iter(addressed.iter().flat_map(|message| &message.handlers));
    handlers.sort_unstable();
    handlers.dedup();
    for handler in handlers {
        shared.lanes.mark_due(Work::Waiting(handler.clone()).first_attempts(), None);
    }
    if addressed.iter().any(|message| !message.destinations.is_empty()) {
        shared.context.deliveries_queued.notify_waiters();
    }
    Ok(is_full)
}

/// `None` if nobody wants it.
fn address(
    shared: &Shared,
    sql: &[SqlHandler],
    event_row: i64,
    head: Message,
) -> Option<Addressed> {
    let sql = sql.iter().map(|handler| (handler.name.as_str(), handler.pattern.as_str()));
    let rust = shared.handlers.iter().map(|handler| (handler.name(), handler.pattern()));
    let handlers: Vec<String> = (sql.chain(rust))
        .filter(|(_, pattern)| is_for_announcements(pattern) && matches(pattern, &head.r#type))
        .map(|(name, _)| name.into())
        .collect();
    // A user's access comes from all sources together.
    let purchase_id = head.object["id"].as_str();
    let source = purchase_id.map(|_| head.source.as_str());
    let destinations: Vec<String> = (shared.context.config.destinations.iter())
        .filter(|destination| destination.wants_announcement(source, &head.r#type))
        .map(|destination| destination.name.clone())
        .collect();
    let subject = Some(match purchase_id {
        Some(id) => format!("purchase {} {id}", head.source),
        None => format!("user {}", head.user_id.as_deref()?),
    });
    (!handlers.is_empty() || !destinations.is_empty()).then_some(Addressed {
        event_row,
        head,
        destinations,
        handlers,
        overtaken: false,
        news: None,
        subject,
    })
}
