//! Migrating beside traffic.

use crate::support::*;
use crate::upgrade::format_1_database;

const WAITING: &str =
    "SELECT count(*) > 0 FROM pg_locks WHERE NOT granted AND relation = 'events'::regclass
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

#[tokio::test]
async fn a_migration_that_waits_for_a_reader_holds_up_nobody() {
    let database = format_1_database().await;
    let reader = database.hold("SELECT count(*) FROM events").await;
    let meanwhile = async {
        for number in 0..2 {
            database.until(WAITING, "t").await;
            // Behind a migration that kept waiting, these would wait for the reader.
            database.store([signup(number)]).await;
            database
                .check(
                    "SELECT has_access('cus_1', 'prod_1'), count(uncertain) > 0 FROM objects",
                    "t|t",
                )
                .await;
        }
        reader.rollback().await.unwrap();
    };
    let (migrated, ()) = tokio::join!(database.run(&["migrate"]), meanwhile);
    assert_has(&migrated.err, "Waiting to migrate");
    assert_has(&migrated.success(), "Migrations applied");
}

#[tokio::test]
async fn readers_that_never_pause_do_not_hold_a_migration_off() {
    let database = Database::migrated("").await;
    database.sql("UPDATE definitions SET checksum = ''").await;
    // The first of these views is replaced after the second.
    let read =
        "SELECT FROM policy; SELECT pg_sleep(0.05); SELECT FROM doubts; SELECT FROM due_jobs";
    let keep_reading = async || {
        loop {
            database.sql(read).await;
        }
    };
    let migrated = tokio::select! {
        migrated = tokio::time::timeout(patience(), database.run(&["migrate"])) => migrated,
        _ = async { tokio::join!(keep_reading(), keep_reading(), keep_reading()) } => unreachable!(),
    };
    assert_has(&migrated.expect("it was held off").success(), "Migrations applied");
}

#[tokio::test]
async fn an_index_is_built_while_others_write_and_again_if_it_was_interrupted() {
    let database = Database::migrated("").await;
    drop(database.replica(&[]).await);
    database
        .sql("DELETE FROM migrations WHERE version = 12; DROP INDEX objects_by_any_email")
        .await;
    let writer = database.hold("LOCK stored_objects IN ROW EXCLUSIVE MODE").await;
    let building =
        "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'virtualxid'";
    let interrupt = async {
        database.until(&format!("SELECT count(*) {building}"), "1").await;
        database.sql("UPDATE stored_objects SET version = 1").await;
        database.sql(&format!("SELECT pg_cancel_backend(pid) {building}")).await;
    };
    assert_has(
        &tokio::join!(database.run(&["migrate"]), interrupt).0.failure(),
        "0012_email_index",
    );
    let valid =
        "SELECT indisvalid FROM pg_index WHERE indexrelid = 'objects_by_any_email'::regclass";
    database.check(valid, "f").await;
    writer.rollback().await.unwrap();
    database.run(&["migrate"]).await.success();
    database.check(valid, "t").await;
}

#[tokio::test]
async fn migrating_leaves_no_lock_in_a_session_that_a_pooler_keeps() {
    let database = Database::new("").await;
    let link = Link::to(&database).await;
    link.keep_sessions();
    database.configure(&format!("database.url = '{}'", link.url));
    database.run(&["migrate"]).await.success();
    // An idle session takes a virtual id for a moment, when it catches up with changes of schema.
    let kept = "SELECT count(DISTINCT pid) > 0, count(mode) FILTER (WHERE locktype <> 'virtualxid' OR state <> 'idle')
        FROM pg_stat_activity LEFT JOIN pg_locks USING (pid)
        WHERE datname = current_database() AND application_name = 'tallyhook'";
    database.check(kept, "t|0").await;
}

#[tokio::test]
async fn views_and_functions_are_replaced_when_they_change_but_never_by_an_older_binary() {
    let database = Database::migrated("").await;
    let probe = "SELECT is_too_large_to_share('')";
    database.sql("CREATE OR REPLACE FUNCTION tallyhook.is_too_large_to_share(payload text) RETURNS boolean RETURN true;
        UPDATE definitions SET revision = revision + 1, checksum = 'later'").await;
    assert_has(&database.run(&["migrate"]).await.success(), "up to date");
    database.check(probe, "t").await;

    database.sql("UPDATE definitions SET revision = revision - 2").await;
    assert_has(
        &database.run(&["serve", "--no-migrate"]).await.failure(),
        "run `tallyhook migrate`",
    );
    database.run(&["migrate"]).await.success();
    database.check(probe, "f").await;
}

#[tokio::test]
async fn roles_keep_their_rights_through_an_upgrade() {
    let database = format_1_database().await;
    let [operator, by_hand] =
        ["operator", "by_hand"].map(|name| format!("{name}_{}", fastrand::u64(..)));
    database.sql(&format!(
        "CREATE ROLE {operator}; CREATE ROLE {by_hand}; SELECT grant_access('{operator}', 'operator');
         GRANT USAGE ON SCHEMA tallyhook TO {by_hand}; GRANT EXECUTE ON FUNCTION replay TO {by_hand}"
    )).await;
    database.run(&["migrate"]).await.success();
    database
        .check(
            &format!(
                "SET LOCAL ROLE {operator}; SELECT replay_for('picky'); SELECT count(*) FROM queue"
            ),
            "0\n5",
        )
        .await;
    let refused = database.try_sql(&format!("SET LOCAL ROLE {by_hand}; SELECT replay(0)")).await;
    assert_has(&refused.unwrap_err(), "no open dead letter");
}

#[tokio::test]
async fn an_upgrade_narrows_erased_numbers_to_the_customer_and_keeps_users_calls_of_erase() {
    let database = format_1_database().await;
    database.sql(
        "INSERT INTO stored_objects (source, account, livemode, kind, id, as_of, version, undecided, settled, state, memory)
         SELECT 'stripe', '', false, kind, id, now(), 1, false, true, jsonb_build_object('customer_id', customer), '{}'
         FROM (VALUES ('order', '12', '901'), ('order', '901', '906'), ('subscription', '12', '906')) o(kind, id, customer);
         SELECT erase('stripe', '901');
         CREATE FUNCTION public.forget(id text) RETURNS bigint RETURN tallyhook.erase('stripe', id)",
    ).await;
    database.run(&["migrate"]).await.success();
    let marks = "SELECT id, kinds::text FROM erasures WHERE id IN ('12', '901') ORDER BY 1";
    database.check(marks, "12|{order}\n901|{customer}").await;
    database.check("SELECT public.forget('906'), erase('stripe', '906')", "2|2").await;
}

#[tokio::test]
async fn a_function_that_format_1_had_once_can_still_be_granted_by_its_name_alone() {
    let database = format_1_database().await;
    let named = |having| {
        format!(
            "SELECT proname FROM pg_proc WHERE pronamespace = 'tallyhook'::regnamespace GROUP BY 1 HAVING count(*) {having}"
        )
    };
    database.sql(&format!("CREATE TABLE public.released AS {}", named("= 1"))).await;
    database.run(&["migrate"]).await.success();
    database.check(&format!("{} INTERSECT TABLE public.released", named("> 1")), "").await;
}

#[tokio::test]
async fn a_database_from_another_build_is_refused() {
    let database = Database::migrated("").await;
    database.sql("UPDATE migrations SET checksum = '' WHERE version = 2").await;
    assert_has(&database.run(&["migrate"]).await.failure(), "0002_billing differs");
}
