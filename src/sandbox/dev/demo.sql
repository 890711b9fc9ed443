-- A small application: each new subscriber takes a licence, and the licences run out.
CREATE SCHEMA demo;
CREATE TABLE demo.licences AS SELECT 14 AS available;
CREATE TABLE demo.accounts (subscription_id text PRIMARY KEY, customer_id text NOT NULL);

CREATE FUNCTION demo.provision(message jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT (message ->> 'first_time')::boolean THEN
        RETURN;
    END IF;
    UPDATE demo.licences SET available = available - 1 WHERE available > 0;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'no licence is left for this subscriber';
    END IF;
    INSERT INTO demo.accounts VALUES (message #>> '{object,id}', message #>> '{object,customer_id}');
END $$;

SELECT tallyhook.add_handler('provision', 'became.subscription.active', 'demo.provision');

-- Made-up counts for the hour before, so that the plots have a past.
INSERT INTO tallyhook.activity
SELECT date_trunc('minute', now()) - ago * interval '1 minute', source, measure, lag, count
FROM tallyhook.sources, generate_series(1, 59) ago,
    LATERAL (SELECT (330 + 90 * sin(ago / 7.0) + 60 * random())::int AS volume) v,
    LATERAL (VALUES
        ('received', interval '0', volume),
        ('processed', (2 + random()) * interval '1 second', volume - 10),
        ('processed', (8 + 4 * random() + 25 * (ago BETWEEN 24 AND 28)::int) * interval '1 second', 10),
        ('failed', interval '0', (ago BETWEEN 24 AND 28)::int * (4 + ago % 3 * 5))
    ) AS counts(measure, lag, count)
WHERE count > 0;
