-- What a browser's database role may ask: only about the user in its token.

-- A pooled connection keeps the setting as empty text once a transaction has had it.
CREATE OR REPLACE FUNCTION tallyhook.my_user_id() RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    claim constant text := (SELECT user_claim FROM tallyhook.stored_policy WHERE only_row);
    value jsonb;
BEGIN
    value := nullif(current_setting('request.jwt.claims', true), '');
    value := coalesce(value -> claim, value #> string_to_array(claim, '.'));
    RETURN CASE WHEN jsonb_typeof(value) IN ('string', 'number') AND tallyhook.fault_in_name(value #>> '{}') IS NULL THEN value #>> '{}' END;
EXCEPTION WHEN data_exception THEN
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.i_can(name text) RETURNS boolean LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN coalesce((SELECT tallyhook.can(me, name) FROM tallyhook.my_user_id() me WHERE me IS NOT NULL), false);

CREATE OR REPLACE FUNCTION tallyhook.my_limit(name text) RETURNS numeric LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN coalesce((SELECT tallyhook.limit_of(me, name) FROM tallyhook.my_user_id() me WHERE me IS NOT NULL), 0);

CREATE OR REPLACE FUNCTION tallyhook.my_credits(name text) RETURNS bigint LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN coalesce((SELECT tallyhook.credits(me, name) FROM tallyhook.my_user_id() me WHERE me IS NOT NULL), 0);

-- It leaves out the processor's ids, which may be those of a team.
CREATE OR REPLACE FUNCTION tallyhook.my_access() RETURNS TABLE (
    plan text, features text[], quantity bigint, state text, reason text, until timestamptz, period_start timestamptz, period_end timestamptz
) LANGUAGE sql STABLE ROWS 2 SECURITY DEFINER SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT a.plan, a.features, a.quantity, a.state, a.reason, a.until, a.period_start, a.period_end
    FROM tallyhook.my_user_id() me, tallyhook.access(me) a WHERE me IS NOT NULL;
END;

-- The roles in which Supabase and PostgREST run a visitor's queries.
CREATE OR REPLACE VIEW tallyhook.browser_roles AS SELECT oid, rolname::text AS name FROM pg_roles WHERE rolname IN ('anon', 'authenticated');

-- Those that can read about other people, by a level or in any other way.
CREATE OR REPLACE VIEW tallyhook.overreaching_roles AS
SELECT name FROM tallyhook.browser_roles r WHERE has_schema_privilege(r.oid, 'tallyhook', 'USAGE') AND (
    EXISTS (SELECT FROM pg_class c WHERE relnamespace = 'tallyhook'::regnamespace AND relkind IN ('r', 'v') AND has_table_privilege(r.oid, c.oid, 'SELECT'))
    OR EXISTS (SELECT FROM pg_proc f WHERE pronamespace = 'tallyhook'::regnamespace AND prosecdef AND has_function_privilege(r.oid, f.oid, 'EXECUTE')
        AND proname NOT IN ('i_can', 'my_limit', 'my_credits', 'my_access', 'end_of_earlier_passes')));
