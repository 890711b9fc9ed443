//! Posts signed events to a running server, and follows them until they are applied.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use axum::http::{HeaderMap, HeaderName};

use super::progress::{self, Progress};
use crate::billing::NewEvent;
use crate::config::{Config, Source};
use crate::db::Pool;
use crate::http::sender::{self, Answer, Sender};
use crate::payload::one_line;
use crate::providers;
use crate::signature::Scheme;

const ASK_EVERY: Duration = Duration::from_millis(20);
const TIMEOUT_MAX: Duration = Duration::from_hours(1);

#[derive(clap::Args)]
pub struct Target {
    /// The source whose secret signs; needed if there are several
    #[arg(long, value_name = "NAME")]
    pub source: Option<String>,
    /// Post here, instead of to the source's route at `server.listen`
    #[arg(long)]
    url: Option<String>,
    /// How long to wait for events to be applied, at most 1h
    #[arg(long, default_value = "30s", value_parser = humantime::parse_duration, value_name = "TIME")]
    timeout: Duration,
}

pub struct Poster<'a> {
    source: &'a Source,
    scheme: Box<dyn Scheme>,
    sender: Sender,
    timeout: Duration,
}

#[cfg(feature = "sandbox")]
impl Target {
    pub fn at(url: String) -> Self {
        Self { source: None, url: Some(url), timeout: Duration::from_secs(30) }
    }

    pub fn is_elsewhere(&self) -> bool {
        self.url.is_some()
    }
}

impl<'a> Poster<'a> {
    pub fn new(config: &Config, source: &'a Source, target: &Target) -> Result<Self> {
        ensure!(target.timeout <= TIMEOUT_MAX, "--timeout must be at most 1h");
        let mut address = config.server.listen;
        match address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        let sender = match &target.url {
            Some(url) => Sender::new(url)?,
            None => Sender::to(address, &source.name)?,
        };
        let scheme = source.scheme()?;
        scheme.prepare_to_sign()?;
        Ok(Self { source, scheme, sender, timeout: target.timeout })
    }

    /// Returns the answer, whose status is zero if none came, and the events that the server finds in the body.
    pub async fn post(&self, id: Option<&str>, body: Vec<u8>) -> Result<(Answer, Vec<NewEvent>)> {
        let signed = sender::sign(&*self.scheme, id, body).context("cannot sign")?;
        let header = |(name, value): &(&str, String)| {
            Some((HeaderName::try_from(*name).ok()?, value.parse().ok()?))
        };
        let headers = HeaderMap::from_iter(signed.headers.iter().filter_map(header));
        let mut events = providers::unpack(self.source.provider(), &headers, &signed.body);
        events.iter_mut().for_each(|event| event.payload = None);
        Ok((self.sender.post(signed).await, events))
    }

    pub fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    /// Returns the event's outcome, once its handlers have been tried too.
    pub async fn until_applied(
        &self,
        pool: &Pool,
        event: &NewEvent,
        deadline: Instant,
    ) -> Result<String> {
        loop {
            let found = progress::of(pool, &self.source.name, event).await?;
            let Progress { status, outcome, last_error, has_handlers_to_come, handler_error } =
                found.context("it is not in this database; does the server use another?")?;
            let (is_late, waited) =
                (Instant::now() >= deadline, humantime::format_duration(self.timeout));
            match (status.as_str(), last_error) {
                ("processed", _) if is_late || !has_handlers_to_come => {
                    let running = has_handlers_to_come
                        .then(|| format!("its handlers have not finished within {waited}"));
                    if let Some(trouble) = handler_error.or(running) {
                        eprintln!(
                            "{}",
                            one_line(&format!("warning: {}: {trouble}", event.event_id))
                        );
                    }
                    return Ok(outcome.unwrap_or(status));
                }
                ("dead", error) => bail!("it died: {}", error.unwrap_or_default()),
                ("resolved", _) => bail!("it died, and was resolved without being applied"),
                (_, Some(error)) if is_late => {
                    bail!("it is still being retried after {waited}: {error}")
                }
                _ if is_late => bail!("it is still pending after {waited}; is a worker running?"),
                _ => tokio::time::sleep(ASK_EVERY).await,
            }
        }
    }
}

pub fn require_answer(answer: &Answer) -> Result<()> {
    ensure!(answer.status != 0, "no answer; is tallyhook running? {}", answer.text);
    Ok(())
}
