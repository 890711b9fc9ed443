-- What a user has built on format 1. An upgrade must leave all of it working.
CREATE VIEW paying AS
SELECT s.*, c.email, tallyhook.has_access(s.customer_id, 'prod_1') AS has_access
FROM tallyhook.subscriptions s LEFT JOIN tallyhook.customers c ON c.source = s.source AND c.id = s.customer_id;

CREATE VIEW trouble AS SELECT * FROM tallyhook.health JOIN tallyhook.dead_letters USING (source);

CREATE FUNCTION replay_for(name text) RETURNS bigint LANGUAGE sql
RETURN (SELECT count(tallyhook.replay(id)) FROM tallyhook.dead_letters WHERE handler = name);

CREATE TABLE seen (message jsonb);
CREATE TABLE broken AS SELECT true AS still;

CREATE FUNCTION note(message jsonb) RETURNS void LANGUAGE sql AS 'INSERT INTO seen VALUES (message)';

CREATE FUNCTION picky(message jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (TABLE broken) AND message ->> 'event_id' LIKE 'failing%' THEN
        RAISE 'not today';
    END IF;
END $$;
