//! What leads from a customer or an object to its events. `state/identity.sql` follows these links.

use sqlx::query;

use crate::billing::{Identity, Key};
use crate::db::rows::column;
use crate::db::{Merged, Result, Tx};

pub struct Links<'a> {
    pub event_row: i64,
    pub source: &'a str,
    pub object_kind: &'a str,
    pub customer_id: Option<&'a str>,
    /// For `event_links`.
    pub parents: Vec<Identity<'a>>,
    /// The other objects that it describes. Its own object does not hang from them.
    pub described: Vec<Identity<'a>>,
}

/// Locks some of a source's finished events that no worker of this release has read, dead ones first.
pub async fn lock_unlinked(tx: &mut Tx<'_>, source: &str, count: i64) -> Result<Vec<i64>> {
    let select = query(
        "SELECT id FROM tallyhook.events
         WHERE source = $1 AND object_kind IS NULL AND status <> 'pending' AND payload IS NOT NULL
         ORDER BY status, id + 0 LIMIT $2 FOR UPDATE SKIP LOCKED",
    );
    Ok(tx
        .rows::<(i64,)>(select.bind(source).bind(count))
        .await?
        .into_iter()
        .map(|(id,)| id)
        .collect())
}

/// For events that are not being finished. `events::finish` sets the same columns in its own update.
pub async fn record(tx: &mut Tx<'_>, links: &[Links<'_>]) -> Result<()> {
    let update = query(
        "UPDATE tallyhook.events SET object_kind = ($2::text[])[array_position($1, id)],
             customer_id = coalesce(($3::text[])[array_position($1, id)], customer_id)
         WHERE id = ANY ($1)",
    );
    let update = update
        .bind(column(links, |one| one.event_row))
        .bind(column(links, |one| one.object_kind))
        .bind(column(links, |one| one.customer_id));
    tx.execute(update).await?;
    let mut others = Merged::default();
    record_others(&mut others, links.iter().collect());
    others.run(tx).await.map(drop)
}

pub fn record_others(merged: &mut Merged, links: Vec<&Links<'_>>) {
    let mut rows: Vec<(&Links, &Identity, bool)> = Vec::new();
    for one in links {
        rows.extend(one.parents.iter().map(|parent| (one, parent, true)));
        rows.extend(one.described.iter().map(|other| (one, other, false)));
    }
    if rows.is_empty() {
        return;
    }
    let insert = "linked AS (
         INSERT INTO tallyhook.event_links (event_row, source, kind, id, is_parent)
         SELECT * FROM unnest($1::bigint[], $2::text[], $3::text[], $4::text[], $5::boolean[]) ON CONFLICT DO NOTHING)";
    merged
        .with(insert)
        .bind(column(&rows, |(event, ..)| event.event_row))
        .bind(column(&rows, |(event, ..)| event.source))
        .bind(column(&rows, |(_, object, _)| object.kind))
        .bind(column(&rows, |(_, object, _)| object.id))
        .bind(column(&rows, |(.., is_parent)| *is_parent));
}

/// For an event in which an earlier release saw no object, such as one that has no id of its own.
/// An empty, outdated row hands the object to the rebuild.
pub async fn name_object(tx: &mut Tx<'_>, event_row: i64, key: &Key) -> Result<()> {
    let upsert = query(
        "WITH named AS (UPDATE tallyhook.events SET object_id = $2 WHERE id = $1)
         INSERT INTO tallyhook.stored_objects
             (id, source, kind, account, livemode, as_of, version, undecided, settled, state, memory)
         VALUES ($2, $3, $4, $5, $6, 'epoch', 1, false, true, '{}', '{}')
         ON CONFLICT (id, source, kind, account, livemode) DO UPDATE SET format = 1",
    );
    let upsert = upsert.bind(event_row).bind(&key.id).bind(&key.source).bind(key.kind.as_str());
    tx.execute(upsert.bind(&key.account).bind(key.livemode)).await.map(drop)
}
