-- pg_prepared_statements and pg_cursors. PostgreSQL's own would show a pooled connection's, and not the client's.

-- The coordinator provides it for each statement that reads the views. Times are in microseconds since 1970.
CREATE FUNCTION howdah.listing(kind text) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    provided jsonb := nullif(current_setting('howdah.listing', true), '');
BEGIN
    IF provided IS NULL THEN
        PERFORM howdah.refuse('pg_prepared_statements and pg_cursors cannot be read from inside a function',
                              'Query the view in a statement of its own.');
    END IF;
    RETURN provided -> kind;
END $$;

CREATE OR REPLACE VIEW pg_catalog.pg_cursors AS
WITH known AS (
    SELECT name, statement, is_holdable IS TRUE AS is_holdable, is_binary IS TRUE AS is_binary,
           is_scrollable IS TRUE AS is_scrollable, to_timestamp(made / 1e6) AS creation_time
    FROM jsonb_to_recordset(howdah.listing('cursors'))
        AS (name text, statement text, is_holdable boolean, is_binary boolean, is_scrollable boolean, made bigint))
SELECT * FROM known
UNION ALL
-- Those that functions have opened.
SELECT * FROM pg_cursor() WHERE name !~ '^(howdah_|$)' AND name NOT IN (SELECT name FROM known);

-- A coordinator's plan serves all parameter values, so each use counts as generic.
DO $$ BEGIN
    EXECUTE format($sql$
        CREATE OR REPLACE VIEW pg_catalog.pg_prepared_statements AS
        SELECT name, statement, to_timestamp(made / 1e6) AS prepare_time, parameter_types::regtype[], %s from_sql,
               uses AS generic_plans, bigint '0' AS custom_plans
        FROM jsonb_to_recordset(howdah.listing('statements')) AS (
            name text, statement text, made bigint, parameter_types oid[], result_types oid[], from_sql boolean, uses bigint)
    $sql$, CASE WHEN current_setting('server_version_num')::int >= 160000 THEN 'result_types::regtype[],' END);
END $$;
