use crate::support::*;

#[tokio::test]
async fn the_drill_fails_a_users_handler_by_name_passes_the_rest_and_spares_the_database() {
    let (database, script) = (Database::new("").await, tempfile::NamedTempFile::new().unwrap());
    let sql = "\u{feff}CREATE FUNCTION mail(jsonb) RETURNS int LANGUAGE sql AS 'SELECT ($1 ->> ''type'')::int';\r
        SELECT tallyhook.add_handler('welcome', 'became.subscription.active', 'mail');
        -- This one is sound, but its first job is as one of the drill's kills may leave it.
        CREATE FUNCTION pack(jsonb) RETURNS void LANGUAGE sql AS '';
        SELECT tallyhook.add_handler('packer', 'became.subscription.active', 'pack');
        CREATE SEQUENCE packed;
        CREATE FUNCTION cut_short() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('public.packed') = 1 THEN NEW.lease_id := 1; NEW.attempts := 1; NEW.alone := true; END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER cut_short BEFORE INSERT ON tallyhook.jobs FOR EACH ROW WHEN (NEW.handler = 'packer') EXECUTE FUNCTION cut_short();";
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
