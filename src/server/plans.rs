//! The hot statements read few pages of large tables, whatever the statistics say.

use std::time::Duration;

use serde_json::{Value, json};
use sqlx::types::Json;
use sqlx::{AssertSqlSafe, query};

use crate::apply::shards;
use crate::billing::FORMAT;
use crate::db::{Plans, Pool, schema};
use crate::destinations::deliveries;
use crate::ingest::inbox;
use crate::rebuild::queries;
use crate::reconcile::sweeps;
use crate::replica::pending;
use crate::sandbox::Postgres;
use crate::state::{self, events, load};
use crate::{access, jobs};

/// Each of the queue's states holds 20,000 events, and one object has 4,000 of each.
const FILL: &str = "
    INSERT INTO tallyhook.events (id, source, event_id, type, object_id, status, has_job, last_error, next_attempt_at)
    SELECT n, 's', 'e' || n, 't', CASE WHEN n % 25 < 5 THEN 'hot' ELSE 'o' || n END,
        (ARRAY['processed', 'dead', 'pending', 'pending', 'pending'])[n % 5 + 1], n % 5 > 2,
        CASE WHEN n % 5 IN (1, 4) THEN 'failed' END,
        now() - interval '1 day' + n * interval '1 ms'
    FROM generate_series(1, 100000) n;
    SELECT setval('tallyhook.events_id_seq', 100000);
    INSERT INTO tallyhook.processed_events SELECT source, event_id FROM tallyhook.events WHERE status = 'processed';
    INSERT INTO tallyhook.stored_objects (id, source, kind, account, livemode, as_of, version, undecided, settled, state, memory, format)
    SELECT 'o' || n, 's', 'refund', '', true, now(), 1, false, n % 50 > 0,
        jsonb_build_object('payment_id', CASE WHEN n % 2 = 0 THEN 'hot' ELSE 'p' || n END), '{\"format\": 3}', 3 - (n % 50 = 0)::int
    FROM generate_series(1, 40000) n;
    INSERT INTO tallyhook.ledger (source, livemode, payment_id, kind, amount, currency, event_id, effective_at)
    SELECT source, livemode, payment_id, 'refund', -1, 'usd', id, now() FROM tallyhook.stored_objects;
    INSERT INTO tallyhook.user_claims SELECT id, source, 'order', 'metadata.user_id', '', '', true, id FROM tallyhook.stored_objects
    ON CONFLICT DO NOTHING;
    INSERT INTO tallyhook.holdings (holder_id, source, holder_kind, account, livemode, place, id, state, reason, amount_returned)
    SELECT id, source, 'checkout', '', true, 1, id, 'owned', 'bought', 0 FROM tallyhook.stored_objects ON CONFLICT DO NOTHING;
    INSERT INTO tallyhook.ledger_groups VALUES ('hot', 's', '', true, 3, '{}');
    INSERT INTO tallyhook.jobs (destination, handler, message_id, event_row, status)
    SELECT CASE WHEN n % 2 = 0 THEN 'd' END, CASE WHEN n % 2 = 1 THEN 'h' END, 'm' || n, n,
        CASE WHEN n < 30000 THEN 'delivered' ELSE 'pending' END
    FROM generate_series(1, 60000) n;
    UPDATE tallyhook.jobs SET subject = md5((event_row % 5000)::text)::uuid WHERE event_row > 40000;
    INSERT INTO tallyhook.jobs (event_row, handlers, alone, subject)
    SELECT id, '[]', last_error IS NOT NULL, CASE WHEN last_error IS NULL THEN tallyhook.subject_of_event(source, object_id) END
    FROM tallyhook.events WHERE has_job";

/// Each of these tables has over a thousand pages, and each statement needs a few dozen.
const PAGES_MAX: i64 = 150;

/// A name, a statement, the types of its parameters, and their values.
fn statements() -> Vec<(&'static str, &'static str, &'static str, String)> {
    let with_kind =
        |id, kind| json!({"source": "s", "account": "", "livemode": true, "kind": kind, "id": id});
    let groups = json!([with_kind("hot", "payment"), with_kind("p7", "payment")]);
    let leads = json!({
        "holders": ["o7"], "invoices": ["o9"], "payments": ["p7"], "plain_payments": ["p9"], "merged_customers": [], "prices": [], "recurring": [],
        "intents": [], "sales": ["p9"], "keys": ["metadata.order_id"],
    });
    vec![
        ("insert", inbox::STORE, "", "'{s,s}', '{webhook,webhook}', '{}', '{}', '{e5,new}', '{t,t}', '{hot,hot}', '{}', '{f,g}', '{1,2}', '{}', '{}', '{}', 0, '{}'".into()),
        ("claim a batch", shards::CLAIM, "", "'{s}', 0, '{0,0,0,0}', 2, '[]'".into()),
        ("claim the middle of a shard", shards::CLAIM, "", "'{s}', 1, '{50000,50000,50000,50000}', 2, '[]'".into()),
        ("claim events' jobs", jobs::CLAIM, "", "'events:[]', false, 2, '{s}', NULL, true".into()),
        ("claim a retry", jobs::CLAIM, "", "'events:[]', true, 1, '{s}', NULL, true".into()),
        (
            "load",
            load::LOAD,
            "(text[], text[], jsonb, text[], text[], text[], bigint[], text[], smallint, boolean, boolean, text, boolean)",
            format!("'{{s,s}}', '{{hot,o7}}', '{groups}', '{{hot}}', '{{e5}}', '{{e5}}', '{{4}}', '{{refund}}', {FORMAT}, false, false, '[]', true"),
        ),
        ("save", state::SAVE, "", "'{o7}', '{s}', '{refund}', '{\"\"}', '{t}', '{now}', '{2}', '{f}', '{t}', '{\"{}\"}', '{\"{}\"}', '{}', '{2}', '{NULL}', '{NULL}'".into()),
        ("finish", events::FINISH, "", "'{50002,57}', '{applied,applied}', '{}', '{}', '{f,f}', '{}', '{}', '{}'".into()),
        ("lease deliveries", deliveries::LEASE, "(bigint[], boolean, float8, bigint, text, int)", "'{40000,40002}', false, 1, 1, '', 1".into()),
        ("claim a handler's messages", jobs::CLAIM, "", "'handler:h', false, 2, '{s}', NULL, true".into()),
        ("finish jobs", "SELECT tallyhook.finish_jobs('{40001,40003,60001}')", "", String::new()),
        ("replace claims", access::REPLACE_CLAIMS, "(text)", format!("'{}'", json!([with_kind("o7", "order")]))),
        ("gather evidence", access::review::GATHER, "", format!("'s', '{leads}', true")),
        ("announce", "SELECT tallyhook.announce(2) FROM tallyhook.notice('s', 'order', 'o7')", "", String::new()),
        ("ask", "SELECT tallyhook.can('o7', 'pro'), tallyhook.has_access('c7', 'pro'), tallyhook.access('o7')", "", String::new()),
        ("look for work", pending::LOOK, "", String::new()),
        ("list open objects", sweeps::LIST_OPEN, "", "'s', '', 'o2', 8".into()),
        ("list outdated objects", queries::OUTDATED_IDS, "", "'s', 'o2', 8".into()),
    ]
}

