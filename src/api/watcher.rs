//! Looks at all that requests are waiting for. One transaction a tick serves them all, whichever
//! replica applies the event.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;
use sqlx::types::Json;
use tokio::sync::{Notify, watch};

use super::Admin;
use crate::access::summary::{self, Question, Summary};
use crate::access::{self, MissingPart};
use crate::billing::{Kind, Object};
use crate::db::{self, Merged, Plans, Pool, Tx};
use crate::replica::context::POLL_EVERY;
use crate::state::{self, fetches, joined};

pub const TIMEOUT: Duration = Duration::from_secs(2);
/// A stream of new requests does not make the watcher query faster than this.
const REST_MIN: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct Seen {
    pub object: Object,
    pub description: Value,
    pub missing: Vec<MissingPart>,
}

/// Its value is `None` until the first look.
pub type Watched<T> = watch::Receiver<Option<T>>;

struct Watchlist<K, T>(Mutex<HashMap<K, watch::Sender<Option<T>>>>);

impl<K: Clone + Eq + Hash, T> Watchlist<K, T> {
    fn add(&self, key: K) -> Watched<T> {
        self.0.lock().unwrap().entry(key).or_default().subscribe()
    }

    /// Those that somebody still waits for.
    fn keys(&self) -> Vec<K> {
        let mut watched = self.0.lock().unwrap();
        watched.retain(|_, sender| !sender.is_closed());
        watched.keys().cloned().collect()
    }

    fn tell(&self, key: &K, value: T) {
        self.0.lock().unwrap()[key].send_replace(Some(value));
    }
}

pub struct Watcher {
    pool: Pool,
    objects: Watchlist<String, Vec<Seen>>,
    users: Watchlist<Question, Summary>,
    fetches: Mutex<Vec<fetches::Request>>,
    asked: Notify,
}

impl Watcher {
    pub fn new(database: &Pool) -> Self {
        Self {
            pool: database.share(1, TIMEOUT, Plans::ByIndex),
            objects: Watchlist(Mutex::default()),
            users: Watchlist(Mutex::default()),
            fetches: Mutex::default(),
            asked: Notify::new(),
        }
    }

    /// Every object with this id.
    pub fn watch_objects(&self, id: &str) -> Watched<Vec<Seen>> {
        let watched = self.objects.add(id.into());
        self.asked.notify_one();
        watched
    }

    pub fn watch_user(&self, question: Question) -> Watched<Summary> {
        self.users.add(question)
    }

    pub fn fetch(&self, request: fetches::Request) {
        self.fetches.lock().unwrap().push(request);
        self.asked.notify_one();
    }

    async fn look(&self) -> db::Result<()> {
        let (ids, questions) = (self.objects.keys(), self.users.keys());
        let requests = std::mem::take(&mut *self.fetches.lock().unwrap());
        if ids.is_empty() && questions.is_empty() && requests.is_empty() {
            return Ok(());
        }
        let mut tx = self.pool.begin().await?;
        fetches::request(&mut tx, &requests).await?;
        let mut found = find(&mut tx, &ids).await?;
        let answers = match questions.is_empty() {
            true => Vec::new(),
            false => tx.rows(summary::ask(&questions)).await?,
        };
        tx.commit().await?;
        ids.iter().for_each(|id| self.objects.tell(id, found.remove(id).unwrap_or_default()));
        questions
            .iter()
            .zip(answers)
            .for_each(|(question, (Json(answer),))| self.users.tell(question, answer));
        Ok(())
    }
}

async fn find(tx: &mut Tx<'_>, ids: &[String]) -> db::Result<HashMap<String, Vec<Seen>>> {
    let mut rows: Vec<Seen> = (state::find(tx, ids).await?.into_iter())
        .map(|object| Seen { description: object.describe(), object, missing: Vec::new() })
        .collect();
    let described = rows.iter_mut().map(|seen| (seen.object.key.clone(), &mut seen.description));
    let (described, mut merged) = (Vec::from_iter(described), Merged::default());
    joined::ask(&mut merged, &described);
    joined::fill(&merged.run(tx).await?, described)?;
    // A checkout may be stored as an invoice and as a payment.
    let keys = rows.iter().map(|seen| &seen.object.key);
    let orders = Vec::from_iter(
        keys.filter(|key| matches!(key.kind, Kind::Checkout | Kind::Invoice | Kind::Payment)),
    );
    let mut missing = HashMap::<_, Vec<_>>::new();
    if !orders.is_empty() {
        for part in access::missing_parts(tx, &orders).await? {
            missing.entry(part.key.0.clone()).or_default().push(part);
        }
    }
    let mut found = HashMap::<_, Vec<_>>::new();
    for mut seen in rows {
        seen.missing = missing.remove(&seen.object.key).unwrap_or_default();
        found.entry(seen.object.key.id.clone()).or_default().push(seen);
    }
    Ok(found)
}

pub async fn watch(admin: Arc<Admin>) {
    while admin.context.rest(REST_MIN).await {
        // Waiting requests report a failure, when their time is up.
        admin.watcher.look().await.ok();
        admin.context.rest_until(admin.watcher.asked.notified(), POLL_EVERY).await;
    }
}
