-- Drops what earlier releases defined, and this one does not. A test compares an upgraded schema with
-- a fresh one. Whatever a user's own view or function depends on stays.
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

-- Three functions of format 1 have gained arguments, and calls would be ambiguous beside them. Their
-- grants pass to the new ones. If a user's view or function depends on one, it is renamed instead.
DO $$
DECLARE
    as_owner constant text := 'SECURITY DEFINER SET search_path = pg_catalog, pg_temp';
    retired record;
    holder regrole;
BEGIN
    FOR retired IN
        SELECT *, to_regprocedure(format('tallyhook.%I(%s)', name, old_arguments)) AS old FROM (VALUES
            ('add_handler', 'text, text, text', 'text, text, text, boolean, boolean, text', 'SECURITY INVOKER', '$1, $2, $3'),
            ('replay', 'bigint, text', 'bigint, text, boolean', as_owner, '$1, $2'),
            ('erase', 'text, text', 'text, text, text, boolean', as_owner, '$1, $2')
        ) functions(name, old_arguments, new_arguments, security, passed)
    LOOP
        CONTINUE WHEN retired.old IS NULL;
        FOR holder IN SELECT grantee FROM pg_proc, aclexplode(proacl) WHERE oid = retired.old AND grantee <> 0 LOOP
            EXECUTE format('GRANT EXECUTE ON FUNCTION tallyhook.%I(%s) TO %s', retired.name, retired.new_arguments, holder);
        END LOOP;
        BEGIN
            EXECUTE format('DROP FUNCTION %s', retired.old);
        EXCEPTION WHEN dependent_objects_still_exist THEN
            EXECUTE format('COMMENT ON FUNCTION %1$s IS NULL; ALTER FUNCTION %1$s RENAME TO %2$I', retired.old, retired.name || '_format_1');
            EXECUTE format('CREATE OR REPLACE FUNCTION %s(%s) RETURNS %s LANGUAGE sql %s RETURN tallyhook.%I(%s)', retired.old::regproc,
                pg_get_function_arguments(retired.old), pg_get_function_result(retired.old), retired.security, retired.name, retired.passed);
        END;
    END LOOP;
END $$;
