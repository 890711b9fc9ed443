//! The one question that an idle replica asks. Stages poll only for the kinds of work that it finds.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::scan_start::rest_after_full_scan;
use super::shared::Shared;
use crate::server::context::{OUTAGE_REST, POLL_EVERY};
use crate::store::pending::{self, Pending};

/// An old snapshot can make the question slow. Each stage knows a cheaper way to ask its own part.
const SLOW: Duration = Duration::from_millis(100);

pub async fn run(shared: Arc<Shared>) {
    let (context, mut rest) = (&shared.context, Duration::ZERO);
    while context.rest(rest).await {
        let (mut looking, started) = (pin!(pending::look(&shared.pool)), Instant::now());
        let looked = timeout(SLOW, &mut looking).await;
        context.pending.send_replace(match looked {
            Ok(Ok(pending)) => pending,
            _ => Pending::UNKNOWN,
        });
        // The stages report what is wrong.
        rest = match looked {
            Ok(Ok(_)) => POLL_EVERY,
            Ok(Err(_)) => OUTAGE_REST,
            Err(_) => {
                context.stopping.run_until_cancelled(looking).await;
                rest_after_full_scan(started)
            }
        };
    }
}
