//! The library's `Handler`.

use tallyhook::sqlx::{PgConnection, query};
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
            _ => Ok(()),
        }
    }
}

#[tokio::test]
async fn a_rust_handler_commits_with_its_event_and_each_failure_is_one_attempt() {
    let database = Database::new("worker.handler_timeout = '1s'\nworker.max_attempts = 2").await;
    let ingest = database.replica(&["--role", "ingest"]).await;
    database.sql("CREATE TABLE ran (event_id text)").await;
    tracing_subscriber::fmt().with_test_writer().init();
    let config = Config::load(Some(database.config.path())).unwrap();
    let exercise = async {
        send_all(&ingest, "stripe", encode((0..6).map(signup))).await;
        database.settle().await;
    };
    tokio::select! {
        ended = tallyhook::run(config, vec![Box::new(Moody)]) => panic!("{ended:?}"),
        () = exercise => {}
    }
    database.check("SELECT event_id FROM ran ORDER BY 1", "evt_0\nevt_5").await;
    database.check("SELECT id FROM customers ORDER BY 1", "cus_0\ncus_5").await;
    database.check(
        "SELECT attempts, left(last_error, 48) FROM dead_letters ORDER BY event_id",
        "2|handler moody: panicked: a panic\n2|handler moody: a NUL \\u{0} and an escape \\u{1b}\n\
         2|handler moody: timed out after 1s\n2|handler moody: current transaction is aborted, c",
    )
    .await;
}
