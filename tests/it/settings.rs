//! The config file and the environment.

use tokio::process::Command;

use crate::support::*;

#[tokio::test]
async fn a_wrong_setting_stops_start_up_and_is_named() {
    let database = Database::new("").await;
    let destination = |more| format!("destinations.app = {{ url = 'http://127.0.0.1:1', {more} }}");
    for (settings, named) in [
        ("server.lisen = 'x'".into(), "lisen"),
        ("server.listen = 'nowhere'".into(), "server.listen"),
        ("worker.retry_base = 'soon'".into(), "worker.retry_base"),
        ("worker.max_attempts = 0".into(), "max_attempts"),
        ("database.url = 'mysql://x'".into(), "database.url"),
        ("sources.stripe.provider = 'strype'".into(), "strype"),
        ("sources.stripe.secrets = [' ']".into(), "sources.stripe.secrets"),
        ("sources.stripe.secrets = []".into(), "sources.stripe.secrets"),
        ("sources.stripe.url = 'https://example.com'".into(), "cannot honour `url`"),
        (source("adyen"), "not hexadecimal"),
        (source("square"), "`url` is missing"),
        (source("svix").replace(SECRET, "whsec_not base64!"), "not base64"),
        (source("paystack") + "sources.paystack.api_key = 'k'", "cannot honour `api_key`"),
        (source("razorpay") + "sources.razorpay.api_key = 'k'", "`client_id` is missing"),
        (
            source("paystack") + &destination("secrets = 'k', format = 'relay'"),
            "cannot honour `format",
        ),
        (destination("secrets = 'whsec_b2xk', origins = ['webhooks']"), "origins"),
        ("admin.read_token = hunter2".into(), "line 11"),
    ] {
        database.configure(&settings);
        let error = database.run(&["serve"]).await.failure();
        assert_has(&error, named);
        assert!(!error.contains("hunter2") && !error.contains("not base64!"));
    }
}

#[tokio::test]
async fn two_variables_are_enough_and_any_setting_has_one() {
    let database = Database::new("").await;
    let mut command = Command::new(PROGRAM);
    command.arg("serve").kill_on_drop(true).env_clear().envs([
        ("DATABASE_URL", &*database.url),
        ("STRIPE_WEBHOOK_SECRET", &format!("whsec_old, {SECRET}\n")),
        ("TALLYHOOK_SERVER__LISTEN", "127.0.0.1:0"),
        ("TALLYHOOK_ADMIN__LISTEN", "127.0.0.1:0"),
        ("TALLYHOOK_SOURCES__STRIPE__LIVEMODE", "true"),
        ("TALLYHOOK_PORT", "tcp://set-by-kubernetes"),
    ]);
    let server = Replica::start(&mut command).await.unwrap();
    assert_eq!(send(&server, signup(1).to_string().into()).await.status, 200);
    database.until("SELECT outcome FROM events", "ignored").await;
    assert_has(&get(server.admin, "/").await.1, "admin_off");
    assert_has(
        &Ran::of(command.env("TALLYHOOK_WORKER__ATTEMPTS", "1")).await.failure(),
        "attempts",
    );
}

#[tokio::test]
async fn the_example_loads_as_it_is_uncommented_and_as_windows_saves_it() {
    let database = Database::migrated("").await;
    let example = std::fs::read_to_string(project_file("config/tallyhook.toml")).unwrap();
    let uncommented = example.replace("\n# ", "\n## ").replace("\n#", "\n");
    assert_has(&uncommented, "\npayloads = ");
    for text in [format!("\u{feff}{}", example.replace('\n', "\r\n")), example, uncommented] {
        std::fs::write(&database.config, text).unwrap();
        let mut status = database.command(&["status"]);
        status
            .env("TALLYHOOK_DATABASE__URL", &database.url)
            .env("TALLYHOOK_DATABASE__MIGRATE_URL", &database.url);
        Ran::of(&mut status).await.success();
    }
}
