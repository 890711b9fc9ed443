//! Starting, migrating and stopping.

use crate::support::*;

#[tokio::test]
async fn sigterm_fails_readiness_keeps_serving_and_finishes_the_work_in_hand() {
    let mut app = App::start("server.drain = '1h'").await;
    app.witness("customer.created").await;
    assert_eq!(get(app.server.admin, "/readyz").await.0, 200);
    app.server.terminate();
    until("it is not ready", async || get(app.server.public, "/readyz").await.0 == 503).await;
    let alive = http().get(format!("http://{}/healthz", app.server.public)).send().await.unwrap();
    assert_eq!(alive.headers()["connection"], "close");

    let mut blocker = app.pool.begin().await.unwrap();
    sqlx::query("LOCK seen").execute(&mut *blocker).await.unwrap();
    assert_eq!(app.send(&signup(1)).await.status, 200);
    app.until(
        "SELECT count(*) FROM our_locks WHERE NOT granted AND relation = 'seen'::regclass",
        "1",
    )
    .await;
    // A second signal ends the drain.
    app.server.terminate();
    until("it stopped listening", async || get(app.server.public, "/healthz").await.0 == 0).await;
    blocker.rollback().await.unwrap();
    assert!(app.server.wait().await.unwrap().success());
    app.check("SELECT status FROM events", "processed").await;
}

#[tokio::test]
async fn replicas_start_and_migrate_together_and_run_on_a_newer_schema() {
    let database = Database::new("").await;
    drop(join_all([(); 4].map(|()| database.replica(&[]))).await);
    database.check("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'", "0").await;
    database
        .sql(
            "INSERT INTO migrations VALUES (9999, 'a later release', now(), true, '', 0);
         ALTER TABLE events ADD novel int; ALTER TABLE stored_objects ADD novel int",
        )
        .await;
    let app = database.serve().await;
    app.apply(&[&signup(1)]).await;
    app.check("SELECT id FROM customers", "cus_1").await;
}

#[tokio::test]
async fn each_role_runs_its_half() {
    let database = Database::new("").await;
    let mut ingest = database.replica(&["--role", "ingest"]).await;
    assert_eq!(send(&ingest, signup(1).to_string().into()).await.status, 200);
    ingest.terminate();
    assert!(ingest.wait().await.unwrap().success());
    database.check("SELECT status FROM events", "pending").await;
    let worker = database.replica(&["--role", "worker"]).await;
    database.drain().await;
    assert_has(&send(&worker, signup(2).to_string().into()).await.text, "wrong_role");
    database.until("SELECT source, reason FROM rejections", "stripe|wrong_role").await;
}

#[tokio::test]
async fn a_restricted_role_serves_without_migrating() {
    let database = Database::new("").await;
    assert_has(
        &database.run(&["serve", "--no-migrate"]).await.failure(),
        "run `tallyhook migrate`",
    );
    assert_has(&database.run(&["migrate"]).await.success(), "Migrations applied");
    assert_has(&database.run(&["migrate"]).await.success(), "up to date");

    let role = format!("server_{}", fastrand::u64(..));
    database.sql(&format!("CREATE ROLE {role} LOGIN PASSWORD 'p'")).await;
    database.configure(&format!(
        "database.url = 'postgres://{role}:p@{}'",
        database.url.split_once('@').unwrap().1
    ));
    assert_has(&database.run(&["serve", "--no-migrate"]).await.failure(), "grant_access");
    database.sql(&format!("SELECT grant_access('{role}', 'server')")).await;
    let app = App { server: database.replica(&["--no-migrate"]).await, database };
    app.handler(Inside, "noop", "*", "NULL").await;
    let history = Generator::new(Processor::STRIPE).play(0..5);
    send_all(&app.server, "stripe", bodies(&history.events)).await;
    app.audit("stripe", &history).await;
}
