//! Posts deliveries to destinations, at least once. Each destination has its own loop and its
//! own limit, so one that is down or hanging delays no other.

pub mod deliveries;
pub mod late;
mod slack;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use chrono::Utc;
use reqwest::header::CONTENT_TYPE;
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tracing::{error, warn};

use crate::billing::message::Message;
use crate::config::{Destination, Format};
use crate::db::{self, Plans, Pool};
use crate::http::client as http;
use crate::jobs::{self, Failure, Fate};
use crate::messages::routes::RecipientKind;
use crate::payload::one_line;
use crate::providers::Relay;
use crate::replica::context::{Context, OUTAGE_REST};
use crate::signature::{Scheme, Signed};
use deliveries::{Delivered, Delivery};

const CONNECTIONS: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(5);
/// Beyond the request's own timeout, for recording its result.
const LEASE_MARGIN: Duration = Duration::from_secs(10);
const GATHER: Duration = Duration::from_millis(1);
const REPLY_BYTES_MAX: usize = 1024;
const RETRY_AFTER_MAX: Duration = Duration::from_hours(24);

struct Dispatcher {
    context: Arc<Context>,
    pool: Arc<Pool>,
    http: reqwest::Client,
    index: usize,
    /// `None` for Slack, and for a relay, which has a scheme for each source instead.
    standard: Option<Box<dyn Scheme>>,
    relays: BTreeMap<String, Relay>,
    /// Large bodies go one at a time, which bounds memory.
    large_turn: Mutex<()>,
}

struct Refused {
    error: String,
    /// The least wait before another try. `None` if no other try can succeed.
    wait: Option<Duration>,
}

pub fn spawn(
    tasks: &mut JoinSet<()>,
    context: &Arc<Context>,
    database: &Pool,
) -> anyhow::Result<()> {
    let pool = Arc::new(database.share(CONNECTIONS, TIMEOUT, Plans::ByIndex));
    for (index, destination) in context.config.destinations.iter().enumerate() {
        let dispatcher = Dispatcher {
            context: context.clone(),
            pool: pool.clone(),
            http: http::build(&destination.url, destination.timeout)?,
            index,
            standard: destination.standard_scheme()?,
            relays: destination.relays(&context.config.sources)?,
            large_turn: Mutex::default(),
        };
        tasks.spawn(Arc::new(dispatcher).run());
    }
    Ok(())
}

impl Dispatcher {
    fn destination(&self) -> &Destination {
        &self.context.config.destinations[self.index]
    }

    async fn run(self: Arc<Self>) {
        let destination @ Destination { name, concurrency, timeout, .. } = self.destination();
        let (lease, ours) = (*timeout + LEASE_MARGIN, RecipientKind::Destination.backlog(name));
        let (mut in_flight, mut delivered, mut bookmark) = (JoinSet::new(), Vec::new(), None);
        while self.context.is_running() {
            while let Some(ended) = in_flight.try_join_next() {
                delivered.extend(ended.ok().flatten());
            }
            let (free, mut due) =
                (concurrency - in_flight.len(), self.context.jobs_due.subscribe());
            if free > 0 {
                match deliveries::claim(
                    &self.pool,
                    destination,
                    &delivered,
                    free,
                    lease,
                    &mut bookmark,
                )
                .await
                {
                    Ok(claimed) => {
                        delivered.clear();
                        for delivery in claimed {
                            in_flight.spawn(self.clone().deliver(delivery));
                        }
                    }
                    Err(error) => {
                        warn!(destination = name, %error, "Cannot claim deliveries");
                        self.context.rest(OUTAGE_REST * 4).await;
                        continue;
                    }
                }
            }
            // A delivery that ends makes room, and may let the next about its object go.
            let queued = async { while due.recv().await.is_ok_and(|backlog| backlog != ours) {} };
            let has_room = in_flight.len() < *concurrency;
            tokio::select! {
                Some(ended) = in_flight.join_next() => delivered.extend(ended.ok().flatten()),
                _ = self.context.stopping.run_until_cancelled(queued), if has_room => {}
            }
            // Those that end within a moment are recorded together.
            let others = async {
                while let Some(ended) = in_flight.join_next().await {
                    delivered.extend(ended.ok().flatten());
                }
            };
            tokio::time::timeout(GATHER, others).await.ok();
        }
        delivered.extend(in_flight.join_all().await.into_iter().flatten());
        if let Err(error) =
            deliveries::claim(&self.pool, destination, &delivered, 0, lease, &mut bookmark).await
        {
            warn!(destination = name, %error, "Cannot record deliveries; they will be sent again");
        }
    }

