//! Work that gets a transaction to itself, with its attempt charged first: retries, events that
//! reach a handler, and messages that waited for a paused one.

use std::collections::HashMap;
use std::slice;
use std::sync::Mutex;

use super::fault::{Fault, contain};
use super::floor::Floor;
use super::handlers::{Call, Callee, Supervisor};
use super::input::Input;
use super::plan::Plan;
use super::{Workers, prepare, settle};
use crate::store::attempts::{self, Charge, Terms, Work};
use crate::store::state::SqlHandler;
use crate::store::{Tx, effects, queue};

/// After a worker vanishes, others wait this long. A running attempt's row lock protects it.
const LEASE: std::time::Duration = std::time::Duration::from_secs(5);

pub struct Lane {
    pub work: Work,
    floor: Mutex<Floor>,
    /// How often each piece of work has been let off a failure that may not be its own.
    pub excused: Mutex<HashMap<i64, u8>>,
}

impl Lane {
    pub fn new(work: Work) -> Self {
        Self { work, floor: Mutex::default(), excused: Mutex::default() }
    }
}

/// A failed attempt, and whether its connection survived it.
pub type Failed = (Fault, bool);

/// Returns whether there was anything to do.
pub async fn pass(workers: &Workers, lane: &Lane) -> Result<bool, Fault> {
    let config = &workers.context.config;
    let mut tx = workers.pool.begin().await?;
    let scan = lane.floor.lock().unwrap().start();
    let terms = Terms {
        sources: &config.source_names(),
        floor: scan.from,
        attempts_max: config.retries.attempts_max,
        first_lease: LEASE,
        later_lease: config.handler_timeout + LEASE,
    };
    let charge = attempts::charge(&mut tx, lane.work, &terms).await?;
    lane.floor.lock().unwrap().finish(scan, charge.as_ref().map(|charge| charge.due_at));
    tx.commit().await?;
    let Some(charge) = charge else { return Ok(false) };

    let attempt = match workers.pool.begin().await {
        Ok(tx) if lane.work == Work::Event => {
            workers.events_apart.notify_one();
            apply_event(workers, tx, &charge).await
        }
        Ok(tx) => run_held(workers, tx, &charge).await,
        Err(error) => Err((error.into(), false)),
    };
    match attempt {
        Ok(()) => drop(lane.excused.lock().unwrap().remove(&charge.id)),
        Err(failed) => settle::settle(workers, lane, &charge, failed).await,
    }
    Ok(true)
}

/// Commits what succeeded, and rolls back what did not.
async fn end<T>(tx: Tx<'_>, result: Result<T, Fault>) -> Result<T, Failed> {
    match result {
        Ok(value) => tx.commit().await.map(|()| value).map_err(|error| (error.into(), false)),
        Err(fault) => {
            let survived = fault.roll_back(tx).await;
            Err((fault, survived))
        }
    }
}

async fn apply_event(workers: &Workers, mut tx: Tx<'_>, charge: &Charge) -> Result<(), Failed> {
    let config = &workers.context.config;
    let attempt = async {
        let Some(event) = queue::claim_charged(&mut tx, charge.id, charge.attempts).await? else {
            return Ok(None);
        };
        let mut input = Input::read(config, &event)?;
        if charge.exhausted && !event.done {
            return Err(Fault::Vanished);
        }
        let mut busy = prepare::lock(&mut tx, slice::from_ref(&input)).await?;
        let (known, rivals) =
            prepare::load(&mut tx, slice::from_mut(&mut input), &mut busy).await?;
        if !busy.is_empty() {
            return Err(Fault::Busy);
        }
        let rivals = workers.read_rivals(&rivals, &known);
        let effects = Plan::new(&known, workers.audience(&known), rivals.iter()).draft(&input);
        effects.write(&mut tx).await?;
        let timeout = config.handler_timeout;
        let supervisor = Supervisor { pool: &workers.spare, backend: &known.backend, timeout };
        supervisor.run(&mut tx, &effects.calls, 1).await?;
        effects.write_last(&mut tx).await?;
        Ok(Some(effects.receipt()))
    };
    let result = contain(attempt).await;
    end(tx, result).await?.into_iter().for_each(|receipt| receipt.report(&workers.context));
    Ok(())
}

async fn run_held(workers: &Workers, mut tx: Tx<'_>, charge: &Charge) -> Result<(), Failed> {
    let attempt = async {
        if charge.exhausted {
            return Err(Fault::Vanished);
        }
        let Some(held) = effects::take_held(&mut tx, charge.id, charge.attempts).await? else {
            return Ok(());
        };
        let (name, function) = (held.handler, held.function);
        let handler = SqlHandler { name, function, pattern: String::new(), paused: false };
        let call = Call { callee: Callee::Sql(&handler), message: held.message.0 };
        let timeout = workers.context.config.handler_timeout;
        let supervisor = Supervisor { pool: &workers.spare, backend: &held.backend, timeout };
        supervisor.run(&mut tx, &[call], 1).await
    };
    let result = attempt.await;
    end(tx, result).await
}
