//! A dump restores whole, and a server goes on from it.

use tokio::process::Command;

use crate::support::*;

#[tokio::test]
async fn a_restored_dump_keeps_access_and_money_and_still_knows_its_duplicates() {
    let app = App::start("").await;
    app.sql("SELECT define_plan('pro', '{prod_pro}'), set_policy(test_mode => true)").await;
    app.witness("became.invoice.paid").await;
    let reader = app.role("app").await;
    let step = |step| ["simulate", step, "--user", "42", "--product", "prod_pro"];
    app.run_against_server(&step("subscribe")).await.success();
    app.apply(&[&signup(1)]).await;

    let (file, restored) = (tempfile::NamedTempFile::new().unwrap(), Database::new("").await);
    let program = |name| Command::new(app.postgres.program(name));
    Ran::of(program("pg_dump").args(["--format=custom", &app.url, "--file"]).arg(file.path()))
        .await
        .success();
    Ran::of(
        program("pg_restore").args(["--exit-on-error", "--dbname", &restored.url]).arg(file.path()),
    )
    .await
    .success();
    assert_has(&restored.run(&["migrate"]).await.success(), "up to date");

    let restored = restored.serve().await;
    assert_has(&restored.send(&signup(1)).await.text, "duplicate");
    restored.run_against_server(&step("renew")).await.success();
    restored.check("SELECT count(*) FROM seen", "2").await;
    restored
        .check(
            &format!("SET LOCAL ROLE {reader}; SELECT can('42', 'pro'), sum(amount) FROM ledger"),
            "t|2000",
        )
        .await;
    restored.run(&["rebuild", "--dry-run"]).await.success();
}
