//! What `status` and `check` point out, though nothing has failed.

use anyhow::Result;
use serde::Serialize;

use crate::db::Pool;
use crate::health::operations;
use crate::providers;
use crate::sources::accounts::{self, SetAside};

const RECENT_EVENTS: i64 = 100_000;

#[derive(Serialize)]
pub struct Warning {
    pub source: String,
    pub message: String,
}

pub async fn find(pool: &Pool) -> Result<Vec<Warning>> {
    let mut warnings = Vec::new();
    if !operations::can_read_sources(pool).await? {
        return Ok(warnings);
    }
    for (source, provider, seen) in operations::recent_types(pool, RECENT_EVENTS).await? {
        let needs = providers::named(&provider).into_iter().flat_map(|provider| provider.needs());
        warnings.extend(needs.filter(|need| need.is_unmet(&seen)).map(|need| Warning {
            source: source.clone(),
            message: format!(
                "no {} event arrives. {}. Add them to the endpoint.",
                need.types.join(" or "),
                need.harm
            ),
        }));
    }
    for (source, account) in accounts::taken_for_connected(pool).await? {
        let message = format!(
            "objects of its own account are stored under {account}, perhaps twice. Run `tallyhook rebuild`."
        );
        warnings.push(Warning { source, message });
    }
    for SetAside { source, account, last_error } in accounts::all_set_aside(pool).await? {
        let message = format!("account {account} is tried only once a day: {last_error}");
        warnings.push(Warning { source, message });
    }
    Ok(warnings)
}
