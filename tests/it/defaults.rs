//! What is left out, or left alone, has the safe meaning.

use crate::support::*;

#[tokio::test]
async fn a_new_handler_runs_after_the_commit_and_an_existing_one_keeps_its_mode() {
    let app = shop("worker.max_attempts = 1").await;
    app.handler(Inside, "inside", "nothing", "RAISE 'the mailer is down'").await;
    app.sql("SELECT add_handler('inside', 'still.nothing', 'inside'), add_handler('welcome', 'became.*', 'inside')").await;
    app.check("SELECT name, after_commit FROM handlers ORDER BY 1", "inside|f\nwelcome|t").await;
    app.apply(&[&adas(0, "active", json!({}))]).await;
    app.until("SELECT handler, can('ada', 'pro') FROM dead_letters", "welcome|t").await;
}

#[tokio::test]
async fn resolving_gives_up_the_handler_that_failed_and_nothing_else() {
    let app = App::start("worker.max_attempts = 1").await;
    app.handler(Inside, "a_receipt", "charge.*", "RAISE 'the mailer is down'").await;
    app.handler(Inside, "b_crm", "charge.*", "RAISE 'so is the CRM'").await;
    app.witness("became.*").await;
    app.sql("SELECT add_queue('books', 'charge.*')").await;
    app.apply(&[&event("e1", "charge.succeeded", 0, charge(json!({})))]).await;
    for handler in ["a_receipt", "b_crm"] {
        app.until("SELECT handler FROM dead_letters", handler).await;
        app.sql("SELECT resolve(id, 'by hand') FROM dead_letters").await;
    }
    app.until("SELECT status, given_up FROM events", "processed|{a_receipt,b_crm}").await;
    let effects = "SELECT amount, (SELECT uncertain FROM payments), (SELECT count(*) FROM seen), (SELECT pending FROM queues) FROM ledger";
    app.check(effects, "1000|f|1|1").await;
}

