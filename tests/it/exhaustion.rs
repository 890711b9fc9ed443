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
    app.sql("CREATE SEQUENCE tries").await;
    app.handler(
        Inside,
        "writer",
        "customer.created",
        "IF nextval('tries') < 8 THEN RAISE disk_full; END IF",
    )
    .await;
    app.apply(&[&signup(1)]).await;
    app.check("SELECT status, (SELECT last_value FROM tries) FROM events", "processed|8").await;
}
