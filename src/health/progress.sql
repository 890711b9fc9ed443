-- How far an event has got, for `send --wait` and `simulate`. It may have been stored under another id, as a duplicate's first copy.
CREATE OR REPLACE FUNCTION tallyhook.progress_of(of_source text, of_id text, of_fingerprint text, former_id text)
RETURNS TABLE (status text, outcome text, last_error text, has_handlers_to_come boolean, handler_error text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT e.status, e.outcome, e.last_error,
        handled.has_untried IS TRUE
            OR EXISTS (SELECT FROM tallyhook.notices n WHERE NOT n.silent AND (n.source, n.event_id) = (e.source, e.event_id))
            OR EXISTS (SELECT FROM tallyhook.announcements a WHERE a.head ->> 'event_id' = e.event_id),
        coalesce(handled.error, (
            SELECT min(d.last_error) FROM tallyhook.dead_letters d
            WHERE d.handler IS NOT NULL AND (d.source, d.event_id) = (e.source, e.event_id)))
    FROM tallyhook.events e, LATERAL (
        SELECT bool_or(o.last_error IS NULL AND h.paused IS NOT TRUE) AS has_untried, min(o.last_error) AS error
        FROM tallyhook.jobs o LEFT JOIN tallyhook.handlers h ON h.name = o.handler
        WHERE o.handler IS NOT NULL AND (
            o.event_row = e.id AND o.status IN ('pending', 'dead')
            OR o.status = 'pending' AND o.event_row < 0 AND o.created_at >= e.received_at
                AND (SELECT m.head ->> 'event_id' FROM tallyhook.stored_messages m WHERE m.id = o.message_id) = e.event_id)
    ) handled
    WHERE e.source = of_source AND (e.event_id IN (of_id, former_id) OR e.fingerprint = of_fingerprint)
    ORDER BY e.event_id <> of_id LIMIT 1;
END;
