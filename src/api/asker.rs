//! Asks what users have. Starting that query costs Postgres more than answering it, so requests
//! that have to wait for a connection share one.

use std::sync::Arc;
use std::time::Duration;

use sqlx::types::Json;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::timeout;

use crate::access::summary::{self, Question, Summary};
use crate::db::{Plans, Pool};

const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
/// With the wait for a connection.
const TIMEOUT: Duration = Duration::from_secs(4);
/// A slow question holds up only those that share its query.
const CONNECTIONS: usize = 4;
const WAITING_MAX: usize = 4096;
const QUESTIONS_AT_ONCE: usize = 32;

type Waiting = (Question, oneshot::Sender<Summary>);

pub struct Asker(mpsc::Sender<Waiting>);

impl Asker {
    /// Its tasks end when it is dropped.
    pub fn start(database: &Pool) -> Self {
        let (sender, receiver) = mpsc::channel(WAITING_MAX);
        let pool = database.share(CONNECTIONS, QUERY_TIMEOUT, Plans::ByIndex);
        let shared = Arc::new((pool, Mutex::new(receiver)));
        for _ in 0..CONNECTIONS {
            let shared = shared.clone();
            tokio::spawn(async move {
                let (pool, waiting) = &*shared;
                while let Some(group) = next_group(waiting).await {
                    answer(pool, group).await;
                }
            });
        }
        Self(sender)
    }

    /// The answer sees all that was committed before the question. `None` if the database gave none.
    pub async fn ask(&self, question: Question) -> Option<Summary> {
        let (sender, answer) = oneshot::channel();
        self.0.try_send((question, sender)).ok()?;
        timeout(TIMEOUT, answer).await.ok()?.ok()
    }
}

/// Takes one connection's share of what is waiting.
async fn next_group(waiting: &Mutex<mpsc::Receiver<Waiting>>) -> Option<Vec<Waiting>> {
    let (mut waiting, mut group) = (waiting.lock().await, Vec::new());
    let share = waiting.len().div_ceil(CONNECTIONS).clamp(1, QUESTIONS_AT_ONCE);
    (waiting.recv_many(&mut group, share).await > 0).then_some(group)
}

async fn answer(pool: &Pool, group: Vec<Waiting>) {
    let mut groups = vec![group];
    while let Some(mut group) = groups.pop() {
        group.retain(|(_, sender)| !sender.is_closed());
        if group.is_empty() {
            continue;
        }
        match pool.call(summary::ask(group.iter().map(|(question, _)| question))).await {
            Ok(answers) => {
                for ((_, sender), (Json(summary),)) in group.into_iter().zip(answers) {
                    sender.send(summary).ok();
                }
            }
            // One user's odd row must not fail the others.
            Err(error) if !error.is_outage() && group.len() > 1 => {
                let half = group.split_off(group.len() / 2);
                groups.extend([half, group]);
            }
            Err(_) => {}
        }
    }
}
