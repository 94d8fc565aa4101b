-- A session is one process to its client, whichever backends serve it. Its process id is the one that it was told at login.

-- Precedes each task of a statement whose code may ask for the session's id or the statement's time. `statement` has
-- that time, for howdah.signed_times. A procedure needs them beyond its first transaction.
CREATE FUNCTION howdah.introduce(pid int, statement text, keeps_time boolean, is_local boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM set_config('howdah.pid', pid::text, is_local), set_config('howdah.statement', statement, is_local),
            set_config('howdah.role_writes', howdah.role_writes()::text, is_local),
            set_config('howdah.keeps_time', keeps_time::text, is_local)
    WHERE current_setting('howdah.statement', true) IS DISTINCT FROM statement;
END $$;

CREATE FUNCTION howdah.pg_backend_pid() RETURNS int
LANGUAGE plpgsql STABLE PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    pid int := nullif(current_setting('howdah.pid', true), '');
BEGIN
    IF pid IS NULL THEN
        PERFORM howdah.refuse('a function that is reached in this way cannot know the process id of its session',
                              'Name the function in the statement, or pass it pg_backend_pid().');
    END IF;
    RETURN pid;
END $$;

-- The first statement of a transaction began when that did, which also makes an earlier one's time harmless.
CREATE FUNCTION howdah.statement_timestamp() RETURNS timestamptz LANGUAGE sql STABLE PARALLEL SAFE
RETURN greatest((howdah.signed_times(nullif(current_setting('howdah.statement', true), '')))[1], howdah.now());

-- It grows with each change that this backend makes to a role or a database, and is reset only between transactions.
CREATE FUNCTION howdah.role_writes() RETURNS bigint LANGUAGE sql
RETURN (SELECT sum(pg_stat_get_xact_tuples_inserted(catalog) + pg_stat_get_xact_tuples_updated(catalog)
                   + pg_stat_get_xact_tuples_deleted(catalog))
        FROM unnest('{pg_authid,pg_auth_members,pg_database,pg_db_role_setting}'::regclass[]) catalog);

CREATE FUNCTION howdah.refuse_role_change() RETURNS void LANGUAGE sql
RETURN howdah.refuse('code cannot change roles on a shard, in a procedure that commits, or in a trigger that other code fires',
                     'Change them in a statement of its own, or in a DO block.');

-- Precedes each command on roles in rewritten code. Unless the coordinator is comparing surveys, or every group runs the
-- code, this group alone would have the change.
CREATE FUNCTION howdah.check_roles_watched() RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('howdah.is_surveyed', true) IS DISTINCT FROM 'on' AND NOT howdah.is_unwatched(howdah.mode()) THEN
        PERFORM howdah.refuse_role_change();
    END IF;
    RETURN true;
END $$;

-- Follows dynamic SQL on shards, which may be in a language that is not rewritten.
CREATE FUNCTION howdah.check_roles_untouched() RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF howdah.role_writes() > nullif(current_setting('howdah.role_writes', true), '')::bigint
        AND howdah.mode() IS DISTINCT FROM 'block' THEN
        PERFORM howdah.refuse_role_change();
    END IF;
END $$;

-- The rows of pg_stat_activity: one for each session, and those of the home group's own processes.
CREATE FUNCTION howdah.session_activity() RETURNS SETOF pg_stat_activity
LANGUAGE plpgsql STABLE ROWS 100 SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    backends jsonb := howdah.provided_if_any('backends');
BEGIN
    RETURN QUERY
    SELECT a.database, d.datname, a.pid, NULL::int, r.oid, a.role, a.application, a.address, NULL::text, a.port,
           howdah.time_of(a.connected), howdah.time_of(a.transaction_start), howdah.time_of(a.query_start),
           howdah.time_of(a.state_change), a.wait[1], a.wait[2], a.state, home.backend_xid, home.backend_xmin, NULL::bigint,
           a.query, CASE WHEN a.state IS NOT NULL THEN 'client backend' END
    FROM howdah.activity() a LEFT JOIN pg_database d ON d.oid = a.database LEFT JOIN pg_roles r ON r.rolname = a.role
    LEFT JOIN (SELECT DISTINCT ON (1) (backends ->> b.pid::text)::int AS pid, b.backend_xid, b.backend_xmin
               FROM pg_stat_activity b ORDER BY 1, b.xact_start) home ON home.pid = a.pid
    UNION ALL
    SELECT * FROM pg_stat_activity b WHERE b.backend_type NOT IN ('client backend', 'parallel worker') OR b.usesysid IS NULL;
END $$;

CREATE FUNCTION howdah.pg_blocking_pids(pid int) RETURNS int[] LANGUAGE sql STRICT
RETURN ARRAY(SELECT DISTINCT (blocker ->> 'pid')::int FROM howdah.activity() a, jsonb_array_elements(a.blockers) blocker
             WHERE a.pid = pg_blocking_pids.pid);

CREATE FUNCTION howdah.may_signal(sender name, target name) RETURNS boolean LANGUAGE sql STABLE
RETURN (SELECT s.rolsuper OR NOT coalesce(t.rolsuper, true)
                   AND (pg_has_role(s.oid, t.oid, 'USAGE') OR pg_has_role(s.oid, 'pg_signal_backend', 'USAGE'))
        FROM pg_roles s LEFT JOIN pg_roles t ON t.rolname = target WHERE s.rolname = sender);

-- The coordinator acts on the notice at once. It checks the signature, and that the session has that role.
CREATE FUNCTION howdah.send_signal(action text, pid int, role name) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    request text := concat_ws(' ', action, pid, role);
BEGIN
    IF howdah.may_signal(coalesce(nullif(current_setting('role'), 'none'), session_user), role) IS NOT TRUE THEN
        PERFORM howdah.refuse('a SECURITY DEFINER function cannot signal a session that its caller may not',
                              'Grant the caller pg_signal_backend, or the role of that session.');
    END IF;
    RAISE INFO USING ERRCODE = 'HD010', MESSAGE = request, DETAIL = (
        SELECT howdah.digest('signal ' || request, cluster_key) FROM howdah.installation);
END $$;

-- False if no session has that id.
CREATE FUNCTION howdah.signal_session(action text, pid int) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    target name := (SELECT role FROM howdah.activity() a WHERE a.pid = signal_session.pid);
BEGIN
    IF target IS NULL THEN
        RETURN false;
    ELSIF NOT howdah.may_signal(current_user, target) THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('permission denied to %s', CASE action WHEN 'cancel' THEN 'cancel query' ELSE 'terminate process' END),
            DETAIL = 'That needs the privileges of its role or of "pg_signal_backend", and a superuser''s needs a superuser.';
    END IF;
    PERFORM howdah.send_signal(action, pid, target);
    RETURN true;
END $$;

CREATE FUNCTION howdah.pg_cancel_backend(pid int) RETURNS boolean
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN CASE WHEN howdah.signal_session('cancel', pid) THEN true ELSE pg_cancel_backend(pid) END;
END $$;

-- The calling statement ends after the session does. The backend that holds its advisory locks takes a little longer.
CREATE FUNCTION howdah.pg_terminate_backend(pid int, timeout bigint DEFAULT 0) RETURNS boolean
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + least(timeout, 2147483647) * interval '1 ms';
    backends jsonb := howdah.provided_if_any('backends');
BEGIN
    IF timeout < 0 THEN
        RETURN pg_terminate_backend(pid, timeout);
    ELSIF NOT howdah.signal_session('terminate', pid) THEN
        RETURN pg_terminate_backend(pid, timeout);
    END IF;
    WHILE timeout > 0 AND EXISTS (SELECT FROM pg_locks l WHERE locktype = 'advisory'
                                  AND (backends ->> l.pid::text)::int = pg_terminate_backend.pid) LOOP
        IF clock_timestamp() > deadline THEN
            RAISE WARNING 'backend with PID % did not terminate within % milliseconds', pid, timeout;
            RETURN false;
        END IF;
        PERFORM pg_sleep(0.01);
    END LOOP;
    RETURN true;
END $$;
