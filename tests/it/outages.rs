//! A database that is down, silent or read-only.

use crate::support::*;

async fn await_acknowledgement(app: &App, event: &Value) {
    until("the event was acknowledged", async || app.send(event).await.status == 200).await;
}

#[tokio::test]
async fn with_postgres_stopped_requests_get_503_and_service_resumes_by_itself() {
    let app = Database::alone("worker.max_attempts = 1").await.serve().await;
    app.handler(
        Inside,
        "slow",
        "customer.created",
        "PERFORM pg_sleep(600) WHERE pg_postmaster_start_time() = (TABLE boot)",
    )
    .await;
    app.sql("CREATE TABLE boot AS SELECT pg_postmaster_start_time()").await;
    app.send(&signup(1)).await;
    app.until("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'", "1").await;

    app.postgres.stop().unwrap();
    let signed =
        sender::sign(&*scheme("stripe", SECRET).unwrap(), None, signup(2).to_string().into())
            .unwrap();
    let request = http().post(format!("http://{}/webhooks/stripe", app.server.public));
    let response = request
        .header("stripe-signature", &signed.headers[0].1)
        .body(signed.body)
        .send()
        .await
        .unwrap();
    assert!(response.status() == 503 && response.headers().contains_key("retry-after"));
    assert_eq!(
        (get(app.server.public, "/readyz").await.0, get(app.server.public, "/healthz").await.0),
        (503, 200)
    );
    assert_has(&get(app.server.admin, "/metrics").await.1, "tallyhook_database_up 0");

    app.postgres.start().unwrap();
    await_acknowledgement(&app, &signup(2)).await;
    // The outage cost the interrupted event none of its one attempt.
    app.until("SELECT count(*) FROM customers", "2").await;
}

#[tokio::test]
async fn a_silent_database_gets_503_and_is_used_again_when_it_returns() {
    let database = Database::new("").await;
    let link = Link::to(&database).await;
    database.configure(&format!("database.url = '{}'\n{SHORT_TIMEOUTS}", link.url));
    let app = database.serve().await;
    app.handler(Inside, "slow", "customer.created", "PERFORM pg_sleep(0.05)").await;
    send_all(&app.server, "stripe", encode((0..12).map(signup))).await;

    link.set_silent(true);
    for number in [20, 21] {
        assert_eq!(app.send(&signup(number)).await.status, 503);
    }
    link.set_silent(false);
    await_acknowledgement(&app, &signup(20)).await;
    app.until("SELECT count(*) FROM customers", "13").await;
}

#[tokio::test]
async fn connections_that_turn_read_only_are_discarded() {
    let app = App::start("").await;
    let name = app.sql("SELECT current_database()").await;
    app.sql(&format!("ALTER DATABASE {name} SET default_transaction_read_only = on")).await;
    // A connection that was just being opened can escape one round.
    until("it is refused", async || {
        app.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'tallyhook'").await;
        app.send(&signup(1)).await.status == 503
    })
    .await;
    until("it is not ready", async || get(app.server.public, "/readyz").await.0 == 503).await;
    // Only new connections see this, as only new ones reach a new primary.
    app.sql(&format!(
        "BEGIN READ WRITE; ALTER DATABASE {name} RESET default_transaction_read_only; COMMIT"
    ))
    .await;
    await_acknowledgement(&app, &signup(2)).await;
    app.until("SELECT count(*) FROM customers WHERE id = 'cus_2'", "1").await;
}

#[tokio::test]
async fn commits_are_synchronous_whatever_the_default() {
    for default in ["off", "local"] {
        let database = Database::new("").await;
        let name = database.sql("SELECT current_database()").await;
        database.sql(&format!("ALTER DATABASE {name} SET synchronous_commit = {default}")).await;
        let app = database.serve().await;
        for table in ["events", "processed_events"] {
            app.sql(&format!(
                "ALTER TABLE {table} ADD mode text DEFAULT current_setting('synchronous_commit')"
            ))
            .await;
        }
        app.apply(&[&signup(1)]).await;
        app.check("SELECT e.mode, p.mode FROM events e, processed_events p", "on|on").await;
    }
}

#[tokio::test]
async fn a_replica_that_cannot_look_for_work_says_so_and_still_applies_new_events() {
    let app = App::start("").await;
    app.sql("ALTER FUNCTION pending_work RENAME TO gone").await;
    until("it is logged", async || app.server.log().contains("Cannot look for work")).await;
    app.apply(&[&signup(1)]).await;
    assert_eq!(app.server.log().matches("Cannot look for work").count(), 1);
}
