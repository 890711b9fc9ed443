-- Some functions of earlier releases have gained arguments, and calls would be ambiguous beside them. Their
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
            ('erase', 'text, text', 'text, text, text, boolean', as_owner, '$1, $2'),
            ('set_policy', 'text[], interval, boolean', 'text[], interval, boolean, text[], text, text, text[]', as_owner, '$1, $2, $3'),
            ('define_plan', 'text, text[], text[], interval, interval', 'text, text[], text[], interval, interval, jsonb, jsonb, interval, jsonb, boolean',
                as_owner, '$1, $2, $3, $4, $5'),
            ('rerun', 'text, timestamptz, timestamptz, text, boolean', 'text, timestamptz, timestamptz, text, boolean, text', as_owner, '$1, $2, $3, $4, $5')
        ) functions(name, old_arguments, new_arguments, security, passed)
    LOOP
        CONTINUE WHEN retired.old IS NULL;
        FOR holder IN SELECT grantee FROM pg_proc, aclexplode(proacl) WHERE oid = retired.old AND grantee <> 0 LOOP
            EXECUTE format('GRANT EXECUTE ON FUNCTION tallyhook.%I(%s) TO %s', retired.name, retired.new_arguments, holder);
        END LOOP;
        BEGIN
            EXECUTE format('DROP FUNCTION %s', retired.old);
        EXCEPTION WHEN dependent_objects_still_exist THEN
            EXECUTE format('COMMENT ON FUNCTION %1$s IS NULL; ALTER FUNCTION %1$s RENAME TO %2$I', retired.old, retired.name || '_as_released');
            EXECUTE format('CREATE OR REPLACE FUNCTION %s(%s) RETURNS %s LANGUAGE sql %s RETURN tallyhook.%I(%s)', retired.old::regproc,
                pg_get_function_arguments(retired.old), pg_get_function_result(retired.old), retired.security, retired.name, retired.passed);
        END;
    END LOOP;
END $$;
