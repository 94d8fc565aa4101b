-- Lets a session keep currval and lastval when its connection is given to another. PostgreSQL cannot be told them
-- without a lock on the sequence, so the worker remembers them: {"<sequence's id>": value, "last": <sequence's id>}.

-- Code that the planner cannot see would call PostgreSQL's own functions.
CREATE FUNCTION howdah.code_reads_draws() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    in_tree text := format(':funcid (%s|%s) ', 'currval'::regproc::oid, 'lastval'::regproc::oid);
BEGIN
    RETURN EXISTS (SELECT FROM pg_proc WHERE oid >= 16384 AND CASE WHEN pronamespace <> 'howdah'::regnamespace
                       THEN prosrc ~* '(curr|last)val' OR prosqlbody::text ~ in_tree END)
        OR EXISTS (SELECT FROM pg_attrdef WHERE adbin::text ~ in_tree)
        OR EXISTS (SELECT FROM pg_rewrite r JOIN pg_class c ON c.oid = ev_class WHERE r.oid >= 16384
                   AND CASE WHEN relnamespace <> 'pg_catalog'::regnamespace THEN ev_action::text ~ in_tree END);
END $$;

-- `draws` with what was drawn on this connection, or NULL if the session cannot do without the connection.
-- It reads sequences that the present role may not, and reports those that the session could under some role.
CREATE FUNCTION howdah.portable_state(draws jsonb) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' AS $$
DECLARE
    sequence oid;
    value bigint;
    last bigint;
BEGIN
    IF pg_my_temp_schema() <> 0 OR EXISTS (SELECT FROM pg_listening_channels())
        OR EXISTS (SELECT FROM pg_cursor() WHERE is_holdable) OR EXISTS (SELECT FROM pg_prepared_statement() WHERE from_sql)
        OR EXISTS (SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory') THEN
        RETURN NULL;
    ELSIF NOT howdah.is_home() THEN
        RETURN draws;
    END IF;
    BEGIN
        last := lastval();
        draws := draws - 'last';
    EXCEPTION WHEN object_not_in_prerequisite_state THEN NULL;
    END;
    FOR sequence IN SELECT seqrelid FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid WHERE relpersistence <> 't' LOOP
        BEGIN
            value := currval(sequence);
        EXCEPTION WHEN object_not_in_prerequisite_state THEN CONTINUE;
        END;
        CONTINUE WHEN NOT EXISTS (SELECT FROM pg_roles r WHERE pg_has_role(session_user, r.oid, 'MEMBER')
                                                           AND has_sequence_privilege(r.oid, sequence, 'USAGE, SELECT'));
        draws := draws || jsonb_build_object(sequence, value)
                       || CASE WHEN value = last THEN jsonb_build_object('last', sequence) ELSE '{}' END;
    END LOOP;
    RETURN CASE WHEN draws = '{}' THEN draws WHEN NOT howdah.code_reads_draws() THEN draws END;
END $$;

CREATE FUNCTION howdah.earlier_draw(key text) RETURNS bigint LANGUAGE sql STABLE
RETURN (nullif(current_setting('howdah.draws', true), '')::jsonb ->> key)::bigint;

-- PostgreSQL checks the privilege before it misses the value.
CREATE FUNCTION howdah.currval(sequence regclass) RETURNS bigint
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN currval(sequence);
EXCEPTION WHEN object_not_in_prerequisite_state THEN
    IF howdah.earlier_draw(sequence::oid::text) IS NULL THEN
        RAISE;
    END IF;
    RETURN howdah.earlier_draw(sequence::oid::text);
END $$;

CREATE FUNCTION howdah.lastval() RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN lastval();
EXCEPTION WHEN object_not_in_prerequisite_state THEN
    IF NOT EXISTS (SELECT FROM pg_sequence WHERE seqrelid = howdah.earlier_draw('last')::oid) THEN
        RAISE;
    END IF;
    RETURN howdah.currval(howdah.earlier_draw('last')::oid);
END $$;
