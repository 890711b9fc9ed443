-- What the public functions share: checks whose errors name the argument, and the audit log.

CREATE OR REPLACE FUNCTION tallyhook.refuse(problem text, hint text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql PARALLEL SAFE STABLE AS $$
BEGIN
    IF hint IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = problem;
    END IF;
    RAISE invalid_parameter_value USING MESSAGE = problem, HINT = hint;
END $$;

-- What is wrong with an id or a name, if anything.
CREATE OR REPLACE FUNCTION tallyhook.fault_in_name(value text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN coalesce(value, '') !~ '[^\s\u0085\u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]' THEN 'must not be null or blank'
    WHEN octet_length(value) > 255 THEN 'is longer than 255 bytes' END;

CREATE OR REPLACE FUNCTION tallyhook.check_name(argument text, value text) RETURNS void
LANGUAGE plpgsql PARALLEL SAFE STABLE AS $$
BEGIN
    IF tallyhook.fault_in_name(value) IS NOT NULL THEN
        PERFORM tallyhook.refuse(argument || ' ' || tallyhook.fault_in_name(value));
    END IF;
END $$;

-- Returns the names without repeats, and without the spaces that a pasted id often brings.
CREATE OR REPLACE FUNCTION tallyhook.checked_names(argument text, names text[], count_max integer) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF cardinality(names) > count_max THEN
        PERFORM tallyhook.refuse(format('%s has more than %s entries', argument, count_max));
    END IF;
    PERFORM tallyhook.check_name('an entry of ' || argument, name) FROM unnest(names) name;
    RETURN ARRAY(
        SELECT btrim(name, E' \t\r\n') FROM unnest(names) WITH ORDINALITY listed(name, place)
        GROUP BY 1 ORDER BY min(place));
END $$;

-- The upper limit keeps every sum with a timestamp in range.
CREATE OR REPLACE FUNCTION tallyhook.check_interval(argument text, value interval) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF value < '0' THEN
        PERFORM tallyhook.refuse(format('%s must not be negative, and is %s', argument, value));
    ELSIF value > '1000 years' THEN
        PERFORM tallyhook.refuse(argument || ' is longer than 1000 years');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.check_source(name text) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM tallyhook.check_name('source', name);
    IF NOT EXISTS (SELECT FROM tallyhook.sources WHERE source = name) THEN
        RAISE EXCEPTION 'there is no source named %', name USING ERRCODE = 'no_data_found';
    END IF;
END $$;

-- The actor is the caller's role, which cannot be faked. `tallyhook.via` only adds the tool.
CREATE OR REPLACE FUNCTION tallyhook.audit(action text, source text, event_id text, note text, details jsonb)
RETURNS void LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    INSERT INTO tallyhook.audit_log (actor, action, source, event_id, note, details)
    VALUES (
        coalesce(nullif(current_setting('role'), 'none'), session_user::text)
            || coalesce(' via ' || nullif(current_setting('tallyhook.via', true), ''), ''),
        action, source, event_id, coalesce(note, nullif(current_setting('tallyhook.note', true), '')), jsonb_strip_nulls(details)
    );
END;
