//! `cargo bench` runs every part, and `cargo bench -- PART…` some. docs/performance.md has the method.

mod access;
mod books;
mod ceiling;
mod client;
mod consumers;
mod rates;
mod report;
mod scale;
mod stand;
mod traffic;

use tallyhook::internal::Postgres;

const PARTS: [&str; 13] = [
    "peer",
    "rates",
    "latency",
    "variations",
    "ceiling",
    "announcing",
    "users",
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
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let chosen: Vec<String> =
        std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    assert!(chosen.iter().all(|part| PARTS.contains(&&**part)), "the parts are {PARTS:?}");
    let wanted = |part: &str| chosen.is_empty() || chosen.iter().any(|one| one == part);
    let peer = wanted("peer");
    if peer {
        let installed = std::process::Command::new("npm")
            .args(["ci", "--silent"])
            .current_dir(stand::PEER)
            .status();
        assert!(installed.is_ok_and(|status| status.success()), "the peer needs Node.js and npm");
    }

    let (postgres, traffic) = (stand::postgres().await, traffic::Traffic::new());
    let mut bench = Bench { postgres, traffic, report: report::Report::default() };
    bench.report.add("Mean body, bytes", bench.traffic.mean_bytes() as f64);
    for part in ["rates", "latency", "variations", "ceiling", "announcing"]
        .into_iter()
        .filter(|part| wanted(part))
    {
        for _ in 0..ROUNDS {
            match part {
                "rates" => bench.rates(peer).await,
                "latency" => bench.latency(peer).await,
                "variations" => bench.variations(peer).await,
                "announcing" => bench.announcing().await,
                _ => bench.ceiling().await,
            }
        }
    }
    for part in ["users", "consumers", "second_chances", "books", "history", "backlog", "snapshot"]
        .into_iter()
        .filter(|part| wanted(part))
    {
        match part {
            "users" => bench.look_ups().await,
            "consumers" => bench.consumers().await,
            "second_chances" => bench.second_chances().await,
            "books" => bench.books().await,
            "history" => bench.history().await,
            "backlog" => bench.backlog().await,
            _ => bench.snapshot().await,
        }
    }

    let [theirs, ours, limit] = ["#b45309", "#2563eb", "#9ca3af"];
    let plot = bench.report.plot(&[
        (rates::PEER, theirs),
        (rates::WITH_HANDLER, ours),
        (rates::END_TO_END, ours),
        (ceiling::PIPELINE, limit),
        (rates::INGEST, ours),
        (ceiling::INSERTS, limit),
    ]);
    let file = concat!(env!("CARGO_TARGET_TMPDIR"), "/speed.svg");
    std::fs::write(file, plot).unwrap();
    println!("{}\nThe plot is in {file}", bench.report.table());
}
