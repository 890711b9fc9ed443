//! Reads, in one statement, all that the effects of some events depend on.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::Deserialize;
use sqlx::query;
use sqlx::types::Json;

use crate::billing::{
    EntryKind, FORMAT, Identity, Key, LedgerGroup, Mirror, Object, Timestamp, digest, group_key,
};
use crate::db::{Result, Tx};
use crate::messages::Owed;
use crate::messages::routes::Route;
use crate::sources::accounts::OwnAccount;

/// A source and an id.
pub type SourceId = (String, String);

#[derive(Default)]
pub struct LoadKeys<'a> {
    /// By source and id. Each kind and mode that has the id is loaded.
    pub objects: Vec<(&'a str, &'a str)>,
    pub groups: Vec<Key>,
    pub maybe_erased: Vec<&'a str>,
    /// Ids of events that may have been processed as a twin, and of those that twins may name.
    pub twins: Vec<&'a str>,
    pub named_by_twins: Vec<&'a str>,
    /// Events being applied that have failed before. They may owe messages.
    pub retried: Vec<i64>,
    /// Reads `data` for rows of today's format too.
    pub all_data: bool,
    /// Works out each ledger group from its members, even if it has a summary.
    pub no_summaries: bool,
    /// These two are for `tallyhook.routes`. With `None`, no routes are loaded.
    pub own_recipients: Option<&'a str>,
    pub is_live: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Loaded {
    #[serde(skip)]
    pub mirror: Mirror,
    /// Of rows of an older format, unless it is over 64 KiB.
    #[serde(skip)]
    pub data: HashMap<Key, String>,
    /// Objects and payments that a later release has written. They are not in the mirror.
    pub newer: HashSet<SourceId>,
    /// The ledger groups that have a row in `ledger_groups`.
    pub summarised: HashSet<Key>,
    /// By id, each source in which it was erased, with the kinds.
    pub erased: HashMap<String, HashMap<String, Vec<String>>>,
    /// By the id that a processed pair of twins shares.
    pub twins: HashSet<SourceId>,
    pub owed: Vec<Owed>,
    pub routes: Vec<Route>,
    /// A live event has been applied.
    pub has_been_live: bool,
    pub since: HashMap<String, Timestamp>,
    /// The sources for which a replica has an API key.
    pub keyed: HashSet<String>,
    pub own_accounts: HashMap<String, OwnAccount>,
}

impl Loaded {
    pub fn is_erased(&self, source: &str, object: Identity) -> bool {
        let kinds = self.erased.get(object.id).and_then(|sources| sources.get(source));
        kinds.is_some_and(|kinds| kinds.iter().any(|kind| object.is(kind)))
    }

    pub fn is_newer(&self, source: &str, id: &str) -> bool {
        !self.newer.is_empty() && self.newer.contains(&(source.into(), id.into()))
    }
}

/// Either a summary, or what it takes to work one out.
#[derive(Deserialize)]
struct GroupRows {
    key: Key,
    summary: Option<LedgerGroup>,
    members: Vec<Object>,
    posted: Vec<(EntryKind, String, i64)>,
}

