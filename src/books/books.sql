-- The processor's own balance and payouts, and where the ledger disagrees with them.

-- Where several objects report the same money, the ledger stands in for the balance. Each entry takes its
-- share of its payment's fee and tax, unless a refund or dispute of just its amount states its own.
CREATE OR REPLACE VIEW tallyhook.ledger_as_balance AS
SELECT l.source, l.account, l.livemode, 'ledger:' || l.id AS id, l.kind AS category, l.amount AS gross,
    CASE WHEN l.kind = 'payment' THEN round(share * (costs ->> 'fee')::bigint)::bigint
        WHEN l.kind = 'refund' AND costs -> 'refunds_are_free' = 'true' THEN 0 END AS fee,
    CASE WHEN s.books -> 'keeps_tax' = 'true' THEN round(share * (costs ->> 'tax')::bigint)::bigint ELSE 0 END AS tax,
    l.currency, l.effective_at, l.payment_id, p.customer_id
FROM tallyhook.sources s JOIN tallyhook.ledger l USING (source)
LEFT JOIN tallyhook.stored_objects p
    ON (p.id, p.source, p.kind, p.account, p.livemode) = (l.payment_id, l.source, 'payment', coalesce(l.account, ''), l.livemode),
LATERAL (SELECT coalesce(CASE WHEN l.kind <> 'payment' THEN (
    SELECT own.state -> 'costs' FROM tallyhook.stored_objects own
    WHERE (own.payment_id, own.source, own.kind, own.account, own.livemode) = (p.id, p.source, l.kind, p.account, p.livemode)
        AND (own.state #>> '{costs,of}')::bigint = abs(l.amount)
    ORDER BY own.id LIMIT 1
) END, p.state -> 'costs') OFFSET 0) stated(costs),
LATERAL (SELECT l.amount / nullif((costs ->> 'of')::numeric, 0)) paid(share)
-- The second condition spares a scan of the ledger where there is no such source.
WHERE s.books ->> 'entries' = 'ledger' AND EXISTS (SELECT FROM tallyhook.sources WHERE books ->> 'entries' = 'ledger');

-- An entry names only its own object, which may arrive later, so its payment and customer are joined.
-- The first two parts let a filter on either column use an index.
CREATE OR REPLACE VIEW tallyhook.balance_entries AS
SELECT e.source, nullif(e.account, '') AS account, e.livemode, e.id, e.category, e.gross, e.fee, e.tax,
    e.gross - e.fee - e.tax AS net, e.currency, e.effective_at, p.payment_id, p.customer_id, e.payout_id,
    e.type, e.object_id, e.exchange_rate
FROM tallyhook.stored_balance e LEFT JOIN (
    SELECT part.id, part.source, part.kind, part.account, part.livemode, part.payment_id, whole.customer_id
    FROM tallyhook.stored_objects part LEFT JOIN tallyhook.stored_objects whole
        ON (whole.id, whole.source, whole.kind, whole.account, whole.livemode)
            = (part.payment_id, part.source, 'payment', part.account, part.livemode)
) p ON (p.id, p.source, p.kind, p.account, p.livemode) = (e.object_id, e.source, e.object_kind, e.account, e.livemode)
WHERE e.object_kind <> 'payment'
UNION ALL
SELECT e.source, nullif(e.account, ''), e.livemode, e.id, e.category, e.gross, e.fee, e.tax,
    e.gross - e.fee - e.tax, e.currency, e.effective_at, e.object_id, p.customer_id, e.payout_id,
    e.type, e.object_id, e.exchange_rate
FROM tallyhook.stored_balance e LEFT JOIN tallyhook.stored_objects p
    ON (p.id, p.source, p.kind, p.account, p.livemode) = (e.object_id, e.source, 'payment', e.account, e.livemode)
WHERE e.object_kind = 'payment'
UNION ALL
SELECT source, account, livemode, id, category, gross, fee, tax, gross - fee - tax, currency, effective_at, payment_id,
    customer_id, NULL::text, category, payment_id, NULL::numeric
FROM tallyhook.ledger_as_balance;

CREATE OR REPLACE VIEW tallyhook.payouts AS
SELECT o.source, nullif(o.account, '') AS account, o.livemode, o.id, o.state ->> 'status' AS status,
    (o.state ->> 'amount')::bigint AS amount, o.state ->> 'currency' AS currency,
    ((o.state ->> 'arrives_at')::timestamptz AT TIME ZONE 'UTC')::date AS arrival_date,
    items.net AS entries_net, items.net = (o.state ->> 'amount')::bigint AS ties_out,
    (o.memory ->> 'created_at')::timestamptz AS created_at
FROM tallyhook.stored_objects o LEFT JOIN LATERAL (
    -- A sum of only some of the listed entries would be a false alarm.
    SELECT stored.net FROM tallyhook.itemisations i, LATERAL (
        SELECT count(*), coalesce(sum(e.gross - e.fee - e.tax), 0)::bigint FROM tallyhook.stored_balance e
        WHERE e.payout_id = i.payout_id AND e.object_id IS DISTINCT FROM i.payout_id
            AND (e.source || '', e.account, e.livemode) = (o.source, o.account, o.livemode)
    ) stored(entries, net)
    WHERE (i.source, i.account, i.payout_id) = (o.source, o.account, o.id) AND i.finished AND stored.entries >= i.entries
    OFFSET 0
) items ON true
WHERE o.kind = 'payout';

-- Compares one payment's ledger entries with the balance, for each kind and currency. The verdict is one of:
--
-- agrees     They are equal, or as near as a rounded exchange rate allows.
-- in_flight  The balance has yet to show the newest entries, or the money is pending.
-- unsure     They differ, but were converted or began before the balance was read. That calls for a fetch, and proves nothing.
-- break      Anything else.
CREATE OR REPLACE FUNCTION tallyhook.compare_payment(of_source text, of_account text, of_livemode boolean, of_payment text)
RETURNS TABLE (kind text, currency text, ours bigint, theirs bigint, verdict text)
LANGUAGE plpgsql STABLE ROWS 2 SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH period AS MATERIALIZED (
        -- A capture's balance transaction can appear up to an hour after the charge.
        SELECT read_from, read_through, read_through - interval '1 hour' AS complete_through FROM tallyhook.balance_periods
        WHERE (source, account, livemode) = (of_source, of_account, of_livemode)
    ), objects AS MATERIALIZED (
        SELECT kind, id, state ->> 'currency' AS currency, (memory ->> 'created_at')::timestamptz AS created_at,
            -- Money that has just stopped being pending has yet to show in the balance.
            NOT settled OR jsonb_array_length(memory -> 'statuses') > 1 AND as_of > (SELECT complete_through FROM period) AS is_moving
        FROM (
            SELECT * FROM tallyhook.objects_by_ids WHERE id = of_payment
            UNION ALL SELECT * FROM tallyhook.objects_by_ids WHERE payment_id = of_payment
        ) o WHERE (source, account, livemode) = (of_source, of_account, of_livemode) AND kind IN ('payment', 'refund', 'dispute')
    ), entries AS MATERIALIZED (
        -- A dispute is in the ledger in the balance's own currency.
        SELECT e.*, o.is_unknown, CASE WHEN category <> 'dispute' THEN nullif(o.currency, e.currency) END AS converted_from
        FROM (
            SELECT id, currency, false FROM objects
            UNION ALL SELECT of_payment, NULL, true WHERE of_payment NOT IN (SELECT id FROM objects)
        ) o(id, currency, is_unknown), LATERAL (
            SELECT source, account, livemode, category, gross, fee, currency, exchange_rate, effective_at
            FROM tallyhook.stored_balance WHERE object_id = o.id OFFSET 0
        ) e
        WHERE (source, account, livemode) = (of_source, of_account, of_livemode) AND category IN ('payment', 'refund', 'dispute')
            AND effective_at <= (SELECT read_through FROM period)
    ), sides(kind, currency, ours, theirs, rounding, is_unknown, recent_sum) AS (
        SELECT kind, currency, amount, 0::numeric, NULL::numeric, false,
            CASE WHEN effective_at > (SELECT complete_through FROM period)
                THEN sum(amount) OVER (PARTITION BY kind, currency ORDER BY effective_at DESC, id DESC) END
        FROM tallyhook.ledger WHERE payment_id = of_payment AND (source, coalesce(account, ''), livemode) = (of_source, of_account, of_livemode)
        UNION ALL
        SELECT category, currency, 0, gross, NULL, is_unknown, NULL FROM entries WHERE converted_from IS NULL
        UNION ALL
        -- The rate has about six digits, and the result was rounded to a minor unit.
        SELECT category, converted_from, 0, gross / exchange_rate, coalesce((1 + abs(gross) * 0.00001) / exchange_rate, 0), false, NULL
        FROM entries WHERE converted_from IS NOT NULL
        UNION ALL
        SELECT 'dispute_fee', currency, 0, -fee, NULL, is_unknown, NULL FROM entries WHERE category = 'dispute' AND fee <> 0
    ), totals AS (
        SELECT kind, currency, sum(ours) AS ours, sum(theirs) AS theirs, sum(rounding) AS rounding,
            bool_or(theirs IS NULL) AS lacks_rate, bool_or(is_unknown) AS is_unknown, array_agg(recent_sum) AS recent_sums
        FROM sides GROUP BY kind, currency
    )
    SELECT t.kind, t.currency, t.ours::bigint, t.theirs::bigint, CASE
        WHEN lacks_rate THEN 'unsure'
        -- An object that is not stored is worth fetching, even if its money has come back.
        WHEN abs(t.ours - t.theirs) <= coalesce(rounding, 0) THEN CASE WHEN is_unknown THEN 'unsure' ELSE 'agrees' END
        WHEN t.ours - t.theirs = ANY (recent_sums) OR EXISTS (
            SELECT FROM objects o WHERE o.is_moving AND o.kind = t.kind AND o.kind <> 'dispute') THEN 'in_flight'
        WHEN rounding IS NOT NULL OR EXISTS (
            SELECT FROM objects o, period WHERE o.created_at < read_from AND starts_with(t.kind, o.kind)) THEN 'unsure'
        ELSE 'break'
    END FROM totals t;
END $$;

-- The rows of `unproved` that the balance can speak for, each with its payment. As in the ledger, a refund or
-- a dispute whose payment is not known stands for itself.
CREATE OR REPLACE VIEW tallyhook.unproved_payments AS
SELECT u.*, coalesce((
    SELECT o.payment_id FROM tallyhook.objects_by_ids o
    WHERE o.id = u.object_id AND (o.source, o.account, o.livemode) = (u.source, u.account, u.livemode)
        AND o.kind IN ('refund', 'dispute')
), u.object_id) AS payment_id
FROM tallyhook.unproved u JOIN tallyhook.balance_periods p USING (source, account, livemode)
WHERE u.effective_at BETWEEN p.read_from AND p.read_through;

CREATE OR REPLACE VIEW tallyhook.ledger_breaks AS
SELECT u.source, nullif(u.account, '') AS account, u.livemode, u.payment_id, c.kind, c.currency, c.ours, c.theirs,
    u.effective_at, u.fetched_at
FROM (
    SELECT source, account, livemode, payment_id, min(effective_at) AS effective_at, min(fetched_at) AS fetched_at
    FROM tallyhook.unproved_payments GROUP BY 1, 2, 3, 4
) u, tallyhook.compare_payment(u.source, u.account, u.livemode, u.payment_id) c
WHERE c.verdict = 'break';

CREATE OR REPLACE FUNCTION tallyhook.resolve_break(source text, payment_id text, note text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    breaks jsonb;
BEGIN
    PERFORM tallyhook.check_source(source);
    PERFORM tallyhook.check_name('payment_id', payment_id);
    SELECT jsonb_agg(jsonb_build_object('kind', kind, 'currency', currency, 'ours', ours, 'theirs', theirs)) INTO breaks
    FROM tallyhook.ledger_breaks b WHERE (b.source, b.payment_id) = (resolve_break.source, resolve_break.payment_id);
    IF breaks IS NULL THEN
        RAISE EXCEPTION 'the payment % has no break', payment_id
            USING ERRCODE = 'no_data_found', HINT = 'The view tallyhook.ledger_breaks lists them.';
    END IF;
    INSERT INTO tallyhook.excused SELECT effective_at, u.payment_id, u.source, account, livemode FROM tallyhook.unproved_payments u
    WHERE (u.source, u.payment_id) = (resolve_break.source, resolve_break.payment_id) ON CONFLICT DO NOTHING;
    DELETE FROM tallyhook.unproved u USING tallyhook.unproved_payments seen
    WHERE (seen.source, seen.payment_id) = (resolve_break.source, resolve_break.payment_id)
        AND (u.source, u.account, u.livemode, u.effective_at, u.number)
            = (seen.source, seen.account, seen.livemode, seen.effective_at, seen.number);
    PERFORM tallyhook.audit('resolve_break', source, NULL, note, jsonb_build_object('object_id', payment_id, 'breaks', breaks));
END $$;

-- What may keep each source's books from being whole.
CREATE OR REPLACE VIEW tallyhook.book_sources AS
SELECT source, provider, books, since,
    (SELECT count(*) FROM tallyhook.events e WHERE e.source = s.source AND status = 'pending')
        + (SELECT count(*) FROM tallyhook.dead_letters d WHERE d.source = s.source AND outbox_id IS NULL) AS unapplied_events,
    EXISTS (SELECT FROM tallyhook.stored_objects o WHERE o.source = s.source AND o.format < 3)
        OR reading IS NOT NULL AND reading IS DISTINCT FROM rebuilt_reading AS is_rebuilding
FROM tallyhook.sources s;

-- Events that were closed unapplied, may hold money, and that no newer state has made up for.
CREATE OR REPLACE VIEW tallyhook.resolved_money_events AS
SELECT source, occurred_at FROM tallyhook.events e
WHERE status = 'resolved' AND NOT overtaken AND coalesce(object_kind, '') NOT IN ('customer', 'product', 'price');

-- An app store's payments of which no event has stated the amount. They are not in the ledger.
CREATE OR REPLACE VIEW tallyhook.unpriced_payments AS
SELECT source, livemode, (memory ->> 'created_at')::timestamptz AS created_at FROM tallyhook.stored_objects
WHERE kind = 'payment' AND NOT state ? 'amount' AND source IN (SELECT source FROM tallyhook.sources WHERE provider = ANY (tallyhook.app_stores()))
    AND EXISTS (SELECT FROM tallyhook.sources WHERE provider = ANY (tallyhook.app_stores()));

CREATE OR REPLACE VIEW tallyhook.book_accounts AS
SELECT source, '' AS account FROM tallyhook.sources UNION ALL SELECT source, account FROM tallyhook.accounts;