#[tokio::test]
async fn resolving_an_event_that_one_of_several_handlers_killed_runs_each_by_itself() {
    let database = Database::migrated("").await;
    database.handler(Inside, "other", "charge.*", RECORD).await;
    database.witness("charge.*").await;
    database.store([event("e1", "charge.succeeded", 0, charge(json!({})))]).await;
    // As a process that ended during the last attempt leaves it.
    database.sql("WITH e AS (UPDATE events SET has_job = true, attempts = 3 RETURNING id)
        INSERT INTO jobs (event_row, handlers, alone, attempts, lease_id) SELECT id, '[\"other\", \"witness\"]', true, 3, 1 FROM e").await;
    let app = database.serve().await;
    app.until("SELECT handler FROM dead_letters", "NULL").await;
    app.sql("SELECT resolve(id, 'it ran out of memory') FROM dead_letters").await;
    app.until("SELECT count(DISTINCT xmin::text), (SELECT amount FROM ledger) FROM seen", "2|1000")
        .await;
}

#[tokio::test]
async fn a_second_gift_never_shortens_the_first() {
    let app = shop("").await;
    for (until, kept) in [
        ("'2040-01-01Z'", "2040"),
        ("'2030-01-01Z'", "2040"),
        ("NULL", "NULL"),
        ("'2050-01-01Z'", "NULL"),
    ] {
        app.sql(&format!("SELECT give_plan('ada', 'pro', {until})")).await;
        app.check("SELECT extract(year FROM until) FROM grants", kept).await;
    }
    app.sql("SELECT take_plan('ada', 'pro'); SELECT give_plan('ada', 'pro', '2030-01-01Z')").await;
    app.check("SELECT extract(year FROM until) FROM grants", "2030").await;
}

#[tokio::test]
async fn an_unknown_status_keeps_the_newest_known_access_and_money_in_any_order() {
    let app = shop("").await;
    let other = |second, status| adas(second, status, json!({"id": "sub_2"}));
    let refund = |second, status| {
        let mut event = with(
            refund(1, 400),
            json!({"id": format!("evt_re{second}"), "created": EPOCH + second}),
        );
        event["data"]["object"]["status"] = json!(status);
        event
    };
    for (events, rows, expected) in [
        (
            [
                adas(0, "incomplete", json!({})),
                adas(1, "active", json!({})),
                adas(2, "frozen", json!({})),
            ],
            "status, state, s.uncertain FROM subscriptions s JOIN grants USING (id) WHERE id LIKE '%x1'",
            "frozen|active|t",
        ),
        (
            [other(0, "active"), other(1, "canceled"), other(2, "frozen")],
            "status, state, s.uncertain FROM subscriptions s JOIN grants USING (id) WHERE id LIKE '%x2'",
            "frozen|ended|t",
        ),
        (
            [refund(1, "pending"), refund(2, "failed"), refund(3, "recalled")],
            "status, uncertain, (SELECT coalesce(sum(amount), 0) FROM ledger) FROM refunds",
            "recalled|t|0",
        ),
    ] {
        app.apply_side_by_side(&every_order(&events)).await;
        app.check(&format!("SELECT DISTINCT {rows}"), expected).await;
    }
    app.run(&["rebuild", "--dry-run"]).await.success();
    app.apply(&[&adas(3, "canceled", json!({"id": "sub_0x1"}))]).await;
    app.check("SELECT state, uncertain FROM grants WHERE id = 'sub_0x1'", "ended|f").await;
}

#[tokio::test]
async fn an_object_replaces_one_that_has_the_same_crc() {
    let app = App::start("").await;
    let customer = |text| json!({"description": text, "id": "cus_1", "object": "customer"});
    let pair = ["b52b2620349c", "a66c397f7b06"].map(customer);
    assert_eq!(
        pair.each_ref().map(|one| crc32fast::hash(one.to_string().as_bytes()))[0],
        crc32fast::hash(pair[1].to_string().as_bytes())
    );
    let [first, second] = pair;
    app.apply(&[
        &event("e1", "customer.updated", 0, first),
        &event("e2", "customer.updated", 1, second),
    ])
    .await;
    app.check("SELECT data ->> 'description' FROM customers", "a66c397f7b06").await;
}

#[tokio::test]
async fn a_database_that_publishes_all_its_tables_migrates_and_applies() {
    let database = Database::alone("").await;
    database.sql("ALTER SYSTEM SET wal_level = logical").await;
    database.postgres.stop().and_then(|()| database.postgres.start()).unwrap();
    database.until("SHOW wal_level", "logical").await;
    database.sql("CREATE PUBLICATION warehouse FOR ALL TABLES").await;
    let app = database.serve().await;
    app.sql("SELECT add_queue('orders', 'became.*')").await;
    app.apply(&[&order_charge()]).await;
    app.check("SELECT status FROM events", "processed").await;
    let keyless = "SELECT relname FROM pg_class c WHERE relnamespace = 'tallyhook'::regnamespace AND relkind = 'r'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)";
    app.check(keyless, "").await;
}

#[tokio::test]
async fn a_level_ends_with_its_role_and_no_level_rewrites_the_audit_log() {
    let database = Database::migrated("").await;
    let (dropped, server) = (database.role("operator").await, database.role("server").await);
    database
        .sql(&format!("DROP OWNED BY {dropped}; DROP ROLE {dropped}; CREATE ROLE {dropped}"))
        .await;
    database.role("app").await;
    database
        .check(
            &format!("SELECT has_table_privilege('{dropped}', 'tallyhook.ledger', 'SELECT')"),
            "f",
        )
        .await;
    for change in [
        "DELETE FROM audit_log",
        "UPDATE audit_log SET actor = 'x'",
        "INSERT INTO audit_log (actor, action, details) VALUES ('x', 'x', '{}')",
    ] {
        let tried = database.try_sql(&format!("SET LOCAL ROLE {server}; {change}")).await;
        assert_has(&tried.unwrap_err(), "permission denied");
    }
    database.sql(&format!("SET LOCAL ROLE {server}; SELECT add_queue('q', '*')")).await;
    database.check("SELECT actor FROM audit_log WHERE action = 'add_queue'", &server).await;
}

#[tokio::test]
async fn a_plan_that_names_no_source_is_loud_until_it_is_put_right() {
    let app = App::start("").await;
    app.sql("SELECT define_plan('pro', '{strpie:prod_1,stripe:prod_2}')").await;
    app.await_alerts("misnamed_product").await;
    assert_has(&app.run(&["check"]).await.failure(), "there is no source named `strpie`");
    app.sql("SELECT define_plan('pro', '{stripe:prod_1}')").await;
    app.await_alerts("").await;
}

#[tokio::test]
async fn an_error_advises_no_variable_that_would_be_ignored() {
    let database = Database::migrated("").await;
    let error =
        Ran::of(database.command(&["backfill"]).env("STRIPE_API_KEY", "rk_test_x")).await.failure();
    assert_has(
        &error,
        "give the source an `api_key`; STRIPE_API_KEY is ignored beside a config file",
    );
}
