-- When each alert is raised.

CREATE OR REPLACE VIEW tallyhook.alert_thresholds AS
SELECT name, coalesce(c.at_least, d.at_least) AS at_least, coalesce(c.duration, d.duration) AS duration,
    c.enabled IS NOT FALSE AS enabled
FROM (VALUES
    ('dead_letters', 1::bigint, interval '0'),
    ('backlog', 1, '5 minutes'),
    ('silence', NULL, '6 hours'),
    ('rejections', 11, '10 minutes'),
    ('reconcile_failing', NULL, '30 minutes'),
    ('recipient_behind', 1, '15 minutes'),
    ('missing_events', 1, '1 hour'),
    ('mixed_modes', 1, '1 day'),
    ('unclaimed', 1, '10 minutes'),
    ('unplanned', 1, '10 minutes'),
    ('overdue', 1, '3 days'),
    ('paid_twice', 1, '0'),
    ('duplicate_subscription', 1, '0'),
    ('ledger_break', 1, '0'),
    ('wrong_account', NULL, '0'),
    ('same_account', NULL, '0'),
    ('wrong_clock', NULL, '0'),
    ('gap', NULL, '0'),
    ('ignoring', 3, '0'),
    ('thin_events', 1, '1 minute'),
    ('refusing', 5, '0'),
    ('misdirected', 5, '0'),
    ('unattended', NULL, '1 minute'),
    ('misnamed_product', 1, '0'),
    ('missing_plan', NULL, '1 minute')
) d(name, at_least, duration) LEFT JOIN tallyhook.changed_thresholds c USING (name);

CREATE OR REPLACE FUNCTION tallyhook.set_alert(
    name text, at_least bigint DEFAULT NULL, duration interval DEFAULT NULL, enabled boolean DEFAULT NULL
) RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known constant tallyhook.alert_thresholds := (SELECT t FROM tallyhook.alert_thresholds t WHERE t.name = set_alert.name);
BEGIN
    PERFORM tallyhook.check_interval('duration', duration);
    IF known.name IS NULL THEN
        RAISE EXCEPTION 'there is no alert named %', name
            USING ERRCODE = 'no_data_found', HINT = 'The view tallyhook.alert_thresholds lists them.';
    ELSIF at_least IS NOT NULL AND known.at_least IS NULL THEN
        PERFORM tallyhook.refuse(format('the alert %s counts nothing, so it takes no at_least', name));
    ELSIF at_least < 1 THEN
        PERFORM tallyhook.refuse('at_least must be 1 or more');
    ELSIF name IN ('rejections', 'mixed_modes') AND duration > '7 days' THEN
        PERFORM tallyhook.refuse('duration must be at most 7 days, which is how long the counts are kept');
    ELSIF name IN ('ledger_break', 'thin_events') AND at_least > 1000 THEN
        PERFORM tallyhook.refuse('at_least must be at most 1000, which is as far as this alert counts');
    END IF;
    INSERT INTO tallyhook.changed_thresholds AS c VALUES (name, at_least, duration, enabled)
    ON CONFLICT ON CONSTRAINT changed_thresholds_pkey DO UPDATE SET at_least = coalesce(excluded.at_least, c.at_least),
        duration = coalesce(excluded.duration, c.duration), enabled = coalesce(excluded.enabled, c.enabled);
    PERFORM tallyhook.audit('set_alert', NULL, NULL, NULL,
        jsonb_build_object('name', name, 'at_least', at_least, 'duration', duration, 'enabled', enabled));
END $$;
