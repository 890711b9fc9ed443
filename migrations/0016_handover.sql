-- From here on, replicas of format 2 acknowledge webhooks and leave the applying to this release.

-- Their workers cannot claim an event without this view, and so spend none of its attempts.
ALTER VIEW IF EXISTS tallyhook.untried RENAME TO lined_up;

-- Format 2 kept only the destinations of the replica that started last.
INSERT INTO tallyhook.registered_recipients
SELECT kind, name, '', pattern, livemode, sources, origins, is_relay, is_ordered, now() - interval '1 minute'
FROM tallyhook.configured_recipients WHERE kind = 'destination';

-- A publication of all tables refuses every update and delete in a table that has no key. These are small.
ALTER TABLE tallyhook.owed_messages ADD number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY;
ALTER TABLE tallyhook.erasure_checks ADD number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY;
ALTER TABLE tallyhook.definitions ADD only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row);

-- Otherwise one of them that restarts would install its own views and functions again.
UPDATE tallyhook.definitions SET revision = 4;
