//! What hosts and their operators expect of a server: ports, secrets, signals and logs.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::Command;

use crate::support::*;

fn bare(command: &str, variables: &[(&str, &str)]) -> Command {
    let mut program = Command::new(PROGRAM);
    program.arg(command).kill_on_drop(true).env_clear().envs(variables.iter().copied());
    program
}

#[tokio::test]
async fn port_bare_ports_and_files_of_secrets_are_enough() {
    let (database, folder) = (Database::migrated("").await, tempfile::tempdir().unwrap());
    let file = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name).display().to_string()
    };
    let url = file("url", &format!("{}\n", database.url));
    let secrets = file("secrets", &format!("\u{feff}whsec_old\r\n{SECRET}\r\n\r\n"));
    let variables = [
        ("PORT", "0"),
        ("TALLYHOOK_ADMIN__LISTEN", ":0"),
        ("DATABASE_URL_FILE", &url),
        ("DATABASE_URL", ""),
        ("STRIPE_WEBHOOK_SECRET_FILE", &secrets),
        ("TALLYHOOK_ADMIN__TOKEN_FILE", &file("token", TOKEN)),
        ("TALLYHOOK_ADMIN__READ_TOKEN_FILE", ""),
    ];
    let mut server = Replica::start(&mut bare("serve", &variables)).await.unwrap();
    assert!(
        server.public.ip().is_unspecified()
            && server.public.port() != 8080
            && server.admin.ip().is_loopback()
    );
    server.public.set_ip([127, 0, 0, 1].into());
    assert_eq!(send(&server, signup(1).to_string().into()).await.status, 200);
    assert_eq!(
        answer(http().get(format!("http://{}/v1/users/1/access", server.admin)).bearer_auth(TOKEN))
            .await
            .0,
        200
    );

    for (name, value, complaint) in [
        ("DATABASE_URL", "postgres://other", "both DATABASE_URL and DATABASE_URL_FILE"),
        (
            "DATABASE_URL_FILE",
            "postgres://a:hunter2@b",
            "cannot use the file that DATABASE_URL_FILE names",
        ),
        ("STRIPE_WEBHOOK_SECRET_FILE", &file("empty", "\n"), "it is empty"),
        ("STRIPE_WEBHOOK_SECRET_FILE", "/dev/zero", "more than 65536 bytes"),
        ("PORT", "70000", "`70000` is neither a port"),
    ] {
        let error = Ran::of(bare("serve", &variables).env(name, value)).await.failure();
        assert!(error.contains(complaint) && !error.contains("hunter2"), "{error}");
    }
    // A setting wins over `PORT`, and may be a number.
    database.configure("admin.listen = 0");
    let server =
        Replica::start(database.command(&["serve"]).env("PORT", "nonsense")).await.unwrap();
    assert!(server.public.ip().is_loopback() && server.admin.ip().is_loopback());
}

#[tokio::test]
async fn a_hangup_leaves_the_server_serving() {
    let app = App::start("").await;
    kill(Pid::from_raw(app.server.pid().unwrap() as i32), Signal::SIGHUP).unwrap();
    until("it has had the signal", async || app.server.log().contains("Ignoring SIGHUP")).await;
    assert_eq!(get(app.server.public, "/readyz").await.0, 200);
}

#[tokio::test]
async fn under_json_logs_a_fatal_error_is_json() {
    let database = Database::new("log.format = 'JSON'\nserver.lisen = 1").await;
    let mut no_database = bare("serve", &[("TALLYHOOK_LOG__FORMAT", "json"), ("RUST_LOG", "off")]);
    for (ran, cause) in [
        (database.run(&["serve"]).await, "lisen"),
        (Ran::of(&mut no_database).await, "no database"),
    ] {
        let line = parse(&ran.failure());
        assert_eq!(line["level"], "ERROR");
        assert_has(line["message"].as_str().unwrap(), cause);
    }
}

#[tokio::test]
async fn a_destinations_headers_are_sent_and_shown_nowhere() {
    // Its refusal begins with the token, as if it were quoting it.
    let receiver = Receiver::start(Reply::With(401, &[])).await;
    let headers = "on = 'customer.*', max_attempts = 1, headers = { Authorization = 'Bearer hunter2', X-Team = 'billing' }";
    let database = Database::migrated(&receiver.settings("app", headers)).await;
    let mut command = database.command(&["serve"]);
    command.env("RUST_LOG", "trace").env("TALLYHOOK_DESTINATIONS__APP__HEADERS__X_TEAM", "shop");
    let server = Replica::start(&mut command).await.unwrap();
    send(&server, signup(1).to_string().into()).await;
    let sent = receiver.await_count(1).await.remove(0).headers;
    assert_eq!([&sent["authorization"], &sent["x-team"]], ["Bearer hunter2", "shop"]);
    database
        .until(
            "SELECT left(last_error, 40) FROM dead_letters",
            "HTTP 401 Unauthorized: Bearer [hidden]so",
        )
        .await;
    assert!(!server.log().contains("hunter2"));

    for (headers, complaint) in [
        ("'Authorization: Bearer hunter2'", "must be a table"),
        ("{ 'Authorization: Bearer hunter2' = 'x' }", "not one that a header can have"),
        ("{ Authorization = \"hunter2\\nHost: elsewhere\" }", "must be one line"),
        ("{ Webhook-Id = 'hunter2' }", "cannot set `webhook-id`"),
    ] {
        database.configure(&receiver.settings("app", &format!("headers = {headers}")));
        let error = database.run(&["serve"]).await.failure();
        assert!(error.contains(complaint) && !error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn a_rotation_shows_which_secret_is_still_needed() {
    let app = App::start(&format!("sources.stripe.secrets = ['whsec_new', '{SECRET}']")).await;
    let uses = "SELECT place, last_matched_at IS NOT NULL, last_needed_at IS NOT NULL FROM signing_secrets ORDER BY place";
    app.until(uses, "1|f|f\n2|f|f").await;
    // While both are valid, Stripe signs with each.
    let [new, old] = ["whsec_new", SECRET].map(|secret| scheme("stripe", secret).unwrap());
    let (body, time) = (signup(1).to_string().into_bytes(), now());
    let [mut both, other] = [&new, &old].map(|scheme| scheme.sign("", body.clone(), time).unwrap());
    both.headers[0].1 += &other.headers[0].1[other.headers[0].1.find(',').unwrap()..];
    assert_eq!(Sender::to(app.server.public, "stripe").unwrap().post(both).await.status, 200);
    app.until(uses, "1|t|f\n2|t|f").await;
    app.send(&signup(2)).await;
    app.until(uses, "1|t|f\n2|t|t").await;
    let status = app.run(&["status"]).await.success();
    assert!(status.contains("LAST NEEDED") && !status.contains("whsec"), "{status}");
}
