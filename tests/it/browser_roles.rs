//! The level `self`, and the manual's page on row-level security, in the roles that Supabase has.

use crate::docs::blocks;
use crate::support::*;

const ADA: &str = "00000000-0000-0000-0000-000000000ada";
const BOB: &str = "00000000-0000-0000-0000-000000000b0b";
const SUPABASE: &str = "
    CREATE ROLE anon; CREATE ROLE authenticated; CREATE SCHEMA auth; GRANT USAGE ON SCHEMA auth TO PUBLIC;
    CREATE FUNCTION auth.uid() RETURNS uuid LANGUAGE sql STABLE RETURN (nullif(current_setting('request.jwt.claims', true), '')::jsonb ->> 'sub')::uuid;
    ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO anon, authenticated";

/// Roles belong to a whole Postgres, so it has one of its own.
async fn supabase() -> Database {
    let database = Database::alone("").await;
    database.run(&["migrate"]).await.success();
    database.sql(SUPABASE).await;
    database.sql(&blocks("docs/how-to/row-level-security.md", "sql").concat()).await;
    database.sql(crate::credits::PLANS).await;
    database
        .sql(&format!(
            "SELECT define_plan('plus', '{{}}', '{{reports}}'), give_plan('{ADA}', 'plus')"
        ))
        .await;
    database
}

/// As PostgREST runs a request.
async fn request(
    database: &Database,
    role: &str,
    claims: &str,
    sql: &str,
) -> Result<String, String> {
    database
        .try_sql(&format!(
            "SET LOCAL ROLE {role}; SET LOCAL request.jwt.claims = '{claims}'; {sql}"
        ))
        .await
}

async fn as_user(database: &Database, user: &str, sql: &str) -> Result<String, String> {
    request(database, "authenticated", &json!({"sub": user}).to_string(), sql).await
}

#[tokio::test]
async fn the_pages_policies_hold_and_ask_once_for_each_query() {
    let database = supabase().await;
    database.sql(&format!("INSERT INTO reports SELECT n, (ARRAY['{ADA}', '{BOB}'])[n % 2 + 1]::uuid FROM generate_series(1, 1000) n")).await;
    let count = "SELECT count(*) FROM reports";
    assert_eq!(as_user(&database, BOB, count).await.unwrap(), "0");
    assert_eq!(request(&database, "anon", "", count).await.unwrap(), "0");
    let calls = format!(
        "RESET ROLE; SET LOCAL track_functions = 'all'; SET LOCAL ROLE authenticated; {count}; SELECT calls FROM pg_stat_xact_user_functions WHERE funcname = 'can'"
    );
    assert_eq!(as_user(&database, ADA, &calls).await.unwrap(), "500\n1");

    let add = async |count| {
        as_user(
            &database,
            BOB,
            &format!("INSERT INTO projects SELECT FROM generate_series(1, {count})"),
        )
        .await
    };
    assert_has(&add(4).await.unwrap_err(), "Upgrade to have more");
    assert_eq!(join_all([1; 6].map(add)).await.iter().flatten().count(), 3);
    let render = format!("SELECT render('{ADA}'), render('{ADA}'); SELECT tokens()");
    assert_eq!(as_user(&database, BOB, &render).await.unwrap(), "t|t\n70");
}

#[tokio::test]
async fn a_browser_learns_only_of_its_own_user() {
    let database = supabase().await;
    let ask = "SELECT i_can('reports'), my_limit('projects'), my_credits('tokens'), (SELECT count(*) FROM my_access())";
    assert_eq!(as_user(&database, ADA, ask).await.unwrap(), "t|3|100|2");
    for claims in [
        "",
        "{}",
        "[1]",
        "not json",
        r#"{"sub": " "}"#,
        r#"{"sub": null}"#,
        r#"{"sub": {}}"#,
        r#"{"sub": "\u0000"}"#,
    ] {
        assert_eq!(request(&database, "anon", claims, ask).await.unwrap(), "f|0|0|0", "{claims}");
    }
    database
        .sql("SELECT set_policy(user_claim => 'app_metadata.team'), give_plan('7', 'plus')")
        .await;
    assert_eq!(
        request(&database, "anon", r#"{"app_metadata": {"team": 7}}"#, ask).await.unwrap(),
        "t|3|100|2"
    );
    assert_has(
        &database
            .try_sql("SELECT set_policy(user_claim => 'user_metadata.team')")
            .await
            .unwrap_err(),
        "a user can write",
    );

    for sql in [
        "TABLE customers",
        "TABLE plans",
        "SELECT can('7', 'plus')",
        "SELECT spend('7', 'tokens', 1)",
        "SELECT end_of_earlier_passes('7', '', '', '', true, now(), '', NULL)",
    ] {
        assert_has(&as_user(&database, ADA, sql).await.unwrap_err(), "permission denied");
    }
    database.sql("CREATE ROLE readers; GRANT readers TO anon").await;
    for role in ["authenticated", "readers"] {
        assert_has(
            &database.try_sql(&format!("SELECT grant_access('{role}', 'app')")).await.unwrap_err(),
            "any visitor",
        );
    }
    database.run(&["check"]).await.success();
    database
        .sql("UPDATE role_levels SET level = 'app' WHERE role = 'anon'; SELECT apply_grants()")
        .await;
    assert_has(&database.run(&["check"]).await.failure(), "role anon");
}
