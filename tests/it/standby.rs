//! A primary with a streaming standby, which goes away or takes over.

use sqlx::{Connection, PgConnection};

use crate::support::*;

#[tokio::test]
async fn without_its_standby_a_replica_acknowledges_nothing_and_opens_no_more_connections() {
    let app = Database::alone(SHORT_TIMEOUTS).await.serve().await;
    let standby = app.synchronous_standby().await;
    app.apply(&[&signup(1)]).await;

    standby.crash().unwrap();
    for number in 2..8 {
        assert_eq!(app.send(&signup(number)).await.status, 503);
    }
    until("it is not ready", async || get(app.server.public, "/readyz").await.0 == 503).await;
    assert_has(&app.run(&["check"]).await.failure(), "waiting for a synchronous standby");
    let writers =
        "SELECT count(*) <= 2 FROM pg_stat_activity a WHERE wait_event = 'SyncRep' AND EXISTS (
        SELECT FROM pg_locks WHERE pid = a.pid AND relation = 'events_id_seq'::regclass)";
    app.check(writers, "t").await;

    // A restart shows the commits that were waiting, though no standby has them.
    app.postgres.crash().unwrap();
    app.postgres.start().unwrap();
    until("the event shows", async || {
        app.try_sql("SELECT count(*) > 1 FROM events").await.as_deref() == Ok("t")
    })
    .await;
    for _ in 0..3 {
        assert_eq!(app.send(&signup(2)).await.status, 503);
    }

    standby.start().unwrap();
    until("it is acknowledged", async || app.send(&signup(2)).await.status == 200).await;
    until("it is ready", async || get(app.server.public, "/readyz").await.0 == 200).await;
}

#[tokio::test]
async fn a_list_of_hosts_follows_the_primary_through_a_promotion() {
    let database = Database::alone("").await;
    let standby = database.synchronous_standby().await;
    let addresses = format!("127.0.0.1:{},127.0.0.1:{}", standby.port, database.postgres.port);
    let url = database.url_at(&addresses) + "?target_session_attrs=read-write";
    database.configure(&format!("database.url = '{url}'"));
    let app = database.serve().await;
    send_all(&app.server, "stripe", encode((0..50).map(signup))).await;

    app.postgres.crash().unwrap();
    assert_eq!(app.send(&signup(50)).await.status, 503);
    standby.promote().unwrap();
    until("it is acknowledged", async || app.send(&signup(50)).await.status == 200).await;
    let promoted = app.url_at(&format!("127.0.0.1:{}", standby.port));
    let mut promoted = PgConnection::connect(&promoted).await.unwrap();
    until("all are applied", async || {
        let count = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM tallyhook.customers");
        count.fetch_one(&mut promoted).await.unwrap() == 51
    })
    .await;
}
