//! What an application does with the database during a storm.

use std::cell::Cell;

use sqlx::{Connection, PgConnection};

use crate::support::*;

/// A queue's consumer whose connection is now and then killed in mid-transaction, with part of its work acknowledged.
pub async fn consume_and_die(url: &str, seed: u64, kills: &Cell<usize>) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut session = async || -> sqlx::Result<()> {
        let mut connection = PgConnection::connect(url).await?;
        loop {
            let mut tx = connection.begin().await?;
            let work = "WITH claimed AS (SELECT * FROM tallyhook.claim('work')), done AS (
                INSERT INTO consumed (id, object_id) SELECT message ->> 'id', message #>> '{object,id}' FROM claimed)
                SELECT receipt FROM claimed";
            let receipts: Vec<String> = sqlx::query_scalar(work).fetch_all(&mut *tx).await?;
            let dies_at = rng.usize(..300);
            for (place, receipt) in receipts.iter().enumerate() {
                assert!(
                    sqlx::query_scalar::<_, bool>("SELECT tallyhook.ack($1)")
                        .bind(receipt)
                        .fetch_one(&mut *tx)
                        .await?
                );
                if place == dies_at {
                    kills.set(kills.get() + 1);
                    sqlx::query("SELECT pg_terminate_backend(pg_backend_pid())")
                        .execute(&mut *tx)
                        .await?;
                }
            }
            tx.commit().await?;
            if receipts.is_empty() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    };
    loop {
        session().await.ok();
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// Spends a credit for each of its user's jobs, and tries a job again until it knows that it has committed.
pub async fn spend_and_retry(url: &str, jobs: &Cell<usize>) {
    let session = async || -> sqlx::Result<()> {
        let mut connection = PgConnection::connect(url).await?;
        loop {
            let job = jobs.get();
            let work = "INSERT INTO rendered SELECT $1 WHERE tallyhook.spend('spender', 'tokens', 1, $1::text) ON CONFLICT DO NOTHING";
            sqlx::query(work).bind(job as i64).execute(&mut connection).await?;
            jobs.set(jobs.get().max(job + 1));
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    loop {
        session().await.ok();
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
