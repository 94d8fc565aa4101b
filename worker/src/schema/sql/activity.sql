-- The views of the cluster's sessions. A coordinator gathers their rows for each statement that reads them.

-- The client can read the setting, so other roles' statements are taken out first, by pg_stat_activity's rule.
-- `backends` has the session that each backend serves, by its group and its process id. `own` is this one's.
CREATE FUNCTION howdah.keep_activity(sessions jsonb, backends jsonb, own int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM set_config('howdah.activity', coalesce(jsonb_agg(
        CASE WHEN pg_has_role('pg_read_all_stats', 'USAGE') OR pg_has_role(r.oid, 'USAGE') THEN session
             ELSE session - '{address,port,connected,transaction_start,query_start,state_change,state,wait}'::text[]
                 || '{"query": "<insufficient privilege>"}' END), '[]')::text, true)
    FROM jsonb_array_elements(sessions) session LEFT JOIN pg_roles r ON r.rolname = session ->> 'role';
    PERFORM howdah.provide('backends', coalesce(backends -> '1', '{}') || jsonb_build_object(pg_backend_pid(), own)),
            howdah.provide('groups_backends', backends);
END $$;

CREATE FUNCTION howdah.time_of(microseconds bigint) RETURNS timestamptz LANGUAGE sql IMMUTABLE
RETURN to_timestamp(microseconds / 1e6);

-- Times are in microseconds since 1970. `wait` has the type of an event and its name.
CREATE TYPE howdah.session AS (
    pid int, coordinator int, database oid, role name, application text, address inet, port int, connected bigint,
    transaction_start bigint, query_start bigint, state_change bigint, state text, wait text[], query text, blockers jsonb);

CREATE FUNCTION howdah.activity() RETURNS SETOF howdah.session LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    provided jsonb := nullif(current_setting('howdah.activity', true), '');
BEGIN
    IF provided IS NULL THEN
        PERFORM howdah.refuse('the sessions of the cluster cannot be listed or signalled from here',
                              'Do it in a statement of its own, or in a DO block.');
    END IF;
    RETURN QUERY SELECT * FROM jsonb_populate_recordset(NULL::howdah.session, provided);
END $$;

CREATE VIEW pg_catalog.citus_stat_activity AS
SELECT a.pid::bigint AS global_pid, a.coordinator AS nodeid, false AS is_worker_query,
       a.database AS datid, d.datname, a.pid, r.oid AS usesysid, a.role AS usename, a.application AS application_name,
       howdah.time_of(a.connected) AS backend_start,
       howdah.time_of(a.transaction_start) AS xact_start,
       howdah.time_of(a.query_start) AS query_start,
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
