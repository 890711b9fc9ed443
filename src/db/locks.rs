//! Advisory locks. All end with their transaction, so they work through a pooler.

use std::time::Duration;

use sqlx::query;

use super::{Result, Tx};

/// Chores that one replica does at a time. Replicas of every release must agree on these numbers.
/// The classes of objects and shards are in `tallyhook.lock_objects` and `claim_events`.
#[derive(Clone, Copy)]
#[repr(i32)]
pub enum Lock {
    Migrate = i32::from_be_bytes(*b"talm"),
    Count = i32::from_be_bytes(*b"talc"),
    Prune = i32::from_be_bytes(*b"talp"),
    Rebuild = i32::from_be_bytes(*b"talr"),
    Announce = i32::from_be_bytes(*b"taln"),
    Alert = i32::from_be_bytes(*b"tala"),
}

pub async fn take(tx: &mut Tx<'_>, lock: Lock) -> Result<()> {
    tx.execute(query("SELECT pg_advisory_xact_lock($1, 0)").bind(lock as i32)).await.map(drop)
}

pub async fn try_take(tx: &mut Tx<'_>, lock: Lock) -> Result<bool> {
    tx.value(query("SELECT pg_try_advisory_xact_lock($1, 0)").bind(lock as i32)).await
}

/// Replicas of every release must agree on this. A collision only makes two objects take turns.
pub fn lock_key(source: &str, id: &str) -> i32 {
    crc32fast::hash(format!("{source}\0{id}").as_bytes()) as i32
}

/// An object that is held for longer than this is held by a slow handler.
pub const OBJECT_WAIT: Duration = Duration::from_millis(200);

/// Returns the keys that others still held when the wait ended.
pub async fn lock_objects(tx: &mut Tx<'_>, mut keys: Vec<i32>, wait: Duration) -> Result<Vec<i32>> {
    keys.sort_unstable();
    keys.dedup();
    let select = query("SELECT tallyhook.lock_objects($1, make_interval(secs => $2))");
    tx.value(select.bind(keys).bind(wait.as_secs_f64())).await
}

#[test]
fn the_numbers_are_those_of_every_release() {
    let classes = [Lock::Migrate, Lock::Count, Lock::Prune].map(|lock| lock as i32);
    assert_eq!(classes, [1952541805, 1952541795, 1952541808]);
    assert_eq!([lock_key("shop", "sub_1"), lock_key("eu", "txn_é")], [970031923, -1097278188]);
}
