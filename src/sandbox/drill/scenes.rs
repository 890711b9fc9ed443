//! One scene for each failure mode. Each has customers of its own.

use std::time::{Duration, Instant};

use anyhow::Result;
use chrono::Utc;
use futures_util::future::join_all;
use sqlx::{query, query_as, query_scalar, raw_sql};

use super::rig::Rig;
use super::verdict::Finding;
use crate::http::sender::{self, Answer};
use crate::sample::{Event, Generator, History, Processor};
use crate::sandbox::audit;
use crate::signature::Signed;

const STORED: &str = "SELECT count(*) FROM tallyhook.events WHERE event_id = ANY ($1)";
const HANDLED: &str =
    "SELECT count(DISTINCT event_id) FROM tallyhook_drill.runs WHERE event_id = ANY ($1)";
const REPEATED: &str = "SELECT count(*) - count(DISTINCT message_id) FROM tallyhook_drill.runs WHERE event_id = ANY ($1)";
/// Processors give up on an answer after five seconds.
const ACKNOWLEDGEMENT_MAX: Duration = Duration::from_secs(2);

fn acknowledged(answers: &[Answer]) -> usize {
    answers.iter().filter(|answer| answer.is_acknowledgement()).count()
}

/// Every event took effect once, and state and ledger equal the truth.
async fn audit(
    rig: &mut Rig,
    source: &str,
    history: &History,
    finding: &mut Finding,
) -> Result<()> {
    rig.drain().await?;
    let events = &history.events;
    finding.expect("lost", events.len() - rig.count(HANDLED, events).await?, 0);
    finding.expect("handled_twice", rig.count(REPEATED, events).await?, 0);
    finding.add("rows", audit::state(&history.truth, &rig.database, source).await?);
    Ok(())
}

pub async fn duplicates(rig: &mut Rig) -> Result<Finding> {
    let (history, mut finding) = (rig.history(15), Finding::default());
    let twice: Vec<Event> =
        history.events.iter().flat_map(|event| [event.clone(), event.clone()]).collect();
    let mut answers = rig.deliver(rig.source, &twice).await?;
    rig.drain().await?;
    answers.extend(rig.deliver(rig.source, &history.events).await?);
    finding.expect("requests_acknowledged", acknowledged(&answers), answers.len());
    // A processor that wants an answer of its own is not told which were new.
    let as_new = match answers.iter().filter(|answer| answer.text.contains("stored")).count() {
        0 => rig.count(STORED, &history.events).await?,
        told => told,
    };
    finding.expect("taken_as_new", as_new, history.events.len());
    audit(rig, rig.source, &history, &mut finding).await?;
    Ok(finding)
}

pub async fn order(rig: &mut Rig) -> Result<Finding> {
    let (mut history, mut finding) = (rig.history(60), Finding::default());
    rig.rng.shuffle(&mut history.events);
    let answers = rig.deliver(rig.source, &history.events).await?;
    finding.expect("events_shuffled", acknowledged(&answers), answers.len());
    audit(rig, rig.source, &history, &mut finding).await?;
    Ok(finding)
}

/// A handler fails for some events, and then the database is down for others.
pub async fn failure(rig: &mut Rig) -> Result<Finding> {
    let (history, mut finding) =
        (rig.history(if rig.endpoint.processor.sells() { 10 } else { 30 }), Finding::default());
    let (early, late) = history.events.split_at(history.events.len() - 10);
    let poisoned: Vec<Event> = early.iter().step_by(15).cloned().collect();
    let ids: Vec<&str> = poisoned.iter().map(|event| event.id.as_str()).collect();
    query("INSERT INTO tallyhook_drill.poisoned SELECT unnest($1)")
        .bind(ids)
        .execute(&rig.database)
        .await?;
    rig.deliver(rig.source, early).await?;
    rig.drain().await?;
    let dead = "SELECT count(*) FROM tallyhook.dead_letters WHERE event_id = ANY ($1)";
    finding.expect("dead_letters", rig.count(dead, early).await?, poisoned.len());
    finding.expect("partial_writes", rig.count(HANDLED, &poisoned).await?, 0);
    let mend = "DELETE FROM tallyhook_drill.poisoned; SELECT tallyhook.replay(id) FROM tallyhook.dead_letters";
    raw_sql(mend).execute(&rig.database).await?;
    rig.drain().await?;

    rig.postgres.crash()?;
    let answers = rig.deliver(rig.source, late).await;
    rig.postgres.start()?;
    finding.expect("refused_in_an_outage", late.len() - acknowledged(&answers?), late.len());
    rig.redeliver(late).await?;
    audit(rig, rig.source, &history, &mut finding).await?;
    Ok(finding)
}

