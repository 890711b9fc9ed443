-- Moves objects of a source's own account that were stored under another.

CREATE OR REPLACE VIEW tallyhook.misfiled AS
SELECT o.source, o.account, o.id, o.payment_id,
    -- A payment moves with its refunds and disputes, because they share their ledger entries.
    CASE WHEN o.kind IN ('refund', 'dispute') THEN coalesce(o.payment_id, o.id) ELSE o.id END AS group_id,
    a.is_own OR EXISTS (
        SELECT FROM tallyhook.stored_objects own
        WHERE (own.id, own.source, own.kind, own.account, own.livemode) = (o.id, o.source, o.kind, '', o.livemode)
            AND (NOT a.may_be_shared OR own.data = o.data)
        OFFSET 0) AS is_certain,
    a.may_be_shared
FROM tallyhook.stored_objects o, LATERAL (
    SELECT
        -- An organization's events name the account, and came before we knew that it is the source's own.
        o.account IS NOT DISTINCT FROM (SELECT account FROM tallyhook.sources WHERE source = o.source) AS is_own,
        -- Format 1 read a connected account with the platform's context, and stored the platform's objects
        -- under it. Which they are shows when the own account has them too.
        (SELECT regexp_replace(context, '.*/', '') <> account FROM tallyhook.accounts
            WHERE source = o.source AND account = o.account) AS was_misread,
        -- Two accounts may each have chosen such an id.
        o.kind IN ('product', 'price', 'plan', 'coupon', 'account') AS may_be_shared
) a
WHERE o.account <> '' AND (a.is_own OR a.was_misread);

-- Moves those of `ids` that are misfiled, and returns what it moved. Where the own account has the object too,
-- the newer row stays. It is left outdated, so that a rebuild derives it from the events of both.
-- `are_own` says that an event of the own account describes them. The caller holds the locks of these objects and of their payments.
CREATE OR REPLACE FUNCTION tallyhook.refile(of_source text, ids text[], are_own boolean)
RETURNS TABLE (from_account text, moved_id text) LANGUAGE plpgsql AS $$
DECLARE
    one record;
    copy record;
    own record;
BEGIN
    FOR one IN
        SELECT account, id, group_id FROM tallyhook.misfiled WHERE source = of_source AND id = ANY (ids)
            AND (is_certain OR are_own AND NOT may_be_shared)
        UNION SELECT account, group_id, group_id FROM tallyhook.misfiled
            WHERE source = of_source AND payment_id = ANY (ids) AND group_id = payment_id AND (is_certain OR are_own)
        ORDER BY 3, 2
    LOOP
        FOR copy IN
            SELECT id, kind, livemode, as_of, version FROM tallyhook.stored_objects
            WHERE source = of_source AND account = one.account AND (
                id IN (one.id, one.group_id) OR payment_id = one.group_id AND kind IN ('refund', 'dispute'))
            ORDER BY id, kind FOR UPDATE
        LOOP
            SELECT as_of, version INTO own FROM tallyhook.stored_objects
            WHERE (id, source, kind, account, livemode) = (copy.id, of_source, copy.kind, '', copy.livemode);
            DELETE FROM tallyhook.stored_objects
            WHERE (id, source, kind, livemode) = (copy.id, of_source, copy.kind, copy.livemode)
                AND account = CASE WHEN own.as_of >= copy.as_of THEN one.account ELSE '' END;
            UPDATE tallyhook.stored_objects
            SET account = '', memory = memory - 'format', version = greatest(own.version, copy.version) + 1
            WHERE (id, source, kind, livemode) = (copy.id, of_source, copy.kind, copy.livemode) AND account IN (one.account, '');
            UPDATE tallyhook.events SET account = NULL WHERE source = of_source AND object_id = copy.id AND account = one.account;
            UPDATE tallyhook.sightings SET account = '' WHERE (subscription_id, source, account) = (copy.id, of_source, one.account);
            DELETE FROM tallyhook.stored_balance WHERE (id, source, kind, account) = (copy.id, of_source, copy.kind, one.account);
            RETURN QUERY VALUES (one.account, copy.id);
        END LOOP;
        -- The ledger is only added to. Entries are reversed there, and posted here unless they are here already.
        WITH net AS (
            SELECT livemode, kind, sum(amount) AS amount, currency, min(event_id) AS event_id, effective_at, min(id) AS id
            FROM tallyhook.ledger WHERE source = of_source AND account = one.account AND payment_id = one.group_id
            GROUP BY livemode, kind, currency, effective_at HAVING sum(amount) <> 0
        )
        INSERT INTO tallyhook.ledger (source, account, livemode, payment_id, kind, amount, currency, event_id, effective_at)
        SELECT of_source, side.account, livemode, one.group_id, kind, side.sign * amount, currency, event_id, effective_at
        FROM net, (VALUES (one.account, -1), (NULL, 1)) side(account, sign)
        WHERE side.sign < 0 OR NOT EXISTS (
            SELECT FROM tallyhook.ledger l
            WHERE l.source = of_source AND l.account IS NULL AND l.payment_id = one.group_id AND l.livemode = net.livemode)
        ORDER BY side.sign, net.id;
    END LOOP;
END $$;
