//! Whether a source's endpoints at the processor send what billing state and the recipients need.

use std::collections::{BTreeMap, BTreeSet};

use url::Url;

use super::findings::Verdict;
use crate::config::Source;
use crate::messages::recipients::Listener;
use crate::messages::routes::matches;
use crate::providers::{Guide, WebhookEndpoint};

/// Patterns that begin like this are not about the processor's types.
const OWN_FAMILIES: [&str; 3] = ["became.", "changed.", "tallyhook."];

/// Ours are those whose URL ends with the source's route. We do not know our public host, and
/// another may be a staging system, so each host is judged by itself.
pub fn judge(
    source: &Source,
    listeners: &[Listener],
    endpoints: &[WebhookEndpoint],
) -> Vec<(Verdict, String)> {
    let route = format!("/webhooks/{}", source.name);
    let mut by_host = BTreeMap::<String, Vec<&WebhookEndpoint>>::new();
    for (url, endpoint) in
        endpoints.iter().filter_map(|one| Some((Url::parse(&one.url).ok()?, one)))
    {
        if url.path().trim_end_matches('/').ends_with(&route) {
            by_host.entry(url.host_str().unwrap_or_default().into()).or_default().push(endpoint);
        }
    }
    if by_host.is_empty() {
        return vec![(
            Verdict::Warning,
            format!("no endpoint at the processor has a URL that ends with {route}"),
        )];
    }
    let patterns =
        listeners.iter().filter(|one| one.hears(&source.name)).flat_map(Listener::patterns);
    let patterns = BTreeSet::from_iter(
        patterns.filter(|one| !OWN_FAMILIES.iter().any(|family| one.starts_with(family))),
    );
    let judged = by_host.iter().map(|(host, endpoints)| {
        let (verdict, finding) = judge_together(&source.provider().guide(), &patterns, endpoints);
        (verdict, format!("the endpoint at {host} {finding}"))
    });
    judged.collect()
}

fn judge_together(
    guide: &Guide,
    patterns: &BTreeSet<&str>,
    endpoints: &[&WebhookEndpoint],
) -> (Verdict, String) {
    let enabled = || endpoints.iter().filter(|one| one.is_enabled);
    if enabled().next().is_none() {
        return (Verdict::Warning, "is disabled, or gets only simulated events".into());
    }
    let sent = BTreeSet::from_iter(enabled().flat_map(|one| &one.events).map(String::as_str));
    let is_unsent =
        |wanted: &&str| !sent.contains("*") && !sent.iter().any(|one| matches(wanted, one));
    let wanted = guide.events.split_whitespace().chain(patterns.iter().copied());
    let (lacking, unknown): (Vec<_>, Vec<_>) = BTreeSet::from_iter(wanted.filter(is_unsent))
        .into_iter()
        .partition(|pattern| guide.event_types().any(|known| matches(pattern, known)));
    match (lacking.join(", "), unknown.join(", ")) {
        (lacking, _) if !lacking.is_empty() => {
            (Verdict::Warning, format!("does not send {lacking}"))
        }
        (_, unknown) if !unknown.is_empty() => (
            Verdict::Unknown,
            format!(
                "sends what tallyhook needs, but not {unknown}, which a recipient may expect from it"
            ),
        ),
        _ => (Verdict::Ok, "sends every event that is needed".into()),
    }
}
