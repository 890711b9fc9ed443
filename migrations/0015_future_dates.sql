-- Format 2 believed any date, and one in the future froze its object. This reads the large tables
-- once, and locks only the rows that it mends. The rebuild then applies what those rows turned away.

UPDATE tallyhook.stored_objects o SET undecided = true, memory = memory || '{"is_misdated": true}', as_of = coalesce((
    SELECT min(received_at) FROM tallyhook.events e
    WHERE e.id = ANY (ARRAY(SELECT jsonb_array_elements(o.memory -> 'tied_events')::bigint)) AND received_at <= now()), now())
WHERE as_of > now() + interval '1 hour';

UPDATE tallyhook.events SET occurred_at = received_at WHERE occurred_at > received_at + interval '1 hour';

DELETE FROM tallyhook.sightings WHERE at > now() + interval '1 hour';
