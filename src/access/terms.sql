-- Checks what a plan says it gives, and amounts of credits. Each error names the entry that is wrong.

CREATE OR REPLACE FUNCTION tallyhook.check_amount(argument text, amount numeric, lowest integer, is_whole boolean DEFAULT true)
RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (amount BETWEEN lowest AND 1e15 AND (amount = trunc(amount) OR NOT is_whole)) IS NOT TRUE THEN
        PERFORM tallyhook.refuse(format('%s must be a %snumber from %s to 10^15, and is %s',
            argument, CASE WHEN is_whole THEN 'whole ' END, lowest, left(coalesce(amount::text, 'null'), 40)));
    END IF;
END $$;

-- `argument` is `limits`, `allowance` or `credits`.
CREATE OR REPLACE FUNCTION tallyhook.checked_terms(argument text, terms jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    forms constant text := CASE argument WHEN 'limits' THEN '50, "unlimited" or {"each": 10}' WHEN 'allowance' THEN '1000 or {"each": 100}' ELSE '500' END;
    checked jsonb := '{}';
    entry record;
    number jsonb;
BEGIN
    IF jsonb_typeof(terms) <> 'object' THEN
        PERFORM tallyhook.refuse(format('%s must be an object of names and amounts, such as {"name": 50}', argument));
    END IF;
    PERFORM tallyhook.checked_names(argument, ARRAY(SELECT jsonb_object_keys(terms)), 100);
    FOR entry IN SELECT btrim(key, E' \t\r\n') AS name, value FROM jsonb_each(terms) LOOP
        number := CASE WHEN argument <> 'credits' AND entry.value = jsonb_build_object('each', entry.value -> 'each')
            THEN entry.value -> 'each' ELSE entry.value END;
        IF checked ? entry.name THEN
            PERFORM tallyhook.refuse(format('%s has %s twice', argument, entry.name));
        ELSIF argument = 'limits' AND lower(entry.value #>> '{}') = 'unlimited' THEN
            entry.value := '"unlimited"';
        ELSIF jsonb_typeof(number) = 'number' THEN
            PERFORM tallyhook.check_amount(format('%s in %s', entry.name, argument), number::numeric, 0, is_whole => argument <> 'limits');
        ELSE
            PERFORM tallyhook.refuse(format('%s in %s must be like %s, and is %s', entry.name, argument, forms, left(entry.value::text, 40)));
        END IF;
        checked := checked || jsonb_build_object(entry.name, entry.value);
    END LOOP;
    RETURN checked;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.check_every(every interval) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM tallyhook.check_interval('every', every);
    IF every < '1 second' THEN
        PERFORM tallyhook.refuse('every must be at least a second');
    ELSIF date_trunc('month', every) NOT IN ('0', every) THEN
        PERFORM tallyhook.refuse(format('every must be whole months, or have no months in it, and is %s', every));
    END IF;
END $$;

-- Null is for good.
CREATE OR REPLACE FUNCTION tallyhook.checked_until(until timestamptz) RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF until <> 'infinity' AND until NOT BETWEEN '0001-01-01Z' AND '9999-12-31Z' THEN
        PERFORM tallyhook.refuse(format('until is out of range: %s', until));
    END IF;
    RETURN nullif(until, 'infinity');
END $$;
