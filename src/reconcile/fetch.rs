//! Reads single objects on request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use tokio::task::JoinSet;
use tracing::warn;

use super::sweeps;
use super::upstream::{Found, Upstream};
use super::verdict::Verdict;
use crate::billing::{FetchReason, Kind};
use crate::db::{self, Pool};
use crate::http::api_client::ApiError;
use crate::ingest::inbox;
use crate::payload::one_line;
use crate::providers::{Account, Pointer};
use crate::replica::context::{Context, POLL_EVERY};
use crate::state::fetches::{self, Fetch};

const IN_FLIGHT_MAX: usize = 4;
/// About two days. After that, the object sweep is left to find it.
const ATTEMPTS_MAX: i32 = 70;
const FIND_SILENT_EVERY: Duration = Duration::from_secs(10);

/// Any replica may fetch: a request is claimed by one.
pub async fn run(context: Arc<Context>, pool: Arc<Pool>, upstream: Arc<Upstream>, source: String) {
    let (mut in_flight, mut looked_at) = (JoinSet::new(), Instant::now());
    while context.is_running() {
        while in_flight.try_join_next().is_some() {}
        let is_refused = matches!(upstream.last_verdict().await, Some(Verdict::Refused(_)));
        if in_flight.len() < IN_FLIGHT_MAX
            && !is_refused
            && let Ok(Some(fetch)) = fetches::claim(&pool, &source).await
        {
            let (context, pool, upstream) = (context.clone(), pool.clone(), upstream.clone());
            in_flight.spawn(async move {
                if let Err(error) = fulfil(&context, &pool, &upstream, &fetch).await {
                    warn!(fetch.source, %error, "Cannot record a fetch; it will be made again");
                }
            });
        } else {
            if in_flight.is_empty() && !is_refused {
                upstream.missing_lines.step(&pool, &source).await;
            }
            if !is_refused && looked_at.elapsed() > FIND_SILENT_EVERY {
                looked_at = Instant::now();
                fetches::request_silent(&pool, &source).await.ok();
            }
            context.rest_until(next_finished(&mut in_flight), POLL_EVERY * 2).await;
        }
    }
}

async fn next_finished(in_flight: &mut JoinSet<()>) {
    if in_flight.join_next().await.is_none() {
        std::future::pending().await
    }
}

async fn fulfil(
    context: &Context,
    pool: &Pool,
    upstream: &Upstream,
    fetch: &Fetch,
) -> db::Result<()> {
    let account = Account { id: fetch.account.clone(), context: fetch.context.clone() };
    let pointer = Pointer {
        id: fetch.id.clone(),
        kind: fetch.kind.clone().map(Kind::from),
        path: fetch.path.clone(),
    };
    let read = match fetch.needed {
        true => read(pool, upstream, &account, &pointer, fetch.livemode).await,
        false => Ok(None),
    };
    let error = read.as_ref().err().map(|error| one_line(&format!("{error:#}")));
    if let Some(error) = &error {
        warn!(fetch.source, object_id = fetch.id, error, "Cannot fetch an object");
    }
    let is_for_lines = pointer.kind == Some(Kind::lines());
    // A purchase waits for its lines, and must not wait two days for a permission.
    let hopeless = read.as_ref().err().and_then(|error| error.downcast_ref()).is_some_and(
        |error: &ApiError| {
            error.is_hopeless() || is_for_lines && matches!(error, ApiError::Forbidden { .. })
        },
    );
    if is_for_lines && hopeless {
        upstream.missing_lines.note_refusal();
    }

    let mut tx = pool.begin().await?;
    match error.as_deref().filter(|_| !hopeless && fetch.attempts < ATTEMPTS_MAX) {
        Some(error) => fetches::back_off(&mut tx, fetch, error).await?,
        None => fetches::finish(&mut tx, fetch).await?,
    }
    let mut stored = 0;
    if let Ok(Some(found)) = read {
        stored = inbox::insert(&mut tx, &[&found.into_arrival(&fetch.source, FetchReason::Fetch)])
            .await?[0];
    }
    sweeps::count_reads(&mut tx, &fetch.source, upstream.client.take_reads()).await?;
    tx.commit().await?;
    context.metrics.stored(&fetch.source, stored);
    context.events_stored.notify_one();
    Ok(())
}

async fn read(
    pool: &Pool,
    upstream: &Upstream,
    account: &Account,
    pointer: &Pointer,
    livemode: Option<bool>,
) -> anyhow::Result<Option<Found>> {
    let mut verdict = match upstream.last_verdict().await {
        Some(verdict) => verdict,
        None => upstream.judge_key(pool).await?,
    };
    if let Verdict::Refused(refusal) = verdict {
        return Err(refusal.into());
    }
    let read = upstream.api.retrieve(account, pointer).await;
    let found = read.map(|read| read.map(|object| upstream.found(account, object, livemode)));
    let is_unknown = match &found {
        Ok(found) => found.as_ref().is_none_or(Found::is_blank),
        Err(error) => error.is_hopeless(),
    };
    // Another account's key does not know the object either, and the right one may yet be given.
    let is_of_key = !account.is_connected()
        && livemode.is_none_or(|mode| mode == upstream.reader.default_livemode);
    if is_unknown && is_of_key && verdict != Verdict::Proved {
        verdict = upstream.judge_key(pool).await?;
        ensure!(
            verdict == Verdict::Proved,
            "the API does not know {}, and the key has yet to find anything that a webhook reported",
            pointer.id
        );
    }
    Ok(found?)
}