pub async fn slow_handler(rig: &mut Rig) -> Result<Finding> {
    let (history, mut finding) = (rig.history(4), Finding::default());
    let mut blocker = rig.database.begin().await?;
    query("LOCK tallyhook_drill.runs").execute(&mut *blocker).await?;
    let stuck = "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND relation = 'tallyhook_drill.runs'::regclass)";
    let (mut answers, mut slowest) = (Vec::new(), Duration::ZERO);
    // The second round includes duplicates of the events that are stuck.
    for events in [&history.events[..1], &history.events] {
        let started = Instant::now();
        answers.extend(rig.deliver(rig.source, events).await?);
        slowest = slowest.max(started.elapsed());
        while started.elapsed() < ACKNOWLEDGEMENT_MAX
            && !query_scalar(stuck).fetch_one(&rig.database).await?
        {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
    blocker.rollback().await?;
    finding.expect("acknowledged_while_it_hung", acknowledged(&answers), answers.len());
    finding.count("ms_for_them_all", slowest.as_millis() as usize);
    if slowest > ACKNOWLEDGEMENT_MAX {
        finding.misses.push(format!("the answers took {slowest:.1?}"));
    }
    rig.redeliver(&history.events).await?;
    audit(rig, rig.source, &history, &mut finding).await?;
    Ok(finding)
}

pub async fn forgery(rig: &mut Rig) -> Result<Finding> {
    let (history, mut finding) = (rig.history(3), Finding::default());
    let (guessed, scheme, now) =
        (rig.endpoint.forger()?, &rig.endpoint.scheme, Utc::now().timestamp());
    let mut forgeries = Vec::new();
    for body in history.events.iter().take(20).map(Event::bytes) {
        let (id, mut edited) = (sender::id_for(&body), scheme.sign("edited", body.clone(), now)?);
        // Adyen signs only some fields, such as that reference, and Apple only the text of its token.
        edited.body =
            (String::from_utf8(edited.body)?.replace("order-1", "order-2").replace(".ey", ".Ey")
                + " ")
                .into();
        forgeries.extend([guessed.sign(&id, body.clone(), now)?, edited]);
        if rig.endpoint.processor.model().signs_the_time {
            forgeries.extend([
                scheme.sign(&id, body.clone(), now - 3600)?,
                scheme.sign(&id, body.clone(), now + 3600)?,
            ]);
        }
        forgeries.push(Signed { body, headers: Vec::new() });
    }
    let sender = rig.sender(rig.source)?;
    let answers = join_all(forgeries.into_iter().map(|forgery| sender.post(forgery))).await;
    finding.count("forged_stale_or_unsigned", answers.len());
    finding.expect(
        "refused",
        answers.iter().filter(|answer| answer.status == 400).count(),
        answers.len(),
    );
    finding.expect("stored", rig.count(STORED, &history.events).await?, 0);
    Ok(finding)
}

pub async fn restart(rig: &mut Rig) -> Result<Finding> {
    let (mut history, mut finding) = (rig.history(30), Finding::default());
    rig.rng.shuffle(&mut history.events);
    let (sender, bodies) =
        (rig.sender(rig.source)?, history.events.iter().map(Event::bytes).collect());
    let ids: Vec<&str> = history.events.iter().map(|event| event.id.as_str()).collect();
    let (database, server, started) = (&rig.database, &mut rig.server, Instant::now());
    let kill_midway = async {
        let stored = || query_scalar::<_, i64>(STORED).bind(&ids).fetch_one(database);
        while started.elapsed() < ACKNOWLEDGEMENT_MAX
            && stored().await.is_ok_and(|n| n < ids.len() as i64 / 3)
        {}
        server.kill().await;
    };
    let (answers, ()) =
        tokio::join!(sender.send_all(&*rig.endpoint.scheme, bodies, 16), kill_midway);
    rig.note(&history.events, &answers);
    rig.restart().await?;
    finding.count("acknowledged_before_the_kill", acknowledged(&answers));
    finding.count("sent_again", rig.redeliver(&history.events).await?);
    audit(rig, rig.source, &history, &mut finding).await?;
    Ok(finding)
}

pub async fn dropped(rig: &mut Rig) -> Result<Finding> {
    let (mut history, mut finding) = (rig.history(20), Finding::default());
    rig.api.load("", &history);
    let (source, delivered) = (&rig.healed_source.clone(), history.surviving(0.3, &mut rig.rng));
    rig.deliver(source, &delivered).await?;
    rig.drain().await?;
    rig.reconcile(source).await?;
    let dropped = history.events.len() - delivered.len();
    let recovered =
        "SELECT count(*) FROM tallyhook.events WHERE origin = 'recovered' AND event_id = ANY ($1)";
    finding.count("dropped", dropped);
    // With no list of events, the objects are healed and the lost events stay unheard.
    match rig.endpoint.processor.model().lists_events {
        true => finding.expect("recovered", rig.count(recovered, &history.events).await?, dropped),
        false => history.events = delivered,
    }
    audit(rig, source, &history, &mut finding).await?;
    Ok(finding)
}

pub async fn record(rig: &mut Rig) -> Result<Finding> {
    let select = "SELECT event_id, tallyhook.raw_body(id) FROM tallyhook.events
         JOIN tallyhook.processed_events USING (source, event_id)";
    let rows: Vec<(String, Option<Vec<u8>>)> = query_as(select).fetch_all(&rig.database).await?;
    let exact = rows
        .iter()
        .filter(|(id, body)| body.is_some() && rig.acknowledged.get(id) == body.as_ref());
    let mut finding = Finding::default();
    finding.count("acknowledged", rig.acknowledged.len());
    finding.expect("on_record_byte_for_byte", exact.count(), rig.acknowledged.len());
    Ok(finding)
}

pub async fn access(rig: &mut Rig) -> Result<Finding> {
    let (mut history, mut finding) = (rig.history(60), Finding::default());
    let (first, generator) = (rig.rng.u64(..1 << 60), Generator::new(rig.endpoint.processor));
    if generator.processor.model().lives.is_some() {
        (first..first + 25).for_each(|seed| history.extend(generator.life(seed).1));
    }
    audit::prepare_for(rig.endpoint.processor, &mut *rig.database.acquire().await?).await?;
    deliver_roughly(rig, &mut history).await?;
    finding.add(
        "grants",
        audit::access(&history.truth.access, &mut *rig.database.acquire().await?).await?,
    );
    // The user's handlers have now had announcements too.
    rig.drain().await.map(|()| finding)
}

pub async fn stock(rig: &mut Rig) -> Result<Finding> {
    let (mut history, mut finding) = (rig.history(60), Finding::default());
    audit::prepare_orders(&mut *rig.database.acquire().await?).await?;
    rig.drain().await?;
    // Earlier scenes' orders may only now have been found.
    raw_sql("INSERT INTO tallyhook_stock.earlier SELECT number FROM tallyhook.shop_orders")
        .execute(&rig.database)
        .await?;
    deliver_roughly(rig, &mut history).await?;
    finding
        .add("orders", audit::orders(&history.truth, &mut *rig.database.acquire().await?).await?);
    Ok(finding)
}

/// Shuffled and repeated, with a kill halfway.
async fn deliver_roughly(rig: &mut Rig, history: &mut History) -> Result<()> {
    history.events.extend_from_within(..history.events.len() / 5);
    rig.rng.shuffle(&mut history.events);
    let (early, late) = history.events.split_at(history.events.len() / 2);
    rig.deliver(rig.source, early).await?;
    rig.server.kill().await;
    rig.restart().await?;
    rig.deliver(rig.source, late).await?;
    rig.redeliver(&history.events).await?;
    rig.drain().await
}

/// Some money events are in no webhook and in no list, so only the balance can tell of them.
pub async fn books(rig: &mut Rig) -> Result<Finding> {
    let (first, counts_failed_refunds) = (rig.rng.u64(..1 << 60), rig.rng.bool());
    let generator =
        Generator { counts_failed_refunds, full_size: false, ..Generator::new(Processor::STRIPE) };
    let (mut history, mut finding) = (generator.play(first..first + 200), Finding::default());
    let source = &rig.proved_source.clone();
    history.pay_out();
    finding.count("money_events_never_raised", history.lose_money_events(0.05, &mut rig.rng));
    rig.proved_api.load("", &history);
    rig.rng.shuffle(&mut history.events);
    rig.deliver(source, &history.events).await?;
    rig.drain().await?;
    rig.reconcile(source).await?;
    rig.drain().await?;
    let audit = audit::books(&history, &rig.database, source, "").await?;
    let automatic = history.collection("payouts").filter(|payout| payout["automatic"] == true);
    let tied = query_scalar::<_, i64>("SELECT count(*) FROM tallyhook.payouts WHERE ties_out");
    finding.count("balance_entries", history.collection("balance_transactions").count());
    finding.expect(
        "automatic_payouts_tied_out",
        tied.fetch_one(&rig.database).await? as usize,
        automatic.count(),
    );
    finding.count("wrong", audit.misses.len());
    finding.misses.extend(audit.misses.into_iter().take(20));
    Ok(finding)
}

pub async fn handlers(rig: &mut Rig) -> Result<Finding> {
    let select = "SELECT count(DISTINCT h.name), count(m.id) FROM tallyhook.handlers h
         LEFT JOIN tallyhook.messages m ON m.type LIKE ANY (tallyhook.like_patterns(h.pattern, m.type LIKE 'tallyhook.%'))
         WHERE h.name NOT IN ('tallyhook_drill', 'tallyhook_sample', 'tallyhook_stock')";
    let (handlers, messages): (i64, i64) = query_as(select).fetch_one(&rig.database).await?;
    let mut finding = Finding::default();
    finding.count("handlers", handlers as usize);
    finding.count("messages_for_them", messages as usize);
    finding.count("failed", rig.failed_handlers.len());
    finding.misses.extend(rig.failed_handlers.values().cloned());
    Ok(finding)
}
