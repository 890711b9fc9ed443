//! Where in the queue's index a claim starts looking.
//!
//! Finished events leave entries at the head of the index, and an old snapshot anywhere in the
//! database keeps vacuum from removing them. So most claims start where the last one ended. A scan
//! from the very start finds whatever that skipped wrongly, and gets a twentieth of the time.

use std::time::{Duration, Instant};

use chrono::TimeDelta;

use crate::billing::Timestamp;

/// Events commit slightly out of the order of their times.
pub const OVERLAP: TimeDelta = TimeDelta::milliseconds(50);
const FULL_SCAN_REST_MAX: Duration = Duration::from_secs(10);

/// How long to go without a full scan, after one that began at `started`.
pub fn rest_after_full_scan(started: Instant) -> Duration {
    (started.elapsed() * 20).min(FULL_SCAN_REST_MAX)
}

#[derive(Default)]
pub struct ScanStart {
    at: Option<Timestamp>,
    full_scan_due: Option<Instant>,
}

pub struct Scan {
    pub from: Option<Timestamp>,
    started: Instant,
}

impl ScanStart {
    pub fn begin(&self) -> Scan {
        let started = Instant::now();
        Scan { from: self.at.filter(|_| Some(started) < self.full_scan_due), started }
    }

    /// `reached` is when the last event that the scan claimed was due.
    pub fn finish(&mut self, scan: Scan, reached: Option<Timestamp>) {
        if scan.from.is_none() {
            self.full_scan_due = Some(Instant::now() + rest_after_full_scan(scan.started));
        }
        self.at = reached.map(|due| due - OVERLAP).or(self.at);
    }
}
