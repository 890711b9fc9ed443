//! `tallyhook check`: tests everything that can be tested without changing anything.

mod database;
mod endpoints;
mod findings;
mod patterns;
mod plans;
mod source;

use anyhow::{Result, ensure};

use crate::config::Config;
use crate::messages::recipients::Listener;
use findings::{Findings, Verdict};

pub async fn run(config: &Config) -> Result<()> {
    let mut findings = Findings::default();
    let (sources, destinations) = (config.sources.len(), config.destinations.len());
    match config.require_sources() {
        Ok(()) => findings.add(
            Verdict::Ok,
            "config",
            format!("sources: {sources}, destinations: {destinations}"),
        ),
        Err(error) => findings.add(Verdict::Failure, "config", error),
    }
    for sentence in config.ignored_parameters() {
        findings.add(Verdict::Warning, "config", sentence);
    }
    let mut listeners = database::check(config, &mut findings).await.unwrap_or_else(|error| {
        findings.add(Verdict::Failure, "database", error);
        Vec::new()
    });
    listeners.extend(config.destinations.iter().map(|one| Listener {
        kind: "destination".into(),
        name: one.name.clone(),
        pattern: one.on.clone(),
        sources: one.sources.clone(),
    }));
    for listener in &listeners {
        let heard = config.sources.values().filter(|source| listener.hears(&source.name));
        let guides = Vec::from_iter(heard.map(|source| source.provider().guide()));
        for (verdict, finding) in
            listener.patterns().filter_map(|pattern| patterns::judge(pattern, &guides))
        {
            findings.add(verdict, &format!("{} {}", listener.kind, listener.name), finding);
        }
    }
    let pool = config.database().ok().map(database::pool);
    for source in config.sources.values() {
        source::check(source, pool.as_ref(), &listeners, &mut findings).await?;
    }
    ensure!(findings.failures == 0, "checks failed: {}", findings.failures);
    Ok(())
}
