//! A dump restores whole, and a server goes on from it.

use tokio::process::Command;

use crate::support::*;

#[tokio::test]
async fn a_restored_dump_keeps_access_and_money_and_still_knows_its_duplicates() {
    let app = App::start("").await;
    app.sql(r#"SELECT define_plan('pro', '{prod_pro}', allowance => '{"tokens": 100}'), set_policy(test_mode => true)"#).await;
    app.witness("became.invoice.paid").await;
    let reader = app.role("app").await;
    let step = |step| ["simulate", step, "--user", "42", "--product", "prod_pro"];
    app.run_against_server(&step("subscribe")).await.success();
    app.apply(&[&signup(1)]).await;
    app.sql("SELECT give_credits('42', 'tokens', 5), spend('42', 'tokens', 30, key => 'job'), add_member('42', '43')").await;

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
    let spend = "SELECT spend('42', 'tokens', 30, key => 'job'), spend('42', 'tokens', 1); SELECT credits('42', 'tokens'), can('43', 'pro')";
    restored.check(&format!("SET LOCAL ROLE {reader}; {spend}"), "t|t\n74|t").await;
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