async fn check_all(pool: &Pool, statistics: &str) {
    let mut too_costly = Vec::new();
    for (name, sql, types, arguments) in statements() {
        let mut tx = pool.begin().await.unwrap();
        let is_merged_write = sql.split_whitespace().nth(1) == Some("AS");
        let sql = if is_merged_write { format!("WITH {sql} SELECT") } else { sql.into() };
        tx.script(format!("PREPARE hot{types} AS {sql}")).await.expect(name);
        let arguments = if arguments.is_empty() { arguments } else { format!("({arguments})") };
        // A function reads the catalog when it is first called.
        tx.script(format!("SAVEPOINT trial; EXECUTE hot{arguments}; ROLLBACK TO trial"))
            .await
            .expect(name);
        let explain = format!("EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) EXECUTE hot{arguments}");
        let Json(plan): Json<Value> =
            tx.value(query(AssertSqlSafe(explain)).persistent(false)).await.expect(name);
        tx.script("DEALLOCATE hot".into()).await.unwrap();
        tx.rollback().await.unwrap();
        let pages = pages(&plan[0]["Plan"]);
        if pages > PAGES_MAX {
            too_costly.push(format!(
                "{name} reads {pages} pages, through {:?}",
                indexes(&plan[0]["Plan"])
            ));
        }
    }
    assert!(too_costly.is_empty(), "with {statistics}: {too_costly:#?}");
}

/// A node counts its children's pages, except those of a CTE that only writes.
fn pages(node: &Value) -> i64 {
    let own = ["Shared Hit Blocks", "Shared Read Blocks"]
        .map(|key| node[key].as_i64().unwrap())
        .iter()
        .sum();
    node["Plans"].as_array().into_iter().flatten().map(pages).fold(own, i64::max)
}

fn indexes(node: &Value) -> Vec<&str> {
    let below = node["Plans"].as_array().into_iter().flatten().flat_map(indexes);
    node["Index Name"].as_str().into_iter().chain(below).collect()
}

#[tokio::test]
async fn hot_statements_keep_to_their_indexes() {
    let postgres = Postgres::throwaway().await.unwrap();
    let options = postgres.url("postgres").parse().unwrap();
    schema::migrate(&options).await.unwrap();
    let [setup, pool] = [Plans::Fresh, Plans::ByIndex]
        .map(|plans| Pool::new(&options, 1, Duration::from_mins(2), plans));
    let run = async |sql: &str| {
        let mut tx = setup.begin().await.unwrap();
        tx.script(sql.into()).await.unwrap();
        tx.commit().await.unwrap();
    };
    for table in [
        "events",
        "processed_events",
        "stored_objects",
        "ledger",
        "jobs",
        "holdings",
        "user_claims",
    ] {
        run(&format!("ALTER TABLE tallyhook.{table} SET (autovacuum_enabled = off)")).await;
    }
    run("SELECT tallyhook.define_plan('pro', '{}'), tallyhook.add_queue('q', 'tallyhook.*')").await;
    // A function keeps the plans that it makes now.
    check_all(&pool, "empty tables").await;
    run(FILL).await;
    check_all(&pool, "no statistics").await;
    run("ANALYZE").await;
    check_all(&pool, "fresh statistics").await;

    // The usual case: the last ANALYZE saw an empty queue, and then a backlog came.
    run("ALTER TABLE tallyhook.ledger DISABLE TRIGGER never_emptied;
         TRUNCATE tallyhook.events, tallyhook.processed_events, tallyhook.stored_objects, tallyhook.ledger, tallyhook.ledger_groups, tallyhook.jobs;
         INSERT INTO tallyhook.events (id, source, event_id, type, object_id, status)
         SELECT -n, 's', 'old' || n, 't', 'old' || n, 'processed' FROM generate_series(1, 5000) n;
         INSERT INTO tallyhook.jobs (destination, message_id, event_row, status)
         SELECT 'd', 'old' || n, -n, 'delivered' FROM generate_series(1, 5000) n;
         ANALYZE").await;
    run(FILL).await;
    check_all(&pool, "stale statistics").await;
}