pub const LOAD: &str = "
    WITH objects AS (
        SELECT source, account, livemode, kind, id, as_of, version, undecided, settled, state, memory, format, data
        FROM tallyhook.stored_objects WHERE id = ANY ($2) AND source || '' = ANY ($1)
    ), groups AS (
        SELECT k.*, g.format, CASE WHEN g.format = $9 AND NOT $11 THEN g.summary END AS summary
        FROM jsonb_to_recordset($3) k(source text, account text, livemode boolean, kind text, id text)
        LEFT JOIN LATERAL (
            SELECT format, summary FROM tallyhook.ledger_groups
            WHERE (payment_id, source, account, livemode) = (k.id, k.source, k.account, k.livemode) OFFSET 0
        ) g ON true
    ), members AS (
        SELECT g.source, g.id, g.format > $9 OR m.newer AS newer, json_build_object(
            'key', json_build_object('source', source, 'account', account, 'livemode', livemode, 'kind', kind, 'id', id),
            'summary', summary, 'members', coalesce(m.rows, '[]'), 'posted', ARRAY(
                SELECT json_build_array(l.kind, currency, sum(amount)) FROM tallyhook.ledger l
                WHERE g.summary IS NULL AND payment_id = g.id AND l.kind = ANY ($8)
                    AND (l.source, coalesce(l.account, ''), l.livemode) = (g.source, g.account, g.livemode)
                GROUP BY l.kind, currency)) AS document
        FROM groups g, LATERAL (
            SELECT json_agg(o) FILTER (WHERE format <= $9) AS rows, bool_or(format > $9) AS newer FROM (
                SELECT source, account, livemode, kind, id, as_of, version, undecided, settled, state, memory, format
                FROM tallyhook.stored_objects
                WHERE g.summary IS NULL AND payment_id = g.id
                    AND (source || '', account, livemode) = (g.source, g.account, g.livemode)) o
        ) m
    )
    SELECT to_json(ARRAY(
        SELECT json_build_array(
            json_build_object('source', source, 'account', account, 'livemode', livemode, 'kind', kind, 'id', id,
                'as_of', as_of, 'version', version, 'undecided', undecided, 'settled', settled, 'state', state, 'memory', memory),
            CASE WHEN (format < $9 OR $10) AND octet_length(data) <= 65536 THEN data END)
        FROM objects WHERE format <= $9)
    ), to_json(ARRAY(SELECT document FROM members)), json_build_object(
        'newer', ARRAY(
            SELECT json_build_array(source, id) FROM objects WHERE format > $9
            UNION ALL SELECT json_build_array(source, id) FROM members WHERE newer),
        'erased', (SELECT coalesce(json_object_agg(id, sources), '{}') FROM (
            SELECT id, json_object_agg(source, kinds) AS sources FROM tallyhook.erasures WHERE id = ANY ($4) GROUP BY id) x),
        'twins', ARRAY(
            SELECT json_build_array(source, event_id) FROM tallyhook.processed_events WHERE event_id = ANY ($5)
            UNION ALL
            SELECT json_build_array(source, twin_event_id) FROM tallyhook.processed_events WHERE twin_event_id = ANY ($6)),
        'owed', ARRAY(SELECT to_json(o) FROM tallyhook.owed_messages o WHERE event_row = ANY ($7)),
        'routes', CASE WHEN $12::text IS NULL THEN '[]' ELSE (SELECT routes FROM tallyhook.routes_as_json($12::text::json, $13)) END,
        'has_been_live', (SELECT has_been_live FROM tallyhook.usual_mode),
        'since', (SELECT coalesce(json_object_agg(source, since), '{}') FROM (
            SELECT source, since FROM tallyhook.sources ORDER BY source) s),
        'keyed', ARRAY(SELECT source FROM tallyhook.sources WHERE reconcile_every IS NOT NULL ORDER BY source),
        'own_accounts', (
            SELECT coalesce(json_object_agg(source, json_build_object('id', account, 'has_misfiled', EXISTS (
                SELECT FROM tallyhook.accounts a WHERE a.source = s.source AND a.account = s.account OFFSET 0))), '{}')
            FROM (SELECT source, account FROM tallyhook.sources WHERE account IS NOT NULL ORDER BY source) s))";

/// Each of `keys.groups` gets an entry in the mirror. Ledger entries of a kind that only a later
/// release knows are left out.
pub async fn load(tx: &mut Tx<'_>, keys: &LoadKeys<'_>) -> Result<Loaded> {
    let payments = keys.groups.iter().map(|key| (key.source.as_str(), key.id.as_str()));
    let (sources, ids): (BTreeSet<_>, Vec<_>) =
        keys.objects.iter().copied().chain(payments).unzip();
    let select = query(LOAD)
        .bind(Vec::from_iter(sources))
        .bind(ids)
        .bind(Json(HashSet::<&Key>::from_iter(&keys.groups)))
        .bind(&keys.maybe_erased)
        .bind(&keys.twins)
        .bind(&keys.named_by_twins)
        .bind(&keys.retried)
        .bind(EntryKind::ALL.map(EntryKind::as_str))
        .bind(FORMAT)
        .bind(keys.all_data)
        .bind(keys.no_summaries)
        .bind(keys.own_recipients)
        .bind(keys.is_live);
    let (Json(objects), Json(groups), Json(mut loaded)): (_, _, Json<Loaded>) =
        tx.rows(select).await?.pop().ok_or(sqlx::Error::RowNotFound)?;
    loaded.fill_mirror(objects, groups);
    Ok(loaded)
}

impl Loaded {
    fn fill_mirror(&mut self, objects: Vec<(Object, Option<String>)>, groups: Vec<GroupRows>) {
        for GroupRows { key, summary, members, posted } in groups {
            self.summarised.extend(summary.as_ref().map(|_| key.clone()));
            let mut group = summary.unwrap_or_default();
            members
                .iter()
                .filter(|member| member.state.money.is_some())
                .for_each(|member| group.add(member));
            for (kind, currency, amount) in posted {
                group.posted.add(kind, &currency, amount);
            }
            self.mirror.groups.insert(key, group);
        }
        for (mut object, data) in objects {
            // Earlier formats kept a checksum, which two texts can share.
            if object.guard_state.unknown.remove("data_hash").is_some() {
                object.guard_state.data_digest = data.as_deref().map(digest);
            }
            // A payment is a member of its own group, and names none.
            let own_group =
                group_key(&object.key, &object.state).filter(|_| object.state.payment_id.is_none());
            if let Some(key) = own_group.filter(|key| !self.summarised.contains(key)) {
                self.mirror.groups.entry(key).and_modify(|group| group.add(&object));
            }
            self.data.extend(data.map(|data| (object.key.clone(), data)));
            self.mirror.objects.insert(object.key.clone(), object);
        }
    }
}
