//! Which account each source's API key reads, and what there is to try a key on.

use sqlx::query;

use crate::billing::Timestamp;
use crate::db::rows::row;
use crate::db::{Pool, Result};

row! {
    pub struct SourceKey {
        pub owner: Option<String>,
        pub livemode: Option<bool>,
        pub digest: Option<String>,
        pub is_proved: bool,
    }
}

pub async fn load(pool: &Pool, source: &str) -> Result<Option<SourceKey>> {
    let select = query("SELECT * FROM tallyhook.source_keys WHERE source = $1");
    Ok(pool.rows(select.bind(source)).await?.pop())
}

/// If it replaces a key that was never proved, whatever that one swept is swept again. Returns false
/// if another replica has proved a key meanwhile.
pub async fn accept(pool: &Pool, source: &str, key: &SourceKey) -> Result<bool> {
    let upsert = query(
        "WITH before AS (
             SELECT * FROM tallyhook.source_keys WHERE source = $1
         ), accepted AS (
             INSERT INTO tallyhook.source_keys AS k SELECT source, $2, $3, $4, $5 FROM tallyhook.sources WHERE source = $1
             ON CONFLICT (source) DO UPDATE SET livemode = $3, digest = $4, is_proved = $5,
                 owner = CASE WHEN k.is_proved THEN coalesce(k.owner, $2) ELSE $2 END
             WHERE NOT k.is_proved OR $5 AND (k.owner <> $2 OR k.livemode <> $3) IS NOT TRUE
             RETURNING 1
         ), unswept AS (
             DELETE FROM tallyhook.sweeps WHERE source = $1 AND EXISTS (TABLE accepted)
                 AND (SELECT NOT is_proved AND (digest <> $4 OR owner <> $2) FROM before)
         )
         SELECT EXISTS (TABLE accepted)",
    );
    let upsert = upsert.bind(source).bind(&key.owner).bind(key.livemode).bind(&key.digest);
    Ok(pool.value(upsert.bind(key.is_proved)).await?.unwrap_or_default())
}

/// The older source that reads the same account, if there is one.
pub async fn older_source(pool: &Pool, source: &str) -> Result<Option<String>> {
    pool.value(query("SELECT older FROM tallyhook.second_sources WHERE source = $1").bind(source))
        .await
}

/// Whether a key or a webhook has stored anything.
pub async fn has_objects(pool: &Pool, source: &str) -> Result<bool> {
    let select = query("SELECT EXISTS (SELECT FROM tallyhook.stored_objects WHERE source = $1)");
    Ok(pool.value(select.bind(source)).await?.unwrap_or_default())
}

row! {
    /// An object of the source's own account, and the newest signed webhook about it.
    pub struct Reported {
        pub kind: String,
        pub id: String,
        pub event_id: String,
        pub occurred_at: Timestamp,
    }
}

/// Some that are still open, and some of the newest. Sellers choose the ids of products and prices,
/// so those prove nothing.
pub async fn reported(
    pool: &Pool,
    source: &str,
    livemode: bool,
    count: i64,
) -> Result<Vec<Reported>> {
    let select = query(
        "SELECT o.kind, o.id, e.event_id, e.occurred_at FROM (
             (SELECT id FROM tallyhook.stored_objects WHERE source = $1 AND account = '' AND (NOT settled OR undecided)
                 ORDER BY id LIMIT 500)
             UNION
             (SELECT object_id FROM (SELECT * FROM tallyhook.events ORDER BY id DESC LIMIT 100000) newest
                 WHERE source = $1 AND origin = 'webhook' LIMIT 500)
         ) candidates JOIN tallyhook.objects_by_ids o USING (id), LATERAL (
             SELECT event_id, occurred_at FROM tallyhook.events
             WHERE object_id = o.id AND source || '' = $1 AND origin = 'webhook' ORDER BY id + 0 DESC LIMIT 1
         ) e
         WHERE (o.source, o.account, o.livemode) = ($1, '', $2) AND NOT o.state ? 'deleted' AND NOT o.memory ? 'derived_from'
             AND o.kind IN ('subscription', 'payment', 'invoice', 'checkout', 'order', 'customer')
         ORDER BY row_number() OVER (PARTITION BY o.kind ORDER BY e.occurred_at DESC), e.occurred_at DESC LIMIT $3",
    );
    pool.rows(select.bind(source).bind(livemode).bind(count)).await
}

pub async fn has_untried_webhooks(pool: &Pool, source: &str) -> Result<bool> {
    let select = query(
        "SELECT EXISTS (SELECT FROM tallyhook.events
             WHERE source = $1 AND status = 'pending' AND last_error IS NULL AND origin = 'webhook')",
    );
    Ok(pool.value(select.bind(source)).await?.unwrap_or_default())
}
