-- The drill's own handler. It records each run, and can be made to fail or to wait.
CREATE SCHEMA tallyhook_drill;
CREATE TABLE tallyhook_drill.runs (event_id text NOT NULL, message_id text NOT NULL);
CREATE TABLE tallyhook_drill.poisoned (event_id text PRIMARY KEY);

CREATE FUNCTION tallyhook_drill.witness(message jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tallyhook_drill.runs VALUES (message ->> 'event_id', message ->> 'id');
    IF EXISTS (SELECT FROM tallyhook_drill.poisoned WHERE event_id = message ->> 'event_id') THEN
        RAISE EXCEPTION 'poisoned on purpose';
    END IF;
END $$;

SELECT tallyhook.add_handler('tallyhook_drill', '*', 'tallyhook_drill.witness', after_commit => false);
