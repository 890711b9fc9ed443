//! `tallyhook init`.

use std::path::Path;

use tokio::process::Command;

use crate::support::*;

fn command(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(arguments).current_dir(folder).env_clear();
    command
}

#[tokio::test]
async fn each_providers_config_lacks_only_its_secret_and_takes_only_live_events() {
    let database = Database::alone("").await;
    database.run(&["migrate"]).await.success();
    for provider in crate::providers::vectors()
        .iter()
        .map(|one| one.provider.as_str())
        .collect::<std::collections::BTreeSet<_>>()
    {
        let folder = tempfile::tempdir().unwrap();
        let said =
            Ran::of(&mut command(folder.path(), &["init", "--provider", &provider.to_uppercase()]))
                .await
                .success();
        assert_has(&said, &format!("/webhooks/{provider}"));
        let mut check = command(folder.path(), &["check", "--config", "tallyhook.toml"]);
        assert_has(&Ran::of(check.env("DATABASE_URL", &database.url)).await.failure(), "secrets");
        let secret = if provider == "adyen" { "0123456789ABCDEF" } else { SECRET };
        let found = Ran::of(
            check.env(format!("TALLYHOOK_SOURCES__{}__SECRETS", provider.to_uppercase()), secret),
        )
        .await
        .success();
        assert!(!found.contains("both live and test"), "{found}");
    }
}

#[tokio::test]
async fn the_roles_serve_and_nothing_is_overwritten() {
    let (database, folder) = (Database::migrated("").await, tempfile::tempdir().unwrap());
    let said = Ran::of(&mut command(folder.path(), &["init"])).await.success();
    assert!(said.contains("charge.succeeded") && said.contains("Checkout Sessions"), "{said}");
    let [config, roles] =
        ["tallyhook.toml", "tallyhook-roles.sql"].map(|name| folder.path().join(name));
    for _ in 0..2 {
        database.sql(&std::fs::read_to_string(&roles).unwrap()).await;
    }
    database.sql("ALTER ROLE tallyhook_server PASSWORD 'p'").await;
    let mut serve =
        command(folder.path(), &["serve", "--no-migrate", "--config", "tallyhook.toml"]);
    serve.envs([
        ("DATABASE_URL", &*format!("{}?user=tallyhook_server&password=p", database.url)),
        ("TALLYHOOK_SOURCES__STRIPE__SECRETS", SECRET),
        ("TALLYHOOK_SERVER__LISTEN", "127.0.0.1:0"),
        ("TALLYHOOK_ADMIN__LISTEN", "127.0.0.1:0"),
    ]);
    let server = Replica::start(serve.kill_on_drop(true)).await.unwrap();
    send_all(&server, "stripe", encode([signup(1), with(signup(2), json!({"livemode": true}))]))
        .await;
    database.drain().await;
    database.check("SET LOCAL ROLE tallyhook_app; SELECT id FROM customers", "cus_2").await;

    std::fs::remove_file(&config).unwrap();
    std::fs::write(&roles, "mine").unwrap();
    assert_has(
        &Ran::of(&mut command(folder.path(), &["init"])).await.failure(),
        "tallyhook-roles.sql already exists",
    );
    assert!(std::fs::read_to_string(&roles).unwrap() == "mine" && !config.exists());
}
