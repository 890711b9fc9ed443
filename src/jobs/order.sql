-- Jobs that wait for an earlier one of their subject: holding them back, releasing them, and what
-- comes of one that is passed all the same.

-- A recipient's messages are in order for each object, for each user's access, for each of a shop's orders, and
-- for all alerts together. Those that wait for a handler which runs inside events are in one order, whatever they are about.
CREATE OR REPLACE FUNCTION tallyhook.subject_of(recipient_kind text, recipient text, head jsonb, is_ordered boolean) RETURNS uuid
LANGUAGE sql IMMUTABLE
RETURN md5(recipient_kind || ' ' || recipient || CASE
    WHEN NOT is_ordered THEN CASE recipient_kind WHEN 'handler' THEN '' END
    WHEN head #>> '{object,kind}' = 'alert' THEN ' alerts'
    WHEN head #>> '{object,kind}' = 'access' THEN ' user ' || (head ->> 'user_id')
    WHEN head #>> '{object,kind}' = 'shop_order' THEN ' order ' || (head ->> 'livemode') || ' ' || (head #>> '{object,number}')
    ELSE ' ' || (head ->> 'source') || ' ' || (head #>> '{object,id}') END)::uuid;

CREATE OR REPLACE FUNCTION tallyhook.subject_of_event(source text, object_id text) RETURNS uuid LANGUAGE sql IMMUTABLE
RETURN md5('event ' || source || ' ' || object_id)::uuid;

-- A claim passes over a few jobs that have to wait. Where many stand in front, this takes them out of
-- its way until `release` puts them back. Returns whether there may be more.
--
-- Sharing the earlier job's lock makes sure that whoever ends it will see this. The hour is for a
-- consumer whose isolation level hides it all the same.
CREATE OR REPLACE FUNCTION tallyhook.hold_back(of_recipient text, of_alone boolean) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    job record;
    is_ready boolean;
    free integer := 0;
    ids bigint[] := '{}';
    aheads bigint[] := '{}';
    held integer := 0;
BEGIN
    FOR job IN
        SELECT id, ahead FROM tallyhook.due_jobs WHERE recipient = of_recipient AND alone = of_alone
        ORDER BY next_attempt_at, id LIMIT 2000
    LOOP
        IF job.ahead IS NULL THEN
            free := free + 1;
            -- A claim soon finds all that it wants.
            EXIT WHEN free = 256;
        ELSE
            ids := ids || job.id;
            aheads := aheads || job.ahead;
        END IF;
    END LOOP;
    IF free = 256 OR cardinality(ids) < 200 THEN
        RETURN false;
    END IF;
    FOR at IN 1 .. cardinality(ids) LOOP
        SELECT status = 'pending' AND subject IS NOT NULL INTO is_ready FROM tallyhook.jobs WHERE id = aheads[at] FOR SHARE SKIP LOCKED;
        CONTINUE WHEN is_ready IS NOT TRUE;
        SELECT status = 'pending' AND next_attempt_at <= statement_timestamp() INTO is_ready
        FROM tallyhook.jobs WHERE id = ids[at] FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN is_ready IS NOT TRUE;
        UPDATE tallyhook.jobs SET is_held = true, next_attempt_at = now() + interval '1 hour' WHERE id = ids[at];
        held := held + 1;
    END LOOP;
    RETURN held >= 100;
END $$;

-- Makes due the next job of each of these subjects, whose first has just ended, and returns their
-- recipients. It takes two, since a replayed job may be ending at the same moment.
CREATE OR REPLACE FUNCTION tallyhook.release(subjects uuid[]) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    held bigint[];
    recipients jsonb;
BEGIN
    SELECT array_agg(place) FILTER (WHERE is_held), jsonb_agg(DISTINCT jsonb_build_object('recipient', recipient, 'alone', alone))
    INTO held, recipients
    FROM unnest(subjects) ended(subject), LATERAL (
        SELECT * FROM tallyhook.jobs_in_order WHERE subject = ended.subject ORDER BY place LIMIT 2
    ) next;
    IF held IS NOT NULL THEN
        UPDATE tallyhook.jobs SET is_held = false, next_attempt_at = created_at WHERE id = ANY (held) AND is_held;
    END IF;
    RETURN coalesce(recipients, '[]');
END $$;

-- How a message of one subject stands to another. It `is_older` by its news, whatever the order of
-- their rows. It also `is_undone` if both tell of a status, of a purchase, of one plan, or of one alert.
CREATE OR REPLACE FUNCTION tallyhook.compare_news(one text, other text, OUT is_older boolean, OUT is_undone boolean)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    a constant tallyhook.stored_messages := (SELECT m FROM tallyhook.stored_messages m WHERE id = one);
    b constant tallyhook.stored_messages := (SELECT m FROM tallyhook.stored_messages m WHERE id = other);
BEGIN
    IF a.head -> 'object' ? 'version' THEN
        is_older := a.head #> '{object,version}' < b.head #> '{object,version}'
            AND (a.head -> 'source', a.head #> '{object,id}') = (b.head -> 'source', b.head #> '{object,id}');
        is_undone := is_older AND a.type LIKE 'became.%' AND b.type LIKE 'became.%' AND a.type <> b.type
            AND a.head #> '{object,kind}' = b.head #> '{object,kind}';
    ELSE
        is_older := a.event_row < 0 AND b.event_row < a.event_row;
        is_undone := is_older AND NOT EXISTS (
            SELECT FROM unnest('{id,plan,name,source,recipient}'::text[]) field
            WHERE a.head -> 'object' -> field IS DISTINCT FROM b.head -> 'object' -> field);
    END IF;
END $$;

-- This message has gone out, though an earlier one is dead, or was replayed meanwhile. To send that
-- one now could leave the recipient with the older state.
CREATE OR REPLACE FUNCTION tallyhook.note_passing(job_id bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    later constant tallyhook.jobs := (SELECT j FROM tallyhook.jobs j WHERE id = job_id);
    passed record;
BEGIN
    FOR passed IN
        SELECT j.*, news.is_undone FROM tallyhook.jobs j, tallyhook.compare_news(j.message_id, later.message_id) news
        WHERE subject = later.subject AND status = ANY ('{dead,pending}') AND id + 0 < later.id AND news.is_older
        FOR UPDATE OF j SKIP LOCKED
    LOOP
        UPDATE tallyhook.jobs SET is_passed = true WHERE id = passed.id AND NOT is_passed;
        CONTINUE WHEN NOT passed.is_undone;
        UPDATE tallyhook.dead_letters SET overtaken = true WHERE outbox_id = passed.id AND NOT overtaken;
        PERFORM tallyhook.fail_job(passed.id, passed.lease_id,
            'overtaken: a later message went out while this one was being replayed', NULL, is_overtaken => true)
        WHERE passed.status = 'pending' AND NOT passed.even_if_overtaken;
    END LOOP;
END $$;
