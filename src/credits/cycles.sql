-- When an allowance renews.

-- How many times `every` fits between the two, in UTC. Each is counted from `start`, so 31 January is followed by 28 February and 31 March.
CREATE OR REPLACE FUNCTION tallyhook.cycles_between(start timestamp, every interval, at timestamp) RETURNS double precision
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS $$
DECLARE
    months constant double precision := 12 * date_part('year', every) + date_part('month', every);
    count double precision;
BEGIN
    IF months = 0 THEN
        RETURN floor(date_part('epoch', at - start) / date_part('epoch', every));
    END IF;
    count := floor((12 * (date_part('year', at) - date_part('year', start)) + date_part('month', at) - date_part('month', start)) / months);
    RETURN count - (start + count * every > at)::integer;
END $$;

-- Months differ in length, and processors bill at an hour of their own. Times within this of each other are of one renewal.
CREATE OR REPLACE FUNCTION tallyhook.slack(every interval) RETURNS interval LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN least(every / 8, '4 days');

-- From when a subscription has not been paid for, so that no cycle begins. It is null while it is expected to renew.
CREATE OR REPLACE FUNCTION tallyhook.unpaid_from(
    state text, period_start timestamptz, period_end timestamptz, ends_at timestamptz, failing_since timestamptz, paid_until timestamptz
) RETURNS timestamptz LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE
    -- Some processors begin the next period when its payment fails, and some do not.
    WHEN failing_since IS NOT NULL THEN coalesce(paid_until,
        CASE WHEN period_end - failing_since < '20 hours' THEN period_end ELSE coalesce(period_start, failing_since) END)
    WHEN state IN ('grace', 'paused') OR ends_at - period_end < '20 hours' THEN least(period_end, ends_at) END;

-- The cycle that `at` is in. Cycles divide a period evenly, and the last one ends with it. Where they cannot, as with
-- a weekly allowance on a monthly plan, they count from `began_at`, and take no notice of periods.
CREATE OR REPLACE FUNCTION tallyhook.cycle_at(
    at timestamptz, every interval, began_at timestamptz, period_start timestamptz, period_end timestamptz, is_trial boolean,
    unpaid_from timestamptz, OUT starts_at timestamptz, OUT ends_at timestamptz
) LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS $$
DECLARE
    first constant timestamp := period_start AT TIME ZONE 'UTC';
    last constant timestamp := period_end AT TIME ZONE 'UTC';
    slack constant interval := tallyhook.slack(every);
    -- The processor's clock may be ahead of ours.
    moment constant timestamp := least(
        greatest(at AT TIME ZONE 'UTC', first, '0001-01-01'), unpaid_from AT TIME ZONE 'UTC' - interval '1 microsecond', '8000-01-01');
    count double precision := greatest(tallyhook.cycles_between(first, every, last - slack) + 1, 1);
    start timestamp := first;
    done double precision;
BEGIN
    IF (last > first AND (is_trial OR first + count * every <= last + slack AND (every >= '28 days' OR last - first < '27 days'))) IS NOT TRUE THEN
        -- That is a Monday, and the first day of a month and of a year.
        start := coalesce(least(began_at, period_start) AT TIME ZONE 'UTC', '2001-01-01');
        count := NULL;
    ELSIF moment >= last THEN
        start := last;
        count := NULL;
    END IF;
    done := least(tallyhook.cycles_between(start, every, moment), count - 1);
    starts_at := (start + done * every) AT TIME ZONE 'UTC';
    ends_at := CASE done + 1 WHEN count THEN last ELSE start + (done + 1) * every END AT TIME ZONE 'UTC';
END $$;

-- Whether a subscription's plan or seats changed between the two times.
CREATE OR REPLACE FUNCTION tallyhook.was_changed(of_source text, of_id text, after timestamptz, before timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM (
            SELECT at, terms -> 'items' <> coalesce(previous_terms -> 'items', lag(terms -> 'items') OVER (ORDER BY at, place)) AS differs
            FROM tallyhook.sightings WHERE subscription_id = of_id AND source || '' = of_source AND at <= before
        ) seen WHERE differs AND at > after);
END $$;
