-- Jobs: every message, and each event that cannot be applied in a batch. All have this one claim,
-- lease and end, whoever their recipient is. Jobs with the same subject run in the order of their ids.

-- A recipient is `handler:NAME`, `queue:NAME`, `destination:NAME`, or `events:` and a list of handlers.
CREATE OR REPLACE VIEW tallyhook.pending_jobs AS
SELECT id, coalesce('handler:' || handler, 'queue:' || queue, 'destination:' || destination, 'events:' || handlers::text) AS recipient,
    alone, next_attempt_at, subject, event_row, handlers, attempts
FROM tallyhook.jobs WHERE status = 'pending';

-- The same by subject. `id + 0` and the subquery keep a plan from walking the primary key, or the
-- index of all pending jobs, which stale statistics call empty.
CREATE OR REPLACE VIEW tallyhook.jobs_in_order AS
SELECT subject, id + 0 AS place, handlers, is_held, alone, is_held OR next_attempt_at <= statement_timestamp() AS is_due,
    coalesce('handler:' || handler, 'queue:' || queue, 'destination:' || destination, 'events:' || handlers::text) AS recipient
FROM tallyhook.jobs WHERE subject IS NOT NULL AND status = (SELECT 'pending');

-- `ahead` is the job that must end before this one may run.
CREATE OR REPLACE VIEW tallyhook.due_jobs AS
SELECT j.*, (
    SELECT place FROM tallyhook.jobs_in_order WHERE subject = j.subject AND place < j.id ORDER BY place DESC LIMIT 1
) AS ahead
FROM tallyhook.pending_jobs j WHERE next_attempt_at <= statement_timestamp();

-- Steps from each recipient's first index entry to the next one's, so a long backlog costs no more.
CREATE OR REPLACE VIEW tallyhook.due_recipients AS
WITH RECURSIVE firsts AS (
    (SELECT recipient, alone, next_attempt_at FROM tallyhook.pending_jobs ORDER BY 1, 2, 3 LIMIT 1)
    UNION ALL
    SELECT next.* FROM firsts, LATERAL (
        SELECT recipient, alone, next_attempt_at FROM tallyhook.pending_jobs j
        WHERE (j.recipient, j.alone) > (firsts.recipient, firsts.alone) ORDER BY 1, 2, 3 LIMIT 1
    ) next
)
SELECT recipient, alone FROM firsts WHERE next_attempt_at <= now();

