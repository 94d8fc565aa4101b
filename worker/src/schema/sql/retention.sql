-- One snapshot for all the steps of a statement in a READ COMMITTED transaction, which takes a new one for each.
--
-- A cursor that a STABLE function opens has the snapshot of the statement that called the function. So one cursor
-- retains the snapshot, and each row that is fetched from it opens another, for a query that a setting holds.
-- The functions that run such a query have no search_path of their own, because it needs the session's.

CREATE FUNCTION howdah.release_snapshot() RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    retainer refcursor := 'howdah_retainer';
BEGIN
    IF EXISTS (SELECT FROM pg_cursor() WHERE name = retainer::text) THEN
        CLOSE retainer;
    END IF;
END $$;

-- Returns 0, so that it can stand in an OFFSET, which PostgreSQL evaluates even if it expects no rows.
CREATE FUNCTION howdah.retain_snapshot() RETURNS bigint
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    retainer refcursor := 'howdah_retainer';
BEGIN
    PERFORM howdah.release_snapshot();
    PERFORM set_config('howdah.retained', pg_current_snapshot()::text, true);
    OPEN retainer NO SCROLL FOR SELECT howdah.open_requested() FROM (SELECT generate_series(1, 2147483647)) requests;
    RETURN 0;
END $$;

CREATE FUNCTION howdah.retained_snapshot() RETURNS pg_snapshot LANGUAGE sql STABLE
RETURN current_setting('howdah.retained')::pg_snapshot;

-- A row version whose xmin has a greater age was made before the retained snapshot.
CREATE FUNCTION howdah.retained_age() RETURNS int LANGUAGE sql STABLE
RETURN age(pg_snapshot_xmin(howdah.retained_snapshot())::xid);

CREATE FUNCTION howdah.open_requested() RETURNS refcursor LANGUAGE plpgsql STABLE SET cursor_tuple_fraction = 1 AS $$
DECLARE
    rows pg_catalog.refcursor := nullif(pg_catalog.current_setting('howdah.requested_name'), '');
BEGIN
    OPEN rows NO SCROLL FOR EXECUTE pg_catalog.current_setting('howdah.requested_query');
    RETURN rows;
END $$;

-- Opens a cursor in the retained snapshot. With an empty name it is given one.
CREATE FUNCTION howdah.open_retained(name text, query text) RETURNS refcursor LANGUAGE plpgsql AS $$
DECLARE
    retainer pg_catalog.refcursor := 'howdah_retainer';
    rows pg_catalog.refcursor;
BEGIN
    PERFORM pg_catalog.set_config('howdah.requested_name', name, true),
            pg_catalog.set_config('howdah.requested_query', query, true);
    FETCH retainer INTO rows;
    PERFORM pg_catalog.set_config('howdah.requested_query', '', true);
    RETURN rows;
END $$;

CREATE FUNCTION howdah.retained_rows(sample anyelement, query text) RETURNS SETOF anyelement LANGUAGE plpgsql AS $$
DECLARE
    rows pg_catalog.refcursor := howdah.open_retained('', query);
BEGIN
    RETURN QUERY EXECUTE pg_catalog.format('FETCH ALL FROM %I', rows);
    CLOSE rows;
END $$;

-- A parameter's value, as it can stand in the text of such a query.
CREATE FUNCTION howdah.literal(value anyelement) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pg_catalog.format('(CAST(%L AS %s))', value, howdah.qualified_type_name(pg_catalog.pg_typeof(value)));
END $$;
CALL howdah.make_exact('howdah.literal');

-- A write or a lock cannot use an old snapshot. It finds the rows that PostgreSQL would have found by keeping to those
-- that met its conditions in the retained snapshot, and to their later versions. The rest of this script follows them.

CREATE TYPE howdah.row_version AS (relation oid, version tid, is_touched boolean);

-- A partition is read with the privileges on its root.
CREATE FUNCTION howdah.check_may_read(relation oid) RETURNS void LANGUAGE plpgsql STABLE AS $$
DECLARE
    caller name := coalesce(nullif(current_setting('role'), 'none'), session_user);
BEGIN
    IF NOT has_table_privilege(caller, relation, 'SELECT') AND NOT EXISTS (
        SELECT FROM pg_partition_ancestors(relation) WHERE has_table_privilege(caller, relid, 'SELECT')) THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for table ' || howdah.name_of(relation);
    END IF;
END $$;

-- Those of some row versions that the calling statement sees.
CREATE FUNCTION howdah.visible_versions(relation oid, versions tid[]) RETURNS SETOF tid
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_may_read(relation);
    RETURN QUERY EXECUTE format('SELECT ctid FROM ONLY %s WHERE ctid = ANY ($1)', relation::regclass) USING versions;
END $$;

CREATE FUNCTION howdah.newest_version(relation oid, version tid) RETURNS tid
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_may_read(relation);
    RETURN currtid2(relation::regclass::text, version);
END $$;

-- `query` gives the tableoid, ctid, xmin and xmax of rows in the retained snapshot. This returns the versions of them
-- that the calling statement sees, apart from those that their age settles. It leaves to howdah.races_with_found the
-- rows that have changed both before and after that statement began.
CREATE FUNCTION howdah.found_rows(query text) RETURNS TABLE (relation oid, version tid) LANGUAGE plpgsql STABLE AS $$
DECLARE
    untouched pg_catalog.tid[];
    touched pg_catalog.tid[];
    replaced pg_catalog.tid;
    racing howdah.row_version[] := '{}';
BEGIN
    FOR relation, untouched, touched IN
        SELECT found.relation, pg_catalog.array_agg(found.version) FILTER (WHERE NOT is_touched),
               pg_catalog.array_agg(found.version) FILTER (WHERE is_touched)
        FROM howdah.retained_rows(NULL::howdah.row_version, pg_catalog.format(
            'SELECT relation, version, ended <> 0 FROM (%s) found (relation, version, began, ended)
             WHERE ended <> 0 OR pg_catalog.age(began) <= %s', query, howdah.retained_age())) found
        GROUP BY 1
    LOOP
        RETURN QUERY SELECT relation, pg_catalog.unnest(untouched) UNION ALL SELECT relation, pg_catalog.unnest(touched);
        FOR replaced IN SELECT pg_catalog.unnest(touched) EXCEPT SELECT howdah.visible_versions(relation, touched) LOOP
            version := howdah.newest_version(relation, replaced);
            IF EXISTS (SELECT FROM howdah.visible_versions(relation, ARRAY[version])) THEN
                RETURN NEXT;
            ELSIF version <> replaced THEN
                racing := racing || (relation, replaced, true)::howdah.row_version;
            END IF;
        END LOOP;
    END LOOP;
    PERFORM pg_catalog.set_config('howdah.racing', racing::pg_catalog.text, true);
END $$;

-- For a version that howdah.found_rows has not returned, and that has since been replaced or locked.
CREATE FUNCTION howdah.races_with_found(relation oid, version tid) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    newest tid;
BEGIN
    -- The statement has waited for a row that it found, and PostgreSQL is testing what has become of it.
    IF NOT EXISTS (SELECT FROM howdah.visible_versions(relation, ARRAY[version])) THEN
        RETURN true;
    END IF;
    WHILE newest IS DISTINCT FROM howdah.newest_version(relation, version) LOOP
        newest := howdah.newest_version(relation, version);
        IF EXISTS (SELECT FROM unnest(current_setting('howdah.racing')::howdah.row_version[]) racing
                   WHERE CASE WHEN racing.relation = races_with_found.relation
                              THEN howdah.newest_version(racing.relation, racing.version) = newest END) THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END $$;
