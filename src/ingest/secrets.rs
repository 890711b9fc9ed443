//! Records which of a source's secrets each request was signed with, so that a rotation can end.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tracing::warn;

use crate::config::Source;
use crate::db::{Pool, Result};
use crate::replica::context::Context;
use crate::signature::Matches;

const RECORD_EVERY: Duration = Duration::from_secs(1);
const RENEW_EVERY: Duration = Duration::from_mins(1);
/// Enough to tell a source's secrets apart, and too little to confirm a guess at one.
const FINGERPRINT_BYTES: usize = 2;

pub struct Secrets(Vec<Secret>);

struct Secret {
    source: String,
    fingerprint: String,
    used: Mutex<Use>,
}

#[derive(Clone, Copy, Default)]
struct Use {
    matched_at: Option<Instant>,
    /// No other secret would have verified that request.
    needed_at: Option<Instant>,
}

impl Secrets {
    pub fn of(source: &Source) -> Self {
        let secret = |text: &String| {
            let fingerprint = hex::encode(&Sha256::digest(text)[..FINGERPRINT_BYTES]);
            Secret { source: source.name.clone(), fingerprint, used: Mutex::default() }
        };
        Self(source.secrets().iter().map(secret).collect())
    }

    pub fn note(&self, matches: &Matches) {
        let now = Some(Instant::now());
        for place in matches {
            let mut used = self.0[*place].used.lock().unwrap();
            *used = Use {
                matched_at: now,
                needed_at: now.filter(|_| matches.len() == 1).or(used.needed_at),
            };
        }
    }
}

pub async fn keep_record(context: Arc<Context>, pool: Pool, all: Vec<Arc<Secrets>>) {
    let mut recorded_at = None::<Instant>;
    while context.rest(RECORD_EVERY).await {
        let is_news = |secret: &Secret| secret.used.lock().unwrap().matched_at > recorded_at;
        if recorded_at.is_none_or(|at| at.elapsed() > RENEW_EVERY)
            || all.iter().flat_map(|one| &one.0).any(is_news)
        {
            let began = Instant::now();
            match record(&pool, &all).await {
                Ok(()) => recorded_at = Some(began),
                Err(error) if error.is_transient() => {}
                Err(error) => warn!(%error, "Cannot record which secrets are in use"),
            }
        }
    }
}

async fn record(pool: &Pool, all: &[Arc<Secrets>]) -> Result<()> {
    let row = |(secret, place): (&Secret, usize)| {
        let Use { matched_at, needed_at } = *secret.used.lock().unwrap();
        let [matched, needed] =
            [matched_at, needed_at].map(|at| at.map(|at| at.elapsed().as_secs_f64()));
        json!({"source": secret.source, "fingerprint": secret.fingerprint, "place": place, "matched": matched, "needed": needed})
    };
    let rows: Vec<Value> = all.iter().flat_map(|one| one.0.iter().zip(1..)).map(row).collect();
    let upsert = "INSERT INTO tallyhook.secret_uses AS u
         SELECT source, fingerprint, min(place), now(), now() - make_interval(secs => min(matched)), now() - make_interval(secs => min(needed))
         FROM jsonb_to_recordset($1) AS s(source text, fingerprint text, place integer, matched float8, needed float8) GROUP BY 1, 2 ORDER BY 1, 2
         ON CONFLICT (source, fingerprint) DO UPDATE SET place = excluded.place, configured_at = now(),
             last_matched_at = greatest(u.last_matched_at, excluded.last_matched_at), last_needed_at = greatest(u.last_needed_at, excluded.last_needed_at)";
    let mut tx = pool.begin().await?;
    tx.execute_for(upsert, &rows).await?;
    tx.commit().await
}
