//! `tallyhook drill`: rehearses each failure mode against a real server on a throwaway Postgres,
//! and compares what is left with the truth.

mod rig;
mod scenes;
mod verdict;

use anyhow::Result;

use crate::sample::Processor;
use rig::Rig;
use verdict::Finding;
pub use verdict::Verdict;

/// Plays every scene, and gives `report` each verdict as it is reached. `scripts` are the user's
/// SQL files, by name.
pub async fn rehearse(
    processor: Processor,
    seed: u32,
    scripts: &[(String, String)],
    report: impl Fn(&Verdict),
) -> Result<Vec<Verdict>> {
    let rig = &mut Rig::start(processor, seed, scripts).await?;
    let mut verdicts = Vec::new();
    let mut judge = |name, question, finding: Result<Finding>| {
        let broke = |error| Finding { misses: vec![format!("{error:#}")], ..Finding::default() };
        let finding = finding.unwrap_or_else(broke);
        let verdict = Verdict { name, question, passed: finding.misses.is_empty(), finding };
        report(&verdict);
        verdicts.push(verdict);
    };
    judge("duplicates", "Is a duplicate a no-op?", scenes::duplicates(rig).await);
    judge("order", "Is the state right in any order?", scenes::order(rig).await);
    judge("failure", "Is a failure never acknowledged and lost?", scenes::failure(rig).await);
    judge(
        "slow_handler",
        "Do acknowledgements outrun a slow handler?",
        scenes::slow_handler(rig).await,
    );
    judge("forgery", "Is a forgery refused?", scenes::forgery(rig).await);
    judge("restart", "Does a restart lose nothing?", scenes::restart(rig).await);
    if processor.sells() {
        judge("dropped", "Does a dropped webhook lose nothing?", scenes::dropped(rig).await);
    }
    judge("record", "Is every event on record?", scenes::record(rig).await);
    // These are played before the handlers are judged, and listed after, where they move no other verdict.
    let access = if processor.sells() { Some(scenes::access(rig).await) } else { None };
    let books = if processor == Processor::STRIPE { Some(scenes::books(rig).await) } else { None };
    let stock = scenes::stock(rig).await;
    if !scripts.is_empty() {
        judge("handlers", "Do your handlers hold up?", scenes::handlers(rig).await);
    }
    if let Some(finding) = access {
        judge("access", "Does each user have just the access that they paid for?", finding);
    }
    if let Some(finding) = books {
        judge("books", "Does the money add up, though some of it raised no event?", finding);
    }
    judge("stock", "Is stock taken once for each order that is paid?", stock);
    Ok(verdicts)
}