    /// A failure is recorded here, and a success with the next claim.
    async fn deliver(self: Arc<Self>, mut delivery: Delivery) -> Option<Delivered> {
        let Destination { name: destination, format, timeout, .. } = self.destination();
        let mut _turn = None;
        if delivery.large {
            let (raw, lease) = (*format == Format::Relay, *timeout + LEASE_MARGIN);
            let mut turn = std::pin::pin!(self.large_turn.lock());
            while _turn.is_none() {
                _turn = tokio::time::timeout(LEASE_MARGIN, &mut turn).await.ok();
                deliveries::renew(&self.pool, &delivery, lease).await.ok();
            }
            // If this fails, the lease runs out and the delivery is claimed again.
            let Ok(true) = deliveries::read_large_body(&self.pool, &mut delivery, raw).await else {
                return None;
            };
        }
        let posted = self.post(&mut delivery).await;
        let result = if posted.is_ok() { "delivered" } else { "failed" };
        self.context.metrics.delivery_attempted(destination, result);
        let Err(refused) = posted else { return Some((delivery.id, delivery.lease_id)) };
        if let Err(error) = self.fail(&delivery, refused).await {
            warn!(destination, %error, "Cannot record a delivery's result; it will be sent again");
        }
        None
    }

    async fn post(&self, delivery: &mut Delivery) -> Result<(), Refused> {
        if self.destination().format == Format::Relay
            && !self.relays.contains_key(&delivery.head.source)
        {
            // Another replica may, as in a deploy.
            let error = "this replica does not relay the message's source".into();
            return Err(Refused { error, wait: Some(Duration::ZERO) });
        }
        let signed = self
            .sign(delivery)
            .map_err(|error| Refused { error: format!("{error:#}"), wait: None })?;
        let Destination { url, headers, .. } = self.destination();
        let mut request = self.http.post(url).headers(headers.0.clone()).body(signed.body);
        for (name, value) in signed.headers {
            request = request.header(name, value);
        }
        let response =
            (request.header(CONTENT_TYPE, "application/json").send().await).map_err(|error| {
                Refused { error: http::describe(error), wait: Some(Duration::ZERO) }
            })?;
        let (status, wait) = (response.status(), http::retry_after(response.headers()));
        let reply = http::read_up_to(response, REPLY_BYTES_MAX).await.unwrap_or_default();
        if status.is_success() {
            return Ok(());
        }
        let error = match String::from_utf8_lossy(&reply).trim() {
            _ if status.is_redirection() => format!("HTTP {status}: redirects are not followed"),
            "" => format!("HTTP {status}"),
            reply => format!("HTTP {status}: {}", headers.hidden_in(reply)),
        };
        Err(Refused { error, wait: Some(wait.unwrap_or_default().min(RETRY_AFTER_MAX)) })
    }

    async fn fail(&self, delivery: &Delivery, refused: Refused) -> db::Result<()> {
        let Destination { name: destination, retries, .. } = self.destination();
        let Delivery { id, attempts, lease_id, .. } = *delivery;
        let error = &one_line(&refused.error);
        let failure = Failure { error, handler: None, wait: refused.wait, is_overtaken: false };
        let mut tx = self.pool.begin().await?;
        let fate = jobs::fail(&mut tx, (id, lease_id), &failure, *retries).await?;
        tx.commit().await?;
        // The reply's text may quote the message, so it stays out of the log.
        let error = failure.error.split(':').next();
        let Message { source, event_id, .. } = &*delivery.head;
        match fate {
            Fate::TakenOver => {}
            Fate::Retry => {
                warn!(destination, source, event_id, attempts, error, "A delivery failed")
            }
            Fate::Dead => {
                error!(destination, source, event_id, error, "Gave up; see `dead_letters`")
            }
        }
        Ok(())
    }

    fn sign(&self, delivery: &mut Delivery) -> anyhow::Result<Signed> {
        let (head, body) = (&delivery.head.0, delivery.body.take());
        let now = Utc::now().timestamp();
        if self.destination().format == Format::Slack {
            return Ok(Signed { headers: Vec::new(), body: slack::body(head) });
        } else if let Some(scheme) = &self.standard {
            let mut message = head.clone();
            message.payload = Some(serde_json::from_slice(&body.unwrap_or("null".into()))?);
            return scheme.sign(&head.id, serde_json::to_vec(&message)?, now);
        }
        let relay = &self.relays[&head.source];
        let body = body.context("the body was erased, so there is nothing to relay")?;
        relay.sign(&head.id, body, delivery.attempts.unsigned_abs().saturating_sub(1) as usize, now)
    }
}
