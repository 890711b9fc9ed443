-- The new columns of format 3. It holds up every user of these tables, so it reads no large one.

ALTER TABLE tallyhook.handlers ALTER after_commit SET DEFAULT true;
-- Somebody has asked for messages about access or purchases.
ALTER TABLE tallyhook.stored_policy ADD has_had_listener boolean NOT NULL DEFAULT false,
    ADD order_keys text[] NOT NULL DEFAULT '{metadata.order_id}',
    ADD default_plan text,
    ADD user_claim text NOT NULL DEFAULT 'sub',
    ADD test_users text[] NOT NULL DEFAULT '{}',
    -- The keys of the claims that count, the strongest first. The last is an app store's word.
    ADD claim_keys text[] NOT NULL DEFAULT '{}',
    -- Views pass this to a function that everybody may call, and that must answer only them.
    ADD seal uuid NOT NULL DEFAULT '00000000-0000-0000-0000-000000000000';
-- A generated column or a random default would rewrite the table. A `can` that is under way would then find it empty, and say no.
ALTER TABLE tallyhook.stored_policy ALTER seal SET DEFAULT gen_random_uuid();
CREATE FUNCTION tallyhook.list_claim_keys() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.claim_keys := '{link}' || NEW.user_keys || '{app_user}';
    RETURN NEW;
END $$;
CREATE TRIGGER claim_keys BEFORE INSERT OR UPDATE ON tallyhook.stored_policy FOR EACH ROW EXECUTE FUNCTION tallyhook.list_claim_keys();
UPDATE tallyhook.stored_policy SET seal = DEFAULT;
UPDATE tallyhook.stored_policy SET has_had_listener = announcing;

ALTER TABLE tallyhook.announced_access ADD preexisting boolean NOT NULL DEFAULT false;

ALTER TABLE tallyhook.events
    -- The mode that its request told outside the body.
    ADD request_livemode boolean,
    -- Its mode, if it was ignored for being of the other one.
    ADD ignored_livemode boolean,
    -- Set by `resolve`: the handlers that killed it. '' stands for one that is not known.
    ADD given_up text[],
    -- What it did, as `Record` in `state/record.rs`.
    ADD record json,
    -- Room for all but the payload. With less, its ids and its record are moved out of line too.
    SET (toast_tuple_target = 768);

-- An event that cannot be applied in a batch becomes a job, like a message.
ALTER TABLE tallyhook.events ADD has_job boolean NOT NULL DEFAULT false;
ALTER TABLE tallyhook.outbox
    -- For an event's job, which has no message: the names of the handlers that run in its transaction.
    ADD handlers jsonb,
    ALTER message_id DROP NOT NULL,
    -- It shares no transaction with other jobs.
    ADD alone boolean NOT NULL DEFAULT false,
    -- It is out of the claims' way until the job before it ends.
    ADD is_held boolean NOT NULL DEFAULT false,
    DROP CONSTRAINT one_recipient,
    -- Every row met the old constraint, so none need be read.
    ADD CONSTRAINT one_recipient CHECK (num_nonnulls(destination, handler, queue, handlers) = 1) NOT VALID;

-- Its place among its subscription's sightings of the same time.
ALTER TABLE tallyhook.sightings ADD place integer NOT NULL DEFAULT 0;

-- Notices from before this one are older than the plan, and so no news of it.
ALTER TABLE tallyhook.stored_plans ADD first_notice bigint NOT NULL DEFAULT 0;
ALTER TABLE tallyhook.stored_plans ADD limits jsonb NOT NULL DEFAULT '{}', ADD allowance jsonb NOT NULL DEFAULT '{}',
    ADD every interval NOT NULL DEFAULT '1 month', ADD credits jsonb NOT NULL DEFAULT '{}', ADD per_seat boolean NOT NULL DEFAULT false;
ALTER TABLE tallyhook.gifts ADD given_at timestamptz NOT NULL DEFAULT now();
ALTER TABLE tallyhook.notices ADD made_at timestamptz NOT NULL DEFAULT now();
-- Set while it is paid for and gives no plan.
ALTER TABLE tallyhook.announced_holders ADD unplanned tstzrange;
-- Set from when a subscription's payment fails until it is in good order again.
ALTER TABLE tallyhook.announced_holders ADD failure jsonb;
ALTER TABLE tallyhook.announced_access
    -- Null once the user has been told that they lost the plan.
    ALTER object DROP NOT NULL,
    -- The holder that gives the plan for longest.
    ADD holder_id text,
    -- The user has had a message about this plan.
    ADD was_told boolean NOT NULL DEFAULT true;

-- A publication of all tables refuses every update and delete in a table that has no key. These are small.
ALTER TABLE tallyhook.owed_messages ADD number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY;
ALTER TABLE tallyhook.erasure_checks ADD number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY;
ALTER TABLE tallyhook.definitions ADD only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row);

-- A gift is a holding of no source, which is linked to its user.
CREATE FUNCTION tallyhook.hold_gift() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    holder constant text := CASE TG_OP WHEN 'INSERT' THEN json_build_array(NEW.user_id, NEW.plan) ELSE json_build_array(OLD.user_id, OLD.plan) END;
BEGIN
    DELETE FROM tallyhook.holdings WHERE holder_id = holder AND source = '';
    DELETE FROM tallyhook.user_claims WHERE id = holder AND source = '';
    IF TG_OP <> 'DELETE' THEN
        INSERT INTO tallyhook.holdings (holder_id, source, holder_kind, account, livemode, place, id, quantity, state, reason, period_start, ends_at, is_provisional)
        VALUES (holder, '', 'gift', '', true, 1, NEW.plan, 1, 'given', 'gift', NEW.given_at, NEW.until, false);
        INSERT INTO tallyhook.user_claims VALUES (holder, '', 'gift', 'link', '', '', true, NEW.user_id);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER hold_gift AFTER INSERT OR UPDATE OR DELETE ON tallyhook.gifts FOR EACH ROW EXECUTE FUNCTION tallyhook.hold_gift();
UPDATE tallyhook.gifts g SET given_at = least(now(), (
    SELECT max(at) FROM tallyhook.audit_log WHERE action = 'give_plan' AND (details ->> 'user_id', details ->> 'plan') = (g.user_id, g.plan)));

-- When the first sweep failed since one last finished.
ALTER TABLE tallyhook.sources ADD failing_since timestamptz;
