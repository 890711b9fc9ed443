//! A month of 1,000,000 balance entries: proving the ledger against it, and reporting it.

use tallyhook::internal::{FakeApi, Processor};

use crate::stand::{PROGRAM, Stand, seconds};
use crate::{Bench, ROUNDS};

/// Each is a payment, with its object and its ledger entry, and is in that day's payout.
const FILL: &str = "
    CREATE TEMP TABLE sales AS
    SELECT 'ch_' || left(md5(n::text), 24) AS id, 'txn_' || left(md5(n || 't'), 24) AS entry_id, 500 + n % 9000 AS amount,
        '2026-11-01 UTC'::timestamptz + n * interval '2.5 s' AS at, 'po_' || left(md5((n / 34560)::text), 24) AS payout_id
    FROM generate_series(1, 1000000) n;
    INSERT INTO tallyhook.stored_objects (id, source, kind, account, livemode, as_of, version, undecided, settled, state, memory, format)
    SELECT id, 'stripe', 'payment', '', false, at, 1, false, true,
        jsonb_build_object('currency', 'usd', 'customer_id', 'cus_' || amount), jsonb_build_object('format', 2, 'created_at', at), 2
    FROM sales
    UNION ALL
    SELECT payout_id, 'stripe', 'payout', '', false, max(at), 1, false, true,
        jsonb_build_object('currency', 'usd', 'status', 'paid', 'amount', sum(amount - 30)),
        jsonb_build_object('format', 2, 'created_at', max(at)), 2
    FROM sales GROUP BY payout_id;
    INSERT INTO tallyhook.itemisations SELECT payout_id, 'stripe', '', NULL, count(*), true FROM sales GROUP BY 1;
    INSERT INTO tallyhook.ledger (source, livemode, payment_id, kind, amount, currency, event_id, effective_at)
    SELECT 'stripe', false, id, 'payment', amount, 'usd', id, at FROM sales;
    INSERT INTO tallyhook.stored_balance
    SELECT entry_id, 'stripe', 'balance_transaction', '', false, 'payment', at, amount, 30, 0, 'usd', 'payment', id, payout_id, 'charge'
    FROM sales";
const REPORT: [&str; 4] = ["report", "--month", "2026-11", "--test"];

impl Bench {
    pub async fn books(&mut self) {
        let (mut stand, api) =
            (Stand::new(&self.postgres).await, FakeApi::start(Processor::STRIPE).unwrap());
        stand.serve("all").await;
        stand.run(FILL).await;
        stand.run("VACUUM ANALYZE").await;
        stand.run("CHECKPOINT").await;
        for _ in 0..ROUNDS {
            let seconds = seconds(&mut stand.configured(PROGRAM, &REPORT)).await;
            self.report.add("Report on 1,000,000 ledger entries, s", seconds);
        }

        let mut reconcile = stand.with_key(&api, "reconcile");
        reconcile.env("TALLYHOOK_SOURCES__STRIPE__RECONCILE__BALANCE", "true");
        self.report.add("Prove 1,000,000 payments, s", seconds(&mut reconcile).await);
        stand.confirm("tallyhook.unproved", 0).await;
        stand.confirm("tallyhook.payouts WHERE ties_out", 29).await;
        for _ in 0..ROUNDS {
            let seconds = seconds(&mut stand.configured(PROGRAM, &REPORT)).await;
            self.report.add("Report on 1,000,000 balance entries, s", seconds);
        }
        let listed = seconds(stand.configured(PROGRAM, &REPORT).args(["--entries", "--csv"])).await;
        self.report.add("List them as CSV, s", listed);
    }
}
