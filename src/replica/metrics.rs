//! What this process has counted: for Prometheus, and in tallies that `maintenance` adds to the
//! database. Every label comes from the config or from a fixed list.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use chrono::Utc;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::billing::{Outcome, Timestamp};
use crate::config::Config;

/// Stands for every name that is not a source's.
pub const UNKNOWN_SOURCE: &str = "(unknown)";
const LAG_BUCKETS: [f64; 14] =
    [0.01, 0.05, 0.25, 1.0, 2.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 21600.0, 86400.0, 259200.0];
/// `increase()` misses a series' first step, so these start at zero.
const ALERTED_REASONS: [&str; 4] =
    ["wrong_signature", "stale_timestamp", "future_timestamp", "unavailable"];

pub type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Tally {
    pub source: String,
    pub what: &'static str,
    pub rejected: bool,
    /// The refused request seems to have come from a processor, and not from a scanner.
    pub is_credible: bool,
    /// The upper edge of a bucket.
    pub lag: Duration,
}

/// Each count, with the time of the last. The database dates that by its own clock.
pub type Tallies = HashMap<Tally, (i64, Instant)>;

pub struct Metrics {
    pub registry: Registry,
    received: Counters,
    duplicates: Counters,
    processed: Counters,
    failed: Counters,
    rejected: Counters,
    deliveries: Counters,
    lag: Histograms,
    acknowledgement: Histograms,
    tallies: Mutex<Tallies>,
}

fn of_source(source: &str) -> Labels {
    vec![("source", source.into())]
}

fn of_source_and(source: &str, label: &'static str, value: &str) -> Labels {
    vec![("source", source.into()), (label, value.into())]
}

impl Metrics {
    pub fn new(config: &Config) -> Self {
        let mut registry = Registry::with_prefix("tallyhook");
        let mut counters = |name: &str, help: &str| {
            let family = Counters::default();
            registry.register(name, help, family.clone());
            family
        };
        let received = counters("events_received", "New events stored");
        let duplicates = counters("events_duplicate", "Events that were already stored");
        let processed = counters("events_processed", "Events that took effect");
        let failed = counters("events_failed", "Failed attempts at an event or a waiting message");
        let rejected = counters("requests_rejected", "Webhook requests that were refused");
        let deliveries = counters("delivery_attempts", "Requests made to destinations");
        let mut histograms = |name: &str, help: &str, make: fn() -> Histogram| {
            let family = Histograms::new_with_constructor(make);
            registry.register(name, help, family.clone());
            family
        };
        let lag = histograms("event_lag_seconds", "From an event's own time to its effect", || {
            Histogram::new(LAG_BUCKETS)
        });
        let acknowledgement =
            histograms("acknowledgement_seconds", "From a request's body to its commit", || {
                Histogram::new(exponential_buckets(0.001, 2.0, 13))
            });
        for source in config.sources.keys() {
            for family in [&received, &duplicates, &failed] {
                drop(family.get_or_create(&of_source(source)));
            }
            for outcome in Outcome::ALL.map(Outcome::as_str) {
                drop(processed.get_or_create(&of_source_and(source, "outcome", outcome)));
            }
            for reason in ALERTED_REASONS {
                drop(rejected.get_or_create(&of_source_and(source, "reason", reason)));
            }
            drop(lag.get_or_create(&of_source(source)));
        }
        Self {
            registry,
            received,
            duplicates,
            processed,
            failed,
            rejected,
            deliveries,
            lag,
            acknowledgement,
            tallies: Mutex::default(),
        }
    }

    pub fn stored(&self, source: &str, count: usize) {
        if count > 0 {
            self.received.get_or_create(&of_source(source)).inc_by(count as u64);
            self.tally(source, "received", Duration::ZERO, count);
        }
    }

    pub fn answered(&self, source: &str, duplicates: usize, took: Duration) {
        let labels = of_source(source);
        self.duplicates.get_or_create(&labels).inc_by(duplicates as u64);
        self.acknowledgement.get_or_create(&labels).observe(took.as_secs_f64());
        self.tally(source, "answered", Duration::ZERO, 1);
    }

    pub fn rejected(&self, source: &str, reason: &'static str, is_credible: bool) {
        self.rejected.get_or_create(&of_source_and(source, "reason", reason)).inc();
        let tally = Tally {
            source: source.into(),
            what: reason,
            rejected: true,
            is_credible,
            lag: Duration::ZERO,
        };
        self.add_tallies([(tally, (1, Instant::now()))]);
    }

    pub fn processed(&self, source: &str, outcome: Outcome, occurred_at: Timestamp) {
        let lag = (Utc::now() - occurred_at).as_seconds_f64().max(0.0);
        self.processed.get_or_create(&of_source_and(source, "outcome", outcome.as_str())).inc();
        self.lag.get_or_create(&of_source(source)).observe(lag);
        self.tally(source, "processed", lag_bucket(lag), 1);
    }

    pub fn applied_in_mode(&self, source: &str, livemode: bool) {
        self.tally(source, if livemode { "live" } else { "test" }, Duration::ZERO, 1);
    }

    pub fn failed(&self, source: &str) {
        self.failed.get_or_create(&of_source(source)).inc();
        self.tally(source, "failed", Duration::ZERO, 1);
    }

    pub fn delivery_attempted(&self, destination: &str, result: &str) {
        let labels = vec![("destination", destination.into()), ("result", result.into())];
        self.deliveries.get_or_create(&labels).inc();
    }

    fn tally(&self, source: &str, what: &'static str, lag: Duration, count: usize) {
        let tally = Tally { source: source.into(), what, rejected: false, is_credible: false, lag };
        self.add_tallies([(tally, (count as i64, Instant::now()))]);
    }

    pub fn add_tallies(&self, more: impl IntoIterator<Item = (Tally, (i64, Instant))>) {
        let mut tallies = self.tallies.lock().unwrap();
        for (tally, (count, at)) in more {
            let entry = tallies.entry(tally).or_insert((0, at));
            *entry = (entry.0 + count, entry.1.max(at));
        }
    }

    pub fn take_tallies(&self) -> Tallies {
        std::mem::take(&mut self.tallies.lock().unwrap())
    }
}

/// Four buckets to each doubling, so a quantile is overstated by a fifth at most.
fn lag_bucket(seconds: f64) -> Duration {
    let edge = (((seconds * 1000.0).max(1.0).log2() * 4.0).ceil() / 4.0).exp2();
    Duration::from_millis(edge.ceil() as u64)
}
