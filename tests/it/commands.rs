//! `send`, `status` and `dead-letters`.

use crate::support::*;

#[tokio::test]
async fn send_reports_each_file_and_fails_if_any_was_not_acknowledged() {
    let (app, folder) = (App::start("").await, tempfile::tempdir().unwrap());
    std::fs::write(folder.path().join("a.json"), signup(1).to_string()).unwrap();
    let mut command =
        app.command(&["send", "--source", "stripe", "a.json", "missing.json", "a.json"]);
    command.current_dir(&folder).env("TALLYHOOK_SERVER__LISTEN", app.server.public.to_string());
    let said = Ran::of(&mut command).await.failure();
    for part in
        ["a.json: 200 {\"status\":\"stored\"}", "missing.json: cannot read", "duplicate", "1 of 3"]
    {
        assert_has(&said, part);
    }
    assert_has(
        &app.run(&["send", "--source", "nope", "a.json"]).await.failure(),
        "the config has stripe",
    );
}

#[tokio::test]
async fn dead_letters_are_listed_shown_replayed_and_resolved() {
    let app = App::start("").await;
    assert_has(&app.run(&["dead-letters", "list"]).await.success(), "No dead letters");
    app.handler(Inside, "picky", "customer.*", "RAISE E'no \\x1b[2J'").await;
    app.apply(&[&with(signup(1), json!({"type": "customer.\u{1b}[2J\u{9b}"})), &signup(2)]).await;
    for arguments in [&["dead-letters", "list"][..], &["dead-letters", "show", "1"]] {
        let text = app.run(arguments).await.success();
        assert!(text.contains("picky") && !text.contains(['\u{1b}', '\u{9b}']), "{text}");
    }
    let json = async |arguments: &[&str]| {
        parse(&app.run(&[arguments, &["--json"]].concat()).await.success())
    };
    assert_eq!(json(&["dead-letters", "list"]).await[1]["event_id"], "evt_2");
    assert_eq!(json(&["dead-letters", "show", "2"]).await["payload"], signup(2));
    assert_eq!(json(&["status"]).await["sources"][0]["dead"], 2);
    assert_has(&app.run(&["status"]).await.success(), "DEAD");

    app.handler(Inside, "picky", "customer.*", "NULL").await;
    assert_has(
        &app.run(&["dead-letters", "replay", "1", "7"]).await.failure(),
        "no open dead letter with id 7",
    );
    assert_eq!(
        json(&["dead-letters", "resolve", "1", "--note", "a test"]).await,
        json!({"resolved": [1]})
    );
    assert_eq!(json(&["dead-letters", "replay", "--all"]).await, json!({"replayed": [2]}));
    app.until("SELECT status FROM events ORDER BY id", "processed\nprocessed").await;
    app.check(
        "SELECT actor, note FROM audit_log WHERE action = 'resolve'",
        "postgres via cli|a test",
    )
    .await;
}

#[tokio::test]
async fn send_waits_for_the_event_and_its_handlers_and_fails_unless_it_was_applied() {
    let mut app = App::start("").await;
    let picky = "IF message ->> 'event_id' = 'evt_2' THEN RAISE 'not this one'; END IF";
    app.handler(Inside, "picky", "customer.created", picky).await;
    app.handler(Inside, "slow", "changed.customer", &format!("PERFORM pg_sleep(0.5); {RECORD}"))
        .await;
    app.sql("SELECT add_handler('slow', 'changed.customer', 'slow', after_commit => true)").await;
    let send = async |app: &App, number, timeout: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, signup(number).to_string()).unwrap();
        app.run_against_server(&[
            "send",
            "--wait",
            "--timeout",
            timeout,
            file.path().to_str().unwrap(),
        ])
        .await
    };
    for answer in ["stored", "duplicate"] {
        assert_has(&send(&app, 1, "1m").await.success(), &format!("{answer}\"}}\nevt_1: applied"));
        app.check("SELECT (SELECT count(*) FROM customers), count(*) FROM seen", "1|1").await;
    }
    assert_has(&send(&app, 2, "1m").await.failure(), "evt_2: it died: handler picky: not this one");

    app.server.kill().await;
    app.server = app.replica(&["--role", "ingest"]).await;
    assert_has(&send(&app, 3, "100ms").await.failure(), "is a worker running?");
}
