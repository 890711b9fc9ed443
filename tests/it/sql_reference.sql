-- The listings in docs/reference/sql.md, from the comments on the public functions, relations and columns.
WITH relations AS (
    SELECT oid, relname, obj_description(oid, 'pg_class') AS about FROM pg_class
    WHERE relnamespace = 'tallyhook'::regnamespace AND obj_description(oid, 'pg_class') IS NOT NULL
), described AS (
    SELECT attrelid, attnum, attname, format('- `%s` %s: %s', attname, format_type(atttypid, NULL), col_description(attrelid, attnum)) AS line
    FROM pg_attribute JOIN relations ON oid = attrelid WHERE attnum > 0 AND NOT attisdropped AND col_description(attrelid, attnum) NOT LIKE 'Internal:%'
), common AS (
    SELECT DISTINCT ON (attname) attname, line FROM described GROUP BY 1, 2 HAVING count(*) > 1 ORDER BY attname, count(*) DESC, line
)
SELECT replace(concat_ws(E'\n\n', '## Functions', (
    SELECT string_agg(format('- `%s(%s)`%s: %s', proname,
        replace(regexp_replace(pg_get_function_arguments(oid), '::[a-z]+(\[\])?( with time zone)?', '', 'g'), ' DEFAULT ', '='),
        CASE WHEN prorettype <> 'void'::regtype THEN ' gives `' || pg_get_function_result(oid) || '`' END,
        obj_description(oid, 'pg_proc')), E'\n' ORDER BY proname COLLATE "C")
    FROM pg_proc WHERE pronamespace = 'tallyhook'::regnamespace AND obj_description(oid, 'pg_proc') IS NOT NULL
), '## Common columns', (SELECT string_agg(line, E'\n' ORDER BY attname COLLATE "C") FROM common), '## Tables and views', (
    SELECT string_agg(concat_ws(E'\n\n', '### ' || relname, about || coalesce(' Common columns: ' || shared || '.', ''), own), E'\n\n' ORDER BY relname COLLATE "C")
    FROM relations, LATERAL (
        SELECT string_agg(format('`%s`', d.attname), ', ' ORDER BY attnum) FILTER (WHERE c.line IS NOT NULL),
            string_agg(d.line, E'\n' ORDER BY attnum) FILTER (WHERE c.line IS NULL)
        FROM described d LEFT JOIN common c USING (line) WHERE attrelid = oid
    ) listed(shared, own)
)), 'timestamp with time zone', 'timestamptz')
