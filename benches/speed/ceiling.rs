//! Postgres alone: pgbench makes the same writes in the real schema, with no server or client.

use tokio::process::Command;

use crate::Bench;
use crate::stand::Stand;

pub const INSERTS: &str = "Ceiling: Postgres inserting, events/s";
pub const PIPELINE: &str = "Ceiling: Postgres, all writes, events/s";

const SAMPLES: usize = 4096;
const BATCH: f64 = 32.0;

/// Uncompressed, as they would come over the wire.
const SAMPLE: &str = "
    CREATE TABLE sample (n int PRIMARY KEY, type text, kind text, payload text, state jsonb, memory jsonb, data text);
    ALTER TABLE sample ALTER payload SET STORAGE PLAIN, ALTER data SET STORAGE PLAIN;
    INSERT INTO sample SELECT row_number() OVER () - 1, type, kind, payload::text || '', state, memory, NULL
    FROM tallyhook.events e JOIN tallyhook.stored_objects o ON o.id = e.object_id;
    CREATE TABLE sample_data (LIKE sample INCLUDING ALL);
    INSERT INTO sample_data SELECT row_number() OVER () - 1, type, kind, NULL, state, memory, data || ''
    FROM tallyhook.events e JOIN tallyhook.stored_objects o ON o.id = e.object_id";

const INSERT: &str = r"\set n random(0, 4000)
    WITH new AS (
        INSERT INTO tallyhook.events (source, event_id, type, object_id, payload)
        SELECT 'stripe', md5(random()::text), type, md5(random()::text), payload::json FROM sample WHERE n BETWEEN :n AND :n + 31
        RETURNING id
    ) SELECT array_agg(id) AS ids FROM new \gset
";

/// As in the workers' batches, 32 events write about 20 objects, and half of those are new.
const APPLY: &str = "
    WITH done AS (
        UPDATE tallyhook.events SET status = 'processed', outcome = 'applied', processed_at = now()
        WHERE id = ANY (:ids::bigint[]) RETURNING id, source, event_id, object_id
    ), recorded AS (
        INSERT INTO tallyhook.processed_events (source, event_id) SELECT source, event_id FROM done
    ), booked AS (
        INSERT INTO tallyhook.ledger (source, livemode, payment_id, kind, amount, currency, event_id, effective_at)
        SELECT source, false, object_id, 'payment', 1, 'usd', event_id, now() FROM done WHERE id % 8 = 0
    )
    INSERT INTO tallyhook.stored_objects AS o
        (id, source, kind, account, livemode, as_of, version, undecided, settled, state, memory, data, format)
    SELECT md5(CASE WHEN nth % 2 = 0 THEN id::text ELSE concat_ws('/', :client_id::int, :n::int % 50, nth) END),
        source, 'invoice', '', false, now(), 1, false, true, state, memory, data, 2
    FROM (SELECT *, row_number() OVER () AS nth FROM done) numbered,
        LATERAL (SELECT * FROM sample_data WHERE n = id % 4000 OFFSET 0) s WHERE nth <= 20
    ON CONFLICT (id, source, kind, account, livemode)
    DO UPDATE SET version = o.version + 1, state = excluded.state, memory = excluded.memory, data = excluded.data;
";

impl Bench {
    pub async fn ceiling(&mut self) {
        for (name, script) in [(INSERTS, INSERT.to_owned()), (PIPELINE, INSERT.to_owned() + APPLY)]
        {
            let mut stand = Stand::new(&self.postgres).await;
            stand.serve("all").await;
            stand.end_to_end(&self.traffic.rewind().take(SAMPLES)).await;
            stand.servers.clear();
            stand.run(SAMPLE).await;
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, script).unwrap();
            let mut pgbench = Command::new(self.postgres.program("pgbench"));
            pgbench.args(["-n", "-M", "prepared", "-c", "4", "-t", "250", "-f"]).arg(file.path());
            let output = pgbench
                .arg(&stand.url)
                .env("PGOPTIONS", "-c enable_seqscan=off")
                .output()
                .await
                .unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            let text = String::from_utf8(output.stdout).unwrap();
            let per_second = text
                .split("tps = ")
                .nth(1)
                .and_then(|rest| rest.split(' ').next()?.parse::<f64>().ok());
            self.report.add(name, per_second.unwrap() * BATCH);
        }
    }
}
