//! The library's `Handler`.

use tallyhook::sqlx::{Connection, PgConnection, query};
use tallyhook::{Config, Handler, HandlerError, Message, async_trait};

use crate::support::*;

struct Moody;

#[async_trait]
impl Handler for Moody {
    fn name(&self) -> &str {
        "moody"
    }

    fn pattern(&self) -> &str {
        "customer.created"
    }

    fn after_commit(&self) -> bool {
        false
    }

    async fn handle(
        &self,
        message: &Message,
        transaction: &mut PgConnection,
    ) -> Result<(), HandlerError> {
        query("INSERT INTO ran VALUES ($1)")
            .bind(&message.event_id)
            .execute(&mut *transaction)
            .await?;
        match &*message.event_id {
            "evt_1" => panic!("a panic"),
            "evt_2" => Err("a NUL \0 and an escape \x1b".into()),
            "evt_3" => std::future::pending().await,
            "evt_4" => {
                query("SELECT 1 / 0").execute(transaction).await.ok();
                Ok(())
            }
            "evt_5" => {
                let mut undone = transaction.begin().await?;
                query("INSERT INTO ran VALUES ('undone')").execute(&mut *undone).await?;
                undone.rollback().await?;
                Ok(query("SET search_path = nowhere").execute(transaction).await.map(drop)?)
            }
            "evt_6" => {
                transaction.begin().await?.commit().await?;
                Err("after a nested commit".into())
            }
            "evt_7" => Ok(query("COMMIT").execute(transaction).await.map(drop)?),
            "evt_8" => Ok(query("ROLLBACK").execute(transaction).await.map(drop)?),
            _ => Ok(()),
        }
    }
}

struct Welcome;

#[async_trait]
impl Handler for Welcome {
    fn name(&self) -> &str {
        "welcome"
    }

    fn pattern(&self) -> &str {
        "became.subscription.active"
    }

    fn after_commit(&self) -> bool {
        false
    }

    async fn handle(&self, message: &Message, _: &mut PgConnection) -> Result<(), HandlerError> {
        if message.stale { Ok(()) } else { Err("not yet".into()) }
    }
}

#[tokio::test]
async fn a_rust_handler_commits_with_its_event_and_each_failure_is_one_attempt() {
    let database = Database::new("worker.handler_timeout = '1s'\nworker.max_attempts = 2").await;
    let ingest = database.replica(&["--role", "ingest"]).await;
    database.sql("CREATE TABLE ran (event_id text)").await;
    tracing_subscriber::fmt().with_test_writer().try_init().ok();
    let config = Config::load(Some(database.config.path())).unwrap();
    let exercise = async {
        send_all(&ingest, "stripe", encode((0..10).map(signup))).await;
        database.drain().await;

        // Its name finds a Rust handler again when a message that was overtaken is replayed.
        send_all(&ingest, "stripe", encode([subscription_is("e1", 1, "active")])).await;
        database.drain().await;
        send_all(&ingest, "stripe", encode([subscription_is("e2", 2, "canceled")])).await;
        database.drain().await;
        let replay = "SELECT replay(id, even_if_overtaken => overtaken) FROM dead_letters WHERE handler = 'welcome'";
        database.sql(replay).await;
        database.until("SELECT count(*) FROM dead_letters WHERE overtaken", "1").await;
        database.sql(replay).await;
        database.until("SELECT status FROM jobs", "delivered").await;
    };
    tokio::select! {
        ended = tallyhook::run(config, vec![Box::new(Moody), Box::new(Welcome)]) => panic!("{ended:?}"),
        () = exercise => {}
    }
    database.check("SELECT event_id FROM ran ORDER BY 1", "evt_0\nevt_5\nevt_9").await;
    database.check("SELECT id FROM customers ORDER BY 1", "cus_0\ncus_5\ncus_9").await;
    database.check(
        "SELECT attempts, left(last_error, 48) FROM dead_letters ORDER BY event_id",
        "2|handler moody: panicked: a panic\n2|handler moody: a NUL \\u{0} and an escape \\u{1b}\n\
         2|handler moody: timed out after 1s\n2|handler moody: current transaction is aborted, c\n\
         2|handler moody: after a nested commit\n1|handler moody: ended the event's transaction; wh\n\
         1|handler moody: ended the event's transaction; wh",
    )
    .await;
}

struct Mailer;

#[async_trait]
impl Handler for Mailer {
    fn name(&self) -> &str {
        "mailer"
    }

    fn pattern(&self) -> &str {
        "customer.created, changed.customer"
    }

    fn after_commit(&self) -> bool {
        true
    }

    async fn handle(&self, message: &Message, _: &mut PgConnection) -> Result<(), HandlerError> {
        if message.origin == tallyhook::Origin::CatchUp {
            Ok(())
        } else {
            Err("no mail today".into())
        }
    }
}

/// Runs a worker that has the handler `mailer` in this process until `work` is done.
async fn with_mailer(database: &Database, work: impl Future<Output = ()>) {
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let config = Config::load(Some(database.config.path())).unwrap();
    let shutdown = async { stopped.await.unwrap() };
    let worker = tokio::spawn(tallyhook::run_until(
        config,
        vec![Box::new(Mailer)],
        tallyhook::Role::Worker,
        shutdown,
    ));
    work.await;
    stop.send(()).unwrap();
    worker.await.unwrap().unwrap();
}

#[tokio::test]
async fn an_embedded_worker_runs_an_after_commit_handler_until_it_is_told_to_stop() {
    let database = Database::new("").await;
    let ingest = database.replica(&["--role", "ingest"]).await;
    with_mailer(&database, async {
        send(&ingest, signup(1).to_string().into()).await;
        database
            .until("SELECT count(*), (SELECT count(*) FROM customers) FROM dead_letters", "2|1")
            .await;
        database.check("SELECT catch_up('mailer')", "1").await;
        database.until("SELECT count(delivered_at) FROM jobs", "1").await;
    })
    .await;
}

#[tokio::test]
async fn a_replica_that_lacks_a_rust_handler_keeps_its_messages() {
    let database = Database::migrated("").await;
    with_mailer(&database, database.until("SELECT name FROM recipients", "mailer")).await;
    let plain = database.replica(&[]).await;
    send_all(&plain, "stripe", encode([signup(1)])).await;
    database.until("SELECT count(*), sum(attempts) FROM waiting_messages", "2|0").await;
    with_mailer(
        &database,
        database
            .until("SELECT count(*) FROM dead_letters WHERE last_error LIKE '%no mail today'", "2"),
    )
    .await;
}
