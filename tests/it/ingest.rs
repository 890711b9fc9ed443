//! Verify, commit, acknowledge.

use tokio::io::AsyncWriteExt;

use crate::support::*;

#[tokio::test]
async fn an_event_is_committed_when_acknowledged_and_a_repeat_is_a_duplicate() {
    let database = Database::new("").await;
    let server = database.replica(&["--role", "ingest"]).await;
    let body = format!("{:#}\r\n", signup(1));
    assert_eq!(send(&server, body.clone().into()).await.text, r#"{"status":"stored"}"#);
    let stored = "SELECT event_id, type, object_id, origin, status, convert_from(raw_body(id), 'UTF8') FROM events";
    let expected = format!("evt_1|customer.created|cus_1|webhook|pending|{body}");
    database.check(stored, &expected).await;

    let resent = with(signup(1), json!({"pending_webhooks": 2})).to_string();
    assert_eq!(send(&server, resent.into()).await.text, r#"{"status":"duplicate"}"#);
    database.check(stored, &expected).await;
}

#[tokio::test]
async fn one_event_on_fifty_connections_over_two_replicas_takes_effect_once() {
    let app = App::start("").await;
    let servers = [&app.server, &app.replica(&[]).await];
    app.witness("customer.created").await;
    let answers =
        join_all((0..50).map(|n| send(servers[n % 2], signup(1).to_string().into()))).await;
    assert!(answers.iter().all(|answer| answer.status == 200));
    assert_eq!(answers.iter().filter(|answer| answer.text.contains("stored")).count(), 1);
    app.drain().await;
    app.check("SELECT (SELECT count(*) FROM events), count(*) FROM seen", "1|1").await;
}

#[tokio::test]
async fn signatures_are_checked_as_stripe_makes_them() {
    let app = App::start(&format!("sources.stripe.secrets = ['whsec_old', '{SECRET}']")).await;
    let (sender, body) = (Sender::to(app.server.public, "stripe").unwrap(), signup(1).to_string());
    let header = |secret, age| {
        let scheme = scheme("stripe", secret).unwrap();
        scheme.sign("", body.clone().into(), now() - age).unwrap().headers.remove(0).1
    };
    let post = async |header: Option<String>| {
        let headers = Vec::from_iter(header.map(|line| ("stripe-signature", line)));
        sender.post(Signed { headers, body: body.clone().into() }).await
    };
    for (line, reason) in [
        (None, "missing_signature"),
        (Some("nonsense".into()), "malformed_signature"),
        (Some(header(SECRET, 0).replace("v1=", "v0=")), "malformed_signature"),
        (Some(header("whsec_guess", 0)), "wrong_signature"),
        (Some(header(SECRET, 400)), "stale_timestamp"),
        (Some(header(SECRET, -400)), "future_timestamp"),
    ] {
        let answer = post(line).await;
        assert_eq!((answer.status, &parse(&answer.text)["error"]), (400, &json!(reason)));
    }
    app.check("SELECT count(*) FROM events", "0").await;
    app.until("SELECT count(*), sum(count) FROM rejections WHERE source = 'stripe'", "5|6").await;

    let crowded = header(SECRET, 0).replace("v1=", "v1=00ff,v1=zz,secret=wh***,odd,a=b=c,v1=");
    for line in [header("whsec_old", 200), header(SECRET, -200), crowded] {
        assert_eq!(post(Some(line)).await.status, 200);
    }
    assert!(!app.server.log().contains(SECRET));
}

#[tokio::test]
async fn an_unknown_source_is_404_and_a_large_body_413() {
    let app = App::start("server.max_body_bytes = 1000").await;
    for name in ["nobody", "somebody"] {
        let signed = Signed { headers: Vec::new(), body: "{}".into() };
        assert_eq!(Sender::to(app.server.public, name).unwrap().post(signed).await.status, 404);
    }
    assert_eq!(
        send(&app.server, format!("{:1001}", signup(1).to_string()).into()).await.status,
        413
    );
    assert_eq!(
        send(&app.server, format!("{:1000}", signup(1).to_string()).into()).await.status,
        200
    );
    let counted = "SELECT source, reason, count FROM rejections ORDER BY 1";
    app.until(counted, "(unknown)|unknown_source|2\nstripe|too_large|1").await;
}

#[tokio::test]
async fn only_an_events_payload_is_stored_out_of_line() {
    let app = App::start("").await;
    let noise = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(4000));
    let event = json!({"id": "evt_1NG8Du2eZvKYlo2CUI79vXWy", "noise": noise});
    app.apply(&[&with(signup(1), event)]).await;
    let toast = app
        .sql("SELECT reltoastrelid::regclass::text FROM pg_class WHERE oid = 'events'::regclass")
        .await;
    app.check(&format!("SELECT count(DISTINCT chunk_id) FROM {toast}"), "1").await;
}

#[tokio::test]
async fn one_row_that_postgres_refuses_does_not_fail_its_neighbours() {
    let app = App::start("").await;
    app.sql("ALTER TABLE events ADD CHECK (event_id <> 'evt_7')").await;
    let answers = join_all((0..60).map(|n| send(&app.server, signup(n).to_string().into()))).await;
    for (number, answer) in answers.iter().enumerate() {
        assert_eq!(answer.status, if number == 7 { 503 } else { 200 });
    }
}

#[tokio::test]
async fn a_duplicate_is_acknowledged_while_its_handler_is_stuck() {
    let app = App::start("").await;
    app.witness("*").await;
    let mut blocker = app.pool.begin().await.unwrap();
    sqlx::query("LOCK seen").execute(&mut *blocker).await.unwrap();
    app.send(&signup(1)).await;
    app.until(
        "SELECT count(*) FROM our_locks WHERE NOT granted AND relation = 'seen'::regclass",
        "1",
    )
    .await;
    assert_has(&app.send(&signup(1)).await.text, "duplicate");
    assert_has(&app.send(&signup(2)).await.text, "stored");
}

#[tokio::test]
async fn clients_that_hang_up_do_no_harm_to_later_ones() {
    let app = App::start("").await;
    let scheme = scheme("stripe", SECRET).unwrap();
    for number in 0..100 {
        let body = signup(number).to_string();
        let signature =
            sender::sign(&*scheme, None, body.clone().into()).unwrap().headers.remove(0).1;
        let request = format!(
            "POST /webhooks/stripe HTTP/1.1\r\nhost: x\r\nstripe-signature: {signature}\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        let sent = [20, request.len() - 20, request.len()][number % 3];
        let mut stream = tokio::net::TcpStream::connect(app.server.public).await.unwrap();
        stream.write_all(&request.as_bytes()[..sent]).await.unwrap();
    }
    send_all(&app.server, "stripe", encode((0..100).map(signup))).await;
    app.until("SELECT count(*), max(version) FROM customers", "100|1").await;
}

#[tokio::test]
async fn a_webhook_is_committed_durably_and_read_committed_whatever_the_database_prefers() {
    for isolation in ["read committed", "serializable"] {
        let database = Database::migrated("").await;
        let name = database.sql("SELECT current_database()").await;
        database
            .sql(&format!(
                "ALTER DATABASE {name} SET synchronous_commit = off;
                 ALTER DATABASE {name} SET default_transaction_isolation = '{isolation}';
                 CREATE TABLE public.at_commit (durability text, isolation text);
                 CREATE FUNCTION public.note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                     INSERT INTO public.at_commit
                     VALUES (current_setting('synchronous_commit'), current_setting('transaction_isolation'));
                     RETURN NULL;
                 END $$;
                 CREATE CONSTRAINT TRIGGER note AFTER INSERT ON tallyhook.events INITIALLY DEFERRED
                 FOR EACH ROW EXECUTE FUNCTION public.note()"
            ))
            .await;
        let server = database.replica(&["--role", "ingest"]).await;
        send_all(&server, "stripe", encode((0..50).map(signup))).await;
        database
            .check("SELECT *, count(*) FROM at_commit GROUP BY 1, 2", "on|read committed|50")
            .await;
    }
}
