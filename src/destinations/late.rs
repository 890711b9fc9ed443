//! Gives relays the webhooks whose events a sweep had found first. `messages/past.sql` says which.

use std::sync::Arc;

use sqlx::query;
use tracing::warn;

use crate::db::Pool;
use crate::messages::routes::OwnRecipients;
use crate::replica::context::{Context, OUTAGE_REST, POLL_EVERY};

pub async fn relay(context: Arc<Context>, own: Arc<OwnRecipients>, pool: Pool) {
    while context.until(|pending| pending.late_webhooks).await {
        let call = query("SELECT tallyhook.relay_late_webhooks($1::text::json)").bind(&own.stated);
        let rest = match pool.value(call).await {
            Ok(Some(true)) => continue,
            Ok(_) => POLL_EVERY,
            Err(error) => {
                if !error.is_transient() {
                    warn!(%error, "Cannot relay late webhooks; the next pass will retry");
                }
                OUTAGE_REST
            }
        };
        if !context.rest(rest).await {
            return;
        }
    }
}
