-- What it takes to check modes, keys and replicas instead of believing them. No table is rewritten.

-- It has a row once a live event has been applied.
CREATE TABLE tallyhook.went_live (only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row));
INSERT INTO tallyhook.went_live SELECT WHERE EXISTS (SELECT FROM tallyhook.stored_objects WHERE livemode) OR EXISTS (
    -- These have events and no objects, and no test mode.
    SELECT FROM tallyhook.sources WHERE provider IN ('gocardless', 'standard_webhooks', 'svix') AND last_received_at IS NOT NULL);

-- Format 2 found no object in most of Paystack's events, and no customer in those that list several.
-- This has workers read them again.
DO $$ BEGIN
    IF EXISTS (SELECT FROM tallyhook.sources WHERE provider = 'paystack') THEN
        UPDATE tallyhook.events SET object_kind = NULL
        WHERE source IN (SELECT source FROM tallyhook.sources WHERE provider = 'paystack') AND status <> 'pending';
    END IF;
END $$;

-- A role that has none of its level's rights only shares its name with one that was dropped. This
-- comes before the rights are next given out. A new database has no such table yet.
DO $$ BEGIN
    DELETE FROM tallyhook.role_levels WHERE role NOT IN (
        SELECT pg_get_userbyid(grantee) FROM pg_class, aclexplode(relacl) WHERE oid = 'tallyhook.ledger'::regclass);
EXCEPTION WHEN undefined_table THEN
END $$;

ALTER TABLE tallyhook.handlers ALTER after_commit SET DEFAULT true;
ALTER TABLE tallyhook.announced_access ADD preexisting boolean NOT NULL DEFAULT false;

ALTER TABLE tallyhook.events
    -- The mode that its request told outside the body.
    ADD request_livemode boolean,
    -- Set by `resolve`: the handlers that killed it. '' stands for one that is not known.
    ADD given_up text[];
