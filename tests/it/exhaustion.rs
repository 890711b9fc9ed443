//! A database that has run out of connections or of disk.

use crate::support::*;

#[tokio::test]
async fn webhooks_are_taken_when_no_connection_is_left() {
    let database = Database::new("").await;
    let role = format!("server_{}", fastrand::u64(..));
    database.run(&["migrate"]).await.success();
    database
        .sql(&format!(
            "CREATE ROLE {role} LOGIN PASSWORD 'p'; SELECT grant_access('{role}', 'server')"
        ))
        .await;
    database.configure(&format!("database.url = '{}?user={role}&password=p'", database.url));
    let server = database.replica(&["--role", "ingest"]).await;
    let connections = format!("SELECT count(*) FROM pg_stat_activity WHERE usename = '{role}'");
    database.until(&connections, "1").await;

    database.sql(&format!("ALTER ROLE {role} CONNECTION LIMIT 1")).await;
    send_all(&server, "stripe", encode((0..200).map(signup))).await;
    assert_eq!(get(server.public, "/readyz").await.0, 200);

    database.sql(&format!("ALTER ROLE {role} CONNECTION LIMIT 0")).await;
    database.sql(&connections.replace("count(*)", "pg_terminate_backend(pid)")).await;
    until("it is not ready", async || get(server.public, "/readyz").await.0 == 503).await;
}

#[tokio::test]
async fn a_full_disk_shows_in_readyz_until_there_is_room() {
    let app = App::start("").await;
    app.sql(
        "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$;
         CREATE TRIGGER no_room BEFORE INSERT ON events FOR EACH ROW EXECUTE FUNCTION no_room()",
    )
    .await;
    assert_eq!(app.send(&signup(1)).await.status, 503);
    until("it is not ready", async || get(app.server.public, "/readyz").await.0 == 503).await;

    // A balancer sends no webhook to a replica that is not ready, so it must find out by itself.
    app.sql("DROP TRIGGER no_room ON events").await;
    until("it is ready", async || get(app.server.public, "/readyz").await.0 == 200).await;
    app.check("SELECT count(*) FROM events", "0").await;
}

#[tokio::test]
async fn a_handler_that_meets_a_full_disk_costs_no_attempt() {
    let app = App::start("worker.max_attempts = 1").await;
    app.sql(
        "CREATE SEQUENCE tries;
         CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$",
    )
    .await;
    let gate = app.hold("SELECT pg_advisory_xact_lock(7)").await;
    let write = "IF pg_try_advisory_xact_lock(7) THEN RETURN; END IF; PERFORM nextval('tries'); RAISE disk_full";
    app.handler(Inside, "writer", "customer.created", write).await;
    app.sql("CREATE TRIGGER no_room BEFORE INSERT ON events FOR EACH ROW WHEN (NEW.event_id <> 'evt_1') EXECUTE FUNCTION no_room()").await;
    app.send(&signup(1)).await;
    app.until("SELECT last_value > 8 FROM tries", "t").await;
    gate.rollback().await.unwrap();
    app.until("SELECT status, attempts FROM events", "processed|1").await;
}

crate::in_both_modes!(a_handler_that_exhausts_a_healthy_database_ends_as_a_dead_letter);

async fn a_handler_that_exhausts_a_healthy_database_ends_as_a_dead_letter(mode: Mode) {
    let app = App::start("").await;
    app.handler(mode, "greedy", "customer.created", "RAISE out_of_memory").await;
    app.send(&signup(1)).await;
    app.until(
        "SELECT handler, attempts, last_error LIKE '%out_of_memory%' FROM dead_letters",
        "greedy|3|t",
    )
    .await;
}

#[tokio::test]
async fn an_event_that_ends_its_connection_in_a_batch_ends_as_a_dead_letter() {
    let database = Database::migrated("").await;
    database
        .sql("CREATE FUNCTION end_it() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); RETURN NEW; END $$;
            CREATE TRIGGER end_it BEFORE INSERT ON processed_events FOR EACH ROW WHEN (NEW.event_id = 'evt_700') EXECUTE FUNCTION public.end_it()")
        .await;
    database.store((0..800).map(signup)).await;
    let app = database.serve().await;
    app.drain().await;
    app.check(
        "SELECT event_id, status, attempts FROM events WHERE attempts <> 1",
        "evt_700|dead|3",
    )
    .await;
}

#[tokio::test]
async fn a_replica_keeps_to_its_connections_and_closes_them_when_idle() {
    let app = App::start("database.max_connections = 8\nworker.handler_timeout = '5m'").await;
    let ours = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'tallyhook'";
    app.handler(AfterCommit, "one", "customer.created", RECORD).await;
    app.handler(AfterCommit, "other", "changed.customer", RECORD).await;
    let gate = app.hold("LOCK seen").await;
    send_all(&app.server, "stripe", encode((0..300).map(signup))).await;
    app.drain().await;
    app.until(
        &format!(
            "SELECT count(*) {ours} AND wait_event = 'relation' AND now() - query_start > '600 ms'"
        ),
        "2",
    )
    .await;
    app.check(&format!("SELECT count(*) <= 8 {ours}"), "t").await;
    gate.rollback().await.unwrap();
    app.until("SELECT count(*) FROM seen", "600").await;
    app.until(&format!("SELECT count(*) <= 4 {ours}"), "t").await;
}
