-- Drops what earlier releases defined, and this one does not. A test compares an upgraded schema with
-- a fresh one. Whatever a user's own view or function depends on stays.
--
-- It has a transaction of its own. A call that waited while its function was replaced goes on with the
-- old one, which may need these, so it is first given time to end.
SELECT pg_sleep(1) FROM tallyhook.sources LIMIT 1;

DO $$
DECLARE
    statement text;
BEGIN
    FOREACH statement IN ARRAY ARRAY[
        'DROP FUNCTION IF EXISTS tallyhook.run_handler, tallyhook.exclude_workers, tallyhook.user_of, tallyhook.start_announcing()',
        'DROP FUNCTION IF EXISTS tallyhook.lock_next, tallyhook.next_due, tallyhook.is_behind, tallyhook.hold_back(bigint[]),
            tallyhook.head_for, tallyhook.fail_message, tallyhook.must_isolate, tallyhook.subject_of(text, text, jsonb)',
        'DROP FUNCTION IF EXISTS tallyhook.sightings_in_order, tallyhook.run_handlers(text[], text[], integer[], text[]), tallyhook.passes_filters',
        'DROP FUNCTION IF EXISTS tallyhook.access_of',
        'DROP VIEW IF EXISTS tallyhook.all_grants, tallyhook.owned',
        'DROP FUNCTION IF EXISTS tallyhook.grants_of, tallyhook.purchases_of, tallyhook.payments_of, tallyhook.listed_lines, tallyhook.may_recur,
            tallyhook.is_uncertain, tallyhook.best_claim, tallyhook.holders_under, tallyhook.awaits_lines, tallyhook.start_of_run,
            tallyhook.before_new_rules, tallyhook.is_preexisting, tallyhook.sold_as(text, text, text)',
        'DROP VIEW IF EXISTS tallyhook.holders',
        'DROP VIEW IF EXISTS tallyhook.untried_format_2, tallyhook.isolated, tallyhook.sql_recipients',
        (SELECT 'ALTER TABLE tallyhook.events DROP leased' FROM pg_attribute WHERE attrelid = 'tallyhook.events'::regclass AND attname = 'leased')
    ] LOOP
        BEGIN
            EXECUTE coalesce(statement, '');
        EXCEPTION WHEN dependent_objects_still_exist THEN
        END;
    END LOOP;
END $$;
