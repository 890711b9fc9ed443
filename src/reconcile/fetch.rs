//! Reads single objects on request, and turns any object read into a `fetched` event.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::task::JoinSet;
use tracing::warn;

use crate::billing::message::Origin;
use crate::billing::{NewEvent, Snapshot};
use crate::config::Source;
use crate::http::retry::RetryPolicy;
use crate::payload::{ID_BYTES_MAX, hash_id};
use crate::providers::{Account, ApiError, Dated, Fetched, Pointer, Reason};
use crate::server::context::{Context, POLL_EVERY};
use crate::store::fetches::{self, Fetch};
use crate::store::inbox::{self, Arrival};
use crate::store::{self, Pool, sweeps};

const IN_FLIGHT_MAX: usize = 4;
/// About two days. After that, the object sweep is left to find it.
const RETRIES: RetryPolicy =
    RetryPolicy { attempts_max: 70, base: Duration::from_secs(5), max: Duration::from_hours(1) };

/// An object as the API gave it.
pub struct Found {
    object: Dated<Value>,
    account: Option<String>,
    pub livemode: bool,
    /// `None` if it cannot be read.
    pub snapshots: Option<Vec<Snapshot>>,
}

impl Found {
    /// `expected` is its mode, should it not say.
    pub fn new(
        source: &Source,
        account: &Account,
        object: Dated<Value>,
        expected: Option<bool>,
    ) -> Self {
        let client = &source.reconciliation.as_ref().expect("only an API finds objects").client;
        let of_key = client.livemode(&object.value);
        Self {
            account: Some(account.id.clone()).filter(|id| !id.is_empty()),
            livemode: object.value["livemode"].as_bool().or(expected).unwrap_or(of_key),
            snapshots: client.api.read_object(object.value.clone(), object.as_of).ok(),
            object,
        }
    }

    pub fn id(&self) -> Option<String> {
        self.object.value["id"].as_str().filter(|id| id.len() <= ID_BYTES_MAX).map(String::from)
    }

    pub fn into_arrival(self, source: &str, reason: Reason) -> Arrival {
        let object_id = self.id();
        let Self { object: Dated { value: object, as_of, read_by }, account, livemode, snapshots } =
            self;
        let kind = snapshots.iter().flatten().next().map_or("object", |snapshot| &snapshot.kind);
        let fetched =
            Fetched { reason, account: account.clone(), livemode, as_of, read_by, object };
        let payload = json!(fetched).to_string();
        let event = NewEvent {
            event_id: hash_id(payload.as_bytes()).replace("sha256:", "fetched_")[..40].into(),
            event_type: format!("fetched.{kind}"),
            object_id,
            occurred_at: Some(as_of),
            payload: Some(payload),
            ..NewEvent::default()
        };
        Arrival {
            source: source.into(),
            origin: Origin::Fetched,
            account,
            events: vec![event],
            body: None,
        }
    }
}

/// Any replica may fetch: a request is claimed by one.
pub async fn run(context: Arc<Context>, pool: Arc<Pool>, source: String) {
    let mut in_flight = JoinSet::new();
    while context.is_running() {
        while in_flight.try_join_next().is_some() {}
        if in_flight.len() < IN_FLIGHT_MAX
            && let Ok(Some(fetch)) = fetches::claim(&pool, &source).await
        {
            let (context, pool) = (context.clone(), pool.clone());
            in_flight.spawn(async move {
                if let Err(error) = fulfil(&context, &pool, &fetch).await {
                    warn!(fetch.source, %error, "Cannot record a fetch; it will be made again");
                }
            });
        } else {
            context.rest_until(next_finished(&mut in_flight), POLL_EVERY * 2).await;
        }
    }
}

async fn next_finished(in_flight: &mut JoinSet<()>) {
    if in_flight.join_next().await.is_none() {
        std::future::pending().await
    }
}

async fn fulfil(context: &Context, pool: &Pool, fetch: &Fetch) -> store::Result<()> {
    let source = &context.config.sources[&fetch.source];
    let Some(settings) = &source.reconciliation else { return Ok(()) };
    let account = Account { id: fetch.account.clone(), context: fetch.context.clone() };
    let pointer =
        Pointer { id: fetch.id.clone(), kind: fetch.kind.clone(), path: fetch.path.clone() };
    let read = match fetch.needed {
        true => settings.client.retrieve(&account, &pointer).await,
        false => Ok(None),
    };
    let error = read.as_ref().err().map(ApiError::to_string);
    if let Some(error) = &error {
        warn!(fetch.source, object_id = fetch.id, error, "Cannot fetch an object");
    }
    let hopeless = read.as_ref().is_err_and(ApiError::is_hopeless);

    let mut tx = pool.begin().await?;
    match RETRIES.after_failure(fetch.attempts as u32).filter(|_| error.is_some() && !hopeless) {
        Some(delay) => fetches::postpone(&mut tx, fetch, delay, error.as_deref()).await?,
        None => fetches::finish(&mut tx, fetch).await?,
    }
    let mut stored = 0;
    if let Ok(Some(object)) = read {
        let found = Found::new(source, &account, object, fetch.livemode);
        stored =
            inbox::insert(&mut tx, &[&found.into_arrival(&source.name, Reason::Fetch)]).await?[0];
    }
    sweeps::count_reads(&mut tx, &fetch.source, settings.client.take_reads()).await?;
    tx.commit().await?;
    context.metrics.stored(&fetch.source, stored);
    context.events_stored.notify_one();
    Ok(())
}
