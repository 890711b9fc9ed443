//! Slips in the plans: a product that the processor does not have, and a feature that is spelled two ways.

use anyhow::Result;
use sqlx::query;

use super::findings::{Findings, Verdict};
use crate::billing::Kind;
use crate::config::{Config, Source};
use crate::db::Pool;
use crate::providers::{Account, Pointer};
use crate::reconcile::Upstream;

/// Each takes up to two requests at each source.
const PRODUCTS_MAX: i64 = 100;

pub async fn check(config: &Config, pool: &Pool, findings: &mut Findings) -> Result<()> {
    let select = query(
        "SELECT name, features || ARRAY(SELECT jsonb_object_keys(limits || allowance || credits)) FROM tallyhook.plans ORDER BY 1",
    );
    for (plan, name, other) in slips(&pool.rows(select).await?) {
        findings.add(
            Verdict::Warning,
            &format!("plan {plan}"),
            format!("`{name}` is not `{other}`, which another plan has. Is one a slip?"),
        );
    }
    let select =
        query("SELECT plan, source, id FROM tallyhook.unseen_products ORDER BY 1, 3 LIMIT $1");
    for (plan, named, id) in
        pool.rows::<(String, Option<String>, String)>(select.bind(PRODUCTS_MAX)).await?
    {
        let mut answers = Vec::new();
        for source in config
            .sources
            .values()
            .filter(|source| named.as_ref().is_none_or(|name| *name == source.name))
        {
            answers.push((source.name.as_str(), has_product(source, &id).await));
        }
        let lacking = Vec::from_iter(
            answers.iter().filter(|(_, has)| *has == Some(false)).map(|(name, _)| *name),
        );
        if !lacking.is_empty() && answers.iter().all(|(_, has)| *has != Some(true)) {
            let verdict =
                if lacking.len() == answers.len() { Verdict::Warning } else { Verdict::Unknown };
            let finding = format!(
                "`{id}` is no product or price at {}, in the mode of its key",
                lacking.join(" or ")
            );
            findings.add(verdict, &format!("plan {plan}"), finding);
        }
    }
    Ok(())
}

/// `None` if the source cannot say. What is wrong with its key is reported with the source.
async fn has_product(source: &Source, id: &str) -> Option<bool> {
    let api = Upstream::connect(source, source.reconciliation.as_ref()?).ok()?.api;
    if !api.has_catalogue() {
        return None;
    }
    for kind in [Kind::Product, Kind::Price] {
        let pointer = Pointer { id: id.into(), kind: Some(kind), path: None };
        match api.retrieve(&Account::default(), &pointer).await {
            Ok(Some(_)) => return Some(true),
            Err(error) if !error.is_malformed() => return None,
            _ => {}
        }
    }
    Some(false)
}

/// Each plan, one of its names, and an earlier plan's name that is nearly the same. A plan that has both means both.
fn slips(plans: &[(String, Vec<String>)]) -> Vec<(&str, &str, &str)> {
    let are_both_meant = |a: &String, b: &String| {
        plans.iter().any(|(_, names)| names.contains(a) && names.contains(b))
    };
    let mut found = Vec::new();
    for (place, (plan, names)) in plans.iter().enumerate() {
        for name in names {
            let mut earlier = plans[..place].iter().flat_map(|(_, names)| names);
            let twin = earlier.find(|other| {
                *other != name && is_slip(name, other) && !are_both_meant(name, other)
            });
            found.extend(twin.map(|other| (plan.as_str(), name.as_str(), other.as_str())));
        }
    }
    found
}

/// Names that differ in their numbers, and short ones, are apart on purpose.
fn is_slip(a: &str, b: &str) -> bool {
    let only = |name: &str, kept: fn(&char) -> bool| {
        String::from_iter(name.to_lowercase().chars().filter(kept))
    };
    let [a_letters, b_letters] = [a, b].map(|name| only(name, |c| c.is_alphabetic()));
    let allowed = usize::from(a_letters.len().max(b_letters.len()) >= 5);
    only(a, char::is_ascii_digit) == only(b, char::is_ascii_digit)
        && strsim::osa_distance(&a_letters, &b_letters) <= allowed
}
