use crate::support::*;

#[tokio::test]
async fn the_drill_fails_a_users_handler_by_name_passes_the_rest_and_spares_the_database() {
    let (database, script) = (Database::new("").await, tempfile::NamedTempFile::new().unwrap());
    let sql = "\u{feff}CREATE FUNCTION mail(jsonb) RETURNS int LANGUAGE sql AS 'SELECT ($1 ->> ''type'')::int';\r
        SELECT tallyhook.add_handler('welcome', 'became.subscription.active', 'mail');
        -- It is sound, but its first call lasts until the drill has killed the server.
        CREATE SEQUENCE calls;
        CREATE FUNCTION pack(jsonb) RETURNS void LANGUAGE sql AS 'SELECT pg_sleep(3) WHERE nextval(''public.calls'') = 1';
        SELECT tallyhook.add_handler('packer', 'tallyhook.shop_order.*', 'pack');";
    std::fs::write(&script, sql).unwrap();
    let ran = database
        .run(&["drill", "--seed", "7", "--json", "--sql", script.path().to_str().unwrap()])
        .await;
    let report = parse(&ran.out);
    let failed: Vec<_> = report["verdicts"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|verdict| verdict["passed"] != true)
        .collect();
    assert!(!ran.ok && failed.len() == 1 && report["verdicts"][8] == *failed[0], "{report:#}");
    assert_has(&failed[0]["misses"].to_string(), "handler welcome");
    assert_eq!(failed[0]["counts"]["failed"], 1, "{report:#}");
    database.check("SELECT to_regnamespace('tallyhook')", "NULL").await;
}