-- Locks up to `count` of a recipient's due jobs, each the first of its subject. With `in_turn` the
-- caller runs them one after another, and gets up to as many more from those behind them. An
-- event's job is taken only if its source is among `sources`, unless that is null.
--
-- Jobs that have ended leave entries at the head of the index, and any old snapshot, such as that of
-- `pg_dump`, keeps them there. So the caller passes back `bookmark`, which says where the last claim
-- began. A scan from the very start finds what that skips, and gets a twentieth of the time.
CREATE OR REPLACE FUNCTION tallyhook.claim_jobs(
    of_recipient text, of_alone boolean, count integer, in_turn boolean, sources text[], INOUT bookmark jsonb, OUT ids bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    began constant timestamptz := clock_timestamp();
    full_scan_at timestamptz := bookmark ->> 'full_scan_at';
    is_full_scan constant boolean := (began < full_scan_at) IS NOT TRUE;
    from_time timestamptz := CASE WHEN is_full_scan THEN '-infinity' ELSE bookmark ->> 'time' END;
    from_id bigint := CASE WHEN is_full_scan THEN '0' ELSE bookmark ->> 'id' END;
    reached_at timestamptz;
    subjects uuid[];
BEGIN
    SELECT next_attempt_at, id INTO from_time, from_id FROM tallyhook.due_jobs
    WHERE recipient = of_recipient AND alone = of_alone AND (next_attempt_at, id) >= (from_time, from_id)
    ORDER BY next_attempt_at, id LIMIT 1;
    reached_at := clock_timestamp();
    IF FOUND THEN
        SELECT array_agg(id), array_agg(subject) INTO ids, subjects FROM (
            SELECT locked.* FROM (
                SELECT id, ahead, next_attempt_at, CASE WHEN handlers IS NOT NULL THEN event_row END AS event_row FROM tallyhook.due_jobs
                WHERE recipient = of_recipient AND alone = of_alone AND (next_attempt_at, id) >= (from_time, from_id)
                ORDER BY next_attempt_at, id LIMIT 10000
            ) due, LATERAL (
                -- Somebody may have leased or ended it since the scan began.
                SELECT id, subject FROM tallyhook.jobs
                WHERE id = due.id AND status = (SELECT 'pending') AND next_attempt_at = due.next_attempt_at FOR UPDATE SKIP LOCKED
            ) locked
            WHERE due.ahead IS NULL
                AND (sources IS NULL OR (SELECT source <> ALL (sources) FROM tallyhook.events WHERE id = due.event_row) IS NOT TRUE)
            LIMIT count
        ) firsts;
    END IF;
    IF in_turn AND count > 1 AND ids IS NOT NULL THEN
        -- Nobody else can claim these, so the wait for their locks is short.
        ids := ids || ARRAY(SELECT id FROM tallyhook.jobs WHERE id = ANY (ARRAY(
            SELECT place FROM unnest(ids, subjects) first(id, subject), LATERAL (
                SELECT place, bool_and(recipient = of_recipient AND NOT alone AND is_due) OVER (ORDER BY place) AS may_follow
                FROM (SELECT * FROM tallyhook.jobs_in_order WHERE subject = first.subject AND place > first.id ORDER BY place LIMIT count) next
            ) behind WHERE may_follow LIMIT count)) AND status = (SELECT 'pending') ORDER BY id FOR UPDATE);
    END IF;
    ids := coalesce(ids, '{}');
    -- Jobs commit a little out of the order of their times, so the last second is always read again.
    IF (from_time < began - interval '1 second') IS NOT TRUE THEN
        SELECT began - interval '1 second', 0 INTO from_time, from_id;
    END IF;
    IF is_full_scan THEN
        full_scan_at := began + least(20 * (reached_at - began), interval '10 seconds');
    END IF;
    bookmark := jsonb_build_object('time', from_time, 'id', from_id, 'full_scan_at', full_scan_at);
END $$;

-- An error that a retry clears would otherwise be lost.
CREATE OR REPLACE FUNCTION tallyhook.note_failure(job tallyhook.jobs, in_handler text, new_error text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tallyhook.failed_attempts (event_row, job_id, message_id, recipient, error)
    SELECT job.event_row, job.id, job.message_id, coalesce(job.handler, job.queue, job.destination, in_handler), nullif(new_error, (
        SELECT error FROM tallyhook.failed_attempts WHERE event_row = job.event_row AND job_id = job.id AND error IS NOT NULL ORDER BY number DESC LIMIT 1))
    WHERE (SELECT payload IS NOT NULL OR body_hash IS NOT NULL FROM tallyhook.events WHERE id = job.event_row) IS NOT FALSE;
END $$;

-- Counts an attempt at each of these claimed jobs, and keeps others off it for `period`. The caller
-- commits this first, so that an attempt which kills its process still counts. A job whose last
-- attempt was never heard of again becomes a dead letter instead.
CREATE OR REPLACE FUNCTION tallyhook.lease_jobs(ids bigint[], period interval, attempts_max bigint, if_lost text)
RETURNS SETOF tallyhook.jobs LANGUAGE plpgsql ROWS 10 AS $$
DECLARE
    lease constant bigint := ('x' || md5(gen_random_uuid()::text))::bit(64)::bigint;
    spent constant bigint[] := ARRAY(
        SELECT id FROM tallyhook.jobs WHERE id = ANY (ids) AND lease_id IS NOT NULL AND attempts >= attempts_max
            AND tallyhook.fail_job(id, lease_id, if_lost, NULL));
BEGIN
    PERFORM tallyhook.note_failure(j, NULL, if_lost) FROM tallyhook.jobs j WHERE id = ANY (ids) AND lease_id IS NOT NULL;
    RETURN QUERY
    UPDATE tallyhook.jobs SET attempts = attempts + 1, next_attempt_at = clock_timestamp() + period, lease_id = lease,
        last_error = CASE WHEN lease_id IS NULL THEN last_error ELSE if_lost END, is_held = false,
        -- A retry must not fail the jobs beside it. Queues and destinations share no transactions anyway.
        alone = queue IS NULL AND destination IS NULL
    WHERE id = ANY (ids) AND id <> ALL (spent)
    RETURNING *;
END $$;

-- The wait after `attempts` failures, or null once they are used up. It doubles, less up to half at random.
CREATE OR REPLACE FUNCTION tallyhook.back_off(attempts integer, attempts_max bigint, base interval, longest interval)
RETURNS interval LANGUAGE sql VOLATILE
RETURN CASE WHEN attempts < attempts_max THEN make_interval(secs => (1 - random() / 2)
    * least(extract(epoch FROM base) * 2 ^ least(attempts - 1, 64), extract(epoch FROM longest))) END;

-- An event shows its job's attempts as its own.
CREATE OR REPLACE FUNCTION tallyhook.show_attempts() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    UPDATE tallyhook.events SET attempts = NEW.attempts, next_attempt_at = NEW.next_attempt_at WHERE id = NEW.event_row;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER show_attempts AFTER UPDATE OF attempts, next_attempt_at ON tallyhook.jobs
    FOR EACH ROW WHEN (NEW.handlers IS NOT NULL AND NEW.attempts + OLD.attempts > 0) EXECUTE FUNCTION tallyhook.show_attempts();

-- Ends locked jobs as done. A message's row stays as its record, and an event is its own. Returns
-- whose turn it is next.
CREATE OR REPLACE FUNCTION tallyhook.finish_jobs(ids bigint[]) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    subjects uuid[];
    have_passed bigint[];
BEGIN
    WITH delivered AS (
        UPDATE tallyhook.jobs SET status = 'delivered', delivered_at = now(), last_error = NULL, lease_id = NULL,
            is_held = false, attempts = greatest(attempts, 1)
        WHERE id = ANY (ids) AND handlers IS NULL RETURNING id, subject
    ), applied AS (
        DELETE FROM tallyhook.jobs WHERE id = ANY (ids) AND handlers IS NOT NULL RETURNING subject
    )
    SELECT ARRAY(SELECT subject FROM delivered UNION ALL TABLE applied), ARRAY(
        SELECT id FROM delivered d WHERE (
            SELECT true FROM tallyhook.jobs
            WHERE subject = d.subject AND status = ANY ('{dead,pending}') AND id + 0 < d.id AND id + 0 <> ALL (ids) LIMIT 1))
    INTO subjects, have_passed;
    IF have_passed <> '{}' THEN
        PERFORM tallyhook.note_passing(id) FROM unnest(have_passed) id;
    END IF;
    RETURN tallyhook.release(subjects);
END $$;

-- Ends an attempt as failed. With no `retry_in` the job becomes a dead letter. Returns false if
-- somebody else has taken it over.
CREATE OR REPLACE FUNCTION tallyhook.fail_job(
    job_id bigint, lease bigint, error text, retry_in interval, in_handler text DEFAULT NULL, is_overtaken boolean DEFAULT false
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    job tallyhook.jobs;
    next constant text := CASE WHEN retry_in IS NULL THEN 'dead' ELSE 'pending' END;
BEGIN
    SELECT * INTO job FROM tallyhook.jobs WHERE id = job_id FOR UPDATE;
    IF (job.status, job.lease_id) IS DISTINCT FROM ('pending', lease) THEN
        RETURN false;
    END IF;
    UPDATE tallyhook.jobs SET status = next, last_error = error, lease_id = NULL, is_held = false,
        next_attempt_at = clock_timestamp() + coalesce(retry_in, '0'),
        -- An event that has failed is passed by those behind it, and so is a message for a handler inside events.
        subject = CASE WHEN handlers IS NULL THEN nullif(subject, tallyhook.subject_of('handler', handler, NULL, false)) END
    WHERE id = job_id;
    PERFORM tallyhook.note_failure(job, in_handler, error), tallyhook.release(ARRAY[job.subject]);
    IF job.handlers IS NOT NULL THEN
        UPDATE tallyhook.events SET status = next, has_job = next = 'pending', last_error = error, failed_handler = in_handler,
            handlers = ARRAY(SELECT jsonb_array_elements_text(job.handlers))
        WHERE id = job.event_row;
    END IF;
    IF next = 'dead' AND job.handlers IS NOT NULL THEN
        DELETE FROM tallyhook.jobs WHERE id = job_id;
        INSERT INTO tallyhook.dead_letters (source, event_id, type, handler, attempts, last_error, event_row)
        SELECT source, event_id, type, in_handler, job.attempts, error, id FROM tallyhook.events WHERE id = job.event_row
        ON CONFLICT (event_row) WHERE outbox_id IS NULL
        DO UPDATE SET handler = excluded.handler, attempts = excluded.attempts, last_error = excluded.last_error;
    ELSIF next = 'dead' THEN
        INSERT INTO tallyhook.dead_letters
            (source, event_id, type, handler, destination, queue, attempts, last_error, event_row, outbox_id, overtaken)
        SELECT head ->> 'source', head ->> 'event_id', type, job.handler, job.destination, job.queue, job.attempts, error,
            job.event_row, job.id, is_overtaken OR job.even_if_overtaken AND job.is_passed
        FROM tallyhook.stored_messages WHERE id = job.message_id
        ON CONFLICT DO NOTHING;
    END IF;
    RETURN true;
END $$;
