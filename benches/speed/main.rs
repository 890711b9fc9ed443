//! `cargo bench` gives the headline figures, and `cargo bench -- PART…` others. docs/performance.md has the method.

mod access;
mod books;
mod ceiling;
mod client;
mod consumers;
mod credits;
mod distance;
mod interfaces;
mod rates;
mod report;
mod scale;
mod stand;
mod traffic;

use tallyhook::internal::Postgres;

/// `peer` adds the peer to the other parts.
const HEADLINE: [&str; 9] = [
    "peer",
    "advised",
    "inside",
    "payload",
    "end_to_end",
    "ingest",
    "replicas",
    "distance",
    "latency",
];
/// These and the headline take turns, round by round, so that a machine's moods hit all alike.
const SHORT: [&str; 3] = ["variations", "ceiling", "announcing"];
const LONG: [&str; 9] = [
    "interfaces",
    "users",
    "expiries",
    "consumers",
    "second_chances",
    "books",
    "history",
    "backlog",
    "snapshot",
];
const ROUNDS: usize = 5;

pub struct Bench {
    postgres: Postgres,
    traffic: traffic::Traffic,
    report: report::Report,
    has_peer: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let parts = [&HEADLINE[..], &SHORT, &LONG].concat();
    let mut chosen = Vec::from_iter(std::env::args().skip(1).filter(|word| !word.starts_with('-')));
    assert!(chosen.iter().all(|part| parts.contains(&&**part)), "the parts are {parts:?}");
    if chosen.is_empty() {
        chosen = HEADLINE.map(String::from).into();
    }
    let has_peer = chosen.iter().any(|part| part == "peer");
    if has_peer {
        stand::install_peer();
    }

    let (postgres, traffic) = (stand::postgres().await, traffic::Traffic::new());
    let mut bench = Bench { postgres, traffic, report: report::Report::default(), has_peer };
    bench.report.add("Mean body, bytes", bench.traffic.mean_bytes() as f64);
    let (long, short): (Vec<_>, Vec<_>) = chosen.iter().partition(|part| LONG.contains(&&***part));
    let rounds = std::env::var("BENCH_ROUNDS").map_or(ROUNDS, |text| text.parse().unwrap());
    for part in short.repeat(rounds).into_iter().chain(long) {
        bench.run(part).await;
    }

    let [theirs, ours] = ["#b45309", "#2563eb"];
    let plot = bench.report.plot(&[
        (rates::PEER, theirs),
        (rates::ADVISED, ours),
        (rates::INSIDE, ours),
        (rates::END_TO_END, ours),
        (rates::INGEST, ours),
    ]);
    let file = concat!(env!("CARGO_TARGET_TMPDIR"), "/speed.svg");
    std::fs::write(file, plot).unwrap();
    println!("{}\nThe plot is in {file}", bench.report.table());
}

impl Bench {
    async fn run(&mut self, part: &str) {
        match part {
            "peer" => self.peer().await,
            "end_to_end" => self.end_to_end().await,
            "ingest" => self.ingest().await,
            "advised" => self.advised().await,
            "payload" => self.reading_payloads().await,
            "inside" => self.inside().await,
            "replicas" => self.replicas().await,
            "distance" => self.distance().await,
            "latency" => self.latency().await,
            "variations" => self.variations().await,
            "ceiling" => self.ceiling().await,
            "announcing" => self.announcing().await,
            "interfaces" => self.interfaces().await,
            "users" => self.look_ups().await,
            "expiries" => self.expiries().await,
            "consumers" => self.consumers().await,
            "second_chances" => self.second_chances().await,
            "books" => self.books().await,
            "history" => self.history().await,
            "backlog" => self.backlog().await,
            "snapshot" => self.snapshot().await,
            _ => unreachable!("the parts were checked"),
        }
    }
}
