-- Format 1 had a table of its own called `grants`, for what `grant_access` has given to roles.
DO $$ BEGIN
    IF to_regclass('tallyhook.role_levels') IS NULL THEN
        ALTER TABLE tallyhook.grants RENAME TO role_levels;
        ALTER TABLE tallyhook.role_levels RENAME CONSTRAINT grants_pkey TO role_levels_pkey;
    END IF;
END $$;

-- Retires a function of format 1 that has gained arguments, as calls would be ambiguous beside it.
-- Its grants pass to the new one. If a user's view or function depends on it, it is renamed to
-- `<name>_format_1` instead, and `forwarder` redefines it.
CREATE OR REPLACE PROCEDURE tallyhook.retire(name text, old_arguments text, new_arguments text, forwarder text)
LANGUAGE plpgsql AS $$
DECLARE
    old constant regprocedure := to_regprocedure(format('tallyhook.%I(%s)', name, old_arguments));
    holder regrole;
BEGIN
    IF old IS NULL THEN
        RETURN;
    END IF;
    FOR holder IN SELECT grantee FROM pg_proc, aclexplode(proacl) WHERE oid = old AND grantee <> 0 LOOP
        EXECUTE format('GRANT EXECUTE ON FUNCTION tallyhook.%I(%s) TO %s', name, new_arguments, holder);
    END LOOP;
    BEGIN
        EXECUTE format('DROP FUNCTION %s', old);
    EXCEPTION WHEN dependent_objects_still_exist THEN
        EXECUTE format('COMMENT ON FUNCTION %s IS NULL', old);
        EXECUTE format('ALTER FUNCTION %s RENAME TO %I', old, name || '_format_1');
        EXECUTE forwarder;
    END;
END $$;
