//! Compares some holders' stored rows with what the rules make of their evidence now.

use std::collections::BTreeMap;

use serde::Deserialize;
use sqlx::query;
use sqlx::types::Json;
use tallyhook_core::access::{self, Evidence, Holding, Inference};

use crate::billing::{Kind, Leads};
use crate::db::{Result, Tx};

pub const GATHER: &str = "SELECT tallyhook.gather($1, $2, $3)";

#[derive(Deserialize)]
struct Gathered {
    ids: Vec<String>,
    stored: Vec<Holding>,
    evidence: Evidence,
}

/// The holders of one id.
#[derive(Default)]
pub struct Review {
    pub id: String,
    pub before: Vec<Holding>,
    pub after: Vec<Holding>,
    /// The ids of the objects that decided it.
    pub evidence: Vec<String>,
    pub inferences: Vec<Inference>,
}

impl Review {
    pub fn is_outdated(&self) -> bool {
        self.before != self.after
    }

    /// Whether a rebuild is to leave its rows as they are for now.
    pub fn must_wait(&self) -> bool {
        let keys = |rows: &[Holding]| {
            let rows = rows.iter().filter(|row| row.holder_kind != Kind::attempt());
            Vec::from_iter(rows.map(|row| (row.account.clone(), row.livemode)))
        };
        is_provisional(&self.after) && keys(&self.before) == keys(&self.after)
    }
}

pub fn is_provisional(rows: &[Holding]) -> bool {
    rows.iter().any(|row| row.is_provisional)
}

pub async fn review(
    tx: &mut Tx<'_>,
    source: &str,
    leads: &Leads,
    is_final: bool,
) -> Result<Vec<Review>> {
    let Json(Gathered { ids, stored, mut evidence }) =
        tx.value(query(GATHER).bind(source).bind(Json(leads)).bind(is_final)).await?;
    let holders = loop {
        let (holders, wanted) = access::holders(source, &ids, &evidence);
        if wanted.is_empty() {
            break holders;
        }
        let select =
            query("SELECT tallyhook.more_evidence($1, $2)").bind(source).bind(Json(&wanted));
        let Json(found) = tx.value(select).await?;
        evidence.add(wanted, found);
    };
    let blank =
        |id: &String| Review { id: id.clone(), evidence: vec![id.clone()], ..Review::default() };
    let mut all = BTreeMap::from_iter(ids.iter().map(|id| (id.clone(), blank(id))));
    for row in stored {
        all.get_mut(&row.holder_id).into_iter().for_each(|one| one.before.push(row.clone()));
    }
    for holder in holders {
        let one = all.get_mut(&holder.id).expect("it was asked for");
        one.after.extend(holder.holdings);
        one.evidence.extend(holder.evidence);
        one.inferences.extend(holder.inference);
    }
    let place =
        |row: &Holding| (row.holder_kind.clone(), row.account.clone(), row.livemode, row.place);
    all.values_mut().for_each(|one| {
        [&mut one.before, &mut one.after].into_iter().for_each(|rows| rows.sort_by_key(place))
    });
    Ok(all.into_values().collect())
}
