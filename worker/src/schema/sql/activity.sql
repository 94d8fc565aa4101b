-- The views of the cluster's sessions. A coordinator gathers their rows for each statement that reads them.

-- The client can read the setting, so other roles' statements are taken out first, by pg_stat_activity's rule.
CREATE FUNCTION howdah.keep_activity(sessions jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM set_config('howdah.activity', coalesce(jsonb_agg(
        CASE WHEN pg_has_role('pg_read_all_stats', 'USAGE') OR pg_has_role(r.oid, 'USAGE') THEN session
             ELSE session - '{connected,transaction_start,query_start,state}'::text[]
                 || '{"query": "<insufficient privilege>"}' END), '[]')::text, true)
    FROM jsonb_array_elements(sessions) session LEFT JOIN pg_roles r ON r.rolname = session ->> 'role';
END $$;

-- Times are in microseconds since 1970.
CREATE FUNCTION howdah.activity() RETURNS TABLE (
    pid int, coordinator int, database oid, role name, application text, connected bigint, transaction_start bigint,
    query_start bigint, state text, query text, blockers jsonb
) LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    provided jsonb := nullif(current_setting('howdah.activity', true), '');
BEGIN
    IF provided IS NULL THEN
        PERFORM howdah.refuse('citus_stat_activity and citus_lock_waits cannot be read from inside a function',
                              'Query the view in a statement of its own.');
    END IF;
    RETURN QUERY SELECT * FROM jsonb_to_recordset(provided) AS (
        pid int, coordinator int, database oid, role name, application text, connected bigint, transaction_start bigint,
        query_start bigint, state text, query text, blockers jsonb);
END $$;

CREATE VIEW pg_catalog.citus_stat_activity AS
SELECT a.pid::bigint AS global_pid, a.coordinator AS nodeid, false AS is_worker_query,
       a.database AS datid, d.datname, a.pid, r.oid AS usesysid, a.role AS usename, a.application AS application_name,
       to_timestamp(a.connected / 1e6) AS backend_start,
       to_timestamp(a.transaction_start / 1e6) AS xact_start,
       to_timestamp(a.query_start / 1e6) AS query_start,
       CASE WHEN a.blockers <> '[]' THEN 'Lock' END AS wait_event_type,
       a.state, a.query, text 'client backend' AS backend_type
FROM howdah.activity() a LEFT JOIN pg_database d ON d.oid = a.database LEFT JOIN pg_roles r ON r.rolname = a.role;

CREATE VIEW pg_catalog.citus_lock_waits AS
SELECT waiter.pid::bigint AS waiting_gpid, blocker.pid::bigint AS blocking_gpid,
       waiter.query AS blocked_statement, holder.query AS current_statement_in_blocking_process,
       blocker.node AS waiting_nodeid, blocker.node AS blocking_nodeid
FROM howdah.activity() waiter
CROSS JOIN jsonb_to_recordset(waiter.blockers) blocker (pid int, node int)
LEFT JOIN howdah.activity() holder ON holder.pid = blocker.pid;

GRANT SELECT ON pg_catalog.citus_stat_activity, pg_catalog.citus_lock_waits TO PUBLIC;
