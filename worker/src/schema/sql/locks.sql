-- pg_locks for the whole cluster. A session holds each lock once, on the table that its client knows, in whichever groups.

-- The name of the user's relation that this one is, or stands for.
CREATE FUNCTION howdah.shown_name(relation oid) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT quote_ident(howdah.original_schema(howdah.relation_of('pg_class', oid))) || '.' || quote_ident(relname)
            FROM pg_class WHERE oid = relation AND relnamespace <> 'pg_toast'::regnamespace);
END $$;

-- Howdah's own look-ups lock the catalogs. Outside home only the locks on transactions and users' relations are a client's.
CREATE FUNCTION howdah.report_locks() RETURNS jsonb LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here oid := (SELECT oid FROM pg_database WHERE datname = current_database());
    is_home boolean := howdah.is_home();
BEGIN
    RETURN (SELECT coalesce(jsonb_agg(to_jsonb(l) || jsonb_build_object('name', name)), '[]')
            FROM pg_locks l, LATERAL (SELECT CASE WHEN database = here AND relation >= 16384 THEN howdah.shown_name(relation) END
                                      OFFSET 0) shown (name)
            WHERE locktype IN ('virtualxid', 'transactionid') OR name IS NOT NULL
               OR is_home AND (relation >= 16384 OR relation = 'pg_locks'::regclass OR relation IS NULL
                               OR mode NOT IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock')));
END $$;

-- A transaction's id, real or virtual, moved out of the way of other groups' ids.
CREATE FUNCTION howdah.cluster_wide_id(group_id int, id text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN ((split_part(id, '/', 1)::bigint + (group_id - 1) * 16777216::bigint) % 4294967296)::text || coalesce(substring(id FROM '/.*'), '');

CREATE FUNCTION howdah.session_locks() RETURNS SETOF pg_locks LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    reports jsonb := howdah.provided('locks') || jsonb_build_object('1', howdah.report_locks());
    backends jsonb := howdah.provided('groups_backends') || jsonb_build_object('1', howdah.provided('backends'));
    here oid := (SELECT oid FROM pg_database WHERE datname = current_database());
BEGIN
    RETURN QUERY
    WITH reported AS (
        SELECT l.*, g.key::int AS group_id, session, lock ->> 'name' AS name, coalesce(l.virtualxid, l.transactionid::text) AS id
        FROM jsonb_each(reports) g, jsonb_array_elements(g.value) lock, jsonb_populate_record(NULL::pg_locks, lock) l,
             CAST(backends #>> ARRAY[g.key, l.pid::text] AS int) session
        WHERE session IS NOT NULL OR g.key = '1'
    ), owned AS (
        SELECT *, CASE locktype WHEN 'virtualxid' THEN 1
                                ELSE row_number() OVER (PARTITION BY session, group_id, locktype ORDER BY length(id), id) END AS depth
        FROM reported WHERE id IS NOT NULL AND mode = 'ExclusiveLock' AND session IS NOT NULL
    ), ids AS (
        -- A session's transaction goes by the id that it has in the first of its groups.
        SELECT group_id, id,
               first_value(howdah.cluster_wide_id(group_id, id)) OVER (PARTITION BY session, locktype, depth ORDER BY group_id, id) AS shown
        FROM owned
    ), renamed AS (
        SELECT r.*, coalesce(target.shown, howdah.cluster_wide_id(r.group_id, r.id)) AS shown_id,
               coalesce(own.shown, r.virtualtransaction) AS shown_transaction,
               coalesce(howdah.find(r.name), CASE r.group_id WHEN 1 THEN r.relation END) AS shown_relation
        FROM reported r LEFT JOIN ids target ON (target.group_id, target.id) = (r.group_id, r.id)
        LEFT JOIN ids own ON (own.group_id, own.id) = (r.group_id, r.virtualtransaction)
    )
    SELECT locktype, CASE WHEN name IS NULL THEN database ELSE here END, shown_relation, page, tuple,
           CASE locktype WHEN 'virtualxid' THEN shown_id END, CASE locktype WHEN 'virtualxid' THEN NULL ELSE shown_id::xid END,
           classid, objid, objsubid, min(shown_transaction), coalesce(session, pid), mode, bool_and(granted), bool_and(fastpath),
           min(waitstart)
    FROM renamed WHERE (relation IS NULL) = (shown_relation IS NULL)
    GROUP BY 1, 2, 3, 4, 5, shown_id, 8, 9, 10, 12, 13, CASE WHEN session IS NULL THEN shown_transaction END;
END $$;
