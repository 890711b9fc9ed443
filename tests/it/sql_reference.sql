-- The listings in docs/reference/sql.md, from the comments on the public functions, relations and columns.
SELECT E'## Functions\n\n| Function | Returns | What it does |\n|---|---|---|'
UNION ALL (
    SELECT replace(format('| `%s(%s)` | %s | %s |', proname,
        regexp_replace(pg_get_function_arguments(oid), '::[a-z]+(\[\])?( with time zone)?', '', 'g'),
        CASE WHEN prorettype = 'void'::regtype THEN 'Nothing' ELSE '`' || pg_get_function_result(oid) || '`' END,
        obj_description(oid, 'pg_proc')), 'timestamp with time zone', 'timestamptz')
    FROM pg_proc WHERE pronamespace = 'tallyhook'::regnamespace AND obj_description(oid, 'pg_proc') IS NOT NULL
    ORDER BY proname COLLATE "C"
)
UNION ALL SELECT E'\n## Tables and views'
UNION ALL (
    SELECT format(E'\n### %s\n\n%s\n\n| Column | Type | Meaning |\n|---|---|---|\n%s', relname, obj_description(c.oid, 'pg_class'), (
        SELECT string_agg(format('| `%s` | %s | %s |', attname,
            replace(format_type(atttypid, NULL), 'timestamp with time zone', 'timestamptz'), col_description(c.oid, attnum)), E'\n' ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND col_description(c.oid, attnum) NOT LIKE 'Internal:%'))
    FROM pg_class c WHERE relnamespace = 'tallyhook'::regnamespace AND obj_description(c.oid, 'pg_class') IS NOT NULL
    ORDER BY relname COLLATE "C"
)
